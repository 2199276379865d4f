//! The process's list of allocators and pools, and the calls that concern every allocator.
//!
//! The list owns nothing, and only a pool's first allocation takes its lock.

use std::sync::{Arc, PoisonError, Weak};

use pinhold_os::PerProcess;
use pinhold_os::sync::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::driver::{Driver, StreamRef};
use crate::error::{Error, Result};
use crate::hazards::Hazard;
use crate::holds::Keys;
use crate::info::{AllocatorInfo, PoolInfo};
use crate::report::{Detail, DeviceSnapshot, PoolReport, UsageByPool};
use crate::types::{Covers, PoolId};
use crate::wait::Background;

/// An allocator that has started, whatever its kind of memory.
#[doc(hidden)]
pub trait Allocator: Send + Sync {
    fn info(&self) -> &AllocatorInfo;
    /// Asks the driver which holds and recordings have ended. It never waits for the GPU.
    fn query_events(&self) {}
    /// Of each pool that has memory or a graph. Like `snapshot`, it makes no driver call.
    fn usage(&self, detail: Detail) -> UsageByPool;
    /// Only device memory has segments.
    fn snapshot(&self) -> DeviceSnapshot {
        DeviceSnapshot::default()
    }
    /// The driver, if [`process_events`](Self::process_events) has anything to do.
    fn has_events_to_process(&self) -> Option<&dyn Driver> {
        None
    }
    /// Makes the driver calls that end holds and can block, such as recording events and unpinning.
    fn process_events(&self) {}

    /// Hears that the pool's last use has ended.
    fn release_if_unused(&self, _pool: PoolId) {}
    /// Takes a named pool's idle memory back, and returns how much.
    fn trim_pool(&self, _pool: PoolId) -> Result<usize> {
        Ok(0)
    }

    /// As [`record_anywhere`], for this allocator.
    fn record(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool>;
    fn before_capture_ends(&self, stream: StreamRef) -> Vec<Hazard>;
    fn after_capture_fails(&self) {}
    /// Starts a collective's holds on what `address` needs, and names them.
    fn hold_for_collective(&self, address: usize) -> Keys<u64>;
    /// Ends one. The collective is done, or `waiter` is ordered behind it. After an error it stays.
    fn end_collective(&self, key: u64, waiter: Option<StreamRef>) -> Result<()>;
}

/// Each key starts with an allocator's serial number.
#[derive(Default)]
struct Registry {
    pools: FxHashMap<(u64, PoolId), Weak<PoolInfo>>,
    /// The last open pool of each name.
    names: FxHashMap<(u64, String), Weak<PoolInfo>>,
    rows_after_pruning: usize,
    allocators: Vec<(u64, Weak<dyn Allocator>)>,
}

impl Registry {
    fn rows(&self) -> usize {
        self.pools.len() + self.names.len()
    }

