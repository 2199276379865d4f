//! What the registry says of a pool.

use std::sync::Arc;

use super::{Entry, PoolId, Role};
use crate::{Hold, Stats};

/// How much a report has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// The totals.
    Totals,
    /// Also every block that something holds.
    Blocks,
}

/// Bytes that are not free for every request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockReport {
    /// The first byte.
    pub address: usize,
    /// The length, as rounded up.
    pub len: usize,
    /// Never empty. The bytes count under the first.
    pub holds: Vec<Hold>,
    /// Where it was allocated, if the allocator looks for hazards.
    pub site: Option<Arc<str>>,
}

/// The part of a report that the pool's allocator has.
#[derive(Default)]
#[doc(hidden)]
pub struct Figures {
    pub recording: bool,
    pub stats: Stats,
    pub blocks: Vec<BlockReport>,
}

/// A pool at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolReport {
    /// The same for the pools of one allocator, and for no other.
    pub allocator: u64,
    /// The kind of memory: `"host"`, `"device"` or `"symmetric"`.
    pub kind: &'static str,
    /// The ordinal of the device whose memory it is.
    pub device: Option<u32>,
    /// Unique within the allocator.
    pub id: PoolId,
    /// How it came to be.
    pub role: Role,
    /// Its name, which is made up for all but named pools.
    pub name: String,
    /// One for its allocator or handle, each scope, and each `begin` that has had no `release`.
    pub use_count: usize,
    /// Whether it is between a `begin` and an `end`.
    pub recording: bool,
    /// A default pool has its allocator's, which covers the other pools too.
    pub limit: Option<usize>,
    /// Its share of the allocator's requested, held and reserved bytes and driver allocations, and
    /// the peak of its active bytes.
    pub stats: Stats,
    /// In the order of their addresses. Empty unless asked for.
    pub blocks: Vec<BlockReport>,
}

impl BlockReport {
    #[doc(hidden)]
    pub fn new(address: usize, len: usize, holds: Vec<Hold>) -> Self {
        Self {
            address,
            len,
            holds,
            site: None,
        }
    }
}

impl PoolReport {
    pub(super) fn new(pool: &Entry, mut figures: Figures) -> Self {
        figures.blocks.sort_by_key(|block| block.address);
        Self {
            allocator: pool.home.serial,
            kind: pool.home.kind,
            device: pool.home.device,
            id: pool.id,
            role: pool.role,
            name: pool.name.clone(),
            use_count: pool.uses(),
            recording: figures.recording,
            limit: pool.limit_if_set(),
            stats: figures.stats,
            blocks: figures.blocks,
        }
    }
}
