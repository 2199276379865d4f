//! All that is behind a heap's one lock: every block that is out of the arena, and what holds it.

use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashSet;
use slotmap::{Key, SlotMap};
use smallvec::SmallVec;

use super::block::{Block, BlockId};
use super::idle_period::IdlePeriod;
use super::owner_state::{LastingStreams, OwnerState, SharedState};
use super::page_map::{SegmentId, SegmentSpan};
use super::pool::HostPool;
use super::registered::RegisteredRanges;
use super::remote_frees::RemoteFrees;
use super::segments::{Placement, Segments};
use super::usage::{PinCalls, Usage};
use crate::address_map::AddressMap;
use crate::arena::capacity_for;
use crate::driver::{Driver, Stream};
use crate::hazards::Hazards;
use crate::history::{self, Action};
use crate::holds::{BytesByHold, Graph, HoldTracker, Holders, Holds};
use crate::info::AllocatorInfo;
use crate::pools::{PoolTable, PoolTracker};
use crate::{Hold, PoolId, Stats};

/// A block that has just left an arena: its id, its address and its state.
pub(super) type Taken = (BlockId, usize, Arc<SharedState>);

/// A stream that will hold the block from the moment that it is freed.
#[derive(Clone, Copy)]
pub(super) struct StreamUse {
    pub stream: Stream,
    /// Whether it is never destroyed. Any other lives only until the block is freed.
    pub lasting: bool,
    /// Whether some event is later than the stream's last use.
    pub has_event: bool,
}

/// What is known of a request that was routed. Its block never enters a thread's cache.
pub(super) struct Origin {
    pub pool: PoolId,
    pub size: usize,
    pub site: Option<Arc<str>>,
}

pub(super) struct Record {
    pub span: SegmentSpan,
    pub state: Arc<SharedState>,
    /// A cached block counts as owned.
    pub holds: Holds,
    pub stream_uses: SmallVec<[StreamUse; 1]>,
    pub origin: Option<Box<Origin>>,
    /// It was there when the idle ceiling's current period began.
    pub is_old: bool,
    /// Its size, if the history has its free.
    pub size_in_history: Option<usize>,
}

impl Record {
    /// Whether it is a registered range's, and so in no segment.
    pub fn is_in_place(&self) -> bool {
        self.span.segment.is_null()
    }

    pub fn pool(&self) -> PoolId {
        self.origin.as_ref().map_or(PoolId::DEFAULT, |o| o.pool)
    }

    pub fn site(&self) -> Option<Arc<str>> {
        self.origin.as_ref()?.site.clone()
    }
}

/// A thread's queue of blocks that others have freed.
pub(super) trait RemoteQueue: Send + Sync {
    /// Gives the table all of its blocks, and counts their frees.
    fn hand_over(&self, table: &mut BlockTable);
}

impl<H: Send + Sync> RemoteQueue for RemoteFrees<Box<Block<H>>> {
    fn hand_over(&self, table: &mut BlockTable) {
        self.drain(|mut block| {
            block.count_free(&mut table.usage);
            table.take_back_with_hold(&mut block);
        });
    }
}

pub(super) struct BlockTable {
    allocator: Arc<AllocatorInfo>,
    pub records: SlotMap<BlockId, Record>,
    by_address: AddressMap<BlockId>,
    pub lasting_streams: Arc<LastingStreams>,
    pub large_queues: Vec<Arc<dyn RemoteQueue>>,
    pub segments: Segments,
    pub registered: RegisteredRanges,
    /// All but the default pool, which has what they do not.
    pub pools: PoolTable<HostPool>,
    pub holders: Holders<BlockId>,
    pub hazards: Hazards,

    /// Of the blocks of all pools.
    pub bytes: BytesByHold,
    /// Idle bytes that only graphs' pools may use.
    pub private_idle: usize,
    pub usage: Usage,
    /// What is pinned. [`report::stats`](super::report::stats) fills in the rest.
    pub stats: Stats,
    /// The default pool's share of those stats: what is reserved and active, and the allocations.
    pub default_stats: Stats,
    pub pin_calls: PinCalls,
    /// Bytes pinned since the last release only to keep small blocks out of wide segments.
    pub pinned_for_small_blocks: usize,
    /// The most that has been taken since the last release.
    pub peak_taken: usize,
    /// Counts the changes after which a request that failed may succeed.
    pub progress: u64,
    pub period: IdlePeriod,
}

