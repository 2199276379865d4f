//! How far a pool grows before it stitches, and the sizes of its pages.

use super::cache::SizeClass;
use super::free_ranges::MEDIUM_REQUEST;
use crate::driver::GRANULE;
use crate::stats::Gauge;

/// A pool may exceed its live peak by this share of it, or by [`LEAST_SLACK`], before it looks for
/// idle pages.
const SLACK_SHARE: usize = 128;
const LEAST_SLACK: usize = 2 * GRANULE;
/// Pages that pass between streams save memory that torch would reserve, and cost stitches. So half of
/// that saving is slack, up to this share of the live peak.
const SHARED_SLACK_SHARE: usize = 32;
/// A loop must stitch anew if its large blocks lose a page. So between two large requests that miss,
/// this many small ones get new pages whatever the slack.
const SMALL_PAGES_GRANTED: usize = 2;
/// A stitch maps all of a block's pages, so it must save this share of the block.
const SAVING_SHARE: usize = 32;

/// A page costs the same to create and map whatever its size: about 36 µs on driver 580, up to
/// 128 MiB. Large pages take fewer calls, and small ones waste less, since only whole pages can be
/// stitched or released. So a page is this share of the live peak, or the next of its request.
const PAGE_SHARE: usize = 256;
const REQUEST_SHARE: usize = 32;
/// A block that lives long keeps all of its pages. So one request makes none larger than those of
/// torch's expandable segments, and nothing makes them much larger.
const TORCHS_PAGE: usize = 10 * GRANULE;
pub(super) const LARGEST_PAGE: usize = 16 * GRANULE;

/// A pool that grows with no free in between is loading something, and leaves no holes. It gets a
/// page for each request, or one for this share of what it has loaded.
const LOADING_SHARE: usize = 64;
/// A pool that keeps growing back after trims pays for its pages each time, so they are this share
/// of the peak that it comes back to.
const REGROWTH_SHARE: usize = 48;
/// Two peaks count as the same if they differ by no more than this share.
const SAME_PEAK_SHARE: usize = 8;
/// While sizes rise, each is stitched anew and growth is soon needed. So the pool grows by pages of
/// this share of its peak.
const RISING_SHARE: usize = 96;

/// Sizes count as rising once those that are freed have risen this often, each time by up to this share.
const LEAST_RISES: u8 = 3;
const RISE_SHARE: usize = 32;
/// Blocks that are kept would keep their padding. So it ends once this many rises have left more padded
/// blocks than ever, and while this share of what is live has been loaded.
const MOST_GAINS: u8 = 8;
const LOADED_SHARE: usize = 8;

/// How short memory is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    Ordinary,
    /// A first try has failed, so nothing is padded and every idle page is used.
    Urgent,
    /// The request is about to fail, so a graph's input that was dropped keeps no page, and any segment is stitched.
    Last,
}

/// For a block of `capacity` that needs `growth` in one range, and `lacks` less in a stitch.
pub(super) fn is_worth_a_stitch(growth: usize, lacks: usize, capacity: usize, need: Need) -> bool {
    let least_saving = usize::from(need == Need::Ordinary) * capacity / SAVING_SHARE;
    growth > lacks.next_multiple_of(GRANULE) + least_saving
}

fn allowance(peak: usize) -> usize {
    peak + (peak / SLACK_SHARE).max(LEAST_SLACK)
}

/// How a pool should grow for one request.
pub(super) struct Demand {
    /// How much it may grow before it looks for idle pages.
    pub slack: usize,
    page: usize,
    /// The least that it grows by.
    least: usize,
    /// Whether it grows by whole pages of one size, at the lowest address that will do.
    pub is_on_a_grid: bool,
}

impl Demand {
    /// For a pool that will then have needed `peak`, with pages of at least `page`.
    fn new(peak: usize, reserved: usize, size: usize, page: usize, need: Need) -> Self {
        let slack = usize::from(need == Need::Ordinary) * allowance(peak).saturating_sub(reserved);
        let for_request = (size / REQUEST_SHARE).min(TORCHS_PAGE);
        let page = match SizeClass::of(size) {
            SizeClass::Small => GRANULE,
            SizeClass::Large => page
                .max(for_request)
                .max(peak / PAGE_SHARE)
                .min(LARGEST_PAGE),
        };
        let page = page.next_multiple_of(GRANULE);
        let least = page.min(slack);
        Self {
            slack,
            page,
            least,
            is_on_a_grid: false,
        }
    }

