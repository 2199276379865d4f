//! What holds each block.

use pinhold_core::parts::Figures;
use pinhold_core::{BlockReport, Detail, Hold};

use super::{Block, Kind, Lease, Ledger};

impl Ledger {
    /// A pairing's own streams and graphs count for its block, so that `Peer` alone means that
    /// some member has yet to let go.
    fn holds(&self, lease: &Lease, block: &Block) -> Vec<Hold> {
        let pairings = || block.pairings.iter().map(|link| &self.leases[link.pairing]);
        let any = |count: fn(&Lease) -> u32| count(lease) > 0 || pairings().any(|p| count(p) > 0);
        let holds = [
            (Hold::Owner, lease.claims > 0),
            (Hold::Graph, any(|lease| lease.graphs)),
            (Hold::Collective, any(|lease| lease.collectives)),
            (Hold::Stream, any(|lease| lease.streams)),
            (Hold::Peer, !block.pairings.is_empty()),
        ];
        let holds = holds.into_iter().filter(|&(_, is_held)| is_held);
        holds.map(|(hold, _)| hold).collect()
    }

    pub fn report(&self, detail: Detail) -> Figures {
        let (mut stats, mut blocks) = (self.segments.stats, Vec::new());
        for lease in self.leases.values() {
            let (room, size, holds) = match &lease.kind {
                Kind::Block(block) => (block.room, block.size, self.holds(lease, block)),
                // A signal pad goes the way of its buffer.
                Kind::Pairing(pairing) => {
                    let Some(pad) = pairing.pad else { continue };
                    let (lease, block) = (&self.leases[pairing.block], self.block(pairing.block));
                    (pad, 0, self.holds(lease, block))
                }
                Kind::Seat(..) => continue,
            };
            stats.count(&holds, size, room.len);
            if detail == Detail::Blocks {
                blocks.push(BlockReport::new(room.start, room.len, holds));
            }
        }
        Figures {
            recording: false,
            stats,
            blocks,
        }
    }
}
