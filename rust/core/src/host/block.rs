//! A block as its owner, or a thread's cache, has it.

use std::sync::Arc;

use pinhold_ipc::shared_blocks::{ExportId, SharedBlock};
use pinhold_os::Process;

use super::owner_state::SharedState;
use crate::holds::Graph;

slotmap::new_key_type! { pub(super) struct BlockId; }

/// Keeps some memory mapped until it is dropped.
pub(super) type KeepAlive = Box<dyn Send + Sync>;

/// `H` is its heap.
pub(super) struct Block<H> {
    /// Keeps the memory valid. It stays with a cached block, so a hit touches no shared count.
    pub heap: Arc<H>,
    pub process: Process,
    pub id: BlockId,
    pub state: Arc<SharedState>,
    pub address: usize,
    pub capacity: usize,
    pub size: usize,
    /// Set for a block that was allocated in a capture that records to a pool.
    pub capture: Option<Box<CaptureOrigin>>,
    pub extra: Option<Box<Extra>>,
    /// The next block in a cache's list.
    pub next: Option<Box<Self>>,
}

/// The moment in a capture at which a block was allocated.
pub(super) struct CaptureOrigin {
    pub graph: Graph,
    /// How many nodes the graph had, if that is known.
    pub nodes: Option<usize>,
}

/// What the owner of an unusual block has. Such a block never enters a cache.
pub(super) enum Extra {
    Exported(ExportId, SharedBlock),
    InPlace {
        read_only: bool,
        /// It is here if the bytes were pinned already, and otherwise with their registered range.
        _keep_alive: Option<KeepAlive>,
    },
}
