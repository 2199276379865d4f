//! A heap's start and end, and the heap as the registry sees it meanwhile.

use std::sync::Arc;

use pinhold_os::PerProcess;
use pinhold_os::sync::{Mutex, lock};

use super::heap::Heap;
use super::idle_period::Timer;
use super::{background, release, report, streams};
use crate::collective::poll_deferred_collectives;
use crate::driver::{Driver, StreamRef};
use crate::ended_pools::note_ended;
use crate::holds::{HoldTracker, Keys};
use crate::info::AllocatorInfo;
use crate::pools::PoolTracker;
use crate::registry::{self, Allocator};
use crate::report::{Detail, UsageByPool};
use crate::{Covers, Hazard, PoolId, Result};

/// Heaps that no user can reach, with blocks that something still holds. Their segments stay pinned
/// until the holds have ended and some host allocator trims, runs short or is dropped.
static ABANDONED: PerProcess<Mutex<Vec<Arc<Heap>>>> = PerProcess::new();

/// Lists a heap in the registry.
pub(super) fn start(heap: Heap) -> Arc<Heap> {
    let heap = Arc::new(heap);
    registry::add_allocator(&heap, &heap.settings.pool);
    heap
}

/// Releases what they no longer need. Those that are still held come back by their `drop`.
pub(super) fn release_abandoned_heaps() {
    poll_deferred_collectives();
    if let Some(abandoned) = ABANDONED.get() {
        let heaps = std::mem::take(&mut *lock(abandoned));
        drop(heaps);
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // Its successor has what is still held.
        let successor = |heap: &mut Self| {
            let mut next = Self::new(heap.driver.clone(), heap.settings.clone());
            std::mem::swap(&mut next.table, &mut heap.table);
            std::mem::swap(&mut next.lasting_streams, &mut heap.lasting_streams);
            std::mem::swap(&mut next.exports, &mut heap.exports);
            std::mem::swap(&mut next.pages, &mut heap.pages);
            next
        };
        if self.table.is_poisoned() {
            return std::mem::forget(successor(self));
        }
        // Nobody is left to release a pool.
        let mut table = self.processed();
        for pool in Vec::from_iter(table.pools.iter().map(|pool| pool.info.id)) {
            while table.release_begin(pool) {}
        }
        drop(table);
        let _ = release::shrink_below(self, 0);
        let mut table = self.table.lock();
        table.holders.streams.trim(&*self.driver);
        if !table.has_holds() {
            let default = &report::usage(&mut table, Detail::Totals)[&PoolId::DEFAULT];
            return note_ended(&self.settings.pool, &default.stats);
        }
        table.period.timer = Timer::Stopped;
        drop(table);
        let abandoned = start(successor(self));
        background::wake(&abandoned);
        lock(ABANDONED.get_or_init(Mutex::default)).push(abandoned);
    }
}

impl Allocator for Heap {
    fn info(&self) -> &AllocatorInfo {
        &self.settings.pool.allocator
    }

    fn query_events(&self) {
        drop(self.reviewed_captures());
        drop(self.polled());
    }

    fn usage(&self, detail: Detail) -> UsageByPool {
        self.report_caches();
        let all = report::usage(&mut self.table.lock(), detail);
        lock(&self.captures).noted_in(all)
    }

    fn has_events_to_process(&self) -> Option<&dyn Driver> {
        self.report_caches();
        let table = self.table.lock();
        (table.holders.streams.has_deferred() || table.registered.has_freed())
            .then_some(&*self.driver)
    }

    fn process_events(&self) {
        drop(release::fully_processed(self));
    }

    fn release_if_unused(&self, pool: PoolId) {
        self.table.lock().release_if_unused(pool);
    }

    fn trim_pool(&self, pool: PoolId) -> Result<usize> {
        release::trim_pool(self, pool)
    }

    fn record(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
        streams::record(self, address, stream, covers)
    }

    fn before_capture_ends(&self, stream: StreamRef) -> Vec<Hazard> {
        lock(&self.captures).watch_graphs_that_hold(&self.table);
        let mut table = self.table.lock();
        if table.hazards.is_empty() {
            return Vec::new();
        }
        // A stream of another driver is an error here, and has none of this heap's copies.
        let capture = (self.driver.resolve(stream)).and_then(|stream| self.driver.capture(stream));
        let capture = capture.ok().and_then(|capture| capture.id());
        capture.map_or_else(Vec::new, |capture| table.hazards.take(capture))
    }

    fn after_capture_fails(&self) {
        drop(self.reviewed_captures());
    }

    fn hold_for_collective(&self, address: usize) -> Keys<u64> {
        let mut table = self.table.lock();
        let found = (table.owned_at(address)).inspect(|&id| table.hold_for_collective(id));
        Keys::from_iter(found.map(|id| table.records[id].span.start as u64))
    }

    /// The CPU writes at once, so even the waiting stream's next user needs an event.
    fn end_collective(&self, key: u64, waiter: Option<StreamRef>) -> Result<()> {
        let waiter = waiter.map(|it| self.driver.resolve(it)).transpose()?;
        let mut table = self.table.lock();
        let waiter = waiter.zip(waiter.map(|it| self.driver.capture(it)).transpose()?);
        let id = table.block_at(key as usize).expect("a held block");
        let pending = table.end_collective(id, waiter);
        self.table.record(table, pending);
        Ok(())
    }
}
