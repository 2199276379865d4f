//! A block cache: the pages in which one pool serves one stream and size class, like one of torch's
//! lists of free blocks. What is freed there can be taken again at once, because the stream orders
//! the two uses.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::arena::{Arena, GRAIN, MAX_CAPACITY, Search, Span};
use crate::driver::{GRANULE, Stream};
use crate::holds::Fence;
use crate::types::PoolId;
use crate::vmm::{AddressRange, PageMapping};

/// Blocks are multiples of this, as torch's are, and so aligned to it within their address range.
const UNIT: usize = 512;

/// A size as the stats count it.
#[inline]
pub(super) fn rounded(size: usize) -> usize {
    size.clamp(1, MAX_CAPACITY).next_multiple_of(UNIT)
}

/// Small requests have caches of their own, so that one which lives long keeps no large page from
/// moving or from being released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum SizeClass {
    Small,
    Large,
}

impl SizeClass {
    #[inline]
    pub fn of(size: usize) -> Self {
        if size <= 1 << 20 {
            Self::Small
        } else {
            Self::Large
        }
    }
}

/// Addresses in an address range or a segment, which is named by its first address.
pub(super) type Extent = Span<usize>;

pub(super) fn whole(start: usize, len: usize) -> Extent {
    Extent::new(start, start, len)
}

/// Aligned more finely than blocks are, since another allocator's segment may be.
type Ranges = Arena<usize, GRAIN>;

slotmap::new_key_type! { pub(super) struct CacheId; }

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct CacheKey {
    pub pool: PoolId,
    pub stream: usize,
    pub size_class: SizeClass,
}

pub(super) struct Page {
    pub extent: Extent,
    /// `None` for another allocator's segment.
    pub mapping: Option<PageMapping>,
    /// Rises in the order of creation.
    pub serial: u64,
    /// The serial numbers of the first and last capture that began while it had a block.
    pub captures: Option<RangeInclusive<u64>>,
}

/// Addresses that serve no new block, and that queued work may still use.
pub(super) struct PendingUnmap {
    pub key: CacheKey,
    pub extent: Extent,
    /// `None` for another allocator's segment.
    pub mapping: Option<PageMapping>,
    /// Whether the page lives on at another address.
    pub is_remapped: bool,
}

/// Where a cache can grow to fit a request.
#[derive(Clone, Copy)]
pub(super) struct Gap {
    pub unmapped: Extent,
    /// The free bytes that end where it starts.
    pub lead: usize,
    /// How much of it must be mapped.
    pub need: usize,
}

impl Gap {
    /// How much must be mapped for `capacity`, in a new address range if there is no gap.
    pub fn need(gap: Option<Self>, capacity: usize) -> usize {
        gap.map_or(capacity.next_multiple_of(GRANULE), |gap| gap.need)
    }
}

pub(super) struct BlockCache {
    pub key: CacheKey,
    pub stream: Stream,
    /// Whether the stream is never destroyed, so that it can take an event at any time.
    pub lasting: bool,
    /// A fence that is behind every free so far.
    pub fence: Option<Fence>,
    pub pages: BTreeMap<usize, Page>,
    free: Ranges,
    /// Free, and not merged yet, since the next request often has its size.
    last_freed: Option<Extent>,
    /// The parts of its address ranges that have no mapping.
    unmapped: Ranges,
    pub address_ranges: FxHashMap<usize, Arc<AddressRange>>,
}

impl BlockCache {
    pub fn new(key: CacheKey, stream: Stream) -> Self {
        Self {
            key,
            stream,
            lasting: false,
            fence: None,
            pages: BTreeMap::new(),
            free: Arena::default(),
            last_freed: None,
            unmapped: Arena::default(),
            address_ranges: FxHashMap::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pages.is_empty() && self.address_ranges.is_empty()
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

    /// Adds a page that is mapped, and that only this cache's stream may still be using.
    pub fn add_page(&mut self, page: Page) {
        if let Some(gap) = self.unmapped.starting_at(page.extent.start) {
            self.unmapped.remove(gap);
            self.unmapped.give(gap.clip(page.extent.end(), usize::MAX));
        }
        self.fence = None;
        self.free.give(page.extent);
        self.pages.insert(page.extent.start, page);
    }

    /// Takes idle pages away. Their addresses are neither free nor unmapped until they are vacated.
    pub fn remove_pages(&mut self, extents: &[Extent]) -> Vec<Page> {
        assert!(self.free().cut(extents), "the pages are idle");
        let remove = |extent: &Extent| self.pages.remove(&extent.start).expect("a cache's page");
        extents.iter().map(remove).collect()
    }

    pub fn add_address_range(&mut self, range: Arc<AddressRange>) -> Extent {
        let all = whole(range.start, range.len);
        self.address_ranges.insert(range.start, range);
        self.unmapped.give(all);
        all
    }

    /// Notes that addresses are unmapped, and frees their range if nothing else is in it.
    pub fn vacate(&mut self, extent: Extent) {
        self.unmapped.give(extent);
        let all = whole(extent.segment, self.address_ranges[&extent.segment].len);
        if self.unmapped.starting_at(all.start) == Some(all) {
            self.unmapped.remove(all);
            self.address_ranges.remove(&all.start);
        }
    }

    /// The gap that needs least. With a `margin`, it has that much more than it needs. With none,
    /// filling a gap may instead join the free ranges at its ends.
    pub fn gap(&mut self, capacity: usize, margin: usize) -> Option<Gap> {
        self.free();
        let gap = |unmapped: Extent| {
            let len_here = |range: Option<Extent>| {
                let range = range.filter(|range| range.segment == unmapped.segment);
                range.map_or(0, |range| range.len)
            };
            let lead = len_here(self.free.ending_at(unmapped.start));
            let need = capacity.saturating_sub(lead).next_multiple_of(GRANULE);
            let fits = match margin {
                0 => {
                    lead + unmapped.len + len_here(self.free.starting_at(unmapped.end()))
                        >= capacity
                }
                _ => unmapped.len >= need + margin,
            };
            let need = need.min(unmapped.len);
            fits.then_some(Gap {
                unmapped,
                lead,
                need,
            })
        };
        let gaps = self.unmapped.ranges().filter_map(gap);
        gaps.min_by_key(|gap| (gap.need, gap.unmapped.start))
    }
}
