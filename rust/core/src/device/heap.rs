//! One device's allocator: its fast path, and the calls that its client makes.

use std::sync::{Arc, Once, Weak};

use pinhold_os::sync::{Mutex, lock};

use super::block_table::{BlockTable, Origin};
use super::cache::{Backing, rounded};
use super::checkpoint::{Checkpoint, Restored};
use super::client::{Client, ClientStream, SegmentHooks};
use super::export::Export;
use super::locks::{Locks, Table};
use super::pages::Release;
use super::pool::{DevicePool, Layout, LegacyPools, Registration};
use super::slow_path::{self, Served};
use super::stats::DeviceStats;
use super::{barrier, growth, pages, release, report, routing};
use crate::budget::Budget;
use crate::device_ipc::Exporter;
use crate::driver::{CaptureStatus, CurrentContext, DriverError, Memory};
use crate::history::{self, Action, MemoryKind, Place};
use crate::holds::{HoldTracker, TableLock};
use crate::info::{AllocatorInfo, PoolInfo};
use crate::pools::{Captures, Filter, Pool, PoolTracker};
use crate::registry;
use crate::report::{Detail, DeviceSnapshot, PoolReport, SegmentInfo};
use crate::vmm::Gpu;
use crate::{Bytes, Gauge, PoolId, Result, Role};

/// Without NVSwitch, a GPU has no more peers than this. Each grant takes one of them.
const MOST_PEERS: usize = 8;

/// The memory of one device.
pub struct Heap {
    pub(super) locks: Locks,
    pub(super) info: Arc<AllocatorInfo>,
    offered_to_peers: Once,
}

impl Heap {
    pub(super) fn new(gpu: Gpu, client: Option<Arc<dyn Client>>) -> Arc<Self> {
        let default = PoolInfo::for_new_allocator("device", Some(gpu.device));
        let mut table = BlockTable::new(&gpu, client);
        table.open_pool(&default);
        let heap = Arc::new_cyclic(|heap: &Weak<Self>| Self {
            info: default.allocator.clone(),
            offered_to_peers: Once::new(),
            locks: Locks {
                shortage: Mutex::default(),
                budget: Budget::join(&*gpu.driver, gpu.device, heap.clone()),
                captures: Mutex::new(Captures::new(&default.allocator)),
                table: TableLock::new(table),
                default,
                gpu,
            },
        });
        registry::add_allocator(&heap, &heap.locks.default);
        heap
    }

    /// The device's ordinal.
    pub fn ordinal(&self) -> u32 {
        self.locks.gpu.device
    }

    /// The address of `size` bytes with arbitrary contents, aligned to 512, for work `on` a stream.
    ///
    /// It waits for the GPU only when it would otherwise run out of memory.
    #[inline]
    pub fn allocate(&self, size: usize, on: ClientStream) -> Result<usize> {
        if self.info.is_routing() {
            return self.allocate_routed(size, on);
        }
        self.allocate_in(PoolId::DEFAULT, size, on)
    }

    #[inline(never)]
    fn allocate_routed(&self, size: usize, on: ClientStream) -> Result<usize> {
        routing::route(&self.locks, on, |pool| self.serve(pool, size, &on))
    }

    /// [`allocate`](Self::allocate), from a given pool.
    #[inline(always)]
    pub fn allocate_in(&self, pool: PoolId, size: usize, on: ClientStream) -> Result<usize> {
        let served = self.serve(pool, size, &on)?;
        routing::note_capture(&self.locks, served, on, false);
        Ok(served.0)
    }

    #[inline(always)]
    fn serve(&self, pool: PoolId, size: usize, on: &ClientStream) -> Result<Served> {
        let mut table = self.table();
        if !table.holders.streams.is_empty() {
            table = self.locks.process_events(table);
        }
        let capacity = table.capacity(pool, size);
        if !table.is_short
            && let Some(cache) = table.find_cache(pool, size, *on)
            && let Some(address) = table.take(cache, size, capacity)
        {
            return Ok((address, table.caches[cache].stream));
        }
        drop(table);
        slow_path::serve(&self.locks, pool, size, *on)
    }

