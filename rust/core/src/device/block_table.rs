//! All that is behind a device's one lock: its blocks, and the caches and pools that they are in.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use super::addresses::Addresses;
use super::backups::Backups;
use super::cache::{
    Backing, BlockCache, CacheId, CacheKey, Extent, PendingUnmap, SizeClass, is_aligned, rounded,
};
use super::client::{Client, ClientStream, SegmentHooks};
use super::export::Exports;
use super::fences::DeviceFences;
use super::graphs::{CaptureOrder, LiveGraphs};
use super::growth_policy::GrowthPolicy;
use super::pool::{DevicePool, Layout, LegacyPools, PoolView, SleepState};
use super::spill::Spill;
use super::stats::{DeviceStats, ReservedByPool};
use super::stitches::{Parts, Stitches};
use super::trace::{Tracer, place};
use crate::driver::{CaptureStatus, DriverResult, Stream};
use crate::history::{self, Action, MemoryKind, Stack};
use crate::holds::{Graph, HoldTracker, Holders, Holds, PendingEvent, streams_at_free};
use crate::pools::{PoolMemory, PoolTable, PoolTracker};
use crate::types::PoolId;
use crate::vmm::{Gpu, Peers};
use crate::{Error, Gauge};

/// Where a block came from.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Origin {
    /// Its pool.
    pub pool: PoolId,
    /// The handle of the stream that can reuse it at once.
    pub stream: usize,
    /// The id of the capture that it was allocated in, or 0.
    pub capture: u64,
}

/// A block that something holds.
pub(super) struct Block {
    pub cache: CacheId,
    pub extent: Extent,
    /// Whether that is in a stitch.
    pub is_stitched: bool,
    pub size: usize,
    /// The id of the capture that it was allocated in, or 0.
    pub capture: u64,
    pub holds: Holds,
    /// The other streams that have used it. Each holds it from its free.
    pub stream_uses: Vec<Stream>,
    /// Where it was allocated, if the history was on.
    pub stack: Option<Stack>,
}

pub(super) struct BlockTable {
    pub gpu: Gpu,
    /// By their addresses.
    pub blocks: FxHashMap<usize, Block>,
    pub caches: SlotMap<CacheId, BlockCache>,
    pub cache_ids: FxHashMap<CacheKey, CacheId>,
    pub addresses: Addresses,
    pub stitches: Stitches,
    pub pools: PoolTable<DevicePool>,
    pub policy: GrowthPolicy,
    pub legacy: LegacyPools,
    /// While a request is short, no other is served.
    pub is_short: bool,

    pub holders: Holders<usize>,
    pub exports: Exports,
    pub backups: Backups,
    pub graphs: LiveGraphs,
    /// `None` unless recorded blocks are reused within a capture.
    pub capture_order: Option<CaptureOrder>,
    /// How many blocks are freed and held by a graph.
    pub kept_for_graphs: usize,
    /// Whether a graph has taken a hold, or a pool has been released, since a trim last waited for
    /// the driver's word of a graph's end.
    pub graph_may_end: bool,
    pub fences: DeviceFences,
    pub unmap_after_sync: Vec<PendingUnmap>,

    pub peers: Peers,
    pub last_page: u64,
    pub stats: DeviceStats,
    /// The bytes of the pages that sleep, which are not among those reserved.
    pub sleeping: Gauge,
    pub spill: Spill,
    pub reserved_by_pool: ReservedByPool,
    pub tracer: Tracer,
}

impl BlockTable {
    pub fn new(gpu: &Gpu, client: Option<Arc<dyn Client>>) -> Self {
        Self {
            gpu: gpu.clone(),
            blocks: FxHashMap::default(),
            caches: SlotMap::default(),
            cache_ids: FxHashMap::default(),
            addresses: Addresses::default(),
            stitches: Stitches::default(),
            pools: PoolTable::default(),
            policy: GrowthPolicy::default(),
            legacy: LegacyPools::NoPool,
            is_short: false,
            holders: Holders::new(gpu.driver.clone()),
            exports: Exports::default(),
            backups: Backups::default(),
            sleeping: Gauge::default(),
            spill: Spill::default(),
            graphs: LiveGraphs::default(),
            capture_order: None,
            kept_for_graphs: 0,
            graph_may_end: false,
            fences: DeviceFences::new(gpu.clone(), client.clone()),
            unmap_after_sync: Vec::new(),
            peers: Peers::default(),
            last_page: 0,
            stats: DeviceStats::default(),
            reserved_by_pool: ReservedByPool::default(),
            tracer: Tracer {
                device: gpu.device,
                client,
                is_tracing: false,
            },
        }
    }

