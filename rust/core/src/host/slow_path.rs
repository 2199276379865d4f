//! Serving a request that the thread's cache cannot: split a free range, grow, release, wait, and
//! only then give up.

use std::sync::Arc;

use pinhold_os::page_size;
use pinhold_os::sync::lock;

use super::block_table::BlockTable;
use super::growth_policy::{self, Goal};
use super::heap::{Block, Heap, Table};
use super::last_large::Request;
use super::segments::Placement;
use super::{background, growth, lifetime, release};
use crate::arena::{SMALL, capacity_for};
use crate::error::{Result, Shortage};
use crate::wait::{Backoff, Interrupt, LONGEST_WAIT};

/// How often to try again only because other threads changed something. Busy threads always have.
const MAX_RETRIES: usize = 64;

/// Serves a request from the default pool.
#[inline(always)]
pub(super) fn allocate(heap: &Arc<Heap>, size: usize, interrupt: Interrupt<'_>) -> Result<Block> {
    match heap.pop_cached(size) {
        Some(block) => Ok(block),
        None => allocate_after_miss(heap, size, interrupt),
    }
}

#[inline(never)]
fn allocate_after_miss(heap: &Arc<Heap>, size: usize, interrupt: Interrupt<'_>) -> Result<Block> {
    let (capacity, limit) = (capacity_for(size), heap.settings.limit());
    let request = Request { capacity, limit };
    let (cached, is_new_large_size) = if size <= SMALL {
        heap.process_small_frees();
        (heap.pop_cached(size), false)
    } else {
        heap.pop_large(size, request)
    };
    if let Some(block) = cached {
        return Ok(block);
    }
    let mut table = heap.reported();
    // A large block of a new size is not placed around blocks that are free. If one that is repeated
    // did the same, two producers would empty each other's queues for ever.
    if is_new_large_size {
        table.take_back_large();
    }
    let mut block = allocate_in_table(heap, table, size, interrupt)?;
    heap.note_served(&mut block, request);
    Ok(block)
}

#[inline(never)]
fn allocate_in_table(
    heap: &Arc<Heap>,
    table: Table<'_>,
    size: usize,
    interrupt: Interrupt<'_>,
) -> Result<Block> {
    let (capacity, (mut table, _)) = (capacity_for(size), heap.process(table));
    let placement = growth_policy::placement(heap, &table, capacity);
    if heap.is_within_limit(&table, capacity)
        && let Some(taken) = table.take(size, placement)
    {
        return Ok(heap.new_block(taken, size));
    }
    drop(table);
    let block = allocate_by_growing(heap, size, interrupt);
    release::unregister_past_bound(heap);
    background::wake(heap);
    block
}

#[cold]
fn allocate_by_growing(heap: &Arc<Heap>, size: usize, interrupt: Interrupt<'_>) -> Result<Block> {
    lock(&heap.exports).poll_if_due(&heap.table);
    heap.flush_caches();
    let capacity = capacity_for(size);
    let attempt = |goal, placement| {
        if !heap.is_within_limit(&heap.table.lock(), capacity) {
            return Err(Shortage::Limit);
        }
        let take = |table: &mut BlockTable| table.take(size, placement);
        growth::grow(heap, goal, take).map(|taken| heap.new_block(taken, size))
    };
    let mut table = heap.processed();
    let placement = growth_policy::placement(heap, &table, capacity);
    let wide = (placement == Placement::InProportion)
        .then(|| table.segments.range_out_of_proportion(capacity));
    let wide = wide.flatten().map(|range| range.segment);
    drop(table);
    if placement == Placement::Narrow || wide.is_some() {
        let goal = wide.map_or(Goal::NarrowSegment(capacity), |_| {
            Goal::NarrowStitch(capacity)
        });
        let served = attempt(goal, placement);
        table = heap.table.lock();
        if let Some(segment) = wide.and_then(|id| table.segments.all.get_mut(id)) {
            segment.narrow_stitches += 1;
        }
        drop(table);
        if let Ok(block) = served {
            return Ok(block);
        }
    }
    let need = [capacity, capacity.next_multiple_of(page_size())];
    retry(heap, size, need, interrupt, || {
        attempt(Goal::Range(capacity), Placement::Anywhere)
    })
}

/// Makes room until `attempt` succeeds, for a request of `size` that takes `capacity` of the limit,
/// and for which at least `pinned` must be pinned.
pub(super) fn retry<T>(
    heap: &Heap,
    size: usize,
    [capacity, pinned]: [usize; 2],
    interrupt: Interrupt<'_>,
    mut attempt: impl FnMut() -> std::result::Result<T, Shortage>,
) -> Result<T> {
    if let Ok(served) = attempt() {
        return Ok(served);
    }
    let (_suspension, mut backoff, mut retries) =
        (heap.suspend_caches(), Backoff::new(interrupt), 0);
    lifetime::release_abandoned_heaps();
    loop {
        let mut table = release::fully_processed(heap);
        table.trim_pools();
        let before = table.progress;
        drop(table);
        let shortage = match attempt() {
            Ok(served) => return Ok(served),
            Err(shortage) => shortage,
        };
        if cannot_succeed(heap, capacity, &shortage) || backoff.waited() > LONGEST_WAIT {
            return Err(heap.failure(size, shortage));
        }
        // A refused pin is a change too, but no reason to try again.
        let since = match shortage {
            Shortage::Driver(_) => heap.table.lock().progress,
            _ => before,
        };
        if release_for(heap, pinned, &shortage)? || await_progress(heap, since, &mut backoff)? {
            continue;
        }
        retries += 1;
        if heap.table.lock().progress == since || retries > MAX_RETRIES {
            return Err(heap.failure(size, shortage));
        }
    }
}

/// Whether neither releasing nor waiting could make room, so that the request can fail quickly.
fn cannot_succeed(heap: &Heap, capacity: usize, shortage: &Shortage) -> bool {
    let table = heap.table.lock();
    let needed = table.taken_for_good().saturating_add(capacity);
    match shortage {
        Shortage::Limit => needed > heap.settings.limit(),
        Shortage::Machine { available } => needed > table.committed().saturating_add(*available),
        Shortage::Driver(error) => !error.out_of_memory,
        Shortage::PoolLimit(_) => true,
    }
}

/// Releases idle memory if that can help, even below the floor. Unpinning waits for running
/// kernels, so at the limit it is done only when it is sure to make room.
fn release_for(heap: &Heap, pinned: usize, shortage: &Shortage) -> Result<bool> {
    let mut target = 0;
    if let Shortage::Limit = shortage {
        target = heap.settings.limit().saturating_sub(pinned);
        let table = heap.table.lock();
        if table.committed() - table.segments.releasable() > target {
            return Ok(false);
        }
    }
    Ok(release::shrink_below(heap, target)? > 0)
}

/// Waits until a block is freed or another thread has pinned or unpinned. False if nothing is on
/// its way.
fn await_progress(heap: &Heap, since: u64, backoff: &mut Backoff<'_>) -> Result<bool> {
    let mut waited = false;
    while backoff.waited() <= LONGEST_WAIT {
        let (table, polled) = heap.try_processed();
        if table.registered.has_ended() {
            return Ok(true);
        }
        if table.progress != since {
            return Ok(waited || table.taken() > table.taken_for_good());
        }
        polled?;
        if !table.will_wait_for_freed(None) && table.pin_calls.count == 0 {
            break;
        }
        drop(table);
        backoff.pause()?;
        waited = true;
    }
    Ok(false)
}
