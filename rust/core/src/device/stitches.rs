//! Stitches: a cache's pages, mapped once more and end to end, so that a block can lie in several
//! free ranges.
//!
//! A stitch owns no memory. A block in one takes its *parts* out of the cache's free ranges like any
//! other block, and only its address is the stitch's. So a stitch can stay mapped, and serves again
//! with no driver call whenever enough of its bytes are free.
//!
//! A page keeps its first address for life, and free ranges are kept at those addresses alone. So
//! making a stitch unmaps nothing, and needs no fence.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::cache::{Backing, BlockCache, CacheKey, Extent, whole};
use super::graphs::{CapturesSeen, LiveGraphs};
use super::growth_policy::{LARGEST_PAGE, Need};
use super::mapping::Mapping;
use crate::driver::DriverResult;
use crate::stitch::{Runs, StitchPlan};
use crate::types::PoolId;
use crate::vmm::{Gpu, PageMapping, Peers};

/// For each cache. A miss reads its stitches, and a trim unmaps their pages one by one.
const MOST_STITCHES: usize = 1 << 10;
const MOST_MAPPINGS: usize = 8 << 10;

/// A block's bytes, at the addresses of its cache's pages.
pub(super) type Parts = SmallVec<[Extent; 1]>;

/// For a block of `capacity` in the cache's free ranges, less the pages in which a graph may use a
/// tensor that has been dropped.
pub(super) fn plan(
    cache: &mut BlockCache,
    graphs: &LiveGraphs,
    capacity: usize,
    need: Need,
) -> StitchPlan<usize> {
    let mut free = Vec::new();
    for mut rest in cache.ranges_at_page_ends() {
        for page in (cache.pages_under(rest)).filter(|page| graphs.may_use(&page.captures)) {
            free.push(rest.clip(0, page.extent.start));
            rest = rest.clip(page.extent.end(), usize::MAX);
        }
        free.push(rest);
    }
    free.retain(|range| range.len > 0);
    let plan_for = |free| StitchPlan::new(free, |address| cache.page_at(address));
    // The default pool has no large segments, and a request that is about to fail takes what there is.
    if cache.key.pool == PoolId::DEFAULT || need == Need::Last {
        return plan_for(free);
    }
    free.retain(|range| !would_keep_a_segment(cache, range));
    loop {
        let plan = plan_for(free.clone());
        let mut parts = plan.parts(capacity).unwrap_or_default();
        let Some(last) = parts.pop().filter(|part| would_keep_a_segment(cache, part)) else {
            return plan;
        };
        // This drops the range of `last` at least, since such a segment is one page and is used once.
        let used: FxHashSet<_> = parts.iter().map(|part| part.segment).collect();
        free.retain(|range| {
            used.contains(&range.segment)
                || !would_keep_a_segment(cache, &range.clip(0, range.start + last.len))
        });
    }
}

/// Whether a block with this part would keep much more of a `MemPool`'s large segment than it uses.
fn would_keep_a_segment(cache: &BlockCache, part: &Extent) -> bool {
    let page = cache.page_at(part.start);
    page.len > LARGEST_PAGE && part.len + LARGEST_PAGE < page.len
}

pub(super) struct Stitch {
    addresses: Extent,
    /// In the stitch's order. No page is there twice.
    mappings: Vec<(Extent, Mapping)>,
    runs: Runs<usize>,
    /// The bytes of its blocks.
    taken: usize,
    last_used: u64,
    captures: CapturesSeen,
}

impl Stitch {
    /// Maps the pages of `parts`, which meet at the ends of pages. Returns where the parts now lie.
    pub fn new(
        gpu: &Gpu,
        peers: &Peers,
        cache: &BlockCache,
        parts: &[Extent],
    ) -> DriverResult<(Self, Extent)> {
        let Backing { pages, offset } = Backing::of(cache, parts).expect("pages of our own");
        let mappings = PageMapping::end_to_end(gpu, &pages, peers)?;
        let addresses = whole(mappings[0].address, pages.iter().map(|it| it.size()).sum());
        let extents = (parts.iter().flat_map(|&part| cache.pages_under(part))).map(|it| it.extent);
        let mappings = Vec::from_iter(extents.zip(mappings.into_iter().map(Mapping::from)));
        let len = parts.iter().map(|part| part.len).sum();
        let block = Extent::new(addresses.start, addresses.start + offset, len);
        let stitch = Self {
            addresses,
            runs: runs_of(&mappings),
            mappings,
            taken: 0,
            last_used: 0,
            captures: CapturesSeen::default(),
        };
        Ok((stitch, block))
    }

    pub fn pages(&self) -> usize {
        self.mappings.len()
    }

    /// `None` unless all of the block is mapped.
    fn parts(&self, block: Extent) -> Option<Parts> {
        let parts: Parts = self.runs.parts(block.start, block.len).collect();
        (parts.iter().map(|part| part.len).sum::<usize>() == block.len).then_some(parts)
    }

    /// Whether no block or graph can use its addresses, once queued work is done.
    fn is_unused(&self, graphs: &LiveGraphs) -> bool {
        self.taken == 0 && !graphs.may_use(&self.captures)
    }

    fn into_mappings(self) -> impl Iterator<Item = Mapping> {
        self.mappings.into_iter().map(|(_, mapping)| mapping)
    }
}

fn runs_of(mappings: &[(Extent, Mapping)]) -> Runs<usize> {
    (mappings.iter().map(|(page, it)| (*page, it.address))).collect()
}