    fn add(&mut self, pool: &Arc<PoolInfo>) {
        // Only once the list has doubled, so that adding takes constant time on average.
        if self.rows() > 2 * self.rows_after_pruning {
            self.pools.retain(|_, row| row.strong_count() > 0);
            self.names.retain(|_, row| row.strong_count() > 0);
            self.rows_after_pruning = self.rows();
        }
        let (serial, row) = (pool.allocator.serial, Arc::downgrade(pool));
        if !pool.is_closed() {
            self.names.insert((serial, pool.name.clone()), row.clone());
        }
        self.pools.insert((serial, pool.id), row);
    }
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();
    (REGISTRY.get_or_init(Mutex::default).lock()).unwrap_or_else(PoisonError::into_inner)
}

/// Lists a pool, once however often it is called. A forked child lists what it uses again.
pub(crate) fn add_pool(pool: &Arc<PoolInfo>) {
    registry().add(pool);
}

/// Lists a new pool, unless its allocator has an open one of that name.
pub(crate) fn add_named_pool(pool: &Arc<PoolInfo>) -> Result<()> {
    let mut registry = registry();
    let namesake = (registry.names).get(&(pool.allocator.serial, pool.name.clone()));
    if (namesake.and_then(Weak::upgrade)).is_some_and(|other| !other.is_closed()) {
        return Err(Error::PoolNameTaken(pool.name.clone()));
    }
    registry.add(pool);
    Ok(())
}

pub(crate) fn find_pool(allocator: &AllocatorInfo, id: PoolId) -> Option<Arc<PoolInfo>> {
    registry().pools.get(&(allocator.serial, id))?.upgrade()
}

/// Lists an allocator that has just started, and its default pool.
pub fn add_allocator(allocator: &Arc<impl Allocator + 'static>, default: &Arc<PoolInfo>) {
    let (mut registry, row) = (registry(), Arc::downgrade(allocator));
    registry.add(default);
    (registry.allocators).retain(|(_, other)| other.strong_count() > 0);
    registry.allocators.push((default.allocator.serial, row));
}

/// One allocator, or all. The last reference to one unpins its memory, so each is taken only at its
/// turn, with the registry's lock let go.
pub(crate) fn allocators(only: Option<&AllocatorInfo>) -> impl Iterator<Item = Arc<dyn Allocator>> {
    let mut rows = registry().allocators.clone();
    rows.retain(|(serial, _)| only.is_none_or(|only| only.serial == *serial));
    rows.into_iter().filter_map(|(_, row)| row.upgrade())
}

/// Ends a handle's or a scope's use of a pool. Takes the allocator's lock if it was the last.
pub(crate) fn end_use(pool: &PoolInfo) {
    if pool.remove_use() {
        allocators(Some(&pool.allocator)).for_each(|each| each.release_if_unused(pool.id));
    }
}

/// To be called before stats are read, so that they leave out the holds whose work is done. That
/// can block on the GPU, and reading stats must not, so another thread does it.
pub fn process_events_briefly(allocator: Arc<dyn Allocator>) {
    static THREAD: Background = Background::new("pinhold-events");
    match allocator.has_events_to_process().map(Driver::can_block) {
        Some(true) => THREAD.run_briefly(move || allocator.process_events()),
        Some(false) => allocator.process_events(),
        None => {}
    }
}

pub(crate) fn usage_of(allocator: Arc<dyn Allocator>, detail: Detail) -> UsageByPool {
    process_events_briefly(allocator.clone());
    allocator.query_events();
    allocator.usage(detail)
}

/// Every pool of every allocator in this process, each allocator's default pool first.
pub fn pools(detail: Detail) -> Vec<PoolReport> {
    reports(None, detail)
}

/// The same with no driver call, so some holds may have ended. While a thread is stuck in the driver,
/// even a query of an event can block.
pub fn pools_as_last_seen(detail: Detail) -> Vec<PoolReport> {
    gather_reports(None, |each| each.usage(detail))
}

/// That of each allocator, by its serial number.
pub fn device_snapshots() -> Vec<(u64, DeviceSnapshot)> {
    (allocators(None).map(|each| (each.info().serial, each.snapshot()))).collect()
}

/// The pools of one allocator, or of all.
pub(crate) fn reports(only: Option<&AllocatorInfo>, detail: Detail) -> Vec<PoolReport> {
    gather_reports(only, |each| usage_of(each, detail))
}

fn gather_reports(
    only: Option<&AllocatorInfo>,
    usage: impl Fn(Arc<dyn Allocator>) -> UsageByPool,
) -> Vec<PoolReport> {
    // First, because it may end some pools.
    let mut usage: FxHashMap<_, _> = allocators(only)
        .map(|each| (each.info().serial, usage(each)))
        .collect();
    let mut pools = Vec::from_iter(registry().pools.values().filter_map(Weak::upgrade));
    pools.retain(|pool| only.is_none_or(|only| only.serial == pool.allocator.serial));
    pools.sort_by_key(|pool| (pool.allocator.serial, pool.id.1, pool.id.0));
    let report = |pool: Arc<PoolInfo>| {
        let usage = usage.get_mut(&pool.allocator.serial);
        let usage = usage.and_then(|usage| usage.remove(&pool.id));
        (usage.is_some() || pool.use_count() > 0)
            .then(|| PoolReport::new(&pool, usage.unwrap_or_default()))
    };
    pools.into_iter().filter_map(report).collect()
}

/// [`record_stream`](crate::HostAllocator::record_stream) in whichever allocator of this process
/// owns `address`. False if none does.
pub fn record_anywhere(address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
    for allocator in allocators(None) {
        if allocator.record(address, stream, covers)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// To be called just before `stream`'s capture is ended, on the thread that ends it. Returns the
/// capture's hazards, in the allocators that [look for them](crate::HostAllocator::check_hazards).
///
/// It also lets an announced capture that never called its allocator be watched like any other.
///
/// It takes each allocator's locks in turn. A thread that records or frees a block holds one from
/// the time that it finds the capture active, so it has finished by the time that this returns.
pub fn before_capture_ends(stream: StreamRef) -> Vec<Hazard> {
    (allocators(None).flat_map(|each| each.before_capture_ends(stream))).collect()
}

/// To be called on the thread whose capture has failed. Otherwise the failure is noticed later.
pub fn after_capture_fails() {
    allocators(None).for_each(|each| each.after_capture_fails());
}