    #[inline(always)]
    pub fn key(&self, pool: PoolId, size: usize, on: ClientStream) -> CacheKey {
        CacheKey {
            pool,
            stream: on.identity(),
            size_class: SizeClass::of(size),
            is_legacy: self.is_legacy(pool),
        }
    }

    /// Whether a pool's new blocks come from `cudaMalloc`.
    #[inline(always)]
    pub fn is_legacy(&self, pool: PoolId) -> bool {
        #[cold]
        fn has_its_own(table: &BlockTable, pool: PoolId) -> bool {
            (table.pools.peek(pool)).is_some_and(|it| {
                it.memory.is_external() || it.memory.keeps_pages || it.registrations > 0
            })
        }
        match (self.legacy, pool) {
            (LegacyPools::NoPool, _) => false,
            (legacy, PoolId::DEFAULT) => legacy == LegacyPools::All,
            _ => !has_its_own(self, pool),
        }
    }

    /// How a cache's memory is made up.
    pub fn layout(&self, key: CacheKey) -> Layout {
        match self.pools[key.pool].memory.layout {
            Layout::Pages if key.is_legacy => Layout::Segments,
            layout => layout,
        }
    }

    /// Who hears of a cache's segments, and may supply them.
    pub fn hooks(&self, key: CacheKey) -> Option<Arc<dyn SegmentHooks>> {
        match key.is_legacy {
            true => (self.tracer.client.as_ref()?).legacy_hooks(self.gpu.device, key.pool),
            false => self.pools[key.pool].memory.hooks.clone(),
        }
    }

    /// The cache for a request, if it has been made.
    #[inline]
    pub fn find_cache(&self, pool: PoolId, size: usize, on: ClientStream) -> Option<CacheId> {
        self.cache_ids.get(&self.key(pool, size, on)).copied()
    }

    /// The cache of the segments that a pool, stream and size class have had from `cudaMalloc`.
    pub fn legacy_cache(&self, mut key: CacheKey) -> Option<CacheId> {
        key.is_legacy = true;
        self.cache_ids.get(&key).copied()
    }

    /// The caches whose free ranges can serve a request.
    pub fn caches_for(&self, pool: PoolId, size: usize, on: ClientStream) -> Vec<CacheId> {
        let legacy = self.legacy_cache(self.key(pool, size, on));
        Vec::from_iter(self.find_cache(pool, size, on).into_iter().chain(legacy))
    }

    pub fn check_awake(&self, pool: PoolId) -> Result<(), Error> {
        let asleep = (self.pools.peek(pool)).filter(|it| it.memory.sleep != SleepState::Awake);
        asleep.map_or(Ok(()), |it| {
            Err(Error::Asleep(it.info.name.clone(), self.gpu.device))
        })
    }

    /// Whether a graph may read any byte of the pool, freed or not. `torch.compile` keeps live
    /// values in blocks that the table takes for free, and a capture may leave state in a tensor
    /// that it has dropped.
    pub fn replays_read(&self, pool: PoolId) -> bool {
        (self.pools.peek(pool)).is_some_and(|pool| pool.graphs > 0 && pool.is_private())
    }

    /// Drops the backups that neither a block nor a graph needs.
    pub fn end_needless_backups(&mut self) {
        let mut backups = std::mem::take(&mut self.backups);
        let is_held = |block| self.blocks.contains_key(&block);
        (backups.0).retain(|_, it| it.block.is_some_and(is_held) || self.replays_read(it.pool));
        self.backups = backups;
    }

