//! What the registry and the budget ask of a [`Heap`], as they do of every allocator.

use pinhold_os::sync::lock;

use super::heap::Heap;
use super::pool::Layout;
use super::{needless_holds, release, report};
use crate::budget::{Effort, Reclaim};
use crate::driver::{Capture, Stream, StreamRef};
use crate::holds::{HoldTracker, Keys};
use crate::info::AllocatorInfo;
use crate::pools::{PoolTracker, Recording};
use crate::registry::Allocator;
use crate::report::{Detail, DeviceSnapshot, UsageByPool};
use crate::{Covers, Hazard, PoolId, Result};

impl Reclaim for Heap {
    fn release_idle(&self, effort: Effort) -> bool {
        match effort {
            Effort::NoWait => release::release_kept(&self.locks),
            Effort::MaySync => self.trim().is_ok_and(|released| released > 0),
        }
    }

    fn is_capturing(&self) -> bool {
        (self.locks.reviewed_captures().recordings.iter()).any(Recording::is_a_capture)
    }
}

impl Allocator for Heap {
    fn info(&self) -> &AllocatorInfo {
        &self.info
    }

    fn query_events(&self) {
        drop(self.locks.reviewed_captures());
        drop(self.locks.polled());
    }

    fn usage(&self, detail: Detail) -> UsageByPool {
        lock(&self.locks.captures).noted_in(report::usage(&mut self.table(), detail))
    }

    fn snapshot(&self) -> DeviceSnapshot {
        self.snapshot_of(&self.table(), None, true)
    }

    fn release_if_unused(&self, pool: PoolId) {
        self.table().release_if_unused(pool);
    }

    fn trim_pool(&self, pool: PoolId) -> Result<usize> {
        self.trim_where(|other| other == pool)
    }

    /// Only a captured collective names a device block here. The rest are the host's addresses.
    fn record(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
        let (mut table, driver) = (self.table(), self.locks.table.driver());
        if covers != Covers::Captured || table.pool_of(address) != Some(PoolId::DEFAULT) {
            return Ok(false);
        }
        let stream = driver.resolve(stream)?;
        if let Capture::Active(capture) = driver.capture(stream)? {
            table.hold_for_capture(address, stream, capture);
        }
        Ok(true)
    }

    fn before_capture_ends(&self, stream: StreamRef) -> Vec<Hazard> {
        if stream.can_capture() {
            let _ = needless_holds::find(&self.locks, stream);
        }
        lock(&self.locks.captures).watch_graphs_that_hold(&self.locks.table);
        Vec::new()
    }

    fn after_capture_fails(&self) {
        drop(self.locks.reviewed_captures());
    }

    /// A segment that its caller splits is no block.
    fn hold_for_collective(&self, address: usize) -> Keys<u64> {
        let mut table = self.table();
        let layout = (table.pool_of(address)).map(|pool| table.pools[pool].memory.layout);
        if layout.is_none_or(|layout| layout == Layout::FreshSegments) {
            return Keys::new();
        }
        table.hold_for_collective(address);
        [address as u64].into()
    }

    /// A block serves only its own stream, so a wait there is enough. After a wait on another it
    /// needs an event, since its own stream is not ordered behind the collective. After a captured
    /// wait, the graph holds a block of the default pool.
    fn end_collective(&self, key: u64, waiter: Option<StreamRef>) -> Result<()> {
        let (address, driver) = (key as usize, self.locks.table.driver());
        let waiter = waiter.map(|stream| driver.resolve(stream)).transpose()?;
        let mut table = self.table();
        let cache = &table.caches[table.blocks[&address].cache];
        let capture = match waiter {
            Some(stream) if cache.key.pool == PoolId::DEFAULT => driver.capture(stream)?,
            _ => Capture::None,
        };
        let is_its_own =
            |stream: Stream| stream == cache.stream && stream.handle() != Stream::PER_THREAD;
        let waiter = waiter.filter(|&stream| capture.id().is_some() || !is_its_own(stream));
        table.note_use(address);
        let pending = table.end_collective(address, waiter.map(|stream| (stream, capture)));
        self.locks.table.record(table, pending);
        Ok(())
    }
}
