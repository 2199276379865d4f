//! A device's books, behind its heap's one lock: blocks, and the lanes that they are in.

mod checkpoint;
mod fencing;
mod grow;
mod history;
mod holds;
mod pages;
mod report;
mod reuse;
mod shares;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use slotmap::SlotMap;

pub use self::checkpoint::{Checkpoint, Restored};
pub(super) use self::grow::{Growth, Need};
pub(super) use self::holds::Held;
pub(super) use self::pages::Retired;
pub use self::report::{BlockState, Piece, Segment};
pub(super) use self::shares::{Layout, Share};
use super::lane::{Extent, Lane, LaneId, LaneKey, SMALL, UNIT};
use super::stats::ReservedByPool;
use super::thrift::Thrift;
use super::{Client, DeviceDriver, DeviceStats, Queue};
use crate::PoolId;
use crate::arena::{MAX_CAPACITY, Search};
use crate::driver::{DriverResult, Stream};
use crate::history::Action;
use crate::holds::{Fence, Fences, GraphHolds, StreamHolds, ToMark};

/// A size as the stats count it.
#[inline]
pub(super) fn rounded(size: usize) -> usize {
    size.clamp(1, MAX_CAPACITY).next_multiple_of(UNIT)
}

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
struct Block {
    lane: LaneId,
    extent: Extent,
    size: usize,
    /// The id of the capture that it was allocated in, or 0.
    capture: u64,
    owned: bool,
    graph_holds: u32,
    stream_holds: u32,
    collective_holds: u32,
    /// The other streams that have used it, while it is owned.
    streams: Vec<Stream>,
}

impl Block {
    #[inline]
    fn is_held(&self) -> bool {
        self.graph_holds | self.stream_holds | self.collective_holds != 0
    }
}

pub(super) struct Ledger {
    driver: Arc<dyn DeviceDriver>,
    device: u32,
    client: Option<Arc<dyn Client>>,
    /// Whether the client hears of each block and page.
    pub is_tracing: bool,
    blocks: FxHashMap<usize, Block>,
    pub lanes: SlotMap<LaneId, Lane>,
    lane_ids: FxHashMap<LaneKey, LaneId>,
    shares: FxHashMap<PoolId, Share>,
    /// At least the pools whose idle pages no use keeps for them. A program may have thousands
    /// of others, which no miss or trim should have to visit.
    unreserved: FxHashSet<PoolId>,
    /// While a request is short, no other is served.
    pub is_short: bool,
    pub stats: DeviceStats,
    pub reserved_by_pool: ReservedByPool,
    pub thrift: Thrift,

    pub holds: StreamHolds<usize>,
    pub graphs: GraphHolds<Held>,
    /// The serial numbers of the announced graphs that have not ended.
    announced: BTreeSet<u64>,
    /// How many blocks are freed and held by a graph.
    kept_for_graphs: usize,
    /// Whether a graph has taken a hold, or a pool has been released, since a trim last waited for
    /// the driver's word of a graph's end.
    pub graph_may_end: bool,

    pub fences: Fences,
    /// This device and its peers, until the client's list of their streams is final.
    unlisted_devices: Vec<u32>,
    /// The old addresses of pages that were moved, oldest first.
    moved: VecDeque<(Fence, Retired)>,
    /// What is to be unmapped after the next drain.
    doomed: Vec<Retired>,
    /// The other devices that are granted every page.
    pub peers: Vec<u32>,
    /// Those that are granted it if the driver agrees. A GPU may have only so many peers.
    pub possible_peers: Vec<u32>,
    last_page: u64,
}

impl Ledger {
    pub fn new(
        driver: Arc<dyn DeviceDriver>,
        device: u32,
        client: Option<Arc<dyn Client>>,
        default: Share,
    ) -> Self {
        Self {
            driver,
            device,
            client,
            is_tracing: false,
            blocks: FxHashMap::default(),
            lanes: SlotMap::default(),
            lane_ids: FxHashMap::default(),
            shares: [(PoolId::DEFAULT, default)].into_iter().collect(),
            unreserved: FxHashSet::from_iter([PoolId::DEFAULT]),
            is_short: false,
            stats: DeviceStats::default(),
            reserved_by_pool: ReservedByPool::default(),
            thrift: Thrift::default(),
            holds: StreamHolds::default(),
            graphs: GraphHolds::default(),
            announced: BTreeSet::new(),
            kept_for_graphs: 0,
            graph_may_end: false,
            fences: Fences::default(),
            unlisted_devices: vec![device],
            moved: VecDeque::new(),
            doomed: Vec::new(),
            peers: Vec::new(),
            possible_peers: Vec::new(),
            last_page: 0,
        }
    }

    /// The lane for a request, if it has been made.
    #[inline]
    pub fn find_lane(&self, pool: PoolId, size: usize, queue: Queue) -> Option<LaneId> {
        self.lane_ids.get(&key(pool, size, queue)).copied()
    }