impl BlockTable {
    pub fn new(driver: &Arc<dyn Driver>, allocator: &Arc<AllocatorInfo>) -> Self {
        Self {
            allocator: allocator.clone(),
            records: SlotMap::default(),
            by_address: AddressMap::default(),
            lasting_streams: Arc::default(),
            large_queues: Vec::new(),
            segments: Segments::default(),
            registered: RegisteredRanges::default(),
            pools: PoolTable::default(),
            holders: Holders::new(driver.clone()),
            hazards: Hazards::default(),
            bytes: BytesByHold::default(),
            private_idle: 0,
            usage: Usage::default(),
            stats: Stats::default(),
            default_stats: Stats::default(),
            pin_calls: PinCalls::default(),
            pinned_for_small_blocks: 0,
            peak_taken: 0,
            progress: 0,
            period: IdlePeriod::default(),
        }
    }

    /// Takes an owned block out of the arena.
    #[inline(always)]
    pub fn take(&mut self, size: usize, placement: Placement) -> Option<Taken> {
        let span = (self.segments).take(capacity_for(size), placement)?;
        Some(self.add_owned(span, size))
    }

    /// Takes an owned block out of a pool's idle ranges.
    pub fn take_idle(&mut self, id: PoolId, size: usize) -> Option<Taken> {
        let pool = &mut self.pools[id];
        let span = (pool.memory.idle.as_mut()?).take(capacity_for(size))?;
        self.private_idle -= usize::from(pool.is_private()) * span.len;
        Some(self.add_owned(span, size))
    }

    pub fn add_owned(&mut self, span: SegmentSpan, size: usize) -> Taken {
        // Each hit writes it. One that another thread had made could share a cache line with that thread's.
        let state = Arc::<SharedState>::default();
        state.set_unused();
        let id = self.records.insert(Record {
            span,
            state: state.clone(),
            holds: Holds::OWNER,
            stream_uses: SmallVec::new(),
            origin: None,
            is_old: false,
            size_in_history: None,
        });
        if !span.segment.is_null() {
            self.by_address.insert(span.start, id);
        }
        self.bytes.shift(span.len, Holds::NONE, Holds::OWNER);
        self.usage.allocated(size, span.len);
        let taken = self.taken();
        self.peak_taken = self.peak_taken.max(taken);
        self.period.peak_taken = self.period.peak_taken.max(taken);
        (id, span.start, state)
    }

    /// Counts a new block as its pool's.
    pub fn set_origin(&mut self, id: BlockId, origin: Origin) {
        if let Some(pool) = self.pools.get(origin.pool) {
            let len = self.records[id].span.len;
            pool.active.add(len);
            pool.memory.bytes.shift(len, Holds::NONE, Holds::OWNER);
            pool.memory.owned.insert(id);
            pool.memory.requested += origin.size;
        }
        self.uncacheable(id).origin = Some(Box::new(origin));
    }

    /// The record of a block that from now on is freed here, and not to a thread's cache.
    #[inline]
    pub fn uncacheable(&mut self, id: BlockId) -> &mut Record {
        let record = &mut self.records[id];
        if !record.holds.is_owned() {
            return record;
        }
        if let OwnerState::UsedOn(stream) = record.state.enter_table() {
            record.stream_uses.push(StreamUse {
                stream: self.lasting_streams.get(stream).stream,
                lasting: true,
                has_event: false,
            });
        }
        record
    }

    /// Ends the hold of a block's last owner.
    pub fn free(&mut self, id: BlockId, size: usize) {
        self.records[id].state.set_unowned();
        self.usage.requested -= size as i64;
        self.change_and_count(id, |holds| holds.owners = 0);
    }

    /// Takes back a block whose free a cache has counted already. A stream may still hold it.
    pub fn take_back_cached(&mut self, id: BlockId, streams: u32) {
        let freed = self.change(id, |it| (it.owners, it.streams) = (0, it.streams + streams));
        // The cache took it for reusable, but a record that raced with its free holds it.
        if freed.is_none() && streams == 0 {
            self.usage.allocated(0, self.records[id].span.len);
        }
    }