    /// [`allocate`](Self::allocate) at an address that is free, in the pool, stream and size class
    /// that the request would be served from.
    pub fn allocate_at(&self, address: usize, size: usize, on: ClientStream) -> Result<()> {
        let take = |pool| {
            let mut table = self.locks.processed();
            table.check_awake(pool)?;
            let mut caches = table.caches_for(pool, size, on).into_iter();
            let cache = caches.find(|&cache| table.take_at(cache, address, size).is_some());
            let cache = cache.ok_or_else(|| not_free(address, size))?;
            Ok((address, table.caches[cache].stream))
        };
        routing::route(&self.locks, on, take).map(drop)
    }

    /// Ends the owner's hold. False if no live block starts at `address`.
    #[inline]
    pub fn free(&self, address: usize) -> bool {
        if self.info.has_recordings() {
            routing::hold_if_capturing(&self.locks, address);
        }
        let mut table = self.table();
        let Some(pending) = table.free(address) else {
            return false;
        };
        if !pending.is_empty() {
            self.locks.table.record(table, pending);
        }
        true
    }

    /// Holds a live block for what a stream has been given by the time of the free, or for the graph
    /// that it is capturing. False if no live block starts at `address`.
    pub fn record_stream(&self, address: usize, on: ClientStream) -> Result<bool> {
        let recorded = self.table().record_stream(address, on)?;
        if let Some((stream, CaptureStatus::Active)) = recorded {
            routing::hold_recorded_in_capture(&self.locks, address, stream)?;
        }
        Ok(recorded.is_some())
    }

