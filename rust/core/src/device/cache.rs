//! A block cache: the pages in which one pool serves one stream and size class, like one of torch's
//! lists of free blocks. What is freed there can be taken again at once, because the stream orders
//! the two uses.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::arena::MAX_CAPACITY;
use crate::driver::{GRANULE, Stream};
use crate::history::Stack;
use crate::holds::Fence;
use crate::types::PoolId;
use crate::vmm::PhysicalPage;

pub(super) use super::free_ranges::Extent;
use super::free_ranges::FreeRanges;
use super::graphs::CapturesSeen;
use super::mapping::Mapping;

/// A cache that has this many frees before anyone asks for its pages forgets their fences.
const MOST_UNREAD_FREES: usize = 4096;

/// Blocks are multiples of this, as torch's are, and so aligned to it within their address range.
const UNIT: usize = 512;

/// A size as the stats count it.
#[inline]
pub(super) fn rounded(size: usize) -> usize {
    size.clamp(1, MAX_CAPACITY).next_multiple_of(UNIT)
}

/// Small requests have caches of their own, so that one which lives long keeps no large page.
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

pub(super) fn is_aligned(block: Extent) -> bool {
    (block.start - block.segment).is_multiple_of(UNIT)
}

pub(super) fn whole(start: usize, len: usize) -> Extent {
    Extent::new(start, start, len)
}

slotmap::new_key_type! { pub(super) struct CacheId; }

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CacheKey {
    pub pool: PoolId,
    pub stream: usize,
    pub size_class: SizeClass,
    /// Whether it has segments from the client's `cudaMalloc`, whatever its pool has otherwise.
    /// Such caches are in each pool, so that their blocks keep its id, holds and stats.
    pub is_legacy: bool,
}

impl Hash for CacheKey {
    /// As one word, since each word costs every request a multiplication.
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let pool = self.pool.0.rotate_left(48) ^ self.pool.1.rotate_left(24);
        state.write_u64(pool ^ ((self.stream as u64) << 1) ^ self.size_class as u64);
    }
}

/// What is known to come after the work on the blocks that were freed in a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LastUse {
    Unknown,
    Before(Fence),
    /// A barrier or a device sync that is under way.
    BeforeNextBarrier,
    BeforeBarrier,
    /// Unlike a barrier, it covers external streams.
    BeforeDeviceSync,
}

pub(super) struct Page {
    pub extent: Extent,
    /// `None` for another allocator's segment.
    pub mapping: Option<Mapping>,
    pub is_asleep: bool,
    /// Whether it is host memory. Such a page never sleeps, and never passes to another cache.
    pub is_on_host: bool,
    /// Whether its address range grew for large requests.
    pub is_for_large: bool,
    /// Rises in the order of creation.
    pub serial: u64,
    pub captures: CapturesSeen,
    /// As of [`BlockCache::read_frees`].
    pub last_use: LastUse,
    /// How often it has passed to another cache, and the device's count of blocks when it last did.
    pub transfers: (u32, i64),
    /// Of the request that it was created for, if the history was on.
    pub stack: Option<Stack>,
}

/// A page that serves no new block, and that queued work may still use.
pub(super) struct PendingUnmap {
    pub key: CacheKey,
    pub extent: Extent,
    /// `None` for another allocator's segment.
    pub mapping: Option<Mapping>,
    pub is_asleep: bool,
    pub is_on_host: bool,
}

pub(super) struct BlockCache {
    pub key: CacheKey,
    pub stream: Stream,
    /// Whether the stream is never destroyed, so that it can take an event at any time.
    pub lasting: bool,
    pub pages: BTreeMap<usize, Page>,
    free: FreeRanges,
    /// The last block that was taken, if nothing else has changed since. If it is freed, the same
    /// request would get it again, so it is not merged until another comes.
    last_taken: Option<Extent>,
    is_last_taken_free: bool,
    /// While some page's last use is known, the frees that have made that untrue.
    unread_frees: Option<Vec<Extent>>,
}

impl BlockCache {
    pub fn new(key: CacheKey, stream: Stream) -> Self {
        Self {
            key,
            stream,
            lasting: false,
            pages: BTreeMap::new(),
            free: FreeRanges::default(),
            last_taken: None,
            is_last_taken_free: false,
            unread_frees: None,
        }
    }

