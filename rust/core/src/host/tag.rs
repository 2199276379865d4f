//! What a block's owner and the ledger must both know, with no lock between them.

use pinhold_os::sync::atomic::Ordering::Relaxed;
use pinhold_os::sync::atomic::{AtomicU8, AtomicUsize};

use crate::driver::{Context, Stream};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// In a cache, or freed and still held.
    Unowned,
    /// Owned, and never recorded on a stream.
    Unused,
    /// Owned, and used only on this stream, which is never destroyed.
    UsedOn(Stream),
    /// Owned, and the ledger knows of its holds.
    InLedger,
}

/// A shared [`State`]. Relaxed ordering is enough: a program records streams before it frees, and
/// orders the two, and recording happens under the ledger's lock.
#[derive(Default)]
pub(super) struct Tag {
    kind: AtomicU8,
    handle: AtomicUsize,
    context: AtomicUsize,
}

impl Tag {
    #[inline]
    pub fn get(&self) -> State {
        match self.kind.load(Relaxed) {
            0 => State::Unowned,
            1 => State::Unused,
            2 => State::UsedOn(Stream::from_parts(
                self.handle.load(Relaxed),
                Context(self.context.load(Relaxed)),
            )),
            _ => State::InLedger,
        }
    }

    #[inline]
    pub fn set(&self, state: State) {
        let kind = match state {
            State::Unowned => 0,
            State::Unused => 1,
            State::UsedOn(stream) => {
                self.handle.store(stream.handle(), Relaxed);
                self.context.store(stream.context().0, Relaxed);
                2
            }
            State::InLedger => 3,
        };
        self.kind.store(kind, Relaxed);
    }
}
