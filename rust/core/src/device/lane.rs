//! A lane: the pages in which one pool serves one stream. What is freed there can be taken again at
//! once, because the stream orders the two uses.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use crate::PoolId;
use crate::arena::{Arena, GRAIN, Search, Span};
use crate::driver::Stream;
use crate::driver::{GRANULE, PageHandle};
use crate::holds::Fence;

/// Blocks are multiples of this, as torch's are, and so aligned to it within their region.
pub(super) const UNIT: usize = 512;
/// Requests up to this size have lanes of their own, so that one which lives long keeps no large
/// page from moving or from being released.
pub(super) const SMALL: usize = 1 << 20;

/// Addresses in a region, which is named by its first address.
pub(super) type Extent = Span<usize>;

/// Aligned more finely than blocks are, since another allocator's segment may be.
type Ranges = Arena<usize, GRAIN>;

slotmap::new_key_type! { pub(super) struct LaneId; }

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LaneKey {
    pub pool: PoolId,
    pub stream: usize,
    pub small: bool,
}

pub(super) struct Page {
    pub extent: Extent,
    /// `None` for another allocator's segment.
    pub handle: Option<PageHandle>,
    /// Rises in the order of creation.
    pub serial: u64,
    /// The serial numbers of the first and last capture that began while it had a block.
    pub captures: Option<RangeInclusive<u64>>,
}

/// Where a lane can grow to fit a request.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub hole: Extent,
    /// The free bytes that end where the hole starts.
    pub lead: usize,
    /// How much of the hole must be filled.
    pub need: usize,
}

pub(super) struct Lane {
    pub key: LaneKey,
    pub stream: Stream,
    /// Whether the stream is never destroyed, so that it can be marked at any time.
    pub lasting: bool,
    /// A fence that is behind every free so far.
    pub fence: Option<Fence>,
    pub pages: BTreeMap<usize, Page>,
    free: Ranges,
    /// Free, and not merged yet, since the next request often has its size.
    last_freed: Option<Extent>,
    /// Reserved addresses with nothing mapped.
    holes: Ranges,
    /// The length of each region that the lane has reserved.
    regions: FxHashMap<usize, usize>,
}

impl Lane {
    pub fn new(key: LaneKey, stream: Stream) -> Self {
        Self {
            key,
            stream,
            lasting: false,
            fence: None,
            pages: BTreeMap::new(),
            free: Arena::default(),
            last_freed: None,
            holes: Arena::default(),
            regions: FxHashMap::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pages.is_empty() && self.regions.is_empty()
    }

    #[inline]
    pub fn take(&mut self, capacity: usize, search: Search) -> Option<Extent> {
        let again = self.last_freed.take_if(|last| last.len == capacity);
        again.or_else(|| self.free().take(capacity, search))
    }

    /// Takes all of a free segment that fits.
    pub fn take_whole(&mut self, capacity: usize) -> Option<Extent> {
        let part = self.free().take(capacity, Search::Thorough)?;
        self.free.give(part);
        let whole = self.free.starting_at(part.segment)?;
        self.free.remove(whole);
        Some(whole)
    }

    /// Takes `len` free bytes at `address`, or with no splitting the segment that starts there.
    pub fn take_at(&mut self, address: usize, len: usize, may_split: bool) -> Option<Extent> {
        let end = address.checked_add(len)?;
        let is_around = |range: &Extent| range.start <= address && end <= range.end();
        let range = self.free().ranges().find(is_around)?;
        let part = if may_split {
            range.clip(address, end)
        } else {
            range
        };
        let is_aligned = part.start == address && (address - range.segment).is_multiple_of(UNIT);
        (is_aligned && self.free.cut(&[part])).then_some(part)
    }

    #[inline]
    pub fn give(&mut self, extent: Extent) {
        self.fence = None;
        if let Some(earlier) = self.last_freed.replace(extent) {
            self.free.give(earlier);
        }
    }

    /// All that is free, merged.
    #[inline]
    pub fn free(&mut self) -> &mut Ranges {
        if let Some(last) = self.last_freed.take() {
            self.free.give(last);
        }
        &mut self.free
    }

    /// Each free range, with the pages that lie wholly in it.
    pub fn free_ranges(&mut self) -> impl Iterator<Item = (Extent, impl Iterator<Item = &Page>)> {
        self.free();
        let pages = &self.pages;
        self.free.ranges().map(move |range| {
            let starting = (range.len >= GRANULE).then(|| pages.range(range.start..range.end()));
            let inside = starting.into_iter().flatten().map(|(_, page)| page);
            (range, inside.filter(move |p| p.extent.end() <= range.end()))
        })
    }

    pub fn idle_pages(&mut self) -> impl Iterator<Item = &Page> {
        self.free_ranges().flat_map(|(_, pages)| pages)
    }

    /// Each run of pages, with the serial number of its first.
    pub fn runs(&self) -> Vec<(Extent, u64)> {
        let mut runs: Vec<(Extent, u64)> = Vec::new();
        for page in self.pages.values() {
            match runs.last_mut() {
                Some((run, _))
                    if (run.segment, run.end()) == (page.extent.segment, page.extent.start) =>
                {
                    run.len += page.extent.len;
                }
                _ => runs.push((page.extent, page.serial)),
            }
        }
        runs
    }

    /// Adds a page that is mapped, and that only this lane's stream may still be using.
    pub fn add_page(&mut self, page: Page) {
        if let Some(hole) = self.holes.starting_at(page.extent.start) {
            self.holes.remove(hole);
            self.holes.give(hole.clip(page.extent.end(), usize::MAX));
        }
        self.fence = None;
        self.free.give(page.extent);
        self.pages.insert(page.extent.start, page);
    }

    /// Takes idle pages away. Their addresses are neither free nor holes until they are vacated.
    pub fn remove_pages(&mut self, extents: &[Extent]) -> Vec<Page> {
        assert!(self.free().cut(extents), "the pages are idle");
        let remove = |extent: &Extent| self.pages.remove(&extent.start).expect("a lane's page");
        extents.iter().map(remove).collect()
    }

    pub fn add_region(&mut self, start: usize, len: usize) -> Extent {
        let region = Extent {
            segment: start,
            start,
            len,
        };
        self.regions.insert(start, len);
        self.holes.give(region);
        region
    }

    /// Makes addresses a hole again. Returns their region if that is all of it, and forgets it.
    pub fn vacate(&mut self, extent: Extent) -> Option<Extent> {
        self.holes.give(extent);
        let hole = self.holes.starting_at(extent.segment)?;
        (hole.len == self.regions[&extent.segment]).then(|| {
            self.holes.remove(hole);
            self.regions.remove(&extent.segment);
            hole
        })
    }

    /// The site that needs least. With a `margin`, the hole has that much more than it needs. With
    /// none, filling a hole may instead join the free ranges at its ends.
    pub fn site(&mut self, capacity: usize, margin: usize) -> Option<Site> {
        self.free();
        let site = |hole: Extent| {
            let len_here = |range: Option<Extent>| {
                let range = range.filter(|range| range.segment == hole.segment);
                range.map_or(0, |range| range.len)
            };
            let lead = len_here(self.free.ending_at(hole.start));
            let need = capacity.saturating_sub(lead).next_multiple_of(GRANULE);
            let fits = match margin {
                0 => lead + hole.len + len_here(self.free.starting_at(hole.end())) >= capacity,
                _ => hole.len >= need + margin,
            };
            let need = need.min(hole.len);
            fits.then_some(Site { hole, lead, need })
        };
        let sites = self.holes.ranges().filter_map(site);
        sites.min_by_key(|site| (site.need, site.hole.start))
    }
}