    /// Lets other processes open a live block, which gets a peer hold. `None` if no live block starts at
    /// `address`. A segment that came from the `supplier` is sent as this heap's own are.
    pub fn export<'a>(
        &self,
        address: usize,
        supplier: Option<&Self>,
        exporter: impl FnOnce() -> Result<&'a Exporter>,
    ) -> Result<Option<Export>> {
        let known = |table: &Table| Some(table.exports.owned.get(&address)?.handle.clone());
        let table = self.table();
        if let Some(handle) = known(&table) {
            return Ok(Some(Export::Handle(handle)));
        }
        let (Some(block), Some((size, backing))) = (table.owned(address), table.backing(address))
        else {
            return Ok(None);
        };
        let key = table.caches[block.cache].key;
        let check_awake = |table: &Table| table.check_awake(key.pool);
        if !key.is_legacy {
            check_awake(&table)?;
        }
        drop(table);
        let supplied = |segment| {
            let found = supplier.and_then(|heap| heap.table().backing(segment)?.1.ok());
            let Backing { pages, offset } = found.ok_or(segment)?;
            let offset = offset + (address - segment);
            Ok(Backing { pages, offset })
        };
        let backing = match backing.or_else(supplied) {
            Ok(backing) => backing,
            Err(segment) => return Ok(Some(Export::InSegment(segment))),
        };
        let (exporter, mut table) = (exporter()?, self.table());
        // Another thread may have sent it meanwhile.
        if known(&table).is_none() && table.owned(address).is_some() {
            check_awake(&table)?;
            // A wake may have moved its pages from the host meanwhile.
            let own = table.backing(address).and_then(|(_, own)| own.ok());
            let Backing { pages, offset } = own.unwrap_or(backing);
            let sent = exporter.add(self.ordinal(), &pages, offset, size)?;
            table.update(address, |holds| holds.peers += 1);
            table.exports.owned.insert(address, sent);
        }
        Ok(known(&table).map(Export::Handle))
    }

    /// Says which pools get their new blocks from [`Client::legacy_hooks`], in torch's segments.
    pub fn set_legacy(&self, pools: LegacyPools) {
        self.table().legacy = pools;
    }

    /// Makes fences wait for a stream of this device, though it has no block, and for the calling
    /// thread's context. If a shortage has left a barrier on the other streams, it waits for that.
    pub fn include_stream(&self, stream: ClientStream) -> Result<()> {
        self.table().fences.include(stream)?;
        barrier::wait_for_last(&self.locks)
    }

    /// Does what a miss does first: records the events that are due, and unmaps old addresses.
    pub fn process_events(&self) {
        drop(self.locks.processed());
    }

    /// Releases the idle pages of the default pool and of the pools that are over, and returns how
    /// many bytes. Where there are any, it waits for the device. In a capture it does nothing.
    pub fn trim(&self) -> Result<usize> {
        release::trim(&self.locks, || ())
    }

    /// [`trim`](Self::trim) just before a capture to `pool`, which may leave the default pool as it is.
    pub fn trim_for_capture(&self, pool: PoolId) -> Result<usize> {
        release::trim_for_capture(&self.locks, pool)
    }

    /// [`trim`](Self::trim), for the `wanted` pools alone.
    pub fn trim_where(&self, wanted: impl Fn(PoolId) -> bool) -> Result<usize> {
        release::release(&self.locks, Release::Pools(&wanted), || ())
    }

    /// As [`HostAllocator::begin_pool`](crate::HostAllocator::begin_pool), except that a graph holds
    /// the pool's pages, and its blocks are reused in stream order.
    pub fn begin_pool(&self, id: PoolId, filter: Box<dyn Filter>) -> Result<()> {
        let _no_release =
            (filter.announces_capture()).then(|| self.locks.budget.exclude_releases());
        lock(&self.locks.captures).begin(&self.locks.table, id, filter)?;
        let _relaxed = self.locks.gpu.relaxed();
        drop(self.locks.record_fence(self.table()));
        Ok(())
    }

    /// Stops routing to the pool. False if it was not recording.
    pub fn end_pool(&self, id: PoolId) -> bool {
        let ended = lock(&self.locks.captures).end(&self.locks.table, id);
        // Holds that waited for the capture get their events while their streams surely live.
        self.process_events();
        ended
    }

    /// Ends the use that a `begin_pool` or an `open_pool` added. False if there is none.
    pub fn release_pool(&self, id: PoolId) -> bool {
        self.table().release_begin(id)
    }

    /// Adds a use to a pool that requests are routed to, as torch's `MemPool` does. It has segments. Unless
    /// the hooks supply those, it turns to pages if it grows after much has been freed in it.
    pub fn open_pool(&self, id: PoolId, hooks: Arc<dyn SegmentHooks>) {
        let pool = PoolInfo::new(&self.info, id, Role::Named, format!("MemPool {id}"));
        let memory = || DevicePool::new(Layout::Segments, Some(hooks));
        self.table().pools.open(&pool, memory).add_begin();
    }

    /// A named pool that gives each request to [`allocate_in`](Self::allocate_in) a segment of its
    /// own. A trim releases those that are freed.
    pub fn create_pool(&self, id: PoolId, name: &str, limit: Option<usize>) -> Result<Pool> {
        let pool = Pool::create(&self.info, id, name, limit)?;
        let memory = || DevicePool::new(Layout::FreshSegments, None);
        self.table().pools.open(pool.info(), memory);
        Ok(pool)
    }

    /// The pool's uses: 0 if there is no such pool.
    pub fn use_count(&self, id: PoolId) -> usize {
        (self.table().pools.get(id)).map_or(0, |pool| pool.info.use_count())
    }

    /// Says whether the pool's free ranges serve the default pool as a last resort.
    pub fn set_use_on_oom(&self, id: PoolId, use_on_oom: bool) {
        if let Some(pool) = self.table().pools.get(id) {
            pool.memory.use_on_oom = use_on_oom;
        }
    }

    /// Says whether a block that is freed in a capture, and that was recorded on another of its
    /// streams, is reused once its own stream has waited for that one.
    pub fn set_reuse_in_capture(&self, is_on: bool) {
        self.table().capture_order = is_on.then(Default::default);
    }

    /// Makes a pool from [`open_pool`](Self::open_pool), which is still empty, give each block a
    /// whole segment.
    pub fn set_no_split(&self, id: PoolId) {
        if let Some(pool) = self.table().pools.get(id)
            && (pool.memory.layout, pool.reserved.current) == (Layout::Segments, 0)
        {
            pool.memory.layout = Layout::WholeSegments;
        }
    }

    /// Keeps one pool, or all that exist, from turning to pages, because its segments will be registered.
    /// False the first time that it names one which has turned already.
    pub fn keep_segments(&self, id: Option<PoolId>) -> bool {
        let mut table = self.table();
        let Some(id) = id else {
            (table.pools.iter_mut()).for_each(|pool| pool.memory.may_page = false);
            return true;
        };
        let Some(pool) = table.pools.get(id).map(|pool| &mut pool.memory) else {
            return true;
        };
        pool.may_page = false;
        !pool.has_turned() || std::mem::replace(&mut pool.has_warned, true)
    }

    /// Says whether a communicator has asked for the segments of this pool by its id, and still has them.
    pub fn set_listed_for_nccl(&self, id: PoolId, is_listed: bool) {
        (self.table().pools.get(id).into_iter())
            .for_each(|it| it.memory.is_listed_for_nccl = is_listed);
    }

    /// Gives pages for good to a graph's pool, or to one from [`open_pool`](Self::open_pool) that is still
    /// empty.
    pub fn use_pages(&self, id: PoolId) {
        if let Some(pool) = self.table().pools.get(id)
            && (pool.memory.layout == Layout::Pages
                || pool.memory.policy.is_some() && pool.memory.caches.is_empty())
        {
            (pool.memory.layout, pool.memory.keeps_pages) = (Layout::Pages, true);
        }
    }

    /// Starts a registration's hold on the pool.
    pub fn register(&self, id: PoolId, how: Registration) {
        if let Some(pool) = self.table().pools.get(id) {
            pool.registrations += 1;
            pool.memory.may_page = false;
            pool.memory.symmetric_registrations += usize::from(how == Registration::Symmetric);
        }
    }

    /// Ends a hold that [`register`](Self::register) started.
    pub fn deregister(&self, id: PoolId, how: Registration) {
        let mut table = self.table();
        if let Some(pool) = table.pools.get(id).filter(|pool| pool.registrations > 0) {
            pool.registrations -= 1;
            let symmetric = &mut pool.memory.symmetric_registrations;
            *symmetric = symmetric.saturating_sub(usize::from(how == Registration::Symmetric));
            table.release_if_unused(id);
        }
    }

    /// The pool's owned blocks now.
    pub fn checkpoint(&self, id: PoolId) -> Checkpoint {
        let mut table = self.table();
        if let Some(pool) = table.pools.get(id) {
            pool.memory.has_checkpoint = true;
        }
        Checkpoint::new(&table, id)
    }

    /// Frees the pool's owned blocks, and makes the checkpoint's owned. If other streams use some of
    /// the pool, it waits for them. After an error nothing has changed.
    pub fn restore(&self, checkpoint: &Checkpoint) -> Result<Restored> {
        checkpoint.restore(&self.locks)
    }

    /// Lets another device read and write all of this one's blocks, now and later.
    pub fn grant_peer(&self, peer: u32) -> Result<()> {
        let _relaxed = self.locks.gpu.relaxed();
        if pages::grant_peer(&mut self.table(), peer)? {
            barrier::wait_for_last(&self.locks)?;
        }
        Ok(())
    }

    /// Offers each later page to every device that can be a peer. Where they may be too many, only
    /// the peers of `torch_heap` get it, if there is such a heap to say which ones torch has enabled.
    pub fn offer_to_peers<'a>(&self, torch_heap: impl FnOnce() -> Option<&'a Self>) {
        self.offered_to_peers.call_once(|| {
            let mut peers = self.locks.gpu.driver.peers(self.ordinal());
            if peers.len() > MOST_PEERS {
                let enabled = torch_heap().map(|heap| heap.table().peers.required.clone());
                let granted = match enabled {
                    Some(_) => "those that torch has copied to or from",
                    None => "the first, until the driver refuses",
                };
                pinhold_os::warn(format_args!(
                    "{} GPUs can be peers of GPU {}, which without NVSwitch can have \
                     {MOST_PEERS}. A pool's pages are granted to {granted}. To use them from \
                     another, hide some GPUs with CUDA_VISIBLE_DEVICES",
                    peers.len(),
                    self.ordinal()
                ));
                peers = enabled.unwrap_or(peers);
            }
            self.table().peers.optional = peers;
        });
    }

    /// Makes the client hear of each block and page from now on.
    pub fn start_tracing(&self) {
        self.table().tracer.is_tracing = true;
    }

    /// Whether the calling thread has a context, of whatever device.
    pub fn thread_has_context(&self) -> bool {
        self.locks.gpu.driver.current_context(self.ordinal()) != CurrentContext::None
    }

    /// The device's memory, as the driver sees it.
    pub fn memory(&self) -> Result<Memory> {
        let _relaxed = self.locks.gpu.relaxed();
        Ok(self.locks.gpu.driver.memory(self.ordinal())?)
    }

    /// The share of the device that all pools together may have.
    pub fn fraction(&self) -> Result<f64> {
        let share = |limit| Ok(limit as f64 / self.total_memory()?);
        self.locks.default.limit_if_set().map_or(Ok(1.0), share)
    }

    /// Sets that share. What is above it stays until a request is short. It makes no context.
    pub fn set_fraction(&self, fraction: f64) -> Result<()> {
        let limit = (fraction * self.total_memory()?) as usize;
        (self.locks.default).set_limit((fraction < 1.0).then_some(limit));
        Ok(())
    }

    fn total_memory(&self) -> Result<f64> {
        Ok(self.locks.gpu.driver.total_memory(self.ordinal())? as f64)
    }

    /// The most that a request to the default pool could get. With spill on it is what one is sure to get
    /// of the device, since a caller that asks would rather fall back than have host pages.
    ///
    /// torch asks this, as `cacheInfo`, to bound cuDNN's workspace. Refusing to spill the next
    /// request would be simpler, but when cuDNN needs no workspace that request is an ordinary one.
    pub fn headroom(&self) -> Result<usize> {
        let (free, _relaxed) = (self.memory()?.free, self.locks.gpu.relaxed());
        let mut table = self.table();
        if table.spill_size() + table.spill.reserved > 0 && !table.is_legacy(PoolId::DEFAULT) {
            let excess = table.reserved().saturating_sub(self.locks.default.limit());
            let idle = report::idle_page_bytes(&mut table, PoolId::DEFAULT).saturating_sub(excess);
            return Ok(growth::room_to_spare(&mut table)? + idle);
        }
        let all = table.stats.all;
        let most = (free + all.reserved_bytes.current as usize).min(self.locks.default.limit());
        let awake = (all.active_bytes.current - table.sleeping.current).max(0);
        Ok(most.saturating_sub(awake as usize))
    }

    /// The stats now, less the holds whose work is done. It never blocks on the GPU.
    pub fn stats(&self) -> DeviceStats {
        *report::fresh_stats(&mut self.locks.polled())
    }

    /// The reserved bytes of all pools. This is much cheaper than [`stats`](Self::stats).
    pub fn reserved(&self) -> usize {
        self.table().reserved()
    }

    /// The bytes of all pools that have no pages until a wake.
    pub fn sleeping(&self) -> usize {
        self.table().sleeping.current as usize
    }

    /// The bytes of blocks that are in host pages, and those of all host pages. This is much cheaper than
    /// [`stats`](Self::stats).
    pub fn spilled(&self) -> (Gauge, usize) {
        let mut table = self.table();
        table.count_spilled();
        (table.stats.spilled_bytes, table.spill.reserved)
    }

    /// The size of a live block, and the device's allocated and reserved bytes.
    pub fn usage(&self, address: usize) -> Option<[usize; 3]> {
        let table = self.table();
        let allocated = table.stats.all.allocated_bytes.current as usize;
        let size = rounded(table.owned(address)?.size);
        Some([size, allocated, table.reserved()])
    }

    /// Where a live block came from.
    pub fn origin(&self, address: usize) -> Option<Origin> {
        self.table().origin(address)
    }

    /// The reserved bytes of each pool but the default one: all, small and large. A pool's row
    /// outlasts it.
    pub fn reserved_by_pool(&self) -> Vec<(PoolId, [Gauge; 3])> {
        self.table().reserved_by_pool.rows()
    }

    /// Sets each peak to the current value.
    pub fn reset_peaks(&self) {
        let mut table = self.table();
        report::fresh_stats(&mut table).reset_peaks();
        table.reserved_by_pool.reset(Gauge::reset_peak);
    }

    /// Sets the running totals to zero.
    pub fn reset_totals(&self) {
        let mut table = self.table();
        report::fresh_stats(&mut table).reset_totals();
        table.reserved_by_pool.reset(Gauge::reset_totals);
    }

    /// The segments of one pool or of all, in the order of their addresses.
    pub fn segments(&self, pool: Option<PoolId>) -> Vec<SegmentInfo> {
        self.snapshot(pool, false).segments
    }

    /// The same, and if they are wanted all the events up to that moment.
    pub fn snapshot(&self, pool: Option<PoolId>, with_events: bool) -> DeviceSnapshot {
        self.snapshot_of(&self.locks.polled(), pool, with_events)
    }

    pub(super) fn snapshot_of(
        &self,
        table: &BlockTable,
        pool: Option<PoolId>,
        with_events: bool,
    ) -> DeviceSnapshot {
        let events = || history::events(MemoryKind::Device, Some(self.info.serial));
        DeviceSnapshot {
            segments: report::segments(table, pool),
            events: with_events.then(events).unwrap_or_default(),
        }
    }

    /// Adds one of the client's own events to the history, if one is kept.
    pub fn note(&self, action: Action, place: Place) {
        history::note(&self.info, action, place, false, None);
    }

    /// Notes that the thread's labels describe a live block. False if none starts at `address`.
    pub fn annotate(&self, address: usize) -> bool {
        let table = self.table();
        (table.owned(address))
            .map(|block| table.trace_block(Action::Annotate, block))
            .is_some()
    }

    /// Where a live block was allocated, if the history was on.
    pub fn stack_of(&self, address: usize) -> Option<history::Stack> {
        self.table().owned(address)?.stack.clone()
    }

    /// The bytes of the default pool's pages that no block is in.
    pub fn idle_page_bytes(&self) -> usize {
        report::idle_page_bytes(&mut self.locks.polled(), PoolId::DEFAULT)
    }

    /// What its reports and its events call it.
    pub fn serial(&self) -> u64 {
        self.info.serial
    }

    /// This heap's part of [`pools`](crate::pools()).
    pub fn pools(&self, detail: Detail) -> Vec<PoolReport> {
        registry::reports(Some(&self.info), detail)
    }

    /// Panics unless the block table is consistent. For tests, while no other thread is inside.
    pub fn check_invariants(&self) {
        report::check(&mut self.table());
    }

    #[inline]
    pub(super) fn table(&self) -> Table<'_> {
        self.locks.table.lock()
    }
}

fn not_free(address: usize, size: usize) -> DriverError {
    DriverError::new(format!(
        "cannot allocate {} at the exact address {address:#x}: that is not an aligned, free and \
         mapped range of the current pool, stream and size class. A block that was freed in a \
         capture is held for the graph. Idle pages of the default pool can pass to another stream, and \
         those of a MemPool or a graph's pool stay where they are",
        Bytes(size)
    ))
}
