//! Flags: the part of a team's control block that streams read and write.
//!
//! A graph bakes its values in, so a flag is no counter. Its sender waits until it is empty and
//! fills it, and its receiver waits until it is full and empties it.
//!
//! A stream's wait has no deadline, and the streams go on writing after one is released. So each
//! wait reads the flag together with the word after it, which only hosts write. Poison there lets
//! every wait pass, for good.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use pinhold_core::driver::Step;
use pinhold_os::{Words, page_size};

/// The number of signal slots. Each channel that a team has in use takes one.
pub(crate) const SLOTS: usize = 2048;

const EMPTY: u32 = 1;
const FULL: u32 = 2;
const POISON: u32 = 1;
/// The flag, the poison, the sender's status and the receiver's.
const CELL_WORDS: usize = 4;

/// A cell for each signal slot, sender and receiver.
pub(crate) struct Flags {
    pub words: Words<AtomicU32>,
    pub members: usize,
}

/// One side of a signal: it waits until the flag has one value, and gives it the other.
#[derive(Clone, Copy)]
pub(crate) struct Transition<'a> {
    flag: &'a AtomicU32,
    change: (u32, u32),
    /// While this side's stream is at the flag, its timeout in milliseconds. Otherwise 0.
    pub status: &'a AtomicU32,
}

impl Flags {
    pub fn bytes(members: usize) -> usize {
        (4 * CELL_WORDS * SLOTS * members * members).next_multiple_of(page_size())
    }

    fn cells(&self, slot: usize) -> &[[AtomicU32; CELL_WORDS]] {
        let pairs = self.members * self.members;
        &self.words.as_chunks().0[slot * pairs..][..pairs]
    }

    pub fn put(&self, slot: usize, sender: usize, receiver: usize) -> Transition<'_> {
        let [flag, _, status, _] = &self.cells(slot)[sender * self.members + receiver];
        Transition {
            flag,
            change: (EMPTY, FULL),
            status,
        }
    }

    pub fn take(&self, slot: usize, sender: usize, receiver: usize) -> Transition<'_> {
        let [flag, _, _, status] = &self.cells(slot)[sender * self.members + receiver];
        Transition {
            flag,
            change: (FULL, EMPTY),
            status,
        }
    }

    /// Readies a slot that nothing uses.
    pub fn reset(&self, slot: usize) {
        (self.cells(slot).iter()).for_each(|[flag, ..]| flag.store(EMPTY, SeqCst));
    }

    pub fn poison(&self) {
        let cells = (0..SLOTS).flat_map(|slot| self.cells(slot));
        cells.for_each(|[_, poison, ..]| poison.store(POISON, SeqCst));
    }
}

pub(crate) fn write(word: &AtomicU32, value: u32) -> Step {
    let address = word.as_ptr() as usize;
    Step::Write { address, value }
}

impl Transition<'_> {
    /// Does it on the host, unless that needs a wait.
    pub fn attempt(self) -> bool {
        let (from, to) = self.change;
        self.flag.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }

    /// The steps that do it on a stream.
    pub fn steps(self) -> [Step; 2] {
        let ((from, to), address) = (self.change, self.flag.as_ptr() as usize);
        let any_of = u64::from(POISON) << 32 | u64::from(from);
        [Step::Await { address, any_of }, write(self.flag, to)]
    }
}
