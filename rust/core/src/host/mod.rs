//! The pinned host allocator.
//!
//! An allocation tries the thread's [`cache`], then the [`ledger`] under the [`heap`]'s one lock,
//! and then [`grow`]s the [`windows`] by a [`plan`]. Where that fails it climbs the [`ladder`].
//! [`release`] gives memory back.

mod allocation;
mod batch;
mod cache;
mod grow;
mod heap;
mod ladder;
mod ledger;
mod plan;
mod release;
mod tag;
mod wait;
mod windows;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use pinhold_os::PerProcess;

pub use self::allocation::Allocation;
pub use self::heap::Covers;
use self::heap::Heap;
pub use self::wait::Interrupt;
use crate::driver::{Driver, DriverResult, StreamRef};
use crate::{Error, Result, Stats};

/// Settings that exist before the heap does, and that a forked child keeps.
struct Bounds {
    limit: AtomicUsize,
    floor: AtomicUsize,
}

impl Bounds {
    fn limit(&self) -> usize {
        self.limit.load(Ordering::Relaxed)
    }

    fn limit_if_set(&self) -> Option<usize> {
        Some(self.limit()).filter(|&limit| limit != usize::MAX)
    }

    fn floor(&self) -> usize {
        self.floor.load(Ordering::Relaxed)
    }
}

type Connect = dyn Fn() -> DriverResult<Arc<dyn Driver>> + Send + Sync;

/// A caching allocator of pinned host memory, safe to share between threads.
///
/// Allocations may outlive it. In a forked child it starts again, empty.
pub struct HostAllocator {
    heap: PerProcess<Arc<Heap>>,
    bounds: Arc<Bounds>,
    connect: Box<Connect>,
}

impl HostAllocator {
    /// An allocator on `driver`, with no limit.
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self::lazy(move || Ok(driver.clone()))
    }

    /// An allocator that calls `connect` for its driver when a process first needs one.
    pub fn lazy(
        connect: impl Fn() -> DriverResult<Arc<dyn Driver>> + Send + Sync + 'static,
    ) -> Self {
        let bounds = Bounds {
            limit: usize::MAX.into(),
            floor: 0.into(),
        };
        Self {
            heap: PerProcess::new(),
            bounds: Arc::new(bounds),
            connect: Box::new(connect),
        }
    }

    /// The driver's name. Connects to it.
    pub fn backend(&self) -> Result<&'static str> {
        Ok(self.heap()?.driver.name())
    }

    /// The driver's name, if this process has connected to it.
    pub fn connected_backend(&self) -> Option<&'static str> {
        self.heap.get().map(|heap| heap.driver.name())
    }

    /// `size` bytes with arbitrary contents: 256-byte aligned, and page aligned from 4 KiB up.
    ///
    /// It waits for the GPU only when it would otherwise run out of memory.
    #[inline]
    pub fn allocate(&self, size: usize) -> Result<Allocation> {
        self.allocate_or_interrupt(size, &mut || false)
    }

    /// [`allocate`](Self::allocate), with a way to end its wait.
    #[inline(always)]
    pub fn allocate_or_interrupt(
        &self,
        size: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<Allocation> {
        let heap = self.heap()?;
        match cache::pop(heap, size) {
            Some(block) => Ok(Allocation::new(block)),
            None => heap.allocate(size, interrupt).map(Allocation::new),
        }
    }

    /// Holds the live allocation that contains `address` for `stream`'s work, or for the graph
    /// that it is capturing. False, with no driver call, if there is no such allocation.
    pub fn record_stream(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
        self.heap
            .get()
            .map_or(Ok(false), |heap| heap.record(address, stream, covers))
    }

    /// The address range of the live allocation that contains `address`, as rounded up.
    pub fn find(&self, address: usize) -> Option<std::ops::Range<usize>> {
        let ledger = self.heap.get()?.ledger();
        let span = ledger.span(ledger.owned_at(address)?);
        Some(span.start..span.end())
    }

    /// The most that may be pinned.
    pub fn limit(&self) -> Option<usize> {
        self.bounds.limit_if_set()
    }

    /// Sets the limit and releases idle memory above it. Live allocations stay.
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        let limit = limit.unwrap_or(usize::MAX);
        fits(self.bounds.floor(), limit)?;
        self.bounds.limit.store(limit, Ordering::Relaxed);
        match self.heap.get() {
            Some(heap) if heap.ledger().reserved() > limit => heap.shrink_below(limit).map(drop),
            _ => Ok(()),
        }
    }

    /// The size below which [`trim`](Self::trim) does not go.
    pub fn floor(&self) -> usize {
        self.bounds.floor()
    }

    /// Sets the floor with no driver call. The next growth pins up to it.
    pub fn set_floor(&self, floor: usize) -> Result<()> {
        fits(floor, self.bounds.limit())?;
        self.bounds.floor.store(floor, Ordering::Relaxed);
        Ok(())
    }

    /// Sets the floor and pins up to it now. On failure the old floor stays.
    pub fn reserve(&self, floor: usize) -> Result<()> {
        let previous = self.floor();
        self.set_floor(floor)?;
        let filled = self.heap().and_then(|heap| heap.fill_floor());
        if filled.is_err() {
            self.bounds.floor.store(previous, Ordering::Relaxed);
        }
        filled
    }

    /// Gives idle memory above the floor back to the OS, and returns how much.
    ///
    /// Where there is any, this waits for running kernels, because unpinning does.
    pub fn trim(&self) -> Result<usize> {
        release::sweep_orphans();
        self.heap
            .get()
            .map_or(Ok(0), |heap| heap.trim(self.floor()))
    }

    /// The figures now, with finished work reclaimed first.
    pub fn stats(&self) -> Stats {
        self.with_stats(|_| {})
    }

    /// Sets each peak to the current value.
    pub fn reset_peaks(&self) {
        self.with_stats(Stats::reset_peaks);
    }

    /// Sets the running totals to zero.
    pub fn reset_totals(&self) {
        self.with_stats(Stats::reset_totals);
    }

    /// Panics unless the books agree with each other. For tests, while no other thread is inside.
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        if let Some(heap) = self.heap.get() {
            heap.ledger().check();
        }
    }

    fn with_stats(&self, change: impl FnOnce(&mut Stats)) -> Stats {
        self.heap
            .get()
            .map(|heap| heap.stats(change))
            .unwrap_or_default()
    }

    #[inline]
    fn heap(&self) -> Result<&Arc<Heap>> {
        self.heap.get().map_or_else(|| self.start(), Ok)
    }

    #[cold]
    fn start(&self) -> Result<&Arc<Heap>> {
        self.heap
            .get_or_try_init(|| Ok(Arc::new(Heap::new((self.connect)()?, self.bounds.clone()))))
    }
}

impl Drop for HostAllocator {
    fn drop(&mut self) {
        if let Some(heap) = self.heap.get() {
            // For good, since cached blocks would keep the heap alive.
            std::mem::forget(heap.suspend_caches());
            release::sweep_orphans();
        }
    }
}

fn fits(reserve: usize, limit: usize) -> Result<()> {
    if reserve > limit {
        return Err(Error::ReserveOverLimit { reserve, limit });
    }
    Ok(())
}