    /// The lane for a request to a pool that has a share.
    pub fn open_lane(&mut self, pool: PoolId, size: usize, queue: Queue) -> DriverResult<LaneId> {
        self.note_stream(queue)?;
        let (key, stream) = (key(pool, size, queue), self.resolve(queue.stream)?);
        let id = match self.lane_ids.entry(key) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let id = *new.insert(self.lanes.insert(Lane::new(key, stream)));
                self.share(pool).lanes.push(id);
                id
            }
        };
        self.lanes[id].lasting |= queue.lasting;
        Ok(id)
    }

    /// The room that a request gets when memory is not short.
    #[inline]
    pub fn capacity(&self, pool: PoolId, size: usize) -> usize {
        match pool {
            PoolId::DEFAULT if size > SMALL => self.thrift.padded(rounded(size)),
            _ => rounded(size),
        }
    }

    /// Takes an owned block from the lane's free ranges.
    #[inline(always)]
    pub fn take(
        &mut self,
        id: LaneId,
        size: usize,
        capacity: usize,
        search: Search,
    ) -> Option<usize> {
        let lane = &mut self.lanes[id];
        let layout = match lane.key.pool {
            PoolId::DEFAULT => Layout::Pages,
            pool => self.shares[&pool].layout,
        };
        let extent = match layout {
            Layout::Pages | Layout::Segments => lane.take(capacity, search),
            Layout::WholeSegments => lane.take_whole(capacity),
            Layout::FreshSegments => None,
        };
        Some(self.own(id, extent?, size))
    }

    /// Takes the owned block that starts at `address`. False unless all of it is free in the lane.
    pub fn take_at(&mut self, id: LaneId, address: usize, size: usize) -> bool {
        let lane = &mut self.lanes[id];
        let may_split = self.shares[&lane.key.pool].layout != Layout::WholeSegments;
        let taken = lane.take_at(address, rounded(size), may_split);
        taken.map(|extent| self.own(id, extent, size)).is_some()
    }

    /// Enters an owned block, which is in no free range, and returns its address.
    #[inline(always)]
    fn own(&mut self, lane: LaneId, extent: Extent, size: usize) -> usize {
        let key = self.lanes[lane].key;
        if key.pool == PoolId::DEFAULT {
            self.thrift.note_taken(rounded(size));
        } else {
            self.share(key.pool).active.add(rounded(size));
        }
        self.note(Action::Allocate, key, extent.start, size);
        self.stats.count(key.small, |gauges| {
            gauges.allocated_blocks.add(1);
            gauges.allocated_bytes.add(rounded(size));
            gauges.requested_bytes.add(size);
            gauges.active_blocks.add(1);
            gauges.active_bytes.add(rounded(size));
        });
        let block = Block {
            lane,
            extent,
            size,
            capture: 0,
            owned: true,
            graph_holds: 0,
            stream_holds: 0,
            collective_holds: 0,
            streams: Vec::new(),
        };
        self.blocks.insert(extent.start, block);
        extent.start
    }

    /// Ends the owner's hold. Returns the stream holds that start now, or `None` if there is no
    /// such owned block.
    #[inline(always)]
    pub fn free(&mut self, address: usize) -> Option<Vec<ToMark<usize>>> {
        let Entry::Occupied(mut entry) = self.blocks.entry(address) else {
            return None;
        };
        let block = entry.get_mut();
        if !std::mem::take(&mut block.owned) {
            return None;
        }
        let size = block.size;
        self.stats.count(size <= SMALL, |gauges| {
            gauges.allocated_blocks.remove(1);
            gauges.allocated_bytes.remove(rounded(size));
            gauges.requested_bytes.remove(size);
        });
        if block.is_held() || !block.streams.is_empty() {
            return Some(self.keep_for_holders(address));
        }
        let block = entry.remove();
        self.note_block(Action::Free, &block);
        self.recycle(&block);
        Some(Vec::new())
    }

    /// Frees the range of a block that nothing holds.
    #[inline(always)]
    fn recycle(&mut self, block: &Block) {
        let (lane, size) = (&mut self.lanes[block.lane], rounded(block.size));
        lane.give(block.extent);
        let key = lane.key;
        if key.pool == PoolId::DEFAULT {
            self.thrift.note_freed(size);
        } else {
            self.share(key.pool).active.remove(size);
        }
        self.note_block(Action::Reuse, block);
        self.stats.count(key.small, |gauges| {
            gauges.active_blocks.remove(1);
            gauges.active_bytes.remove(size);
        });
    }

    /// The size of an owned block, as the stats count it.
    pub fn size_of(&self, address: usize) -> Option<usize> {
        self.owned(address).map(|block| rounded(block.size))
    }

    /// The pool of an owned block.
    pub fn pool_of(&self, address: usize) -> Option<PoolId> {
        self.origin(address).map(|origin| origin.pool)
    }

    /// Where an owned block came from.
    pub fn origin(&self, address: usize) -> Option<Origin> {
        self.owned(address).map(|block| Origin {
            pool: self.lanes[block.lane].key.pool,
            stream: self.lanes[block.lane].stream.handle(),
            capture: block.capture,
        })
    }

    pub fn note_capture(&mut self, address: usize, capture: u64) {
        self.block(address).capture = capture;
    }

    fn owned(&self, address: usize) -> Option<&Block> {
        self.blocks.get(&address).filter(|block| block.owned)
    }
}

#[inline]
fn key(pool: PoolId, size: usize, queue: Queue) -> LaneKey {
    LaneKey {
        pool,
        stream: queue.identity(),
        small: size <= SMALL,
    }
}
