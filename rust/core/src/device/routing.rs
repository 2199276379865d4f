//! Which pool a request goes to, and what holds a block that is allocated, recorded or freed in a capture.

use pinhold_os::sync::lock;

use super::block_table::BlockTable;
use super::capture_order;
use super::client::ClientStream;
use super::locks::{Locks, Table};
use super::slow_path::Served;
use crate::driver::{Capture, DriverResult, Stream};
use crate::holds::{HoldTracker, is_capturing};
use crate::pools::{Fit, PoolTracker, Recording};
use crate::{PoolId, Result};

/// Has `serve` take a block from the pool that the calling thread's requests go to.
pub(super) fn route(
    locks: &Locks,
    on: ClientStream,
    serve: impl FnOnce(PoolId) -> Result<Served>,
) -> Result<usize> {
    let (mut captures, driver) = (locks.reviewed_captures(), locks.table.driver());
    let other = captures.best_fit(driver, |recording| !recording.is_a_capture());
    let other = other.map(|(_, recording)| (recording.route.serial, recording.route.pool.id));
    let (mut pool, mut graph, mut outermost) = (other.map(|(_, pool)| pool), None, None);
    if let Some((fit, capture)) = captures.best_fit(driver, Recording::is_a_capture) {
        // The newer of the two wins, but not a capture that may be another thread's.
        if other.is_none_or(|(serial, _)| fit > Fit::Loose && capture.route.serial > serial) {
            pool = Some(capture.route.pool.id);
        }
        (graph, outermost) = (capture.graph(), capture.outermost_capture(driver));
    }
    drop(captures);
    let pool = pool.unwrap_or(PoolId::DEFAULT);
    if pool != PoolId::DEFAULT && on.stream.can_capture() {
        end_holds_within_capture(locks, on);
    }
    let served = serve(pool)?;
    if let Some(graph) = graph {
        locks.table.lock().hold_pool(pool, graph);
    }
    note_capture(locks, served, on, graph.is_some());
    if let Some(capture) = outermost {
        locks.table.lock().block(served.0).capture = capture;
    }
    Ok(served.0)
}

/// Notes the capture that a new block's stream is in. The graph of one that nobody has announced holds
/// the block's pool if that is private, and otherwise the block.
#[inline(always)]
pub(super) fn note_capture(
    locks: &Locks,
    (address, stream): Served,
    on: ClientStream,
    is_announced: bool,
) {
    if !(on.stream.can_capture() && is_capturing(&*locks.gpu.driver, stream)) {
        return;
    }
    // `before_capture_ends` waits for this lock.
    let mut table = locks.table.lock();
    if let Ok(Capture::Active(capture)) = locks.gpu.driver.capture(stream) {
        table.block(address).capture = capture;
        if !is_announced {
            hold_unannounced(&mut table, address, stream, capture);
        }
    }
}

#[cold]
fn hold_unannounced(table: &mut BlockTable, address: usize, stream: Stream, capture: u64) {
    let pool = table.pool_of(address).expect("a new block");
    if table.pools[pool].is_private() && table.pools[pool].is_in_use() {
        let graph = (table.holders.graphs).open_capture(&*table.gpu.driver, stream, capture);
        table.hold_pool(pool, graph);
    } else {
        table.hold_for_capture(address, stream, capture);
    }
}

/// After a failure, the holds last until the capture is over.
fn end_holds_within_capture(locks: &Locks, on: ClientStream) {
    let mut table = locks.table.lock();
    if table.capture_order.is_some() && table.holders.streams.has_deferred() {
        let (_relaxed, stream) = (locks.gpu.relaxed(), table.fences.resolve(on.stream));
        let _ = stream.and_then(|stream| capture_order::end_holds(&mut table, stream));
    }
}

/// A thread that drops an older block in its capture has most likely just used it there.
#[cold]
pub(super) fn hold_if_capturing(locks: &Locks, address: usize) {
    let captures = lock(&locks.captures);
    let announced = captures.recordings.iter().find(|each| each.is_a_capture());
    if let Some((stream, capture)) = announced.and_then(|r| r.current_capture(locks.table.driver()))
        && let Some(mut table) = table_if_graphs_hold(locks, address)
    {
        table.hold_for_capture(address, stream, capture);
    }
}

/// Another thread's capture may end at any moment, and one from C++ with no notice. So neither its id
/// nor its graph is touched once a thread in it has had that watched, as its first request does.
#[cold]
pub(super) fn hold_recorded_in_capture(
    locks: &Locks,
    address: usize,
    stream: Stream,
) -> DriverResult<()> {
    let (captures, driver) = (lock(&locks.captures), locks.table.driver());
    let Some(mut table) = table_if_graphs_hold(locks, address) else {
        return Ok(());
    };
    // With none, the stream has no work in a capture yet, or that is over.
    let Some(handle) = driver.graph_handle(stream) else {
        return Ok(());
    };
    let mut newest_first = captures.recordings.iter().rev();
    let watched = newest_first.find_map(|each| each.watched_for_another_thread(handle));
    let graph = watched.and_then(|(graph, capture)| {
        // A failed capture keeps its recording, and a later graph may have got its handle.
        table.poll_graphs();
        table.holders.graphs.open_alias(graph, capture)
    });
    if let Some(graph) = graph {
        table.hold_for_graph(address, graph);
    } else if let Capture::Active(capture) = driver.capture(stream)? {
        table.hold_for_capture(address, stream, capture);
    }
    Ok(())
}

/// A graph holds an older block that it may have used only if that is of the default pool. Other pools
/// are there to share their blocks between graphs.
fn table_if_graphs_hold(locks: &Locks, address: usize) -> Option<Table<'_>> {
    let table = locks.table.lock();
    (table.pool_of(address) == Some(PoolId::DEFAULT)).then_some(table)
}
