//! What a block's owner and the block table must both know, with no lock between them.

use pinhold_os::sync::atomic::Ordering::Relaxed;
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

/// A shared [`OwnerState`]. Relaxed ordering is enough: a program records streams before it frees, and
/// orders the two, and recording happens under the table's lock.
#[derive(Default)]
pub(super) struct SharedState {
    kind: AtomicU8,
    handle: AtomicUsize,
    context: AtomicUsize,
}

impl SharedState {
    #[inline]
    pub fn get(&self) -> OwnerState {
        match self.kind.load(Relaxed) {
            0 => OwnerState::Unowned,
            1 => OwnerState::Unused,
            2 => OwnerState::UsedOn(Stream::from_parts(
                self.handle.load(Relaxed),
                Context(self.context.load(Relaxed)),
            )),
            _ => OwnerState::InTable,
        }
    }

    #[inline]
    pub fn set(&self, state: OwnerState) {
        let kind = match state {
            OwnerState::Unowned => 0,
            OwnerState::Unused => 1,
            OwnerState::UsedOn(stream) => {
                self.handle.store(stream.handle(), Relaxed);
                self.context.store(stream.context().0, Relaxed);
                2
            }
            OwnerState::InTable => 3,
        };
        self.kind.store(kind, Relaxed);
    }
}
