//! The pinned host allocator, as its user has it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use pinhold_os::PerProcess;
use pinhold_os::sync::lock;

use super::allocation::Allocation;
use super::heap::Heap;
use super::idle_period::Timer;
use super::settings::Settings;
use super::{background, growth, in_place, lifetime, release, report, routing, slow_path, streams};
use crate::driver::{CaptureStatus, Driver, DriverResult, StreamRef};
use crate::history::{self, MemoryKind};
use crate::info::{AllocatorInfo, RoutingFlag};
use crate::pools::{Filter, Pool, PoolTracker};
use crate::{Covers, Detail, Error, Interrupt, PoolId, PoolReport, Result, Stats, registry};

type Connect = dyn Fn() -> DriverResult<Arc<dyn Driver>> + Send + Sync;

/// A caching allocator of pinned host memory, safe to share between threads.
///
/// Allocations may outlive it. In a forked child it starts again, empty.
pub struct HostAllocator {
    heap: PerProcess<Arc<Heap>>,
    info: Arc<AllocatorInfo>,
    settings: Arc<Settings>,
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
        let settings = Settings::new();
        registry::add_pool(&settings.pool);
        Self {
            info: settings.pool.allocator.clone(),
            heap: PerProcess::new(),
            settings: Arc::new(settings),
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
        if self.info.is_routing() || history::is_on(MemoryKind::Host) {
            return self.allocate_routed(heap, size, interrupt);
        }
        slow_path::allocate(heap, size, interrupt).map(Allocation::new)
    }

