//! What a pool other than the default one has of the host's memory.
//!
//! It pins nothing of its own. It takes each block from the default pool, and keeps the range once
//! nothing holds the block. So a pool costs exactly the bytes that it has used.

use rustc_hash::FxHashSet;

use super::block::BlockId;
use super::page_map::{SegmentId, SegmentSpan};
use crate::arena::Arena;
use crate::holds::BytesByHold;
use crate::info::PoolInfo;
use crate::pools::PoolMemory;
use crate::types::Role;

#[derive(Default)]
pub(super) struct HostPool {
    /// Of its blocks.
    pub bytes: BytesByHold,
    pub owned: FxHashSet<BlockId>,
    /// Of those, as they were asked for.
    pub requested: usize,
    /// Made on first need, since most graphs' pools stay empty.
    pub idle: Option<Box<Arena<SegmentId>>>,
}

impl HostPool {
    pub fn idle_ranges(&self) -> impl Iterator<Item = SegmentSpan> {
        self.idle.iter().flat_map(|arena| arena.ranges())
    }
}

impl PoolMemory for HostPool {
    fn is_private(&self, pool: &PoolInfo) -> bool {
        pool.role == Role::Graph
    }
}