    /// The same for a block that has its hold with it. Calls no driver, so an exiting thread may do it.
    pub fn take_back_with_hold<H>(&mut self, block: &mut Block<H>) {
        self.take_back_cached(block.id, u32::from(block.hold.is_some()));
        match block.hold.take() {
            Some(hold) if hold.has_passed => {
                self.holders.streams.discard(hold);
                self.change_and_count(block.id, |holds| holds.streams -= 1);
            }
            Some(hold) => self.holders.streams.add([block.id].into(), hold),
            None => {}
        }
    }

    /// Takes back the large blocks that are on their way to any thread.
    pub fn take_back_large(&mut self) {
        let queues = std::mem::take(&mut self.large_queues);
        queues.iter().for_each(|queue| queue.hand_over(self));
        self.large_queues = queues;
    }

    fn change_and_count(&mut self, id: BlockId, change: impl FnOnce(&mut Holds)) {
        if let Some(len) = self.change(id, change) {
            self.usage.reusable(len);
            self.progress += 1;
        }
    }

    /// Changes what holds a block. If nothing then does, frees it and returns its length.
    fn change(&mut self, id: BlockId, change: impl FnOnce(&mut Holds)) -> Option<usize> {
        let record = &mut self.records[id];
        let before = record.holds;
        change(&mut record.holds);
        let (after, span) = (record.holds, record.span);
        self.bytes.shift(span.len, before, after);
        if record.pool() != PoolId::DEFAULT {
            self.change_in_pool(id, before, after);
        } else if after.is_empty() && !record.is_in_place() {
            self.segments.give(span);
        }
        let record = after.is_empty().then(|| self.records.remove(id))??;
        match record.is_in_place() {
            true => self.registered.end(span.start),
            false => self.by_address.remove(span.start),
        }
        if let Some(size) = record.size_in_history {
            history::note_block(
                &self.allocator,
                Action::Reuse,
                record.pool(),
                span.start,
                size,
            );
        }
        Some(span.len)
    }

    #[inline(never)]
    fn change_in_pool(&mut self, id: BlockId, before: Holds, after: Holds) {
        let (record, pool_id) = (&self.records[id], self.records[id].pool());
        let (pool, span) = (&mut self.pools[pool_id], record.span);
        pool.memory.bytes.shift(span.len, before, after);
        if !after.is_owned() && pool.memory.owned.remove(&id) {
            pool.memory.requested -= record.origin.as_ref().map_or(0, |it| it.size);
        }
        if after.is_empty() {
            pool.active.remove(span.len);
            pool.memory.idle.get_or_insert_default().give(span);
            self.private_idle += usize::from(pool.is_private()) * span.len;
            self.release_if_unused(pool_id);
        }
    }

    /// Gives a freeable pool's idle ranges to the default pool. Returns their bytes, and the
    /// segments that are their homes.
    pub fn trim_pool(&mut self, id: PoolId) -> (usize, FxHashSet<SegmentId>) {
        let (mut bytes, mut segments) = (0, FxHashSet::default());
        if let Some(pool) = self.pools.get(id).filter(|pool| pool.is_freeable()) {
            for range in pool.memory.idle_ranges() {
                self.segments.give(range);
                segments.extend(self.segments.homes_of(range).map(|home| home.segment));
                bytes += range.len;
            }
            pool.memory.idle = None;
            pool.reserved.remove(bytes);
            self.private_idle -= usize::from(pool.is_private()) * bytes;
        }
        (bytes, segments)
    }

    pub fn trim_pools(&mut self) {
        for pool in Vec::from_iter(self.pools.candidates().map(|pool| pool.info.id)) {
            self.trim_pool(pool);
        }
    }

    /// The block that has `address`.
    #[inline]
    pub fn block_at(&self, address: usize) -> Option<BlockId> {
        let nearest = self.by_address.at_or_below(address);
        let in_place = || (self.registered).overlapping(address..address.saturating_add(1));
        let found = nearest.filter(|&id| address < self.records[id].span.end());
        found.or_else(|| Some(in_place()?.block))
    }

