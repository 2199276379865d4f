//! A block as its owner, or a thread's cache, has it.

use std::sync::Arc;

use pinhold_ipc::shared_blocks::{ExportId, SharedBlock};
use pinhold_os::Process;

use super::owner_state::SharedState;
use super::remote_frees::RemoteFrees;
use super::usage::Usage;
use crate::driver::Stream;
use crate::holds::{Graph, StreamEvent};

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
    /// Where a thread other than the one that allocated it frees it to. A large block with none
    /// enters no cache.
    pub home: Option<Arc<RemoteFrees<Box<Self>>>>,
    /// What a freed block waits for, while it is in no batch.
    pub hold: Option<StreamEvent>,
}

impl<H> Block<H> {
    /// If it was used on a stream, it is then held with no event until [`set_event`](Self::set_event).
    #[inline]
    pub fn end_ownership(&mut self, used_on: Option<Stream>) {
        self.state.set_unowned();
        self.hold = used_on.map(StreamEvent::deferred);
    }

    /// Counts that free.
    #[inline]
    pub fn count_free(&self, usage: &mut Usage) {
        usage.requested -= self.size as i64;
        if self.hold.is_none() {
            usage.reusable(self.capacity);
        }
    }

    #[inline]
    pub fn lacks_event(&self) -> bool {
        self.hold.as_ref().is_some_and(StreamEvent::is_deferred)
    }

    /// Takes the event that was recorded at a block's free. False if this is not that block.
    pub fn set_event(&mut self, id: BlockId, event: &mut Option<StreamEvent>) -> bool {
        let is_it = self.id == id && self.lacks_event();
        if is_it && event.is_some() {
            self.hold = event.take();
        }
        is_it
    }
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