    #[inline(always)]
    pub fn take(&mut self, capacity: usize) -> Option<Extent> {
        if self.is_last_taken_free && self.last_taken.is_some_and(|last| last.len == capacity) {
            self.is_last_taken_free = false;
        } else {
            self.last_taken = self.free().take(capacity);
        }
        // Field by field: a copy of the whole is read back in wider loads than wrote it, which stalls.
        let last = self.last_taken.as_ref()?;
        Some(Extent {
            start: last.start,
            len: last.len,
            segment: last.segment,
        })
    }

    /// Takes all of a free segment that fits.
    pub fn take_whole(&mut self, capacity: usize) -> Option<Extent> {
        let part = self.free().take(capacity)?;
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
        (part.start == address && is_aligned(part) && self.free.cut(&[part])).then_some(part)
    }

    #[inline(always)]
    pub fn give(&mut self, extent: Extent) {
        if (self.last_taken).is_some_and(|last| last.start == extent.start) {
            self.is_last_taken_free = true;
        } else {
            self.free().give(extent);
        }
    }

    /// All that is free, merged.
    #[inline]
    pub fn free(&mut self) -> &mut FreeRanges {
        if let Some(last) = self.last_taken.take()
            && std::mem::take(&mut self.is_last_taken_free)
        {
            self.free.give(last);
        }
        &mut self.free
    }

    /// The free ranges that could be in a stitch, in order. A page ends at a multiple of the granule.
    pub fn ranges_at_page_ends(&mut self) -> Vec<Extent> {
        let may_reach = |range: &Extent| range.start.next_multiple_of(GRANULE) <= range.end();
        let mut all: Vec<_> = self.free().ranges().filter(may_reach).collect();
        all.sort_unstable_by_key(|range| range.start);
        all
    }

    /// The page that has a mapped address.
    pub fn page_at(&self, address: usize) -> Extent {
        let (_, page) = (self.pages.range(..=address).next_back()).expect("a mapped address");
        page.extent
    }

