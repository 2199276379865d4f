//! Counting what users have allocated, and what is being pinned.

use crate::stats::Change;

/// What users have allocated. Each cache keeps one too, for its hits.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// Signed, since a thread may free what another allocated.
    pub requested: i64,
    pub bytes: Change,
    pub blocks: Change,
}

impl Usage {
    #[inline]
    pub fn allocated(&mut self, size: usize, capacity: usize) {
        self.requested += size as i64;
        self.bytes.add(capacity);
        self.blocks.add(1);
    }

    #[inline]
    pub fn reusable(&mut self, capacity: usize) {
        self.bytes.remove(capacity);
        self.blocks.remove(1);
    }

    pub fn append(&mut self, later: Self) {
        self.requested += later.requested;
        self.bytes.append(later.bytes);
        self.blocks.append(later.blocks);
    }
}

/// The driver calls that are pinning or unpinning now, with no lock held, and their bytes.
#[derive(Default)]
pub(super) struct PinCalls {
    pub count: usize,
    pub pinning: usize,
    pub unpinning: usize,
}

impl PinCalls {
    pub fn begin(&mut self, pinning: usize, unpinning: usize) {
        self.count += 1;
        self.pinning += pinning;
        self.unpinning += unpinning;
    }

    pub fn end(&mut self, pinning: usize, unpinning: usize) {
        self.count -= 1;
        self.pinning -= pinning;
        self.unpinning -= unpinning;
    }
}
