//! A heap, as the registry sees it.

use rustc_hash::FxHashMap;

use super::heap::Heap;
use super::ledger::Segment;
use crate::driver::{Capture, StreamRef};
use crate::pools::registry::{Books, Keys};
use crate::pools::{Figures, Home};
use crate::{Covers, Detail, Hazard, PoolId, Result, lock};

impl Books for Heap {
    fn home(&self) -> &Home {
        &self.home
    }

    fn figures(&self, detail: Detail) -> FxHashMap<PoolId, Figures> {
        drop(self.reviewed_captures());
        let all = self.polled().figures(detail);
        lock(&self.captures).noted_in(all)
    }

    fn settle(&self, pool: PoolId) {
        self.ledger().settle(pool);
    }

    fn trim_pool(&self, pool: PoolId) -> Result<usize> {
        self.trim_where(|other| other == pool)
    }

    /// Only a captured collective names a device block here. The rest are the host's addresses.
    fn record(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
        let mut ledger = self.ledger();
        if covers != Covers::Captured || ledger.pool_of(address) != Some(PoolId::DEFAULT) {
            return Ok(false);
        }
        let stream = self.driver.resolve(stream)?;
        if let Capture::Active(capture) = self.driver.capture(stream)? {
            ledger.hold_for_capture(address, stream, capture);
        }
        Ok(true)
    }

    fn hold_for_collective(&self, address: usize) -> Keys {
        let is_held = self.ledger().hold_for_collective(address);
        Keys::from_iter(is_held.then_some(address as u64))
    }

    fn end_collective(&self, key: u64, after: Option<StreamRef>) -> Result<()> {
        let after = after
            .map(|stream| self.driver.resolve(stream))
            .transpose()?;
        let mut ledger = self.ledger();
        let marks = ledger.end_collective(key as usize, after)?;
        drop(self.mark(ledger, marks, |ledger| &mut ledger.holds));
        Ok(())
    }

    fn segments(&self) -> Vec<Segment> {
        self.segments(None)
    }

    fn before_capture_ends(&self, _: StreamRef) -> Vec<Hazard> {
        lock(&self.captures).watch_graphs_that_hold(self);
        Vec::new()
    }

    fn after_capture_fails(&self) {
        drop(self.reviewed_captures());
    }
}