    /// The block that a user owns at `address`. It stays in the table while that is locked.
    pub fn owned_at(&self, address: usize) -> Option<BlockId> {
        let id = self.block_at(address)?;
        // A hold that races with a free to a cache overwrites the state, so that is not enough.
        let Record { holds, state, .. } = &self.records[id];
        (holds.is_owned() && state.get() != OwnerState::Unowned).then_some(id)
    }

    /// Whether waiting for streams will free a block, of `pool` if one is given, or may soon.
    pub fn will_wait_for_freed(&self, pool: Option<PoolId>) -> bool {
        let (driver, streams) = (&self.holders.driver, &self.holders.streams);
        let is_wanted = |id| {
            let record: &Record = &self.records[id];
            record.holds.primary() == Some(Hold::Stream) && pool.is_none_or(|p| p == record.pool())
        };
        streams.will_wait_for(&**driver, is_wanted) || streams.has_pending()
    }

    /// Whether a stream, a graph or another process may still touch some memory.
    pub fn has_holds(&self) -> bool {
        let others = self.bytes.of(Hold::Peer) + self.registered.bytes;
        !self.holders.is_empty() || others > 0
    }

    /// Bytes that are owned, cached or held.
    pub fn taken(&self) -> usize {
        self.bytes.total() + self.private_idle
    }

    /// The part of those that no wait for a stream can free.
    pub fn taken_for_good(&self) -> usize {
        self.taken() - self.bytes.of(Hold::Stream)
    }

    /// Bytes that are pinned.
    pub fn reserved(&self) -> usize {
        self.stats.reserved_bytes.current as usize
    }

    /// Bytes that are pinned, or about to be.
    pub fn committed(&self) -> usize {
        self.reserved() + self.pin_calls.pinning
    }

    pub fn note_pinned(&mut self, bytes: usize, started: Instant) {
        self.stats.driver_allocations += 1;
        self.default_stats.driver_allocations += 1;
        self.stats.pin_time.add(started.elapsed());
        self.stats.reserved_bytes.add(bytes);
        self.stats.reserved_extents.add(usize::from(bytes > 0));
        let others = (self.pools.iter()).map(|p| p.reserved.current + p.pending_bytes as i64);
        let peak = &mut self.default_stats.reserved_bytes.peak;
        *peak = (*peak).max(self.stats.reserved_bytes.current - others.sum::<i64>());
    }

    pub fn note_unpinned(&mut self, bytes: usize, extents: usize, started: Instant) {
        self.progress += 1;
        self.stats.unpin_time.add(started.elapsed());
        self.stats.reserved_bytes.remove(bytes);
        self.stats.reserved_extents.remove(extents);
    }
}

impl HoldTracker for BlockTable {
    type Key = BlockId;

    fn holders(&mut self) -> &mut Holders<BlockId> {
        &mut self.holders
    }

    fn update(&mut self, id: BlockId, change: impl FnOnce(&mut Holds)) {
        self.uncacheable(id);
        self.change_and_count(id, change);
    }

    fn graph_ended(&mut self, graph: Graph, pools: &[PoolId]) {
        if let Graph::Capture(capture) = graph {
            self.hazards.forget(capture);
        }
        self.end_pool_holds(pools);
    }
}

impl PoolTracker for BlockTable {
    type Memory = HostPool;

    fn pools(&mut self) -> &mut PoolTable<HostPool> {
        &mut self.pools
    }

    /// With no use and no graph, it keeps no idle range.
    fn shrink_pool(&mut self, id: PoolId) -> bool {
        if self.pools[id].is_over() {
            self.trim_pool(id);
            self.progress += 1;
        }
        self.pools[id].reserved.current == 0
    }

    /// The owners of the pool's blocks can use them in the capture, in kernels that tell nobody. In
    /// a pool that graphs share, this costs a hold for each graph and live block.
    fn capture_begins(&mut self, pool: PoolId, graph: Graph) {
        for id in Vec::from_iter(self.pools[pool].memory.owned.iter().copied()) {
            self.hold_for_graph(id, graph);
        }
    }

    fn needs_watching(&self, graph: Graph) -> bool {
        self.holders.graphs.holds_blocks(graph)
    }
}
