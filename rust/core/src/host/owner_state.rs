//! What a block's owner and the block table must both know, with no lock between them.

use std::sync::OnceLock;

use pinhold_os::sync::atomic::AtomicU16;
use pinhold_os::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::idle_checks::IdleChecks;
use crate::driver::Stream;

/// A block that is used on any further stream enters the table.
const MOST_STREAMS: usize = 1 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OwnerState {
    /// In a cache, or freed and still held.
    Unowned,
    /// Owned, and never recorded on a stream.
    Unused,
    /// Owned, and used only on this stream, which is never destroyed.
    UsedOn(StreamNumber),
    /// Owned, and the block table knows of its holds.
    InTable,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct StreamNumber(u16);

/// A stream that is never destroyed.
pub(super) struct LastingStream {
    pub stream: Stream,
    pub idle_checks: Box<IdleChecks>,
}

/// Numbers a heap's lasting streams, so that a block's state is one word.
pub(super) struct LastingStreams(Box<[Slot]>);

type Slot = OnceLock<LastingStream>;

impl Default for LastingStreams {
    fn default() -> Self {
        Self((0..MOST_STREAMS).map(|_| Slot::new()).collect())
    }
}

impl LastingStreams {
    #[inline]
    pub fn number(&self, stream: Stream) -> Option<StreamNumber> {
        let new = || LastingStream {
            stream,
            idle_checks: Box::default(),
        };
        let is_it = |slot: &Slot| slot.get_or_init(new).stream == stream;
        Some(StreamNumber(self.0.iter().position(is_it)? as u16))
    }

    #[inline]
    pub fn get(&self, number: StreamNumber) -> &LastingStream {
        (self.0[usize::from(number.0)].get()).expect("a numbered stream")
    }
}

const UNOWNED: u16 = 0;
const UNUSED: u16 = 1;
const IN_TABLE: u16 = 2;
const FIRST_STREAM: u16 = 3;

/// A shared [`OwnerState`]. Threads may record at once, with the table's lock or without. A program
/// orders its records before its free, so the owner's own changes need no more than a store.
#[derive(Default)]
pub(super) struct SharedState(AtomicU16);

impl SharedState {
    #[inline]
    pub fn get(&self) -> OwnerState {
        decode(self.0.load(Acquire))
    }

    #[inline]
    pub fn set_unused(&self) {
        self.0.store(UNUSED, Relaxed);
    }

    #[inline]
    pub fn set_unowned(&self) {
        self.0.store(UNOWNED, Relaxed);
    }

    /// Makes it [`OwnerState::UsedOn`] this stream. False if it has no owner, or the table must be told.
    #[inline]
    pub fn use_on(&self, stream: StreamNumber) -> bool {
        let used = FIRST_STREAM + stream.0;
        let before = self.0.compare_exchange(UNUSED, used, AcqRel, Acquire);
        before.is_ok() || before == Err(used)
    }

    /// Makes it [`OwnerState::InTable`], and returns what it was. The table must be locked.
    #[inline]
    pub fn enter_table(&self) -> OwnerState {
        match self.0.load(Relaxed) {
            IN_TABLE => OwnerState::InTable,
            _ => decode(self.0.swap(IN_TABLE, AcqRel)),
        }
    }
}

#[inline]
fn decode(word: u16) -> OwnerState {
    match word {
        UNOWNED => OwnerState::Unowned,
        UNUSED => OwnerState::Unused,
        IN_TABLE => OwnerState::InTable,
        _ => OwnerState::UsedOn(StreamNumber(word - FIRST_STREAM)),
    }
}
