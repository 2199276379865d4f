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

pub(crate) const EMPTY: u32 = 1;
pub(crate) const FULL: u32 = 2;
const POISON: u32 = 1;
const CELL_WORDS: usize = 4;

/// A cell for each signal slot, sender and receiver.
pub(crate) struct Flags {
    pub words: Words<AtomicU32>,
    pub members: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Cell<'a> {
    pub flag: &'a AtomicU32,
    poison: &'a AtomicU32,
    /// While the sender's stream is at this cell, its timeout in milliseconds. Otherwise 0.
    pub sending: &'a AtomicU32,
    /// The same for the receiver's.
    pub receiving: &'a AtomicU32,
}

impl Flags {
    pub fn bytes(members: usize) -> usize {
        (4 * CELL_WORDS * SLOTS * members * members).next_multiple_of(page_size())
    }

    pub fn cell(&self, slot: usize, from: usize, to: usize) -> Cell<'_> {
        let first = CELL_WORDS * ((slot * self.members + from) * self.members + to);
        let [flag, poison, sending, receiving] = [0, 1, 2, 3].map(|i| &self.words[first + i]);
        Cell {
            flag,
            poison,
            sending,
            receiving,
        }
    }

    fn cells(&self, slot: usize) -> impl Iterator<Item = Cell<'_>> {
        let pairs = 0..self.members * self.members;
        pairs.map(move |pair| self.cell(slot, pair / self.members, pair % self.members))
    }

    /// Readies a slot that nothing uses.
    pub fn reset(&self, slot: usize) {
        (self.cells(slot)).for_each(|cell| cell.flag.store(EMPTY, SeqCst));
    }

    pub fn poison(&self) {
        let cells = (0..SLOTS).flat_map(|slot| self.cells(slot));
        cells.for_each(|cell| cell.poison.store(POISON, SeqCst));
    }
}

pub(crate) fn write(word: &AtomicU32, value: u32) -> Step {
    let address = word.as_ptr() as usize;
    Step::Write { address, value }
}

impl Cell<'_> {
    /// The steps that wait until the flag is `from`, and make it `to`.
    pub fn transition(self, from: u32, to: u32) -> [Step; 2] {
        let address = self.flag.as_ptr() as usize;
        let any_of = u64::from(POISON) << 32 | u64::from(from);
        [Step::Await { address, any_of }, write(self.flag, to)]
    }
}