    #[cold]
    fn end_backup(&mut self, pool: PoolId, block: Extent) {
        if !self.replays_read(pool) {
            self.backups.end(block.start..block.end());
        }
    }

    /// The cache for a request to a pool that is open and awake.
    pub fn open_cache(&mut self, key: CacheKey, on: ClientStream) -> DriverResult<CacheId> {
        self.fences.include(on)?;
        let stream = self.fences.resolve(on.stream)?;
        let id = *self.cache_ids.entry(key).or_insert_with(|| {
            let id = self.caches.insert(BlockCache::new(key, stream));
            self.pools[key.pool].memory.caches.push(id);
            id
        });
        self.caches[id].lasting |= on.lasting;
        Ok(id)
    }

    /// By one lookup. The default pool's parts are kept apart, so that its requests need none.
    #[inline(always)]
    fn view_of(&mut self, pool: PoolId) -> Option<PoolView<'_>> {
        if pool == PoolId::DEFAULT {
            return Some(PoolView {
                layout: Layout::Pages,
                policy: Some(&mut self.policy),
                active: None,
            });
        }
        self.pools.get(pool).map(|pool| PoolView {
            layout: pool.memory.layout,
            policy: pool.memory.policy.as_deref_mut(),
            active: Some(&mut pool.active),
        })
    }

    pub fn policy_of(&mut self, pool: PoolId) -> Option<&mut GrowthPolicy> {
        self.view_of(pool)?.policy
    }

    /// The room that a request gets when memory is not short.
    #[inline]
    pub fn capacity(&mut self, pool: PoolId, size: usize) -> usize {
        if SizeClass::of(size) == SizeClass::Large
            && !self.is_legacy(pool)
            && let Some(pool) = self.view_of(pool)
            && let (Layout::Pages, Some(policy)) = (pool.layout, pool.policy)
        {
            return policy.padded(rounded(size));
        }
        rounded(size)
    }

    /// Takes an owned block from the cache's free ranges.
    #[inline(always)]
    pub fn take(&mut self, id: CacheId, size: usize, capacity: usize) -> Option<usize> {
        let layout = self.view_of(self.caches[id].key.pool)?.layout;
        let cache = &mut self.caches[id];
        let extent = match layout {
            Layout::Pages | Layout::Segments => cache.take(capacity)?,
            Layout::WholeSegments => cache.take_whole(capacity)?,
            Layout::FreshSegments => return None,
        };
        Some(self.own(id, extent, false, size))
    }

    /// The same, or else from a stitch that is mapped already.
    pub fn take_anywhere(&mut self, id: CacheId, size: usize, capacity: usize) -> Option<usize> {
        self.take(id, size, capacity).or_else(|| {
            let extent = self.stitches.find(&mut self.caches[id], capacity)?;
            self.take_exactly(id, extent, size)
        })
    }

    /// Takes the owned block that starts at `address`, if all of it is free in the cache.
    pub fn take_at(&mut self, id: CacheId, address: usize, size: usize) -> Option<usize> {
        let cache = &mut self.caches[id];
        if let Some(extent) = self.stitches.extent_at(cache.key, address, rounded(size)) {
            return is_aligned(extent).then(|| self.take_exactly(id, extent, size))?;
        }
        let may_split = self.pools[cache.key.pool].memory.layout != Layout::WholeSegments;
        let extent = cache.take_at(address, rounded(size), may_split)?;
        Some(self.own(id, extent, false, size))
    }

    /// Takes an owned block, stitched or not, if all of it is free in the cache.
    pub fn take_exactly(&mut self, id: CacheId, extent: Extent, size: usize) -> Option<usize> {
        let parts = self.stitches.parts(self.caches[id].key, extent)?;
        let is_free = self.caches[id].free().cut(&parts);
        is_free.then(|| self.own_parts(id, extent, &parts, size))
    }

    /// [`own`](Self::own), for a block that may be stitched.
    pub fn own_parts(
        &mut self,
        id: CacheId,
        extent: Extent,
        parts: &[Extent],
        size: usize,
    ) -> usize {
        let is_stitched = parts != [extent];
        if is_stitched {
            self.stitches.count_block(self.caches[id].key, extent, 1);
            // To those who listen, the bytes have moved.
            parts
                .iter()
                .for_each(|&part| self.trace(Action::UnmapPage, id, part.start, part.len));
            self.trace(Action::MapPage, id, extent.start, extent.len);
        }
        self.own(id, extent, is_stitched, size)
    }

    /// Enters an owned block, which is in no free range, and returns its address.
    #[inline(always)]
    pub fn own(&mut self, cache: CacheId, extent: Extent, is_stitched: bool, size: usize) -> usize {
        let key = self.caches[cache].key;
        let pool = self.view_of(key.pool).expect("a cache keeps its pool");
        pool.note_taken(rounded(size), extent.len);
        self.trace(Action::Allocate, cache, extent.start, size);
        self.stats.count(key.size_class, |gauges| {
            gauges.allocated_blocks.add(1);
            gauges.allocated_bytes.add(rounded(size));
            gauges.requested_bytes.add(size);
            gauges.active_blocks.add(1);
            gauges.active_bytes.add(rounded(size));
        });
        let block = Block {
            cache,
            extent,
            is_stitched,
            size,
            capture: 0,
            holds: Holds::OWNER,
            stream_uses: Vec::new(),
            stack: history::stack(MemoryKind::Device),
        };
        self.blocks.insert(extent.start, block);
        extent.start
    }

    /// Ends the owner's hold. Returns the stream holds that start now, or `None` if there is no
    /// such owned block.
    #[inline(always)]
    pub fn free(&mut self, address: usize) -> Option<Vec<PendingEvent<usize>>> {
        let Entry::Occupied(entry) = self.blocks.entry(address) else {
            return None;
        };
        let block = Some(entry.get()).filter(|block| block.holds.is_owned())?;
        let size = block.size;
        self.stats.count(SizeClass::of(size), |gauges| {
            gauges.allocated_blocks.remove(1);
            gauges.allocated_bytes.remove(rounded(size));
            gauges.requested_bytes.remove(size);
        });
        let pool = self.caches[block.cache].key.pool;
        if pool != PoolId::DEFAULT {
            let freed = &mut self.pools[pool].memory.freed;
            *freed = freed.saturating_add(size);
        }
        if block.holds != Holds::OWNER || !block.stream_uses.is_empty() || block.is_stitched {
            return Some(self.free_held(address));
        }
        let block = entry.remove();
        self.trace_block(Action::Free, &block);
        let cache = &mut self.caches[block.cache];
        cache.note_use(block.extent);
        cache.give(block.extent);
        self.count_reuse(&block);
        Some(Vec::new())
    }

    #[cold]
    fn free_held(&mut self, address: usize) -> Vec<PendingEvent<usize>> {
        let uses = std::mem::take(&mut self.block(address).stream_uses);
        self.trace_block(Action::Free, &self.blocks[&address]);
        self.note_use(address);
        let streams = (uses.into_iter()).flat_map(|used| streams_at_free(&*self.gpu.driver, used));
        let streams = Vec::from_iter(streams).into_iter();
        let pending = streams.map(|stream| self.hold_for_stream([address].into(), stream));
        let pending = pending.collect();
        if self.exports.free(address) {
            self.update(address, |holds| holds.peers -= 1);
        }
        self.update(address, |holds| holds.owners = 0);
        pending
    }

    /// Ends the holds of streams, graphs and receivers that are over.
    pub fn poll_all(&mut self) {
        for address in self.exports.take_ended() {
            self.update(address, |holds| holds.peers -= 1);
        }
        let _ = self.poll();
    }

    /// The size and the pages of an owned block.
    pub fn backing(&self, address: usize) -> Option<(usize, Result<Backing, usize>)> {
        let block = self.owned(address)?;
        let backing = Backing::of(&self.caches[block.cache], &self.parts(block));
        Some((block.size, backing))
    }

    /// Notes that work on a block may have been queued until now.
    pub fn note_use(&mut self, address: usize) {
        let block = &self.blocks[&address];
        for part in self.parts(block) {
            self.caches[block.cache].note_use(part);
        }
    }

    pub fn parts(&self, block: &Block) -> Parts {
        if !block.is_stitched {
            return [block.extent].into();
        }
        let parts = (self.stitches).parts(self.caches[block.cache].key, block.extent);
        parts.expect("a block keeps its pages")
    }

    /// Frees the bytes of a block that nothing holds.
    fn recycle(&mut self, block: &Block) {
        let (id, parts) = (block.cache, self.parts(block));
        parts.iter().for_each(|&part| self.caches[id].give(part));
        self.count_reuse(block);
        if block.is_stitched {
            (self.stitches).count_block(self.caches[id].key, block.extent, -1);
            self.trace(Action::UnmapPage, id, block.extent.start, block.extent.len);
            parts
                .iter()
                .for_each(|&part| self.trace(Action::MapPage, id, part.start, part.len));
        }
    }

    #[inline(always)]
    fn count_reuse(&mut self, block: &Block) {
        let (key, size) = (self.caches[block.cache].key, rounded(block.size));
        let pool = self.view_of(key.pool).expect("a cache keeps its pool");
        pool.note_freed(size, block.extent.len);
        if !self.backups.0.is_empty() {
            self.end_backup(key.pool, block.extent);
        }
        self.trace_block(Action::Reuse, block);
        self.stats.count(key.size_class, |gauges| {
            gauges.active_blocks.remove(1);
            gauges.active_bytes.remove(size);
        });
    }

    /// Notes that another stream uses an owned block, and returns that stream and its status. `None` if
    /// there is no such block.
    pub fn record_stream(
        &mut self,
        address: usize,
        on: ClientStream,
    ) -> DriverResult<Option<(Stream, CaptureStatus)>> {
        let Some(cache) = self.owned(address).map(|block| block.cache) else {
            return Ok(None);
        };
        // Another device's stream needs peer access to use a block that it has not recorded.
        if on.stream.device().is_none_or(|its| its == self.gpu.device) {
            self.fences.include(on)?;
        }
        let (cache, stream) = (&self.caches[cache], self.fences.resolve(on.stream)?);
        let is_its_own = stream == cache.stream && on.identity() == cache.key.stream;
        let status = self.gpu.driver.capture_status(stream)?;
        let uses = &mut self.block(address).stream_uses;
        if !is_its_own && !uses.contains(&stream) {
            uses.push(stream);
        }
        Ok(Some((stream, status)))
    }

    /// Whether nothing but a graph keeps some memory from being released.
    pub fn waits_for_a_graph(&mut self) -> bool {
        self.kept_for_graphs > 0
            || (self.pools.candidates()).any(|pool| pool.graphs > 0 && !pool.is_in_use())
    }

    pub fn reserved(&self) -> usize {
        self.stats.all.reserved_bytes.current as usize
    }

    /// The most that the host pages may come to.
    pub fn spill_size(&mut self) -> usize {
        self.spill.size(&self.gpu, self.tracer.client.as_deref())
    }

    /// Counts the bytes of blocks in host pages, which no free does.
    pub fn count_spilled(&mut self) -> usize {
        let caches = self.caches.values().take_while(|_| self.spill.reserved > 0);
        let bytes = caches.map(BlockCache::spilled).sum();
        self.spill.used.set(bytes);
        self.stats.spilled_bytes.set(bytes);
        bytes
    }

    /// The pool of an owned block.
    pub fn pool_of(&self, address: usize) -> Option<PoolId> {
        self.origin(address).map(|origin| origin.pool)
    }

    /// Where an owned block came from.
    pub fn origin(&self, address: usize) -> Option<Origin> {
        self.owned(address).map(|block| Origin {
            pool: self.caches[block.cache].key.pool,
            stream: self.caches[block.cache].stream.handle(),
            capture: block.capture,
        })
    }

    pub fn owned(&self, address: usize) -> Option<&Block> {
        (self.blocks.get(&address)).filter(|block| block.holds.is_owned())
    }

    pub fn block(&mut self, address: usize) -> &mut Block {
        self.blocks.get_mut(&address).expect("a held block")
    }

    pub fn trace_page(&self, cache: CacheId, page: Extent, is_added: bool) {
        let action = match (self.addresses.is_a_segment(page), is_added) {
            (false, true) => Action::MapPage,
            (false, false) => Action::UnmapPage,
            (true, true) => Action::AddSegment,
            (true, false) => Action::RemoveSegment,
        };
        self.trace(action, cache, page.start, page.len);
    }

    #[inline(always)]
    pub fn trace(&self, action: Action, cache: CacheId, address: usize, size: usize) {
        if self.tracer.is_on() {
            let key = self.caches[cache].key;
            (self.tracer).note(
                &self.pools[key.pool],
                action,
                place(key, address, size),
                None,
            );
        }
    }

    #[inline(always)]
    pub fn trace_block(&self, action: Action, block: &Block) {
        if self.tracer.is_on() {
            let key = self.caches[block.cache].key;
            let place = place(key, block.extent.start, block.size);
            (self.tracer).note(&self.pools[key.pool], action, place, block.stack.as_ref());
        }
    }
}

