//! A named pool, as its user has it.

use std::sync::Arc;

use super::scope::Scope;
use crate::info::{AllocatorInfo, PoolInfo};
use crate::registry;
use crate::{Detail, PoolId, Result, Role, Stats};

/// A part of an allocator's memory with stats and a limit of its own. It keeps the blocks that
/// are freed in it for its own requests.
///
/// Dropping it closes it, with no unpinning. Its allocations stay valid.
pub struct Pool(Arc<PoolInfo>);

impl Pool {
    pub(crate) fn create(
        allocator: &Arc<AllocatorInfo>,
        id: PoolId,
        name: &str,
        limit: Option<usize>,
    ) -> Result<Self> {
        let info = PoolInfo::new(allocator, id, Role::Named, name.into());
        info.add_use();
        info.set_limit(limit);
        registry::add_named_pool(&info)?;
        Ok(Self(info))
    }

    pub(crate) fn info(&self) -> &Arc<PoolInfo> {
        &self.0
    }

    /// Its id. A host pool's equals none of torch's.
    pub fn id(&self) -> PoolId {
        self.0.id
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Routes this thread's requests to the pool while the scope lives. The innermost wins.
    pub fn enter(&self) -> Result<Scope> {
        self.0.check_open()?;
        Ok(Scope::enter(&self.0))
    }

    /// The most that the pool may have.
    pub fn limit(&self) -> Option<usize> {
        self.0.limit_if_set()
    }

    /// Sets the limit, and trims a pool that is above it. Live allocations stay.
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        self.0.set_limit(limit);
        if self.stats().reserved_bytes.current as usize > self.0.limit() {
            self.trim()?;
        }
        Ok(())
    }

    /// Its share of the allocator's requested, held and reserved bytes and driver allocations.
    pub fn stats(&self) -> Stats {
        registry::allocators(Some(&self.0.allocator))
            .find_map(|allocator| registry::usage_of(allocator, Detail::Totals).remove(&self.0.id))
            .map(|usage| usage.stats)
            .unwrap_or_default()
    }

    /// Gives up its idle memory, and returns how much. What that leaves wholly idle goes back to
    /// the OS, which waits for running kernels. The rest goes to the default pool.
    pub fn trim(&self) -> Result<usize> {
        registry::allocators(Some(&self.0.allocator))
            .map(|allocator| allocator.trim_pool(self.0.id))
            .sum()
    }

    /// Trims the pool, and makes it refuse requests. A second call does no harm.
    pub fn close(&self) -> Result<()> {
        let trimmed = self.trim();
        self.end_use_once();
        trimmed.map(drop)
    }

    /// Whether it has been closed.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    fn end_use_once(&self) {
        if self.0.close() {
            registry::end_use(&self.0);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.end_use_once();
    }
}
