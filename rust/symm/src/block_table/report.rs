//! What holds each block.

use pinhold_core::parts::{Holds, PoolUsage};
use pinhold_core::{Detail, Hold};

use super::entry::{Id, Kind};
use super::table::BlockTable;

/// A pairing's own streams and graphs count for its block, so that `Peer` alone means that
/// some member has yet to let go.
fn holds(table: &BlockTable, block: Id) -> impl Iterator<Item = Hold> + Clone {
    let (own, links) = (table.entries[block].holds, &table.block(block).pairings);
    let add = |all: Holds, its: Holds| Holds {
        graphs: all.graphs + its.graphs,
        collectives: all.collectives + its.collectives,
        streams: all.streams + its.streams,
        ..all
    };
    let pairings = links.iter().map(|link| table.entries[link.pairing].holds);
    (pairings.fold(own, add).kinds()).chain(links.first().map(|_| Hold::Peer))
}

pub(crate) fn usage(table: &BlockTable, detail: Detail) -> PoolUsage {
    let mut usage = PoolUsage::new(table.segments.stats);
    for (id, entry) in &table.entries {
        // A signal pad has the holds of its buffer.
        let (span, size, block) = match &entry.kind {
            Kind::Block(block) => (Some(block.span), block.size, id),
            Kind::Pairing(pairing) => (pairing.pad, 0, pairing.block),
            Kind::Membership(..) => continue,
        };
        if let Some(span) = span {
            usage.count(detail, span, size, holds(table, block));
        }
    }
    usage
}