    pub fn pages_under(&self, extent: Extent) -> impl Iterator<Item = &Page> + use<'_> {
        let first = self.page_at(extent.start).start;
        self.pages.range(first..extent.end()).map(|(_, page)| page)
    }

    /// How much of some bytes is in pages that sleep.
    pub fn sleeping_in(&self, extent: Extent) -> usize {
        let asleep = self.pages_under(extent).filter(|page| page.is_asleep);
        (asleep.map(|page| page.extent.clip(extent.start, extent.end()).len)).sum()
    }

    /// The pages that lie wholly in a free range.
    pub fn pages_in(&self, range: Extent) -> impl Iterator<Item = &Page> + use<'_> {
        let starting = (range.len >= GRANULE).then(|| self.pages.range(range.start..range.end()));
        let inside = starting.into_iter().flatten().map(|(_, page)| page);
        inside.filter(move |page| page.extent.end() <= range.end())
    }

    /// Those on the device.
    pub fn idle_pages(&mut self) -> impl Iterator<Item = &Page> {
        self.free();
        let cache = &*self;
        (cache.free.ranges_for(GRANULE)).flat_map(|range| cache.pages_in(range))
    }

    /// Those on the host too.
    pub fn all_idle_pages(&mut self) -> impl Iterator<Item = &Page> {
        self.free();
        let cache = &*self;
        let ranges = cache.free.ranges_for(GRANULE).chain(cache.free.on_host());
        ranges.flat_map(|range| cache.pages_in(range))
    }

    /// How much of a block's parts is in host pages.
    pub fn spilled_in(&self, parts: &[Extent]) -> usize {
        let on_host = parts.iter().filter(|&&part| self.free.is_on_host(part));
        on_host.map(|part| part.len).sum()
    }

    /// The same for all its blocks.
    pub fn spilled(&self) -> usize {
        self.free.spilled()
    }

    /// Each run of pages, with the serial number of its first.
    pub fn runs(&self) -> Vec<(Extent, u64)> {
        let mut runs: Vec<(Extent, u64)> = Vec::new();
        for page in self.pages.values() {
            match runs.last_mut() {
                Some((run, _)) if run.precedes(page.extent) => run.len += page.extent.len,
                _ => runs.push((page.extent, page.serial)),
            }
        }
        runs
    }

    /// Adds a page that is mapped, and that any stream may use at once.
    pub fn add_page(&mut self, mut page: Page) {
        page.last_use = LastUse::Unknown;
        if page.is_for_large {
            self.free.note_for_large(page.extent.segment);
        }
        if page.is_on_host {
            self.free.note_on_host(page.extent);
        }
        self.free().give(page.extent);
        self.pages.insert(page.extent.start, page);
    }

    /// Takes idle pages away.
    pub fn remove_pages(&mut self, extents: &[Extent]) -> Vec<Page> {
        assert!(self.free().cut(extents), "the pages are idle");
        let remove = |extent: &Extent| self.pages.remove(&extent.start).expect("a cache's page");
        let removed = extents.iter().map(remove).collect();
        (extents.iter()).for_each(|&page| self.free.note_not_on_host(page));
        let first_page = |segment| self.pages.range(segment..).next();
        let has_pages = |it| first_page(it).is_some_and(|(_, page)| page.extent.segment == it);
        self.free.retain_for_large(has_pages);
        removed
    }

    /// Notes a capture on each page that has a block. False if all have.
    pub fn note_capture(&mut self, serial: u64) -> bool {
        let mut idle: Vec<_> = self
            .all_idle_pages()
            .map(|page| page.extent.start)
            .collect();
        idle.sort_unstable();
        for (start, page) in &mut self.pages {
            if idle.binary_search(start).is_err() {
                page.captures.add(serial);
            }
        }
        !idle.is_empty()
    }

    /// For when a trim would have released those pages, after which no graph could use them.
    pub fn forget_captures_of_idle_pages(&mut self) {
        for start in Vec::from_iter(self.all_idle_pages().map(|page| page.extent.start)) {
            (self.pages.entry(start)).and_modify(|page| page.captures = CapturesSeen::default());
        }
    }

    /// Notes that work on some bytes may have been queued until now.
    #[inline(always)]
    pub fn note_use(&mut self, extent: Extent) {
        match &mut self.unread_frees {
            None => {}
            Some(frees) if frees.len() < MOST_UNREAD_FREES => frees.push(extent),
            Some(_) => self.forget_last_uses(),
        }
    }

    #[cold]
    fn forget_last_uses(&mut self) {
        self.unread_frees = None;
        (self.pages.values_mut()).for_each(|page| page.last_use = LastUse::Unknown);
    }

    /// Brings each page's last use up to date.
    pub fn read_frees(&mut self) {
        for freed in self.unread_frees.iter_mut().flat_map(|all| all.drain(..)) {
            let before_end = self.pages.range_mut(..freed.end()).rev();
            let under = before_end.take_while(|(_, page)| page.extent.end() > freed.start);
            under.for_each(|(_, page)| page.last_use = LastUse::Unknown);
        }
    }

    /// Notes a fence that is behind every free so far.
    pub fn note_fence(&mut self, fence: Fence) {
        self.update_last_uses(|old| (old == LastUse::Unknown).then_some(LastUse::Before(fence)));
    }

    pub fn begin_barrier(&mut self) {
        self.update_last_uses(|_| Some(LastUse::BeforeNextBarrier));
    }

    pub fn end_barrier(&mut self, outcome: LastUse) {
        self.update_last_uses(|old| (old == LastUse::BeforeNextBarrier).then_some(outcome));
    }

    fn update_last_uses(&mut self, new: impl Fn(LastUse) -> Option<LastUse>) {
        self.read_frees();
        self.unread_frees.get_or_insert_default();
        for page in self.pages.values_mut() {
            page.last_use = new(page.last_use).unwrap_or(page.last_use);
        }
    }
}

/// Pages end to end, and where a block starts in them.
pub(super) struct Backing {
    pub pages: Vec<Arc<PhysicalPage>>,
    pub offset: usize,
}

impl Backing {
    /// For a block's `parts`. An error has the start of another allocator's segment.
    pub fn of(cache: &BlockCache, parts: &[Extent]) -> Result<Self, usize> {
        let first = cache.page_at(parts[0].start).start;
        let pages = parts.iter().flat_map(|&part| cache.pages_under(part));
        let pages = pages.map(|page| Some(page.mapping.as_ref()?.page()?.clone()));
        Ok(Self {
            pages: pages.collect::<Option<_>>().ok_or(first)?,
            offset: parts[0].start - first,
        })
    }
}
