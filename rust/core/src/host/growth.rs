//! Pinning more memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use pinhold_os::{Extent, HUGE_PAGE, Memory, PageFile, page_size, warn};

use super::block_table::BlockTable;
use super::heap::{Heap, Table};
use super::plan::Plan;
use super::segments::{Join, Pinned, SegmentId, WIDE};
use super::underused::reopen_rather_than_pin;
use crate::arena::{MAX_CAPACITY, SMALL};
use crate::driver::{DriverError, DriverResult, Relaxed};
use crate::error::{Bytes, Error, Shortage};

/// Left to the rest of the process, since the OOM killer would not spare it.
const MAX_MARGIN: usize = 256 << 20;
/// The share of the heap that may be pinned only to keep small blocks out of wide segments.
const NARROW_SHARE: usize = 32;
/// The same under an idle ceiling, whose user has asked for memory to go back.
const NARROW_SHARE_UNDER_A_CEILING: usize = 8;

/// What a growth is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// Reaching the floor.
    Floor,
    /// A narrow segment for a block of this capacity.
    NarrowSegment(usize),
    /// A free range of this capacity.
    Range(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// Our own pages, registered.
    Pages,
    /// The driver's allocator, which is slow and cannot be joined.
    Driver,
}

pub(super) fn spare_memory() -> usize {
    let memory = Memory::read();
    (memory.available).saturating_sub(MAX_MARGIN.min(memory.total / 32))
}

/// Whether a block should stay out of wide segments even if that takes new pages. What the
/// floor keeps is not released anyway.
pub(super) fn needs_narrow_segment(heap: &Heap, table: &BlockTable, capacity: usize) -> bool {
    let has_ceiling = heap.settings.max_idle() < usize::MAX;
    let share = match capacity {
        ..=SMALL => NARROW_SHARE,
        _ if has_ceiling && capacity <= WIDE / 2 && table.segments.fits_in_wide(capacity) => {
            NARROW_SHARE_UNDER_A_CEILING
        }
        _ => return false,
    };
    let segment = capacity.next_multiple_of(HUGE_PAGE);
    table.reserved().saturating_sub(heap.floor(table)) > WIDE
        && table.pinned_for_small_blocks + segment <= table.reserved() / share
        && table.committed() + segment <= heap.settings.limit()
}

/// Pins up to the floor.
pub(super) fn fill_floor(heap: &Heap) -> Result<(), Error> {
    heap.flush_caches();
    (grow_to_floor(heap)).map_err(|shortage| heap.failure(heap.settings.floor(), shortage))
}

fn grow_to_floor(heap: &Heap) -> Result<(), Shortage> {
    grow(heap, Goal::Floor, |table| {
        (below_floor(heap, table) == 0).then_some(())
    })
}

/// To be called after a growth that should have reached the floor. It speaks once for a floor.
fn warn_if_below_floor(heap: &Heap, spare: usize) {
    let (floor, missing) = (heap.settings.floor(), below_floor(heap, &heap.table.lock()));
    if missing == 0 || heap.settings.unmet_floor.swap(floor, Ordering::Relaxed) == floor {
        return;
    }
    let cause = match Bytes(spare) {
        spare if missing > spare.0 => {
            format!("this machine or container has only {spare} to spare")
        }
        _ => "the driver refused to pin that much".into(),
    };
    warn(format_args!(
        "the reserve of {} is not pinned, because {cause}. Memory is pinned as requests come \
         instead: lower the reserve",
        Bytes(floor)
    ));
}

fn below_floor(heap: &Heap, table: &BlockTable) -> usize {
    let most = heap.settings.limit().min(MAX_CAPACITY) / page_size() * page_size();
    let floor = heap.floor(table).min(most);
    floor.saturating_sub(table.committed() - table.pin_calls.unpinning)
}

/// Grows until `serve` succeeds. After a failure it tries the other source, and then asks each
/// for no more than is needed.
pub(super) fn grow<T>(
    heap: &Heap,
    goal: Goal,
    mut serve: impl FnMut(&mut BlockTable) -> Option<T>,
) -> Result<T, Shortage> {
    let (mut source, mut is_minimal) = (Source::Pages, false);
    loop {
        let spare = spare_memory();
        let mut table = heap.table.lock();
        if let Some(served) = serve(&mut table) {
            return Ok(served);
        }
        let fills_floor =
            matches!(goal, Goal::Range(needed) if below_floor(heap, &table) >= needed);
        let plans = plans(heap, &table, goal, source, is_minimal);
        let (plan, len) = match choose(heap, &table, plans, spare) {
            Ok((_, len)) if reopen_rather_than_pin(&mut table.segments, len) => continue,
            Err(_) if table.segments.reopen() => continue,
            chosen => chosen?,
        };
        if let Goal::NarrowSegment(_) = goal {
            table.pinned_for_small_blocks += len;
        }
        let could_ask_less =
            matches!(goal, Goal::Range(needed) if len > needed.next_multiple_of(page_size()));
        let is_first_of_several = plan.wanted < plan.needed;
        match pin(heap, table, plan, len, source, &mut serve) {
            Ok(Some(served)) => {
                if fills_floor {
                    if is_first_of_several {
                        let _ = grow_to_floor(heap);
                    }
                    warn_if_below_floor(heap, spare);
                }
                return Ok(served);
            }
            Ok(None) => {}
            Err(_) if heap.table.lock().segments.reopen() => {}
            Err(_) if source == Source::Pages => source = Source::Driver,
            Err(_) if could_ask_less => (source, is_minimal) = (Source::Pages, true),
            Err(error) => return Err(Shortage::Driver(error)),
        }
    }
}

