//! What is known of an allocator and of a pool with no lock, and before any driver has started.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::error::{Error, Result};
use crate::types::{PoolId, Role, next_serial};

/// A forked child keeps it, though it starts its allocator again.
pub struct AllocatorInfo {
    /// The kind of memory.
    pub kind: &'static str,
    /// Whose memory it is, unless it is the host's.
    pub device: Option<u32>,
    pub serial: u64,
    /// The sum of the live [`RoutingFlag`]s, so that one load clears the fast path.
    routing: AtomicU64,
}

impl AllocatorInfo {
    #[inline]
    pub(crate) fn is_routing(&self) -> bool {
        self.routing.load(Relaxed) != 0
    }

    pub(crate) fn has_recordings(&self) -> bool {
        self.routing.load(Relaxed) >= RoutingFlag::RECORDING
    }
}

/// While this lives, the allocator asks of each request which pool it goes to.
pub(crate) struct RoutingFlag(Arc<AllocatorInfo>, u64);

impl RoutingFlag {
    pub const OTHER: u64 = 1;
    /// Counted apart, because only recordings cost other threads a lock.
    pub const RECORDING: u64 = 1 << 32;

    pub fn new(allocator: &Arc<AllocatorInfo>, weight: u64) -> Self {
        allocator.routing.fetch_add(weight, Relaxed);
        Self(allocator.clone(), weight)
    }
}

impl Drop for RoutingFlag {
    fn drop(&mut self) {
        self.0.routing.fetch_sub(self.1, Relaxed);
    }
}

/// It lives as long as a handle, a route or a pool table refers to it.
pub struct PoolInfo {
    pub allocator: Arc<AllocatorInfo>,
    pub id: PoolId,
    pub role: Role,
    pub name: String,
    limit: AtomicUsize,
    /// One for its allocator or handle, each scope, and each `begin` that has had no `release`.
    uses: AtomicUsize,
    closed: AtomicBool,
}

impl PoolInfo {
    /// The default pool of a new allocator. Its limit is the allocator's.
    pub fn for_new_allocator(kind: &'static str, device: Option<u32>) -> Arc<Self> {
        let allocator = Arc::new(AllocatorInfo {
            kind,
            device,
            serial: next_serial(),
            routing: 0.into(),
        });
        let pool = Self::new(&allocator, PoolId::DEFAULT, Role::Default, "default".into());
        pool.add_use();
        pool
    }

    /// A pool with no use yet.
    pub(crate) fn new(
        allocator: &Arc<AllocatorInfo>,
        id: PoolId,
        role: Role,
        name: String,
    ) -> Arc<Self> {
        Arc::new(Self {
            allocator: allocator.clone(),
            id,
            role,
            name,
            limit: usize::MAX.into(),
            uses: 0.into(),
            closed: false.into(),
        })
    }

    /// `usize::MAX` where there is none.
    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub(crate) fn limit_if_set(&self) -> Option<usize> {
        Some(self.limit()).filter(|&limit| limit != usize::MAX)
    }

    pub(crate) fn set_limit(&self, limit: Option<usize>) {
        self.limit.store(limit.unwrap_or(usize::MAX), Relaxed);
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.is_closed() {
            return Err(Error::PoolClosed(self.name.clone()));
        }
        Ok(())
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// False if it was closed already.
    pub(crate) fn close(&self) -> bool {
        !self.closed.swap(true, SeqCst)
    }

    pub(crate) fn use_count(&self) -> usize {
        self.uses.load(SeqCst)
    }

    pub(crate) fn add_use(&self) {
        self.uses.fetch_add(1, SeqCst);
    }

    /// True if it was the last.
    pub(crate) fn remove_use(&self) -> bool {
        self.uses.fetch_sub(1, SeqCst) == 1
    }
}