pub(super) fn is_kept_for_a_graph(holds: Holds) -> bool {
    !holds.is_owned() && holds.graphs > 0
}

impl HoldTracker for BlockTable {
    type Key = usize;

    fn holders(&mut self) -> &mut Holders<usize> {
        &mut self.holders
    }

    fn update(&mut self, address: usize, change: impl FnOnce(&mut Holds)) {
        let holds = &mut self.block(address).holds;
        let before = *holds;
        change(holds);
        let after = *holds;
        self.kept_for_graphs += usize::from(is_kept_for_a_graph(after));
        self.kept_for_graphs -= usize::from(is_kept_for_a_graph(before));
        self.graph_may_end |= after.graphs > before.graphs;
        if after.is_empty() {
            let block = self.blocks.remove(&address).expect("it was just read");
            self.recycle(&block);
        }
    }

    fn graph_ended(&mut self, graph: Graph, pools: &[PoolId]) {
        self.graphs.end(graph);
        self.end_pool_holds(pools);
        if pools
            .iter()
            .any(|&it| self.check_awake(it).is_err() && !self.replays_read(it))
        {
            self.end_needless_backups();
        }
    }
}

impl PoolTracker for BlockTable {
    type Memory = DevicePool;

    fn pools(&mut self) -> &mut PoolTable<DevicePool> {
        &mut self.pools
    }

