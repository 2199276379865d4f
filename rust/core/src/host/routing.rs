//! Serving a request while some pool is in use or recording, or hazards are looked for.

use std::sync::Arc;

use super::block::CaptureOrigin;
use super::block_table::Origin;
use super::heap::{Block, Heap, Table};
use super::pool::HostPool;
use super::{report, slow_path, streams};
use crate::arena::capacity_for;
use crate::holds::HoldTracker;
use crate::info::PoolInfo;
use crate::pools::{PoolState, PoolTracker, Route, innermost_scope};
use crate::wait::{Backoff, Interrupt, LONGEST_WAIT};
use crate::{Detail, Error, Hold, PoolId, Result, Shortage};

/// A block, with the table still locked so that the block can be given its origin.
type Served<'a> = (Block, Table<'a>);

/// A block, and the pool that it is in.
pub(super) fn allocate(
    heap: &Arc<Heap>,
    size: usize,
    interrupt: Interrupt<'_>,
) -> Result<(Block, PoolId)> {
    let locate = heap.settings.locate.get();
    let site = locate.and_then(|(locate, _)| locate()).map(Arc::from);
    let (pool, capture) = route(heap, size);
    let (mut block, mut table) = match &pool {
        Some(pool) => allocate_in(heap, pool, size, interrupt)?,
        None => match slow_path::allocate(heap, size, interrupt)? {
            block if locate.is_none() => return Ok((block, PoolId::DEFAULT)),
            block => (block, heap.table.lock()),
        },
    };
    let pool = pool.map_or(PoolId::DEFAULT, |pool| pool.id);
    table.set_origin(block.id, Origin { pool, size, site });
    if let Some(capture) = capture {
        table.hold_for_graph(block.id, capture.graph);
        block.capture = Some(Box::new(capture));
    }
    Ok((block, pool))
}

/// The innermost pool. A capture's graph holds the block even where a named pool wins.
fn route(heap: &Heap, size: usize) -> (Option<Arc<PoolInfo>>, Option<CaptureOrigin>) {
    let allocator = &heap.settings.pool.allocator;
    let recording = (allocator.has_recordings()).then(|| find_recording(heap, size));
    let (recorded, capture) = recording.flatten().unzip();
    let scoped = innermost_scope(allocator);
    let routes = recorded.iter().chain(scoped.as_deref());
    let innermost = routes.max_by_key(|route| route.serial);
    (innermost.map(|route| route.pool.clone()), capture.flatten())
}

/// The recording that accepts the calling thread's request.
fn find_recording(heap: &Heap, size: usize) -> Option<(Route, Option<CaptureOrigin>)> {
    let (mut captures, driver) = (heap.reviewed_captures(), &*heap.driver);
    let (_, recording) = captures.best_fit(driver, |_| true)?;
    let graph = recording.graph().or_else(|| {
        let (stream, capture) = recording.current_capture(driver)?;
        Some((heap.table.lock().holders.graphs).open_capture(driver, stream, capture))
    });
    let capture = graph.map(|graph| CaptureOrigin {
        graph,
        nodes: recording.nodes_at_allocation(driver, size),
    });
    Some((recording.route.clone(), capture))
}

fn allocate_in<'a>(
    heap: &'a Arc<Heap>,
    pool: &Arc<PoolInfo>,
    size: usize,
    interrupt: Interrupt<'_>,
) -> Result<Served<'a>> {
    pool.check_open()?;
    let capacity = capacity_for(size);
    let mut table = with_room_in(heap, pool, size, &mut *interrupt)?;
    if is_fragmented(&table.pools[pool.id], capacity) {
        add_idle_range(heap, table, pool.id, 2 * capacity, &mut *interrupt)?;
        table = with_room_in(heap, pool, size, &mut *interrupt)?;
    }
    if (table.pools[pool.id].is_private() || heap.is_within_limit(&table, capacity))
        && let Some(taken) = table.take_idle(pool.id, size)
    {
        return Ok((heap.new_block(taken, size), table));
    }
    // Ranges that are too small here can be joined in the default pool.
    table.trim_pool(pool.id);
    take_from_default(heap, table, pool.id, size, interrupt)
}

/// Whether most of a pool is idle, in ranges that are too small for `capacity` and that it may not
/// give back. Exact ranges for sizes that keep rising would add up without bound.
fn is_fragmented(pool: &PoolState<HostPool>, capacity: usize) -> bool {
    let (reserved, active) = (pool.reserved.current as usize, pool.active.current as usize);
    pool.is_private()
        && (reserved - active) / 2 >= active.saturating_add(capacity)
        && (pool.memory.idle.as_ref()).is_some_and(|idle| !idle.fits(capacity))
}

/// Gives the pool one more idle range, if there is memory for it.
fn add_idle_range(
    heap: &Arc<Heap>,
    table: Table<'_>,
    pool: PoolId,
    size: usize,
    interrupt: Interrupt<'_>,
) -> Result<()> {
    match take_from_default(heap, table, pool, size, interrupt) {
        Ok((block, mut table)) => {
            let site = None;
            table.set_origin(block.id, Origin { pool, size, site });
            drop(table);
            streams::free(&block);
            Ok(())
        }
        Err(Error::OutOfMemory(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

fn take_from_default<'a>(
    heap: &'a Arc<Heap>,
    mut table: Table<'_>,
    pool: PoolId,
    size: usize,
    interrupt: Interrupt<'_>,
) -> Result<Served<'a>> {
    let (capacity, pins_before) = (capacity_for(size), table.stats.driver_allocations);
    table.pools[pool].pending_bytes += capacity;
    drop(table);

    let block = slow_path::allocate(heap, size, interrupt);
    let mut table = heap.table.lock();
    table.pools[pool].pending_bytes -= capacity;
    let block = block.inspect_err(|_| table.release_if_unused(pool))?;
    let pins = table.stats.driver_allocations - pins_before;
    let default = &mut table.default_stats;
    default.driver_allocations = default.driver_allocations.saturating_sub(pins);
    table.pools[pool].driver_allocations += pins;
    table.pools[pool].reserved.add(capacity);
    Ok((block, table))
}

/// The table, once the pool is open there and `size` fits in its limit. Waits for pending copies if
/// that can help.
fn with_room_in<'a>(
    heap: &'a Heap,
    info: &Arc<PoolInfo>,
    size: usize,
    interrupt: Interrupt<'_>,
) -> Result<Table<'a>> {
    let (mut backoff, mut has_polled_exports) = (Backoff::new(interrupt), false);
    loop {
        let (mut table, polled) = heap.try_processed();
        let pool = table.open_pool(info);
        let bytes = pool.memory.bytes;
        let needed = (bytes.total() + pool.pending_bytes).saturating_add(capacity_for(size));
        if needed <= info.limit() {
            return Ok(table);
        }
        if bytes.of(Hold::Peer) > 0 && !std::mem::replace(&mut has_polled_exports, true) {
            drop(table);
            heap.poll_exports();
            continue;
        }
        if needed - bytes.of(Hold::Stream) > info.limit()
            || backoff.waited() > LONGEST_WAIT
            || !table.will_wait_for_freed(Some(info.id))
        {
            let stats = report::usage(&mut table, Detail::Totals)[&info.id].stats;
            let (limit, cause) = (info.limit_if_set(), Shortage::PoolLimit(info.name.clone()));
            return Err(Error::out_of_memory(size, &stats, limit, cause));
        }
        polled?;
        drop(table);
        backoff.pause()?;
    }
}
