//! What a pool has of a device.

use std::sync::Arc;

use super::cache::CacheId;
use super::client::SegmentHooks;
use super::graphs::CapturesSeen;
use super::growth_policy::GrowthPolicy;
use crate::Gauge;
use crate::info::PoolInfo;
use crate::pools::PoolMemory;
use crate::types::PoolId;

/// How a pool's memory is made up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Layout {
    /// Pages end to end, which blocks may cross, as in torch's expandable segments.
    #[default]
    Pages,
    /// Separate segments of one page each. NCCL cannot register a buffer that spans pages.
    Segments,
    /// The same, with one block to a segment.
    WholeSegments,
    /// A new segment for each request, for a caller that does its own caching.
    FreshSegments,
}

/// Which pools get their new blocks from the client's `cudaMalloc`. Those with an allocator of their own
/// or a registration never do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum LegacyPools {
    /// None.
    NoPool,
    /// All but the default pool.
    Private,
    /// All.
    All,
}

/// How a communicator has registered a pool. Its memory stays mapped where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registration {
    /// Each rank registers its own segments, so the pool may grow.
    Local,
    /// All ranks register each segment together, so it may not.
    Symmetric,
}

/// Only a pool that is awake serves requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum SleepState {
    #[default]
    Awake,
    /// A sleep or a wake is copying, so it gives up no page.
    Changing,
    Asleep,
}

#[derive(Default)]
pub(super) struct DevicePool {
    pub sleep: SleepState,
    pub layout: Layout,
    /// Whether it may turn from segments to pages.
    pub may_page: bool,
    /// Whether it has had pages from the start, and never takes segments from `cudaMalloc`.
    pub keeps_pages: bool,
    /// Whether its user has been told that it turned too soon to be registered.
    pub has_warned: bool,
    /// Whether a communicator has asked for its segments, and is not known to have let them go.
    pub is_listed_for_nccl: bool,
    /// The bytes whose owners have freed them, held or not.
    pub freed: usize,
    /// For one that could turn at first.
    pub policy: Option<Box<GrowthPolicy>>,
    pub has_checkpoint: bool,
    pub hooks: Option<Arc<dyn SegmentHooks>>,
    /// Whether its free ranges serve the default pool as a last resort.
    pub use_on_oom: bool,
    pub symmetric_registrations: usize,
    pub caches: Vec<CacheId>,
    /// The captures that began while it had a graph, which its pages were not told of.
    pub captures: CapturesSeen,
}

impl DevicePool {
    pub fn new(layout: Layout, hooks: Option<Arc<dyn SegmentHooks>>) -> Self {
        let may_page = hooks.as_ref().is_some_and(|hooks| !hooks.supplies());
        Self {
            layout,
            may_page,
            policy: may_page.then(Box::default),
            hooks,
            ..Self::default()
        }
    }

    /// Whether it had segments at first, and has pages now.
    pub fn has_turned(&self) -> bool {
        self.layout == Layout::Pages && self.policy.is_some()
    }

    /// Whether its idle pages can go to another pool. A `MemPool`'s are released with it.
    pub fn passes_pages_on(&self) -> bool {
        self.layout == Layout::Pages && self.hooks.is_none()
    }
}

impl PoolMemory for DevicePool {
    fn is_private(&self, pool: &PoolInfo) -> bool {
        self.layout != Layout::FreshSegments && pool.id != PoolId::DEFAULT
    }

    fn is_external(&self) -> bool {
        self.hooks.as_ref().is_some_and(|hooks| hooks.supplies())
    }
}

/// What a request or a free needs of its pool.
pub(super) struct PoolView<'a> {
    pub layout: Layout,
    /// `None` for a graph's own pool, and for one that could never turn to pages.
    pub policy: Option<&'a mut GrowthPolicy>,
    /// `None` for the default pool, whose requests count only in the device's stats.
    pub active: Option<&'a mut Gauge>,
}

impl PoolView<'_> {
    #[inline(always)]
    pub fn note_taken(self, size: usize, capacity: usize) {
        self.policy
            .into_iter()
            .for_each(|it| it.note_taken(size, capacity));
        self.active.into_iter().for_each(|it| it.add(size));
    }

    #[inline(always)]
    pub fn note_freed(self, size: usize, capacity: usize) {
        self.policy
            .into_iter()
            .for_each(|it| it.note_freed(size, capacity));
        self.active.into_iter().for_each(|it| it.remove(size));
    }
}
