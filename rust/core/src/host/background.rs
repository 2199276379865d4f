//! The thread that gives memory back when no call would: registered ranges whose holds have ended,
//! and what is above the idle ceiling. It runs only while there is such work.
//!
//! Memory counts as idle only above a period's peak use, so a loop that is shorter than the period
//! loses nothing.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use pinhold_os::unless_exiting;
use rustc_hash::FxHashSet;

use super::block_table::BlockTable;
use super::heap::Heap;
use super::idle_period::Timer;
use super::{growth, release, underused};

/// How often the holds on freed in-place memory are asked about.
const POLL: Duration = Duration::from_millis(20);

/// To be called after a change that may make work.
pub(super) fn wake(heap: &Arc<Heap>) {
    let mut table = heap.table.lock();
    if !table.registered.has_freed() && !may_pass_ceiling(heap, &table) {
        return;
    }
    match &table.period.timer {
        Timer::Thread(thread) if table.registered.has_freed() => thread.unpark(),
        Timer::Thread(_) | Timer::ByHand => {}
        Timer::Stopped => {
            let heap = Arc::downgrade(heap);
            let builder = thread::Builder::new().name("pinhold-release".into());
            // If it cannot start, the next change tries again.
            if let Ok(started) = builder.spawn(move || run(&heap)) {
                table.period.timer = Timer::Thread(started.thread().clone());
            }
        }
    }
}

fn run(heap: &Weak<Heap>) {
    let mut period_began = Instant::now();
    while let Some(Some(pause)) = unless_exiting(|| step(&*heap.upgrade()?, &mut period_began)) {
        thread::park_timeout(pause);
    }
}

/// Does what is due, and says how long to sleep. `None` once there is no more work.
fn step(heap: &Heap, period_began: &mut Instant) -> Option<Duration> {
    let _ = release::unpin_ended_ranges(heap);
    let table = heap.table.lock();
    let (period, is_watched) = (table.period.length(), may_pass_ceiling(heap, &table));
    drop(table);
    if is_watched && period_began.elapsed() >= period {
        end_period(heap);
        *period_began = Instant::now();
    }
    let mut table = heap.table.lock();
    if table.registered.has_freed() {
        Some(POLL)
    } else if may_pass_ceiling(heap, &table) {
        // A period can be cut short.
        Some(period.saturating_sub(period_began.elapsed()).min(50 * POLL))
    } else {
        table.segments.reopen();
        table.period.timer = Timer::Stopped;
        None
    }
}

/// The most that may stay pinned beside `taken` bytes in use.
fn ceiling(heap: &Heap, table: &BlockTable, taken: usize) -> usize {
    let floor = heap.settings.floor();
    let kept = floor.saturating_add(usize::from(floor > 0) * release::floor_slack(floor));
    (taken.saturating_add(heap.settings.max_idle()))
        .max(kept.saturating_add(table.registered.bytes))
}

/// Whether frees alone could bring the heap above its ceiling. They tell nobody.
fn may_pass_ceiling(heap: &Heap, table: &BlockTable) -> bool {
    table.reserved() > ceiling(heap, table, table.registered.bytes)
}

/// Releases what the period did not need, and starts the next. A segment that it barely needed is
/// closed, so that it can go once its blocks have.
pub(super) fn end_period(heap: &Heap) {
    heap.poll_exports();
    heap.flush_caches();
    let mut table = heap.processed();
    let most = ceiling(heap, &table, table.period.peak_taken);
    let mut kept = FxHashSet::default();
    for id in Vec::from_iter(table.records.keys()) {
        // Otherwise a thread's cache could pass it from owner to owner, and it would seem to last.
        let record = table.uncacheable(id);
        if std::mem::replace(&mut record.is_old, true) {
            kept.insert(record.span.segment);
        }
    }
    let excess = table.reserved().saturating_sub(most);
    underused::close(&mut table.segments, excess, &kept);
    if table.reserved() > ceiling(heap, &table, table.taken()) {
        table.trim_pools();
    }
    table.period.peak_taken = table.taken();
    let used = table.segments.all.iter().filter(|(_, it)| it.peak > 0);
    let used = FxHashSet::from_iter(used.map(|(id, _)| id));
    underused::begin_period(&mut table.segments);
    let closed = table.segments.closed();
    if closed.is_empty() {
        return;
    }
    let is_above = |reserved, _| reserved > most;
    let (is_closed, is_spared) = (|id| closed.contains(&id), |id| used.contains(&id));
    if let Ok(bytes @ 1..) = release::release_among(heap, table, is_closed, is_spared, is_above) {
        // If this fails, the next growth tries again.
        let _ = growth::fill_floor(heap);
        let mut table = heap.table.lock();
        table.period.note_release(bytes, Instant::now());
        if table.reserved() <= most {
            table.segments.reopen();
        }
    }
}
