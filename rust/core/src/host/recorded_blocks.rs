//! The blocks that one thread has lately recorded on streams, so that it finds them again with no lock.
//!
//! An entry is never taken out. Each new block gets a new state, so
//! that of a block which has left the table stays unowned for good.

use std::ops::Range;
use std::sync::Arc;

use super::owner_state::SharedState;

/// Several times the blocks that two batches have.
const ENTRY_BITS: u32 = 9;

type Entry = (Range<usize>, Arc<SharedState>);

/// A new entry replaces the one that has its place. It is empty until the first.
#[derive(Default)]
pub(super) struct RecordedBlocks(Vec<Option<Entry>>);

impl RecordedBlocks {
    /// Notes the block that was recorded by `address`.
    pub fn insert(&mut self, address: usize, entry: Entry) {
        self.0.resize(1 << ENTRY_BITS, None);
        self.0[place(address)] = Some(entry);
    }

    /// The state of a block that has or had `address`.
    #[inline]
    pub fn get(&self, address: usize) -> Option<&SharedState> {
        let (bytes, state) = self.0.get(place(address))?.as_ref()?;
        bytes.contains(&address).then_some(state)
    }
}

/// Fibonacci hashing, which keeps evenly spaced addresses apart.
#[inline]
fn place(address: usize) -> usize {
    ((address as u64 >> 8).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - ENTRY_BITS)) as usize
}
