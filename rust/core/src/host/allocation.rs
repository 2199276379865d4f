//! The owner hold.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use pinhold_ipc::shared_blocks::{ExportId, IpcHandle, SharedBlock};
use pinhold_os::Process;

use super::cache;
use super::captures::Birth;
use super::heap::Heap;
use super::ledger::{Anchor, BlockId};
use super::tag::Tag;
use crate::driver::StreamRef;
use crate::wait::Interrupt;
use crate::{Covers, Error, Result, history};

/// A block that is out of the arena: with its owner, or in a thread's cache.
pub(super) struct Block {
    /// Keeps the memory valid. It stays with a cached block, so a hit touches no shared count.
    pub heap: Arc<Heap>,
    pub process: Process,
    pub id: BlockId,
    pub tag: Arc<Tag>,
    pub address: usize,
    pub capacity: usize,
    pub size: usize,
    /// Set for a block that was allocated in a capture that records to a pool.
    pub birth: Option<Box<Birth>>,
    pub extra: Option<Box<Extra>>,
    /// The next block in a cache's list.
    pub next: Option<Box<Block>>,
}

/// What the owner of an unusual block has. Such a block never enters a cache.
pub(super) enum Extra {
    Lent(ExportId, SharedBlock),
    /// The anchor is here if the bytes were pinned already, and otherwise with their site.
    InPlace {
        read_only: bool,
        _anchor: Option<Anchor>,
    },
}

/// Pinned bytes with one owner. Once it is dropped and no stream or graph holds them, they are
/// reused.
pub struct Allocation(Option<Box<Block>>);

impl Allocation {
    #[inline]
    pub(super) fn new(block: Box<Block>) -> Self {
        Self(Some(block))
    }

    pub(super) fn lend_out(mut self) -> Result<Self> {
        let block = self.0.as_mut().expect("a block until drop");
        block.heap.clone().lend_out(block).map(|()| self)
    }

    /// The first byte. The same pointer is valid in kernels.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.block().address as *mut u8
    }

    /// The size that was asked for.
    pub fn size(&self) -> usize {
        self.block().size
    }

    /// True for memory that was pinned in place and cannot be written.
    pub fn is_read_only(&self) -> bool {
        let extra = self.block().extra.as_deref();
        matches!(extra, Some(Extra::InPlace { read_only, .. }) if *read_only)
    }

    /// For a shared allocation, what another process gives to [`SharedBlock::open`]. The bytes are held
    /// until it has done that and let go. This first waits until the allocation
    /// [`is_idle`](Self::is_idle), because the other process cannot.
    pub fn ipc_handle(&self, interrupt: Interrupt<'_>) -> Result<Option<IpcHandle>> {
        let Some(Extra::Lent(_, own)) = self.block().extra.as_deref() else {
            return Ok(None);
        };
        if self.block().process.is_current() {
            self.wait(interrupt)?;
        }
        Ok(Some(own.send()))
    }

    /// Another name for [`ipc_handle`](Self::ipc_handle).
    pub fn ticket(&self, interrupt: Interrupt<'_>) -> Result<Option<IpcHandle>> {
        self.ipc_handle(interrupt)
    }

    /// Holds the bytes for the work queued on `stream` so far, or for the graph it is capturing.
    pub fn record_stream(&self, stream: StreamRef) -> Result<()> {
        self.heap()?
            .record(self.block().address, stream, Covers::Queued)
            .map(drop)
    }

    /// Whether all work recorded on streams is done, and no collective holds it. A graph's replays
    /// cannot be seen.
    pub fn is_idle(&self) -> Result<bool> {
        self.heap()?.is_idle(self.block().id)
    }

    /// Waits until [`is_idle`](Self::is_idle).
    pub fn wait(&self, interrupt: Interrupt<'_>) -> Result<()> {
        self.heap()?.wait_until_idle(self.block().id, interrupt)
    }

    /// Turns the allocation into a token for C code to own.
    #[inline]
    pub fn into_raw(self) -> *mut c_void {
        Box::into_raw(
            std::mem::ManuallyDrop::new(self)
                .0
                .take()
                .expect("a block until drop"),
        )
        .cast()
    }

    /// Takes a token back.
    ///
    /// # Safety
    /// `token` came from [`into_raw`](Self::into_raw), and is not used again.
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn from_raw(token: *mut c_void) -> Self {
        // SAFETY: the caller passes on the only pointer to this box.
        Self::new(unsafe { Box::from_raw(token.cast()) })
    }

    #[inline]
    fn block(&self) -> &Block {
        self.0.as_ref().expect("a block until drop")
    }

    fn heap(&self) -> Result<&Heap> {
        let block = self.block();
        block
            .process
            .is_current()
            .then_some(&*block.heap)
            .ok_or(Error::Inherited)
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        let Some(block) = self.0.take() else { return };
        if !block.process.is_current() {
            return disown(block);
        }
        if history::is_on() && !matches!(block.extra.as_deref(), Some(Extra::InPlace { .. })) {
            history::note_gone(&block.heap.settings.pool.home, block.address, block.size);
        }
        if let Err(block) = cache::push(block) {
            Heap::free(block);
        }
    }
}

/// In a forked child the bytes and the books are the parent's, but a loan or an anchor is its own.
#[cold]
fn disown(mut block: Box<Block>) {
    block.extra = None;
    std::mem::forget(block);
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Allocation({} bytes at {:p})",
            self.size(),
            self.as_ptr()
        )
    }
}
