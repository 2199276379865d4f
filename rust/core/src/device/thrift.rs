//! When the default pool moves pages instead of growing, and how it keeps that rare.

use rustc_hash::FxHashMap;

use crate::driver::GRANULE;

/// The pool may exceed its live peak by this share of it, or by [`LEAST_SLACK`], before it moves.
const SLACK_SHARE: usize = 64;
const LEAST_SLACK: usize = 2 * GRANULE;

/// A page costs the same to map whatever its size, and only whole pages move. So pages are this
/// share of the live peak.
const PAGE_SHARE: usize = 128;
const LARGEST_PAGE: usize = 32 * GRANULE;

/// Sizes creep once those that are freed have risen this often, each time by up to this share.
const CREEP_RISES: u8 = 3;
const CREEP_SHARE: usize = 32;

/// How often the same request may move pages at the same live bytes. After that the program is in
/// a loop, and growing ends the driver calls for good.
const MOST_REPEATS: u8 = 2;
/// Live bytes are compared in these units, so that a loop may keep a scalar from each step.
const LIVE_UNIT: usize = 256 << 10;
const MOST_REMEMBERED: usize = 4096;

/// The last size that was freed, and how many small rises led to it.
#[derive(Clone, Copy, Default)]
struct Trend {
    size: usize,
    rises: u8,
}

pub(super) struct Thrift {
    /// Without padding, so that padding comes out of the slack.
    live: usize,
    peak: usize,
    /// Before the last trim.
    earlier_peak: usize,
    /// For each power of two.
    trends: [Trend; usize::BITS as usize],
    moves: FxHashMap<(usize, usize), u8>,
}

impl Default for Thrift {
    fn default() -> Self {
        Self {
            live: 0,
            peak: 0,
            earlier_peak: 0,
            trends: [Trend::default(); usize::BITS as usize],
            moves: FxHashMap::default(),
        }
    }
}

/// The size of the pages of a pool that needs `peak` bytes.
pub(super) fn page_size(peak: usize) -> usize {
    (peak / PAGE_SHARE / GRANULE * GRANULE).clamp(GRANULE, LARGEST_PAGE)
}

impl Thrift {
    #[inline]
    pub fn note_taken(&mut self, size: usize) {
        self.live += size;
        self.peak = self.peak.max(self.live);
    }

    #[inline]
    pub fn note_freed(&mut self, size: usize) {
        self.live -= size;
        let power = size.ilog2() as usize;
        if size != self.trends[power].size {
            let rises = self.rises_to(size);
            self.trends[power] = Trend { size, rises };
        }
    }

    /// How many small rises lead to `size`, which may have just passed a power of two.
    #[inline]
    fn rises_to(&self, size: usize) -> u8 {
        let power = size.ilog2() as usize;
        let mut trends = self.trends[power - 1..=power].iter().rev();
        let trend = trends.find(|t| t.size < size && size <= t.size + t.size / CREEP_SHARE);
        trend.map_or(0, |trend| trend.rises.saturating_add(1))
    }

    #[inline]
    fn creeps(&self, size: usize) -> bool {
        self.rises_to(size) > CREEP_RISES
    }

    /// The capacity for a large block. A cache that is copied to grow never fits where its last
    /// copy was, unless it is given room for some steps at once.
    #[inline]
    pub fn padded(&self, size: usize) -> usize {
        if self.creeps(size) {
            return size.next_multiple_of((1 << size.ilog2()) / CREEP_SHARE);
        }
        size
    }

    /// The live peak, once a request of `size` is served.
    pub fn peak_with(&self, size: usize) -> usize {
        self.peak.max(self.live + size)
    }

    /// How far the pool may grow for that request.
    pub fn allowance(&self, size: usize) -> usize {
        let peak = self.peak_with(size);
        peak + (peak / SLACK_SHARE).max(LEAST_SLACK)
    }

    /// Counts a move for a request of `size`. False if it has moved pages too often.
    pub fn permits_move(&mut self, size: usize) -> bool {
        // Shapes that creep are not fixed, however often they come round.
        if self.creeps(size) || self.moves.len() == MOST_REMEMBERED {
            self.moves.clear();
        }
        let moves = self.moves.entry((size, self.live / LIVE_UNIT)).or_default();
        *moves = moves.saturating_add(1);
        *moves <= MOST_REPEATS
    }

    pub fn highest_peak(&self) -> usize {
        self.peak.max(self.earlier_peak)
    }

    /// After a trim, the past says nothing of what is needed.
    pub fn start_over(&mut self) {
        self.earlier_peak = self.highest_peak();
        self.peak = self.live;
        self.moves.clear();
    }
}
