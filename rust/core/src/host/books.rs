//! A heap, as the registry sees it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::heap::Heap;
use crate::driver::{Capture, Driver, StreamRef};
use crate::pools::registry::{self, Books, Keys};
use crate::pools::{Figures, Home};
use crate::{Covers, Detail, Hazard, PoolId, Result, lock};

impl Heap {
    pub(super) fn enrol(self) -> Arc<Self> {
        let heap = Arc::new(self);
        registry::add_pool(&heap.settings.pool);
        registry::add_books(heap.home(), Arc::<Self>::downgrade(&heap));
        heap
    }
}

impl Books for Heap {
    fn home(&self) -> &Home {
        &self.settings.pool.home
    }

    fn figures(&self, detail: Detail) -> FxHashMap<PoolId, Figures> {
        drop(self.reviewed_captures());
        let all = self.polled_ledger().figures(detail);
        lock(&self.captures).noted_in(all)
    }

    fn reclaim_may_call(&self) -> Option<&dyn Driver> {
        self.report_caches();
        let ledger = self.ledger();
        (ledger.holds.has_parked() || ledger.has_leaving_sites()).then_some(&*self.driver)
    }

    fn reclaim(&self) {
        drop(self.settled_ledger());
    }

    fn settle(&self, pool: PoolId) {
        self.ledger().settle(pool);
    }

    fn trim_pool(&self, pool: PoolId) -> Result<usize> {
        self.trim_pool(pool)
    }

    fn record(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
        self.record(address, stream, covers)
    }

    fn hold_for_collective(&self, address: usize) -> Keys {
        let mut ledger = self.ledger();
        let found = ledger.owned_at(address);
        found.inspect(|&id| ledger.hold_for_collective(id));
        (found.iter().map(|&id| ledger.span(id).start as u64)).collect()
    }

    /// The CPU writes at once, so even the waiting stream's next user needs an event.
    fn end_collective(&self, key: u64, after: Option<StreamRef>) -> Result<()> {
        let driver = &*self.driver;
        let mut after = after.map(|stream| driver.resolve(stream)).transpose()?;
        let capture = after.map(|stream| driver.capture(stream)).transpose()?;
        let mut ledger = self.ledger();
        let id = ledger.held_at(key as usize);
        if let Some(Capture::Active(capture)) = capture
            && let Some(stream) = after.take()
        {
            ledger.hold_for_capture(driver, id, stream, capture);
        }
        let to_mark = ledger.end_collective(id, after);
        drop(ledger);
        self.mark(to_mark);
        Ok(())
    }

    fn after_capture_fails(&self) {
        drop(self.reviewed_captures());
    }

    fn before_capture_ends(&self, stream: StreamRef) -> Vec<Hazard> {
        lock(&self.captures).watch_graphs_that_hold(self);
        let mut ledger = self.ledger();
        if ledger.hazards.is_empty() {
            return Vec::new();
        }
        // A stream of another driver is an error here, and has none of this heap's copies.
        let capture = self.capture_of(stream).ok().flatten();
        capture.map_or_else(Vec::new, |capture| ledger.hazards.take(capture))
    }
}
