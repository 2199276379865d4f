//! Giving memory back: idle segments, and registered ranges that nothing holds. Unpinning waits for
//! running kernels, so it is done with the table unlocked.

use std::time::Instant;

use pinhold_os::HUGE_PAGE;
use pinhold_os::sync::{MutexGuard, lock};

use super::growth;
use super::heap::{Heap, Table};
use super::page_map::SegmentId;
use super::segment::Pinned;
use super::segments::Removed;
use crate::driver::{DriverError, DriverResult, Relaxed};
use crate::{PoolId, Result};

/// How far above the floor is not worth pinning the floor again.
pub(super) fn floor_slack(floor: usize) -> usize {
    (floor / 8).max(HUGE_PAGE)
}

/// [`Heap::processed`], also told what other processes have let go of, and with the registered
/// ranges that have ended unpinned.
pub(super) fn fully_processed(heap: &Heap) -> Table<'_> {
    heap.poll_exports();
    let _ = unpin_ended_ranges(heap);
    heap.processed()
}

/// Near the floor a join stays too, though it has no pages of its own.
fn down_to(heap: &Heap, floor: usize) -> impl Fn(usize, usize) -> bool + use<> {
    let reserve = heap.settings.floor();
    let slack = usize::from(reserve > 0) * floor_slack(reserve);
    move |reserved, bytes| match bytes {
        0 => reserved > floor.saturating_add(slack),
        _ => reserved - bytes >= floor,
    }
}

/// Releases what it can, down to the floor, and returns how much.
pub(super) fn trim(heap: &Heap) -> Result<usize> {
    unpin_ended_ranges(heap)?;
    let floor = heap.floor(&heap.table.lock());
    let mut released = release(heap, down_to(heap, floor))?;
    let mut table = heap.table.lock();
    table.holders.streams.trim(&*heap.driver);
    // An idle segment that straddles the floor goes whole, and the floor is pinned again.
    let excess = table.reserved().saturating_sub(floor);
    if excess.min(table.segments.releasable()) > floor_slack(heap.settings.floor()) {
        drop(table);
        released += shrink_below(heap, floor)?.min(excess);
        // If this fails, the next growth tries again.
        let _ = growth::fill_floor(heap);
    }
    Ok(released)
}

/// Releases what it can until at most `target` is pinned, and returns how much.
pub(super) fn shrink_below(heap: &Heap, target: usize) -> Result<usize> {
    release(heap, |reserved, _| reserved > target)
}

/// Takes a named pool's idle ranges back, releases the segments that this leaves idle, and returns
/// the bytes of the ranges.
pub(super) fn trim_pool(heap: &Heap, pool: PoolId) -> Result<usize> {
    heap.flush_caches();
    let mut table = fully_processed(heap);
    let (floor, (bytes, segments)) = (heap.floor(&table), table.trim_pool(pool));
    if bytes > 0 {
        release_among(
            heap,
            table,
            |id| segments.contains(&id),
            |_| false,
            down_to(heap, floor),
        )?;
    }
    Ok(bytes)
}

/// Releases the idle segments that `wanted` accepts, given the reserved bytes and the segment's.
fn release(heap: &Heap, wanted: impl Fn(usize, usize) -> bool) -> Result<usize> {
    heap.flush_caches();
    let mut table = fully_processed(heap);
    table.trim_pools();
    release_among(heap, table, |_| true, |_| false, wanted)
}

/// Unregisters the segments that only show others' pages, if a shortage has made them too many.
pub(super) fn unregister_past_bound(heap: &Heap) {
    let mut table = heap.table.lock();
    if std::mem::take(&mut table.segments.is_past_bound) {
        let _ = release_among(heap, table, |_| false, |_| false, |_, _| false);
    }
}

/// See [`Segments::remove_idle`](super::segments::Segments::remove_idle).
pub(super) fn release_among(
    heap: &Heap,
    mut table: Table<'_>,
    among: impl Fn(SegmentId) -> bool,
    spared: impl Fn(SegmentId) -> bool,
    wanted: impl Fn(usize, usize) -> bool,
) -> Result<usize> {
    let reserved = table.reserved() - table.pin_calls.unpinning;
    let gone = (table.segments).remove_idle(among, spared, |so_far, bytes| {
        wanted(reserved - so_far, bytes)
    });
    if gone.pinned.is_empty() {
        return Ok(0);
    }
    let (bytes, extents) = (gone.bytes, gone.extents);
    table.pinned_for_small_blocks = 0;
    if bytes > 0 {
        table.peak_taken = table.taken();
    }
    unpin(heap, table, bytes, extents, || unpin_segments(heap, gone)).1?;
    Ok(bytes)
}

/// Makes the driver's `calls` with the table unlocked, and counts them.
fn unpin<'a>(
    heap: &'a Heap,
    mut table: Table<'_>,
    bytes: usize,
    extents: usize,
    calls: impl FnOnce() -> DriverResult<()>,
) -> (Table<'a>, DriverResult<()>) {
    table.pin_calls.begin(0, bytes);
    drop(table);
    let (started, relaxed) = (Instant::now(), Relaxed::enter(&*heap.driver));
    let result = calls();
    drop(relaxed);
    let mut table = heap.table.lock();
    table.pin_calls.end(0, bytes);
    table.note_unpinned(bytes, extents, started);
    (table, result)
}

/// Goes on past a failure, and returns the first.
fn unpin_segments(heap: &Heap, gone: Removed) -> DriverResult<()> {
    let mut result = Ok(());
    for pinned in gone.pinned {
        result = result.and(match pinned {
            Pinned::Allocated { address, .. } => heap.driver.free_pinned(address),
            // If the driver still claims these addresses, nothing else may get them.
            Pinned::Registered(mapping) => {
                (heap.driver.unregister(&mapping)).inspect_err(|_| std::mem::forget(mapping))
            }
        });
    }
    for extent in gone.pages {
        let file = heap.pages.get().expect("extents come from the file");
        result =
            result.and((file.discard(extent)).map_err(|e| DriverError::os("releasing pages", &e)));
    }
    result
}

pub(super) fn unpin_ended_ranges(heap: &Heap) -> DriverResult<()> {
    if !heap.table.lock().registered.has_freed() {
        return Ok(());
    }
    // Another thread may have the registration lock for long, so it is not taken only to look.
    let table = heap.processed();
    if !table.registered.has_ended() && !table.registered.is_unpinning {
        return Ok(());
    }
    drop(table);
    unpin_ranges(heap, &lock(&heap.registration), heap.table.lock())
}

/// Goes on past a failure, and returns the first.
pub(super) fn unpin_ranges(
    heap: &Heap,
    _registration: &MutexGuard<'_, ()>,
    mut table: Table<'_>,
) -> DriverResult<()> {
    let (ranges, bytes) = table.registered.take_ended();
    if ranges.is_empty() {
        return Ok(());
    }
    let (mut table, result) = unpin(heap, table, bytes, ranges.len(), || {
        let mut result = Ok(());
        for range in ranges {
            // If the driver still claims these addresses, nothing else may get them.
            let unpinned = heap.driver.unregister_in_place(range.bytes.start);
            result = result.and(unpinned.inspect_err(|_| std::mem::forget(range.keep_alive)));
        }
        result
    });
    table.registered.is_unpinning = false;
    result
}
