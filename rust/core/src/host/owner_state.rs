//! What a block's owner and the block table must both know, with no lock between them.

use pinhold_os::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use pinhold_os::sync::atomic::{AtomicU8, AtomicUsize};

use crate::driver::{Context, Stream};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OwnerState {
    /// In a cache, or freed and still held.
    Unowned,
    /// Owned, and never recorded on a stream.
    Unused,
    /// Owned, and used only on this stream, which is never destroyed.
    UsedOn(Stream),
    /// Owned, and the block table knows of its holds.
    InTable,
}

const UNOWNED: u8 = 0;
const UNUSED: u8 = 1;
const USED: u8 = 2;
const IN_TABLE: u8 = 3;
/// A thread is writing the stream. It counts as in the table: if the table takes the block now, that
/// thread fails, and records there.
const BEING_USED: u8 = 4;

/// A shared [`OwnerState`]. Threads may record at once, with the table's lock or without. A program
/// orders its records before its free, so the owner's own changes need no more than a store.
#[derive(Default)]
pub(super) struct SharedState {
    kind: AtomicU8,
    handle: AtomicUsize,
    context: AtomicUsize,
}

impl SharedState {
    #[inline]
    pub fn get(&self) -> OwnerState {
        self.decode(self.kind.load(Acquire))
    }

    #[inline]
    pub fn set_unused(&self) {
        self.kind.store(UNUSED, Relaxed);
    }

    #[inline]
    pub fn set_unowned(&self) {
        self.kind.store(UNOWNED, Relaxed);
    }

    /// Makes it [`OwnerState::UsedOn`] this stream. False if it has no owner, or the table must be told.
    #[inline]
    pub fn use_on(&self, stream: Stream) -> bool {
        if let Err(kind) = (self.kind).compare_exchange(UNUSED, BEING_USED, Acquire, Acquire) {
            return self.decode(kind) == OwnerState::UsedOn(stream);
        }
        self.handle.store(stream.handle(), Relaxed);
        self.context.store(stream.context().0, Relaxed);
        (self
            .kind
            .compare_exchange(BEING_USED, USED, Release, Relaxed))
        .is_ok()
    }

    /// Makes it [`OwnerState::InTable`], and returns what it was. The table must be locked.
    #[inline]
    pub fn enter_table(&self) -> OwnerState {
        match self.kind.load(Relaxed) {
            IN_TABLE => OwnerState::InTable,
            _ => self.decode(self.kind.swap(IN_TABLE, Acquire)),
        }
    }

    #[inline]
    fn decode(&self, kind: u8) -> OwnerState {
        match kind {
            UNOWNED => OwnerState::Unowned,
            UNUSED => OwnerState::Unused,
            USED => OwnerState::UsedOn(Stream::from_parts(
                self.handle.load(Relaxed),
                Context(self.context.load(Relaxed)),
            )),
            _ => OwnerState::InTable,
        }
    }
}