/// The ways to reach `goal`, best first.
fn plans(
    heap: &Heap,
    table: &BlockTable,
    goal: Goal,
    source: Source,
    is_minimal: bool,
) -> Vec<Plan<SegmentId>> {
    let edges = match source {
        Source::Pages => table.segments.edges(),
        Source::Driver => Vec::new(),
    };
    let missing = below_floor(heap, table);
    let mut most = heap.driver.largest_registration();
    if let Goal::Range(capacity) = goal {
        // A block lies in one segment, and some drivers do take a larger one.
        most = most.max(capacity.next_multiple_of(HUGE_PAGE));
    }
    match goal {
        Goal::Floor => vec![Plan::top_up(&edges, missing.max(1), most)],
        Goal::NarrowSegment(capacity) => vec![Plan::alone(capacity.max(HUGE_PAGE), 0)],
        Goal::Range(capacity) if is_minimal => {
            let plan = Plan::smallest(&edges, capacity, most);
            vec![Plan {
                wanted: plan.needed.next_multiple_of(page_size()),
                ..plan
            }]
        }
        Goal::Range(capacity) => {
            let top_up = (missing >= capacity).then(|| Plan::top_up(&edges, missing, most));
            let others = [
                Plan::preferred(&edges, capacity, table.reserved(), most),
                Plan::smallest(&edges, capacity, most),
            ];
            top_up.into_iter().chain(others).collect()
        }
    }
}

/// The first plan that there is room for, and the new bytes that it gets.
fn choose(
    heap: &Heap,
    table: &BlockTable,
    plans: Vec<Plan<SegmentId>>,
    spare: usize,
) -> Result<(Plan<SegmentId>, usize), Shortage> {
    let spare = spare.saturating_sub(table.pin_calls.pinning);
    let room = heap.settings.limit().saturating_sub(table.committed());
    let mut shortage = Shortage::Limit;
    for plan in plans {
        let needed = plan.needed.next_multiple_of(page_size());
        if needed > spare {
            shortage = Shortage::Machine { available: spare };
        } else if needed > room {
            shortage = Shortage::Limit;
        } else {
            // What is merely wanted never takes more than half of the machine's spare memory.
            let most = room.min(needed.next_multiple_of(HUGE_PAGE).clamp(spare / 2, spare));
            let len = plan.wanted.min(most / page_size() * page_size());
            return Ok((plan, len));
        }
    }
    Err(shortage)
}

/// Carries out `plan` with the lock released, and serves the request before another thread
/// can take the new memory.
fn pin<T>(
    heap: &Heap,
    mut table: Table<'_>,
    plan: Plan<SegmentId>,
    len: usize,
    source: Source,
    serve: impl FnOnce(&mut BlockTable) -> Option<T>,
) -> DriverResult<Option<T>> {
    let join = table.segments.begin_join(plan);
    table.pin_calls.begin(len, 0);
    drop(table);

    let started = Instant::now();
    let relaxed = Relaxed::enter(&*heap.driver);
    let pinned = match source {
        Source::Pages => register(heap, &join, len),
        Source::Driver => (heap.driver.allocate_pinned(len))
            .map(|address| (Pinned::Allocated { address, len }, None)),
    };
    drop(relaxed);

    let mut table = heap.table.lock();
    table.pin_calls.end(len, 0);
    table.progress += 1;
    let (pinned, new_pages) = match pinned {
        Ok(pinned) => pinned,
        Err(error) => {
            table.segments.cancel_join(join);
            return Err(error);
        }
    };
    let superseded = table.segments.add(join, pinned, new_pages);
    table.note_pinned(len, started);
    table.period.note_growth(len, started);
    let served = serve(&mut table);
    drop(table);
    superseded.iter().for_each(|old| old.forget_residency());
    Ok(served)
}

fn register(heap: &Heap, join: &Join, len: usize) -> DriverResult<(Pinned, Option<Extent>)> {
    let failed = |error| DriverError::os("mapping shared pages", &error);
    if heap.pages.get().is_none() {
        let _ = heap.pages.set(PageFile::new().map_err(failed)?);
    }
    let file = heap.pages.get().expect("set above");
    let new_pages = (len > 0).then(|| file.extend(len).map_err(failed));
    let new_pages = new_pages.transpose()?;
    let pages = [&join.pages[0], new_pages.as_slice(), &join.pages[1]].concat();
    let registered = file.map(&pages).map_err(failed).and_then(|mapping| {
        match heap.settings.max_idle() {
            usize::MAX => heap.driver.register(&mapping),
            _ => heap.driver.register_aside(&mapping),
        }
        .map(|()| mapping)
    });
    if let (Err(_), Some(extent)) = (&registered, new_pages) {
        let _ = file.discard(extent);
    }
    let mapping = registered?;
    Ok((Pinned::Registered(Arc::new(mapping)), new_pages))
}
