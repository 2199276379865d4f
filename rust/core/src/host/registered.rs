//! The ranges that are pinned in place: memory that others have mapped. Each is a block in no
//! segment, whose owners are the allocations that lie in it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::block::{BlockId, KeepAlive};

/// One registration.
pub(super) struct RegisteredRange {
    pub bytes: Range<usize>,
    pub keep_alive: KeepAlive,
    pub read_only: bool,
    pub block: BlockId,
}

#[derive(Default)]
pub(super) struct RegisteredRanges {
    /// They start at any byte, which the address map cannot index.
    by_start: BTreeMap<usize, RegisteredRange>,
    /// Nothing holds these, and they are yet to be unpinned.
    ended: Vec<RegisteredRange>,
    /// Of both kinds.
    pub bytes: usize,
    /// Of those that have an owner.
    pub owned_bytes: usize,
    pub is_unpinning: bool,
}

impl RegisteredRanges {
    /// Adds one that has an owner.
    pub fn add(&mut self, range: RegisteredRange) {
        self.bytes += range.bytes.len();
        self.owned_bytes += range.bytes.len();
        self.by_start.insert(range.bytes.start, range);
    }

    /// The last one that has any of `bytes`.
    pub fn overlapping(&self, bytes: Range<usize>) -> Option<&RegisteredRange> {
        let (_, range) = self.by_start.range(..bytes.end).next_back()?;
        (range.bytes.end > bytes.start).then_some(range)
    }

    pub fn end(&mut self, start: usize) {
        self.ended.extend(self.by_start.remove(&start));
    }

    /// Whether one has lost its owners, and is not unpinned yet.
    pub fn has_freed(&self) -> bool {
        self.bytes > self.owned_bytes || self.is_unpinning
    }

    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// Those to unpin, and their bytes. If there are any, the caller resets `is_unpinning`.
    pub fn take_ended(&mut self) -> (Vec<RegisteredRange>, usize) {
        let bytes = self.ended.iter().map(|range| range.bytes.len()).sum();
        self.bytes -= bytes;
        self.is_unpinning = bytes > 0;
        (std::mem::take(&mut self.ended), bytes)
    }
}