    /// Its slack is a share of its own peak, and its pages of what the `device` has active.
    pub fn of_private_pool(
        active: Gauge,
        reserved: Gauge,
        device: Gauge,
        size: usize,
        need: Need,
    ) -> Self {
        let peak = (active.peak as usize).max(active.current as usize + size);
        let page = device.current as usize / PAGE_SHARE;
        Self::new(peak, reserved.current as usize, size, page, need)
    }

    /// How much to grow by, where `need` would do. Padding lets unlike blocks share a page, so it must
    /// at least save a page.
    pub fn padded(&self, need: usize) -> usize {
        if self.is_on_a_grid {
            return need.next_multiple_of(self.page);
        }
        let least = self.least / GRANULE * GRANULE;
        if 2 * need <= least { least } else { need }
    }

    /// The size of the pages of `len` new bytes, such that the last is not much smaller.
    pub fn page_size(&self, len: usize) -> usize {
        if self.is_on_a_grid {
            return self.page;
        }
        let pages = ((len + self.page / 2) / self.page)
            .max(len.div_ceil(LARGEST_PAGE))
            .max(1);
        len.div_ceil(pages).next_multiple_of(GRANULE)
    }
}

/// The last size that was freed, and how many small rises led to it.
#[derive(Clone, Copy, Default)]
struct Trend {
    size: usize,
    rises: u8,
    /// The most padded blocks at any of those, and how many had more than all before.
    most_padded: usize,
    gains: u8,
}

/// The default pool's, or a `MemPool`'s.
pub(super) struct GrowthPolicy {
    /// Without padding, so that padding comes out of the slack.
    live: usize,
    peak: usize,
    /// Before the last trim.
    earlier_peak: usize,
    /// Before each of the last two trims that came after some use.
    recent_peaks: [usize; 2],
    /// What was live at the last trim.
    live_at_trim: usize,
    /// The growth since the last free of a large block.
    loaded: usize,
    /// The bytes that have passed to another stream since the last trim, each page once.
    shared: usize,
    /// The small requests that have missed since the last large one did.
    small_misses: usize,
    /// How many live blocks have padding.
    padded: usize,
    /// For each power of two.
    trends: [Trend; usize::BITS as usize],
}

impl Default for GrowthPolicy {
    fn default() -> Self {
        Self {
            live: 0,
            peak: 0,
            earlier_peak: 0,
            trends: [Trend::default(); usize::BITS as usize],
            recent_peaks: [0; 2],
            live_at_trim: 0,
            loaded: 0,
            shared: 0,
            small_misses: 0,
            padded: 0,
        }
    }
}

impl GrowthPolicy {
    #[inline]
    pub fn note_taken(&mut self, size: usize, capacity: usize) {
        self.live += size;
        self.peak = self.peak.max(self.live);
        self.padded += usize::from(capacity > size);
    }

    #[inline]
    pub fn note_freed(&mut self, size: usize, capacity: usize) {
        self.live -= size;
        self.padded -= usize::from(capacity > size);
        if SizeClass::of(size) == SizeClass::Small {
            return;
        }
        self.loaded = 0;
        let power = size.ilog2() as usize;
        if size != self.trends[power].size {
            let mut trend = self.trend_to(size).unwrap_or_default();
            trend.gains = (trend.gains).saturating_add((self.padded > trend.most_padded).into());
            trend.most_padded = trend.most_padded.max(self.padded);
            self.trends[power] = Trend { size, ..trend };
        }
    }

    /// The trend that `size` continues with one more rise. It may have just passed a power of two.
    #[inline]
    fn trend_to(&self, size: usize) -> Option<Trend> {
        let power = size.ilog2() as usize;
        let trends = self.trends[power - 1..=power].iter().rev();
        let mut earlier = trends.take_while(|trend| trend.size != size);
        let &trend = earlier.find(|t| t.size < size && size <= t.size + t.size / RISE_SHARE)?;
        let rises = trend.rises.saturating_add(1);
        Some(Trend { rises, ..trend })
    }