    /// Its pages go with a trim or a transfer, so this only closes the caches that have none.
    fn shrink_pool(&mut self, id: PoolId) -> bool {
        let pool = &mut self.pools[id];
        pool.memory.caches.retain(|&id| {
            let is_empty = self.caches[id].pages.is_empty();
            if is_empty {
                self.cache_ids.remove(&self.caches[id].key);
                self.caches.remove(id);
            }
            !is_empty
        });
        pool.memory.caches.is_empty() && pool.reserved.current + pool.sleeping.current == 0
    }

    /// The graph's kernels may use any live block. So while the graph lasts its page stays in its
    /// cache, and its stitch stays mapped, until a trim finds the page idle.
    fn capture_begins(&mut self, _: PoolId, graph: Graph) {
        let Graph::Announced(serial) = graph else {
            return;
        };
        self.graphs.begin(serial);
        for pool in self.pools.iter_mut() {
            // There may be thousands of these, and none gives a page away while it has a graph.
            if pool.graphs > 0 && pool.is_private() {
                pool.memory.captures.add(serial);
                continue;
            }
            for &id in &pool.memory.caches {
                let cache = &mut self.caches[id];
                let has_idle_pages = cache.note_capture(serial);
                self.stitches.note_capture(cache.key, serial);
                // No fence passes during the capture, so this is for a request that is short in it.
                if cache.key.pool == PoolId::DEFAULT && (has_idle_pages || self.kept_for_graphs > 0)
                {
                    cache.note_fence(*self.graphs.fence.insert(self.fences.all.request()));
                }
            }
        }
    }

    /// It holds its pool's pages, whose blocks are reused in stream order.
    fn needs_watching(&self, _: Graph) -> bool {
        true
    }

    fn begin_released(&mut self) {
        self.graph_may_end = true;
    }
}
