//! One device's locks, and the ways to take its block table.
//!
//! They are taken in this order: `shortage`, the budget's capture lock, `captures`, `table`. No wait
//! for the GPU, no event record and no hook runs under the last. A peer's capture lock is only tried.

use std::sync::Arc;

use pinhold_os::sync::{Mutex, MutexGuard, lock};

use super::block_table::BlockTable;
use super::pages;
use crate::budget::Budget;
use crate::driver::Stream;
use crate::error::Result;
use crate::holds::{HoldTracker, TableLock};
use crate::info::PoolInfo;
use crate::pools::Captures;
use crate::vmm::Gpu;

pub(super) type Table<'a> = MutexGuard<'a, BlockTable>;

pub(super) struct Locks {
    pub gpu: Gpu,
    /// The default pool, whose limit is the device's.
    pub default: Arc<PoolInfo>,
    /// Held by a request that is short, and waited for by all others meanwhile.
    pub shortage: Mutex<()>,
    pub budget: Budget,
    pub captures: Mutex<Captures>,
    pub table: TableLock<BlockTable>,
}

/// While one request has this, others that miss wait for it. Once that request is short, so do
/// those that would hit: they would take what it has waited for. torch keeps its lock for the same
/// reason.
pub(super) struct ShortageGuard<'a> {
    locks: &'a Locks,
    _guard: MutexGuard<'a, ()>,
}

impl Drop for ShortageGuard<'_> {
    fn drop(&mut self) {
        // After a panic the table is poisoned, and refuses every request anyway.
        if !std::thread::panicking() {
            self.locks.table.lock().is_short = false;
        }
    }
}

impl Locks {
    pub fn lock_shortage(&self) -> ShortageGuard<'_> {
        ShortageGuard {
            locks: self,
            _guard: lock(&self.shortage),
        }
    }

    /// The table, told of the holds that have ended. It only queries events, which cannot block.
    pub fn polled(&self) -> Table<'_> {
        let mut table = self.table.lock();
        table.poll_all();
        table
    }

    /// The table, with every hold ended that can be, and old addresses unmapped. It waits for no
    /// GPU work of its own accord.
    pub fn processed(&self) -> Table<'_> {
        let _relaxed = self.gpu.relaxed();
        let mut table = self.record_fence(self.table.record_deferred(self.table.lock()));
        table.poll_all();
        for old in table.fences.poll() {
            pages::unmap_old_address(&mut table, old);
        }
        table
    }

    /// Ends the stream holds that are over, as torch does before each allocation.
    #[inline(never)]
    pub fn process_events<'a>(&'a self, table: Table<'a>) -> Table<'a> {
        let mut table = self.table.record_deferred(table);
        let _ = table.poll_streams();
        table
    }

    pub fn record_fence<'a>(&'a self, mut table: Table<'a>) -> Table<'a> {
        let pending = table.fences.due_events();
        (self.table).record_in(table, pending, |table| &mut table.fences.all.events)
    }

    /// Records a fence that covers external streams, unless a capture is known. `stream` is the
    /// calling thread's. After a failure, a later miss tries again.
    #[cold]
    pub fn record_fence_for_context(&self, stream: Stream) {
        let Some(_no_capture) = self.budget.try_lock_captures() else {
            return;
        };
        if self.budget.is_capturing() || !self.table.lock().fences.open_for_context(stream) {
            return;
        }
        let Gpu { driver, device } = &self.gpu;
        let Ok(event) = driver.create_event(stream.context()) else {
            return;
        };
        match driver.record_context_event(*device, &event) {
            Ok(()) => (self.table.lock().fences.all).finish_for_context(stream, event),
            Err(_) => driver.destroy_event(event),
        }
    }

    /// The recordings, less those that are over.
    pub fn reviewed_captures(&self) -> MutexGuard<'_, Captures> {
        let mut captures = lock(&self.captures);
        captures.review(&self.table);
        captures
    }

    /// Waits for the device. The capture lock must be held, with no capture under way.
    pub fn device_sync(&self) -> Result<()> {
        self.table.lock().stats.syncs += 1;
        Ok(self.gpu.driver.device_sync(self.gpu.device)?)
    }
}
