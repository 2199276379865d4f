//! When the default pool remaps pages instead of growing, and how it keeps that rare.

use rustc_hash::FxHashMap;

use crate::driver::GRANULE;

/// The pool may exceed its live peak by this share of it, or by [`LEAST_SLACK`], before it remaps.
const SLACK_SHARE: usize = 64;
const LEAST_SLACK: usize = 2 * GRANULE;

/// A page costs the same to map whatever its size, and only whole pages move. So pages are this
/// share of the live peak.
const PAGE_SHARE: usize = 128;
const LARGEST_PAGE: usize = 32 * GRANULE;

/// Sizes count as rising once those that are freed have risen this often, each time by up to this share.
const LEAST_RISES: u8 = 3;
const RISE_SHARE: usize = 32;

/// How often the same request may remap pages at the same live bytes. After that the program is in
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

pub(super) struct GrowthPolicy {
    /// Without padding, so that padding comes out of the slack.
    live: usize,
    peak: usize,
    /// Before the last trim.
    earlier_peak: usize,
    /// For each power of two.
    trends: [Trend; usize::BITS as usize],
    remaps: FxHashMap<(usize, usize), u8>,
}

impl Default for GrowthPolicy {
    fn default() -> Self {
        Self {
            live: 0,
            peak: 0,
            earlier_peak: 0,
            trends: [Trend::default(); usize::BITS as usize],
            remaps: FxHashMap::default(),
        }
    }
}

/// The size of the pages of a pool that needs `peak` bytes.
pub(super) fn page_size(peak: usize) -> usize {
    (peak / PAGE_SHARE / GRANULE * GRANULE).clamp(GRANULE, LARGEST_PAGE)
}

impl GrowthPolicy {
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
        let trend = trends.find(|t| t.size < size && size <= t.size + t.size / RISE_SHARE);
        trend.map_or(0, |trend| trend.rises.saturating_add(1))
    }

    #[inline]
    fn is_rising(&self, size: usize) -> bool {
        self.rises_to(size) > LEAST_RISES
    }

    /// The capacity for a large block. A cache that is copied to grow never fits where its last
    /// copy was, unless it is given room for some steps at once.
    #[inline]
    pub fn padded(&self, size: usize) -> usize {
        if self.is_rising(size) {
            return size.next_multiple_of((1 << size.ilog2()) / RISE_SHARE);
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

    /// Counts a remap for a request of `size`. False if it has remapped pages too often.
    pub fn permits_remap(&mut self, size: usize) -> bool {
        // Shapes that keep rising are not fixed, however often they come round.
        if self.is_rising(size) || self.remaps.len() == MOST_REMEMBERED {
            self.remaps.clear();
        }
        let request = (size, self.live / LIVE_UNIT);
        let remaps = self.remaps.entry(request).or_default();
        *remaps = remaps.saturating_add(1);
        *remaps <= MOST_REPEATS
    }

    pub fn highest_peak(&self) -> usize {
        self.peak.max(self.earlier_peak)
    }

    /// After a trim, the past says nothing of what is needed.
    pub fn start_over(&mut self) {
        self.earlier_peak = self.highest_peak();
        self.peak = self.live;
        self.remaps.clear();
    }
}
