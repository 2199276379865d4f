//! An allocator's settings.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use crate::info::{PoolInfo, RoutingFlag};

/// Says where the calling thread is in its program.
pub(super) type Locate = dyn Fn() -> Option<String> + Send + Sync;

/// What exists before the heap does, and what a forked child keeps.
pub(super) struct Settings {
    /// The default pool, whose limit is the allocator's.
    pub pool: Arc<PoolInfo>,
    pub floor: AtomicUsize,
    /// The floor that a warning has said could not be pinned.
    pub unmet_floor: AtomicUsize,
    /// `usize::MAX` for no ceiling.
    pub max_idle: AtomicUsize,
    /// Set while the allocator looks for hazards.
    pub locate: OnceLock<(Box<Locate>, RoutingFlag)>,
}

impl Settings {
    pub fn new() -> Self {
        Self {
            pool: PoolInfo::for_new_allocator("host", None),
            floor: 0.into(),
            unmet_floor: 0.into(),
            max_idle: usize::MAX.into(),
            locate: OnceLock::new(),
        }
    }

    pub fn limit(&self) -> usize {
        self.pool.limit()
    }

    pub fn floor(&self) -> usize {
        self.floor.load(Ordering::Relaxed)
    }

    pub fn max_idle(&self) -> usize {
        self.max_idle.load(Ordering::Relaxed)
    }
}