    #[inline(never)]
    fn allocate_routed(
        &self,
        heap: &Arc<Heap>,
        size: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<Allocation> {
        let (block, pool) = routing::allocate(heap, size, interrupt)?;
        history::note_allocated(&self.info, pool, block.address, size);
        Ok(Allocation::new(block))
    }

    /// An allocation that other processes can open by its [`Allocation::ipc_handle`]. Its bytes
    /// are held for as long as one of them, or a forked child, has it.
    pub fn allocate_shared(&self, size: usize, interrupt: Interrupt<'_>) -> Result<Allocation> {
        self.allocate_or_interrupt(size, interrupt)?.export()
    }

    /// Pins `size` bytes at `address` where they lie, and keeps `keep_alive` until they are unpinned.
    ///
    /// That is once the allocation is dropped and nothing holds it. It waits for running kernels,
    /// and is done by the drop or else by a thread of the allocator. Bytes that lie within an earlier
    /// registration share it.
    ///
    /// # Safety
    /// The bytes stay mapped, on the same pages, until `keep_alive` is dropped. That may be on any
    /// thread, and must not call the allocator. None is borrowed while GPU work uses it.
    #[allow(unsafe_code)]
    pub unsafe fn register(
        &self,
        address: usize,
        size: usize,
        keep_alive: impl Send + Sync + 'static,
        interrupt: Interrupt<'_>,
    ) -> Result<Allocation> {
        if size == 0 {
            return self.allocate_or_interrupt(0, interrupt);
        }
        let bytes = address..address.saturating_add(size).min(isize::MAX as usize);
        if bytes.len() < size {
            let why = format!("{size} bytes at {address:#x} are not in this process's memory");
            return Err(Error::CannotRegister(why));
        }
        let block = in_place::register(self.heap()?, bytes, Box::new(keep_alive), interrupt)?;
        Ok(Allocation::new(block))
    }

    /// Holds the live allocation that contains `address` for `stream`'s work, or for the graph
    /// that it is capturing. False, with no driver call, if there is no such allocation.
    ///
    /// As in torch, the call must come before the free. One that races with it may hold nothing.
    pub fn record_stream(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
        self.heap.get().map_or(Ok(false), |heap| {
            streams::record(heap, address, stream, covers)
        })
    }

    /// The address range of the live allocation that contains `address`, as rounded up.
    pub fn find(&self, address: usize) -> Option<std::ops::Range<usize>> {
        let table = self.heap.get()?.table.lock();
        let span = table.records[table.owned_at(address)?].span;
        Some(span.start..span.end())
    }

    /// The most that may be pinned.
    pub fn limit(&self) -> Option<usize> {
        self.settings.pool.limit_if_set()
    }

    /// Sets the limit and releases idle memory above it. Live allocations stay.
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        fits(self.settings.floor(), limit.unwrap_or(usize::MAX))?;
        self.settings.pool.set_limit(limit);
        let limit = self.settings.limit();
        match self.heap.get() {
            Some(heap) if heap.table.lock().reserved() > limit => {
                release::shrink_below(heap, limit).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// The idle ceiling.
    pub fn max_idle(&self) -> Option<usize> {
        Some(self.settings.max_idle()).filter(|&bytes| bytes < usize::MAX)
    }

    /// Has a thread give back the idle memory above `max_idle` and the floor, once it has gone
    /// unused for a while. What is pinned from now on goes back without holding up a launch.
    pub fn set_max_idle(&self, max_idle: Option<usize>) {
        let bytes = max_idle.unwrap_or(usize::MAX);
        self.settings.max_idle.store(bytes, Ordering::Relaxed);
        self.wake_background();
    }

    /// Ends one of the idle ceiling's periods, which no thread then does. For tests, first before
    /// there is a ceiling.
    #[doc(hidden)]
    pub fn end_period_by_hand(&self) {
        if let Ok(heap) = self.heap() {
            heap.table.lock().period.timer = Timer::ByHand;
            background::end_period(heap);
        }
    }

    fn wake_background(&self) {
        if let Some(heap) = self.heap.get() {
            background::wake(heap);
        }
    }

    /// The size below which [`trim`](Self::trim) does not go.
    pub fn floor(&self) -> usize {
        self.settings.floor()
    }

    /// Sets the floor with no driver call. The next growth pins up to it.
    pub fn set_floor(&self, floor: usize) -> Result<()> {
        fits(floor, self.settings.limit())?;
        self.settings.floor.store(floor, Ordering::Relaxed);
        self.wake_background();
        Ok(())
    }

    /// Sets the floor and pins up to it now. On failure the old floor stays.
    pub fn reserve(&self, floor: usize) -> Result<()> {
        let previous = self.floor();
        self.set_floor(floor)?;
        let filled = self.heap().and_then(|heap| growth::fill_floor(heap));
        if filled.is_err() {
            self.settings.floor.store(previous, Ordering::Relaxed);
        }
        self.wake_background();
        filled
    }

    /// Gives idle memory above the floor back to the OS, named pools' too, and returns how much.
    ///
    /// Where there is any, this waits for running kernels, because unpinning does.
    pub fn trim(&self) -> Result<usize> {
        lifetime::release_abandoned_heaps();
        self.heap.get().map_or(Ok(0), |heap| release::trim(heap))
    }

    /// A named pool, with no driver call. Its memory counts against this allocator's limit too.
    pub fn create_pool(&self, name: &str, limit: Option<usize>) -> Result<Pool> {
        Pool::create(&self.info, PoolId::unused(), name, limit)
    }

    /// Adds a use to the pool, which is made if need be, and routes to it what `filter` accepts.
    ///
    /// If it [announces a capture](Filter::announces_capture), the requests of every stream in that
    /// capture go to the pool, and the graph holds each block that it could touch. If the capture
    /// fails, `end_pool` and `release_pool` need not come.
    pub fn begin_pool(&self, id: PoolId, filter: Box<dyn Filter>) -> Result<()> {
        let heap = self.heap()?;
        lock(&heap.captures).begin(&heap.table, id, filter)
    }

    /// Stops routing to the pool. False if it was not recording.
    pub fn end_pool(&self, id: PoolId) -> bool {
        let heap = self.heap.get();
        heap.is_some_and(|heap| lock(&heap.captures).end(&heap.table, id))
    }

    /// Ends the use that a `begin_pool` added. False if there is none. With its last use and its
    /// last graph gone, a pool's memory goes back to the default pool.
    pub fn release_pool(&self, id: PoolId) -> bool {
        let heap = self.heap.get();
        heap.is_some_and(|heap| heap.table.lock().release_begin(id))
    }

    /// This allocator's part of [`pools`](crate::pools()).
    pub fn pools(&self, detail: Detail) -> Vec<PoolReport> {
        registry::reports(Some(&self.info), detail)
    }

    /// What its reports and its events call it.
    #[doc(hidden)]
    pub fn serial(&self) -> u64 {
        self.info.serial
    }

    /// Whether `stream` is capturing a graph. Connects to the driver.
    pub fn is_capturing(&self, stream: StreamRef) -> Result<bool> {
        if !stream.can_capture() {
            return Ok(false);
        }
        let driver = &self.heap()?.driver;
        Ok(driver.capture_status(driver.resolve(stream)?)? == CaptureStatus::Active)
    }

    /// From now on, finds the hazards that [`before_capture_ends`](crate::before_capture_ends)
    /// returns. `locate` is asked at each allocation, with no lock held, for the place to name.
    pub fn check_hazards(&self, locate: impl Fn() -> Option<String> + Send + Sync + 'static) {
        let routing = RoutingFlag::new(&self.info, RoutingFlag::OTHER);
        let _ = self.settings.locate.set((Box::new(locate), routing));
    }

    /// The stats of all pools together, less the holds whose work is done.
    pub fn stats(&self) -> Stats {
        self.with_stats(|_| {})
    }

    /// The backend and the stats with no driver call, once it has connected.
    #[doc(hidden)]
    pub fn stats_as_last_seen(&self) -> Option<(&'static str, Stats)> {
        let heap = self.heap.get()?;
        Some((
            heap.driver.name(),
            report::stats(&mut heap.table.lock(), |_| {}),
        ))
    }

    /// Sets each peak to the current value.
    pub fn reset_peaks(&self) {
        self.with_stats(Stats::reset_peaks);
    }

    /// Sets the running totals to zero.
    pub fn reset_totals(&self) {
        self.with_stats(Stats::reset_totals);
    }

    /// Panics unless the block table is consistent. For tests, while no other thread is inside.
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        if let Some(heap) = self.heap.get() {
            report::check(&heap.table.lock());
        }
    }

    fn with_stats(&self, reset: impl FnOnce(&mut Stats)) -> Stats {
        self.heap.get().map_or_else(Stats::default, |heap| {
            registry::process_events_briefly(heap.clone());
            report::stats(&mut heap.polled(), reset)
        })
    }

    #[inline]
    fn heap(&self) -> Result<&Arc<Heap>> {
        self.heap.get().map_or_else(|| self.start(), Ok)
    }

    #[cold]
    fn start(&self) -> Result<&Arc<Heap>> {
        let start = |driver| lifetime::start(Heap::new(driver, self.settings.clone()));
        (self.heap).get_or_try_init(|| Ok(start((self.connect)()?)))
    }
}

impl Drop for HostAllocator {
    fn drop(&mut self) {
        if let Some(heap) = self.heap.get() {
            // For good, since cached blocks would keep the heap alive.
            std::mem::forget(heap.suspend_caches());
            lifetime::release_abandoned_heaps();
        }
    }
}

fn fits(reserve: usize, limit: usize) -> Result<()> {
    if reserve > limit {
        return Err(Error::ReserveOverLimit { reserve, limit });
    }
    Ok(())
}
