//! What holds each block.

use pinhold_core::parts::Figures;
use pinhold_core::{BlockReport, Detail, Hold};

use super::entry::{Block, Entry, Kind};
use super::table::BlockTable;

/// A pairing's own streams and graphs count for its block, so that `Peer` alone means that
/// some member has yet to let go.
fn holds(table: &BlockTable, entry: &Entry, block: &Block) -> Vec<Hold> {
    let pairings = || {
        block
            .pairings
            .iter()
            .map(|link| &table.entries[link.pairing])
    };
    let any = |count: fn(&Entry) -> u32| count(entry) > 0 || pairings().any(|p| count(p) > 0);
    let holds = [
        (Hold::Owner, entry.references > 0),
        (Hold::Graph, any(|entry| entry.graphs)),
        (Hold::Collective, any(|entry| entry.collectives)),
        (Hold::Stream, any(|entry| entry.streams)),
        (Hold::Peer, !block.pairings.is_empty()),
    ];
    let holds = holds.into_iter().filter(|&(_, is_held)| is_held);
    holds.map(|(hold, _)| hold).collect()
}

pub(crate) fn report(table: &BlockTable, detail: Detail) -> Figures {
    let (mut stats, mut blocks) = (table.segments.stats, Vec::new());
    for entry in table.entries.values() {
        let (span, size, holds) = match &entry.kind {
            Kind::Block(block) => (block.span, block.size, holds(table, entry, block)),
            // A signal pad has the holds of its buffer.
            Kind::Pairing(pairing) => {
                let Some(pad) = pairing.pad else { continue };
                let (entry, block) = (&table.entries[pairing.block], table.block(pairing.block));
                (pad, 0, holds(table, entry, block))
            }
            Kind::Membership(..) => continue,
        };
        stats.count(&holds, size, span.len);
        if detail == Detail::Blocks {
            blocks.push(BlockReport::new(span.start, span.len, holds));
        }
    }
    Figures {
        recording: false,
        stats,
        blocks,
    }
}
