//! Reuse within a capture of the blocks that were recorded on its other streams, which is torch's
//! `graph_capture_record_stream_reuse`.
//!
//! No event can be queried in a capture. But once a block's own stream has waited for the nodes that
//! the other stream had at the free, the graph orders the two uses.

use std::collections::hash_map::Entry;

use super::block_table::BlockTable;
use super::graphs::CaptureOrder;
use crate::driver::{Capture, DriverResult, Stream};
use crate::holds::HoldTracker;

/// Ends the stream holds that the next node of `stream` would follow. The calling thread is in its
/// capture, and is relaxed.
pub(super) fn end_holds(table: &mut BlockTable, stream: Stream) -> DriverResult<()> {
    let driver = &*table.gpu.driver;
    let (Some(order), Capture::Active(capture)) =
        (&mut table.capture_order, driver.capture(stream)?)
    else {
        return Ok(());
    };
    if order.capture != capture {
        *order = CaptureOrder {
            capture,
            ..CaptureOrder::default()
        };
    }
    let ancestors = order.ancestors.entry(stream).or_default();
    driver.add_captured_ancestors(stream, ancestors)?;
    let mut ended = Vec::new();
    for (other, address) in table.holders.streams.deferred() {
        let block = &table.blocks[&address];
        if block.capture != capture || block.holds.is_owned() {
            continue;
        }
        let last_nodes = match order.last_nodes.entry((address, other)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(_) if !driver.share_a_capture(stream, other) => continue,
            Entry::Vacant(new) => new.insert(driver.last_captured_nodes(other)?),
        };
        let is_its_own = table.caches[block.cache].stream == stream;
        if is_its_own && last_nodes.iter().all(|node| ancestors.contains(node)) {
            ended.push((address, other));
        }
    }
    ended
        .iter()
        .for_each(|hold| _ = order.last_nodes.remove(hold));
    for (address, other) in ended {
        table.holders.streams.remove_deferred(address, other);
        table.update(address, |holds| holds.streams -= 1);
    }
    Ok(())
}
