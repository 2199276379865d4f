//! The holds of a graph on dropped blocks that none of its nodes refers to.
//!
//! A kernel may still reach such a block through a pointer in device memory. So its hold ends only
//! when a request would otherwise fail. Stock torch reuses it at once.

use super::block_table::BlockTable;
use super::locks::Locks;
use crate::driver::{DriverResult, StreamRef};
use crate::holds::{Graph, HoldTracker};

/// Finds those of the graph that `stream` is capturing. After a failure it has none.
pub(super) fn find(locks: &Locks, stream: StreamRef) -> DriverResult<()> {
    let (driver, _relaxed) = (&locks.gpu.driver, locks.gpu.relaxed());
    let (stream, mut table) = (driver.resolve(stream)?, locks.table.lock());
    let Some(graph) = driver.capture(stream)?.id().map(Graph::Capture) else {
        return Ok(());
    };
    (table.graphs.needless_holds).retain(|&(other, _)| other != graph);
    if !table.holders.graphs.holds_blocks(graph) {
        return Ok(());
    }
    drop(table);
    let mut addresses = driver.captured_addresses(stream)?;
    addresses.sort_unstable();
    let table = &mut *locks.table.lock();
    for block in table.holders.graphs.blocks_of(graph) {
        let next = addresses.get(addresses.partition_point(|&address| address < block));
        if next.is_none_or(|&address| address >= table.blocks[&block].extent.end()) {
            table.graphs.needless_holds.push((graph, block));
        }
    }
    Ok(())
}

/// Ends those on blocks that have no owner. False if there are none.
pub(super) fn end(table: &mut BlockTable) -> bool {
    let is_dropped = |(_, block): &mut (Graph, usize)| !table.blocks[block].holds.is_owned();
    let ended = Vec::from_iter(table.graphs.needless_holds.extract_if(.., is_dropped));
    (ended.iter()).for_each(|&(graph, block)| table.end_graph_hold(block, graph));
    !ended.is_empty()
}
