//! What a pool has of a device.

use std::sync::Arc;

use super::cache::CacheId;
use super::client::SegmentHooks;
use super::graphs::CapturesSeen;
use super::growth_policy::GrowthPolicy;
use crate::info::PoolInfo;
use crate::pools::PoolMemory;
use crate::types::PoolId;

/// How a pool's memory is made up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Layout {
    /// Pages end to end, which blocks may cross, as in torch's expandable segments.
    #[default]
    Pages,
    /// Separate segments of one page each, which is what NCCL can register.
    Segments,
    /// The same, with one block to a segment.
    WholeSegments,
    /// A new segment for each request, for a caller that does its own caching.
    FreshSegments,
}

/// When a pool of [`Layout::Segments`] turns to [`Layout::Pages`].
///
/// A collective can hang if only some ranks' buffers are registered. So this follows from the order of
/// the program's own calls, and never from sizes or from the GPU's progress, which differ by rank.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Paging {
    #[default]
    Never,
    AfterAFree,
    AtNextRequest,
}

/// How a communicator has registered a pool. Its memory stays mapped where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registration {
    /// Each rank registers its own segments, so the pool may grow.
    Local,
    /// All ranks register each segment together, so it may not.
    Symmetric,
}

#[derive(Default)]
pub(super) struct DevicePool {
    pub layout: Layout,
    pub paging: Paging,
    /// For a pool that began with segments and may turn to pages.
    pub policy: Option<Box<GrowthPolicy>>,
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
            paging: if may_page {
                Paging::AfterAFree
            } else {
                Paging::Never
            },
            policy: may_page.then(Box::default),
            hooks,
            ..Self::default()
        }
    }

    #[inline]
    pub fn note_free(&mut self) {
        if self.paging == Paging::AfterAFree {
            self.paging = Paging::AtNextRequest;
        }
    }

    #[inline]
    pub fn note_request(&mut self) {
        if (self.layout, self.paging) == (Layout::Segments, Paging::AtNextRequest) {
            self.layout = Layout::Pages;
        }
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
