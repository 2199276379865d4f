//! Pinning more memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use pinhold_os::{Extent, HUGE_PAGE, Memory, PageFile, page_size, warn};

use super::block_table::BlockTable;
use super::growth_policy::{Goal, below_floor, layouts, passes_a_bound};
use super::heap::{Heap, Table};
use super::layout::Layout;
use super::segment::Pinned;
use super::segments::Growth;
use super::underused::reopen_rather_than_pin;
use crate::driver::{DriverError, DriverResult, Relaxed};
use crate::error::{Bytes, Error, Shortage};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// Our own pages, registered.
    Pages,
    /// The driver's allocator, which is slow and cannot be mapped again.
    Driver,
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

/// Grows until `serve` succeeds. After a failure it tries the other source, and then asks each
/// for no more than is needed.
pub(super) fn grow<T>(
    heap: &Heap,
    goal: Goal,
    mut serve: impl FnMut(&mut BlockTable) -> Option<T>,
) -> Result<T, Shortage> {
    let (mut source, mut is_minimal) = (Source::Pages, false);
    loop {
        let spare = Memory::spare();
        let mut table = heap.table.lock();
        if let Some(served) = serve(&mut table) {
            return Ok(served);
        }
        let fills_floor =
            matches!(goal, Goal::Range(needed) if below_floor(heap, &table) >= needed);
        let layouts = layouts(heap, &table, goal, source == Source::Pages, is_minimal);
        let (layout, len) = match choose(heap, &table, layouts, spare) {
            Ok((_, len)) if reopen_rather_than_pin(&mut table.segments, len) => continue,
            Err(_) if table.segments.reopen() => continue,
            chosen => chosen?,
        };
        if let Goal::NarrowSegment(_) = goal {
            table.pinned_for_small_blocks += len;
        }
        table.segments.is_past_bound |= passes_a_bound(&table, &layout, len);
        let could_ask_less =
            matches!(goal, Goal::Range(needed) if len > needed.next_multiple_of(page_size()));
        let is_first_of_several = layout.wanted < layout.needed;
        match pin(heap, table, layout, len, source, &mut serve) {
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

/// The first layout that there is room for, and the new bytes that it gets.
fn choose(
    heap: &Heap,
    table: &BlockTable,
    layouts: Vec<Layout>,
    spare: usize,
) -> Result<(Layout, usize), Shortage> {
    let spare = spare.saturating_sub(table.pin_calls.pinning);
    let room = heap.settings.limit().saturating_sub(table.committed());
    let mut shortage = Shortage::Limit;
    for layout in layouts {
        let needed = layout.needed.next_multiple_of(page_size());
        if needed > spare {
            shortage = Shortage::Machine { available: spare };
        } else if needed > room {
            shortage = Shortage::Limit;
        } else {
            // What is merely wanted never takes more than half of the machine's spare memory.
            let most = room.min(needed.next_multiple_of(HUGE_PAGE).clamp(spare / 2, spare));
            let len = layout.wanted.min(most / page_size() * page_size());
            return Ok((layout, len));
        }
    }
    Err(shortage)
}

/// Carries out `layout` with the lock released, and serves the request before another thread
/// can take the new memory.
fn pin<T>(
    heap: &Heap,
    mut table: Table<'_>,
    layout: Layout,
    len: usize,
    source: Source,
    serve: impl FnOnce(&mut BlockTable) -> Option<T>,
) -> DriverResult<Option<T>> {
    let growth = table.segments.begin_growth(layout);
    table.pin_calls.begin(len, 0);
    drop(table);

    let started = Instant::now();
    let relaxed = Relaxed::enter(&*heap.driver);
    let pinned = match source {
        Source::Pages => register(heap, &growth, len),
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
            table.segments.cancel_growth(growth);
            return Err(error);
        }
    };
    let superseded = table.segments.add(growth, pinned, (len, new_pages));
    table.note_pinned(len, started);
    table.period.note_growth(len, started);
    let served = serve(&mut table);
    drop(table);
    (superseded.iter()).for_each(|(mapping, old)| mapping.forget_residency_of(old.start, old.len));
    Ok(served)
}

fn register(heap: &Heap, growth: &Growth, len: usize) -> DriverResult<(Pinned, Option<Extent>)> {
    let failed = |error| DriverError::os("mapping shared pages", &error);
    if heap.pages.get().is_none() {
        let _ = heap.pages.set(PageFile::new().map_err(failed)?);
    }
    let file = heap.pages.get().expect("set above");
    let new_pages = (len > 0).then(|| file.extend(len).map_err(failed));
    let new_pages = new_pages.transpose()?;
    let pages = [&growth.pages[0], new_pages.as_slice(), &growth.pages[1]].concat();
    let registered = file.map(&pages).map_err(failed).and_then(|mapping| {
        // An idle ceiling unpins while the program runs. It cannot wait for an idle context, since
        // no call tells of one without breaking other threads' captures.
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
