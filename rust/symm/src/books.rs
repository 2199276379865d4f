//! An endpoint, as the registry sees it.

use pinhold_core::driver::{Capture, Driver, StreamRef};
use pinhold_core::parts::{Books, Figures, Home, Keys};
use pinhold_core::{Covers, Detail, Hazard, PoolId};
use rustc_hash::FxHashMap;
use slotmap::{Key, KeyData};

use crate::block_table::{Id, report};
use crate::heap::Heap;

impl Books for Heap {
    fn home(&self) -> &Home {
        &self.pool.home
    }

    fn figures(&self, detail: Detail) -> FxHashMap<PoolId, Figures> {
        FxHashMap::from_iter([(PoolId::DEFAULT, report(&self.table(), detail))])
    }

    fn reclaim_may_call(&self) -> Option<&dyn Driver> {
        Some(&*self.gpu.driver)
    }

    fn reclaim(&self) {
        self.peers().iter().for_each(|peer| peer.liveness.poll());
        Heap::reclaim(self);
    }

    fn settle(&self, _: PoolId) {}

    fn trim_pool(&self, _: PoolId) -> pinhold_core::Result<usize> {
        Ok(self.trim())
    }

    /// Holds until the free are torch's, for its pinned memory.
    fn record(
        &self,
        address: usize,
        stream: StreamRef,
        covers: Covers,
    ) -> pinhold_core::Result<bool> {
        Ok(matches!(covers, Covers::Queued | Covers::Captured)
            && self.record_at(address, stream)?)
    }

    /// Nothing tells which addresses a graph's kernels use, so it holds all that they could have.
    fn before_capture_ends(&self, stream: StreamRef) -> Vec<Hazard> {
        if let Ok(stream) = self.gpu.driver.resolve(stream)
            && let Ok(Capture::Active(_)) = self.gpu.driver.capture(stream)
        {
            let _ = self.hold(stream, |table| table.reachable_by_capture());
        }
        Vec::new()
    }

    fn after_capture_fails(&self) {}

    fn hold_for_collective(&self, address: usize) -> Keys {
        let ids = self.table().hold_for_collective(address);
        ids.iter().map(|id| id.data().as_ffi()).collect()
    }

    fn end_collective(&self, key: u64, after: Option<StreamRef>) -> pinhold_core::Result<()> {
        let id = Id::from(KeyData::from_ffi(key));
        if let Some(stream) = after {
            self.hold(self.gpu.driver.resolve(stream)?, |_| [id].into())?;
        }
        self.table().end_collective(id);
        Ok(())
    }
}