/// A device's stitches.
#[derive(Default)]
pub(super) struct Stitches {
    /// In the order of their making.
    by_cache: FxHashMap<CacheKey, Vec<Stitch>>,
    /// Each one's place among its cache's, by its first address.
    indices: FxHashMap<usize, usize>,
    uses: u64,
}

impl Stitches {
    fn of(&self, key: CacheKey) -> &[Stitch] {
        self.by_cache.get(&key).map_or(&[], Vec::as_slice)
    }

    fn index_anew(&mut self) {
        let all = (self.by_cache.values()).flat_map(|all| all.iter().enumerate());
        self.indices = all.map(|(at, it)| (it.addresses.start, at)).collect();
    }

    pub fn add(&mut self, key: CacheKey, stitch: Stitch) {
        let all = self.by_cache.entry(key).or_default();
        self.indices.insert(stitch.addresses.start, all.len());
        all.push(stitch);
    }

    /// A free place for a block. The oldest stitch is tried first, so a new one changes no choice
    /// that was made before it, and a loop's steps come to be alike.
    pub fn find(&self, cache: &mut BlockCache, capacity: usize) -> Option<Extent> {
        self.find_in(cache.key, capacity, || cache.ranges_at_page_ends())
    }

    /// The same within some `free` ranges, which are in order.
    pub fn find_in(
        &self,
        key: CacheKey,
        capacity: usize,
        free: impl FnOnce() -> Vec<Extent>,
    ) -> Option<Extent> {
        let has_room = |stitch: &&Stitch| stitch.addresses.len - stitch.taken >= capacity;
        let mut fitting = self.of(key).iter().filter(has_room).peekable();
        fitting.peek()?;
        let free = free();
        fitting.find_map(|stitch| {
            let start = stitch.runs.find(&free, capacity)?;
            Some(stitch.addresses.clip(start, start + capacity))
        })
    }

    /// The `len` bytes at `address`, if a stitch has that address.
    pub fn extent_at(&self, key: CacheKey, address: usize, len: usize) -> Option<Extent> {
        let mut all = self.of(key).iter().map(|stitch| stitch.addresses);
        let around = all.find(|each| (each.start..each.end()).contains(&address))?;
        Some(Extent::new(around.segment, address, len))
    }

    /// A block's parts. One in no stitch is its own.
    pub fn parts(&self, key: CacheKey, block: Extent) -> Option<Parts> {
        let Some(&index) = self.indices.get(&block.segment) else {
            return Some(smallvec![block]);
        };
        let stitch = self.of(key).get(index);
        (stitch.filter(|it| it.addresses.start == block.segment)?).parts(block)
    }

    /// Counts a block in or out of its stitch.
    pub fn count_block(&mut self, key: CacheKey, block: Extent, change: isize) {
        let all = self.by_cache.get_mut(&key);
        let stitch = &mut all.expect("a block keeps its stitch")[self.indices[&block.segment]];
        self.uses += 1;
        stitch.taken = (stitch.taken).wrapping_add_signed(change * block.len as isize);
        stitch.last_used = self.uses;
    }

    pub fn note_capture(&mut self, key: CacheKey, serial: u64) {
        let all = self.by_cache.get_mut(&key).into_iter().flatten();
        (all.filter(|stitch| stitch.taken > 0)).for_each(|stitch| stitch.captures.add(serial));
    }

    pub fn is_full(&self, key: CacheKey) -> bool {
        let all = self.of(key);
        let mappings = all.iter().map(Stitch::pages);
        all.len() >= MOST_STITCHES || mappings.sum::<usize>() >= MOST_MAPPINGS
    }

    /// Takes away the unused stitch that served longest ago. Queued work may still use it.
    pub fn evict(
        &mut self,
        key: CacheKey,
        graphs: &LiveGraphs,
    ) -> Option<impl Iterator<Item = Mapping> + use<>> {
        let all = self.by_cache.get_mut(&key)?;
        let unused = (0..all.len()).filter(|&index| all[index].is_unused(graphs));
        let oldest = all.remove(unused.min_by_key(|&index| all[index].last_used)?);
        if all.is_empty() {
            self.by_cache.remove(&key);
        }
        self.index_anew();
        Some(oldest.into_mappings())
    }

    /// Takes away every mapping of the pages that start at `released`. An unused stitch goes whole
    /// with them, if its cache `may_evict`.
    pub fn remove_pages(
        &mut self,
        released: &FxHashSet<usize>,
        graphs: &LiveGraphs,
        mut may_evict: impl FnMut(CacheKey) -> bool,
    ) -> Vec<Mapping> {
        let mut removed = Vec::new();
        let is_released = |page: &Extent| released.contains(&page.start);
        self.by_cache.retain(|&key, all| {
            all.retain_mut(|stitch| {
                if stitch.mappings.iter().any(|(page, _)| is_released(page)) {
                    let goes_whole = stitch.is_unused(graphs) && may_evict(key);
                    let gone =
                        (stitch.mappings).extract_if(.., |m| goes_whole || is_released(&m.0));
                    removed.extend(gone.map(|(_, mapping)| mapping));
                    stitch.runs = runs_of(&stitch.mappings);
                }
                !stitch.mappings.is_empty()
            });
            !all.is_empty()
        });
        self.index_anew();
        removed
    }

    /// Each with its page's own address.
    pub fn mappings_mut(&mut self) -> impl Iterator<Item = (usize, &mut Mapping)> {
        let all = self.by_cache.values_mut().flatten();
        all.flat_map(|stitch| {
            stitch
                .mappings
                .iter_mut()
                .map(|(page, it)| (page.start, it))
        })
    }
}