    #[inline]
    fn is_rising(&self, size: usize) -> bool {
        (self.trend_to(size)).is_some_and(|it| it.rises > LEAST_RISES && it.gains < MOST_GAINS)
            && self.loaded <= self.live / LOADED_SHARE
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

    pub fn note_growth(&mut self, len: usize) {
        self.loaded += len;
    }

    pub fn note_shared(&mut self, len: usize) {
        self.shared += len;
    }

    pub fn note_miss(&mut self, size_class: SizeClass) {
        self.small_misses = usize::from(size_class == SizeClass::Small) * (self.small_misses + 1);
    }

    /// For a request of `size`, when the pool has `reserved` and the `device` has that much active.
    pub fn demand(
        &self,
        reserved: usize,
        device: Gauge,
        size: usize,
        need: Need,
        has_graphs: bool,
    ) -> Demand {
        let expected = self.recent_peaks[0].min(self.recent_peaks[1]);
        // Stitching on the way back up would not lower the peak that the stats show.
        let peak = (self.peak.max(self.live + size)).max(expected.min(device.peak as usize));
        let regrowth = (expected / REGROWTH_SHARE).min(expected.saturating_sub(reserved));
        let rising = usize::from(self.is_rising(size)) * peak / RISING_SHARE;
        let loading = self.loaded / LOADING_SHARE;
        // torch pads for medium requests too.
        let padding = (regrowth.max(rising)).max(usize::from(size < MEDIUM_REQUEST) * loading);
        let page = padding.max(loading).max(size.min(self.loaded / 2));
        let mut demand = Demand::new(peak, reserved, size, page, need);
        if need == Need::Ordinary {
            let most = self.most_padding(size, regrowth.max(rising));
            demand.least = demand.least.max(padding.min(demand.page)).min(most);
            // Padding that is about to be used is no reason to stitch.
            let padded = regrowth.max(loading).min(LARGEST_PAGE);
            let with_saving = peak + (self.shared / 2).min(peak / SHARED_SLACK_SHARE);
            demand.slack = (allowance(peak + padded).max(with_saving)).saturating_sub(reserved);
            let is_large = SizeClass::of(size) == SizeClass::Large;
            if !is_large && self.small_misses <= SMALL_PAGES_GRANTED {
                demand.slack = demand.slack.max(GRANULE);
            }
            // A graph can be replayed only for tensors at its own addresses. Those come round sooner
            // where a trim leaves one of only a few sets of pages.
            if has_graphs && is_large && reserved < self.recent_peaks[0] {
                (demand.page, demand.is_on_a_grid) = (TORCHS_PAGE, true);
            }
        }
        demand
    }

    /// Blocks that share a page may be freed apart. torch packs medium ones in segments of one size, and
    /// gives a segment to each large one that is loaded.
    fn most_padding(&self, size: usize, soon_used: usize) -> usize {
        match (size < MEDIUM_REQUEST, self.loaded >= size) {
            (true, true) => TORCHS_PAGE,
            (true, false) => TORCHS_PAGE.max(soon_used),
            (false, true) => 0,
            (false, false) => LARGEST_PAGE,
        }
    }

    /// Whether the pool has needed about as much since the last trim as before one of the last two.
    pub fn has_repeated_its_peak(&self) -> bool {
        let is_same = |&before: &usize| self.peak.abs_diff(before) <= before / SAME_PEAK_SHARE;
        self.recent_peaks.iter().any(is_same)
    }

    pub fn live(&self) -> usize {
        self.live
    }

    pub fn highest_peak(&self) -> usize {
        self.peak.max(self.earlier_peak)
    }

    /// After a trim, the pool may have only what it needs from then on.
    pub fn start_over(&mut self) {
        if self.peak > self.live_at_trim {
            self.recent_peaks = [self.peak, self.recent_peaks[0]];
        }
        self.earlier_peak = self.highest_peak();
        (self.peak, self.live_at_trim) = (self.live, self.live);
        (self.loaded, self.shared) = (0, 0);
    }
}
