//! Each pool's share of a device.

use std::sync::Arc;

use super::Ledger;
use crate::device::SegmentHooks;
use crate::device::lane::LaneId;
use crate::pools::ended::note_ended;
use crate::pools::tenure::Tenure;
use crate::pools::{Entry, registry};
use crate::{Gauge, PoolId, Stats};

/// How a pool's memory is made up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// Pages end to end, which blocks may cross.
    Pages,
    /// Separate segments of one page each, which is what NCCL can register.
    Segments,
    /// The same, with one block to a segment.
    WholeSegments,
    /// A new segment for each request, for a caller that does its own caching.
    FreshSegments,
}

pub(crate) struct Share {
    pub tenure: Tenure,
    pub layout: Layout,
    pub hooks: Option<Arc<dyn SegmentHooks>>,
    /// Whether its free ranges serve the default pool as a last resort.
    pub lends: bool,
    pub registrations: usize,
    /// How many of those forbid growth.
    pub fixed: usize,
    /// Bytes that another allocator is being asked for.
    pub promised: usize,
    pub reserved: Gauge,
    /// Not kept for the default pool, whose thrift counts the same.
    pub active: Gauge,
    pub driver_allocations: u64,
    pub(in crate::device) lanes: Vec<LaneId>,
}

impl Share {
    /// Lists the pool in the registry, unless its memory is another allocator's to report.
    pub fn new(pool: &Arc<Entry>, layout: Layout, hooks: Option<Arc<dyn SegmentHooks>>) -> Self {
        let share = Self {
            tenure: Tenure::new(pool),
            layout,
            hooks,
            lends: false,
            registrations: 0,
            fixed: 0,
            promised: 0,
            reserved: Gauge::default(),
            active: Gauge::default(),
            driver_allocations: 0,
            lanes: Vec::new(),
        };
        if !share.is_supplied() {
            registry::add_pool(pool);
        }
        share
    }

    /// Whether its segments are another allocator's.
    pub fn is_supplied(&self) -> bool {
        self.hooks.as_ref().is_some_and(|hooks| hooks.supplies())
    }

    pub fn stats(&self) -> Stats {
        Stats {
            reserved_bytes: self.reserved,
            active_bytes: self.active,
            driver_allocations: self.driver_allocations,
            ..Stats::default()
        }
    }

    /// Whether its idle pages may be moved or released.
    pub fn gives_up_pages(&self) -> bool {
        self.registrations == 0 && (self.reserves_nothing() || self.tenure.is_over())
    }

    /// Whether its idle pages may go although it is in use.
    fn reserves_nothing(&self) -> bool {
        self.layout == Layout::FreshSegments || self.tenure.pool.id == PoolId::DEFAULT
    }
}

impl Ledger {
    /// The pool's share, made by `make` if need be. It lasts until a [`settle`](Self::settle) finds
    /// no reason for it.
    pub fn open_share(&mut self, pool: PoolId, make: impl FnOnce() -> Share) -> &mut Share {
        self.shares.entry(pool).or_insert_with(|| {
            self.unreserved.insert(pool);
            make()
        })
    }

    /// To be called before `unreserved` is read. A pool comes back to it when it is settled.
    pub(super) fn prune_unreserved(&mut self) {
        self.unreserved.retain(|pool| {
            let share = &self.shares[pool];
            share.reserves_nothing() || !share.tenure.is_in_use()
        });
    }

    pub fn find_share(&mut self, pool: PoolId) -> Option<&mut Share> {
        self.shares.get_mut(&pool)
    }

    /// The share of a pool that has a lane, a promise or a graph.
    pub fn share(&mut self, pool: PoolId) -> &mut Share {
        self.find_share(pool).expect("a share outlasts its lanes")
    }

    pub fn lending_pools(&self) -> Vec<PoolId> {
        let lending = self.shares.iter().filter(|(_, share)| share.lends);
        lending.map(|(&pool, _)| pool).collect()
    }

    /// Ends a `begin`'s use of the pool. False if there is none.
    pub fn release_begin(&mut self, pool: PoolId) -> bool {
        let share = self.find_share(pool);
        let released = share.is_some_and(|share| share.tenure.release_begin());
        self.graph_may_end |= released;
        self.settle(pool);
        released
    }

    /// To be called when a pool loses a use, a graph, a promise or some pages.
    pub fn settle(&mut self, pool: PoolId) {
        let Some(share) = self.shares.get_mut(&pool) else {
            return;
        };
        for graph in share.tenure.take_lapsed() {
            self.graphs.end(graph);
        }
        share.lanes.retain(|&id| {
            let is_empty = self.lanes[id].is_empty();
            if is_empty {
                self.lane_ids.remove(&self.lanes[id].key);
                self.lanes.remove(id);
            }
            !is_empty
        });
        let is_bare = share.lanes.is_empty() && share.reserved.current == 0;
        if is_bare && share.tenure.is_over() && share.promised + share.registrations == 0 {
            if !share.is_supplied() {
                note_ended(&share.tenure.pool, &share.stats());
            }
            self.shares.remove(&pool);
            self.unreserved.remove(&pool);
        } else if !share.tenure.is_in_use() {
            self.unreserved.insert(pool);
        }
    }

    pub(super) fn default_pool(&self) -> &Entry {
        &self.shares[&PoolId::DEFAULT].tenure.pool
    }
}
