//! Idle pages passing from one block cache to another. They keep their addresses, so the driver is
//! not called.

use std::cmp::Reverse;

use super::block_table::BlockTable;
use super::cache::{BlockCache, CacheId, Extent, LastUse, Page, SizeClass};
use super::growth_policy::Need;
use super::pages;
use super::reuse::{Reuse, reusable_caches};
use crate::driver::GRANULE;
use crate::pools::PoolTracker;
use crate::stats::Gauge;
use crate::types::PoolId;

/// A cache of small blocks would want its last idle pages back at once.
const SMALL_PAGES_KEPT: usize = 2;
/// If many small pages went back and forth, a loop's large blocks would be stitched anew from them
/// at each step. So past this many, a cache of small blocks grows rather than take from large ones.
/// Releasing large pages to make room would save that memory, but large blocks would then be
/// stitched from hundreds of small pages at each step.
const MANY_SMALL_PAGES: usize = 32;
/// A fence is an event on each of over 100 streams. So while memory is not short, one is requested only
/// for this share of what is reserved, and once the last has passed.
const FENCE_SHARE: usize = 512;
/// A private pool never gives a page back. So while memory is not short, it takes none that leaves it
/// more than this share of itself to spare.
const EXCESS_SHARE: usize = 128;
/// Each miss reads all idle pages. So a cache of small blocks takes this share of its pages more at once.
const BATCH_SHARE: usize = 16;
/// If a loop's pages went back and forth for ever, so would its fences and stitches. So each transfer of a
/// page multiplies the wait for its next by this. The loop's caches then come to have their own pages, and
/// one that is no longer used still gives them up.
const WAIT_FACTOR: u64 = 16;

#[derive(Clone, Copy)]
pub(super) struct IdlePage {
    cache: CacheId,
    pub extent: Extent,
    last_use: LastUse,
}

/// The largest page that a cache takes from one of large blocks. One small block may keep a page for ever.
/// So their cache takes only one that is larger than its own, and while memory is not short, none that is
/// larger than itself.
fn largest_page(cache: &BlockCache, need: Need) -> usize {
    match (cache.key.size_class, need) {
        (SizeClass::Large, _) | (_, Need::Last) => usize::MAX,
        (_, Need::Ordinary) if cache.pages.len() > MANY_SMALL_PAGES => 0,
        _ if cache.pages.values().any(|page| page.extent.len > GRANULE) => GRANULE,
        (_, Need::Ordinary) => GRANULE * cache.pages.len().max(1),
        (_, Need::Urgent) => usize::MAX,
    }
}

/// Whether a page has stayed in its cache for long enough, when the device has served `blocks`.
fn has_stayed(page: &Page, blocks: i64) -> bool {
    let (count, last) = page.transfers;
    blocks.abs_diff(last) >= WAIT_FACTOR.saturating_pow(count) / WAIT_FACTOR
}

/// The idle pages of other caches that would be of use to `to`, each cache's in order.
fn idle_pages(table: &mut BlockTable, to: CacheId, need: Need) -> Vec<IdlePage> {
    let is_ordinary = need == Need::Ordinary;
    let largest = largest_page(&table.caches[to], need);
    let takes_any = !is_ordinary || table.caches[to].key.pool != PoolId::DEFAULT;
    let blocks = table.stats.all.allocated_blocks.added;
    let mut all = Vec::new();
    for (id, reuse) in reusable_caches(table, |_| true) {
        if id == to || reuse != Reuse::AfterFence {
            continue;
        }
        let cache = &mut table.caches[id];
        let is_spare = |captures| need == Need::Last || !table.graphs.may_use(captures);
        if !is_spare(&table.pools[cache.key.pool].memory.captures) {
            continue;
        }
        let is_small = cache.key.size_class == SizeClass::Small;
        let keeps_some = is_small && is_ordinary && cache.key.pool == PoolId::DEFAULT;
        let largest = largest.max(usize::from(is_small) * GRANULE);
        cache.read_frees();
        let pages = (cache.idle_pages())
            .filter(|page| page.extent.len <= largest && is_spare(&page.captures))
            .filter(|page| takes_any || has_stayed(page, blocks));
        let mut idle = Vec::from_iter(pages.map(|page| IdlePage {
            cache: id,
            extent: page.extent,
            last_use: page.last_use,
        }));
        idle.sort_unstable_by_key(|page| page.extent.start);
        all.extend(
            idle.into_iter()
                .skip(usize::from(keeps_some) * SMALL_PAGES_KEPT),
        );
    }
    all
}

/// Whether a wait for the other streams could bring a cache any pages.
pub(super) fn could_take_any(table: &mut BlockTable, to: CacheId) -> bool {
    !table.holders.streams.is_empty() || !idle_pages(table, to, Need::Urgent).is_empty()
}

/// Requests a fence behind the idle pages that `to` could then take. False if it does not.
pub(super) fn request_fence(table: &mut BlockTable, to: CacheId, need: Need) -> bool {
    if need == Need::Ordinary && table.fences.all.is_open() {
        return false;
    }
    let mut unfenced = idle_pages(table, to, need);
    unfenced.retain(|page| page.last_use == LastUse::Unknown);
    let bytes: usize = unfenced.iter().map(|page| page.extent.len).sum();
    if need == Need::Ordinary && bytes < table.reserved() / FENCE_SHARE {
        return false;
    }
    unfenced.dedup_by_key(|page| page.cache);
    for page in &unfenced {
        table.caches[page.cache].note_fence(table.fences.all.request());
    }
    !unfenced.is_empty()
}

/// Pages that `to` may use at once, until they make up `missing` bytes, and then any batch.
pub(super) fn choose(
    table: &mut BlockTable,
    to: CacheId,
    mut missing: usize,
    need: Need,
) -> Vec<IdlePage> {
    let mut idle = idle_pages(table, to, need);
    idle.retain(|page| table.fences.is_over(page.last_use));
    let runs = idle.chunk_by_mut(|a, b| a.cache == b.cache && a.extent.precedes(b.extent));
    let mut runs: Vec<_> = runs.collect();
    // First those that rejoin its own ranges, then the least that is enough, then the largest.
    runs.sort_by_cached_key(|run| {
        let len: usize = run.iter().map(|page| page.extent.len).sum();
        let is_anothers = table.addresses.grown_by(run[0].extent) != table.caches[to].key;
        let excess = len.checked_sub(missing).unwrap_or(usize::MAX);
        (is_anothers, excess, Reverse(len))
    });
    let pool = table.caches[to].key.pool;
    // A cache is left its lowest pages, unless they are for a private pool. That keeps what a block leaves
    // of its last page, which must therefore adjoin the next pages.
    if pool == PoolId::DEFAULT {
        runs.iter_mut().for_each(|run| run.reverse());
    }
    let mut pages = runs.into_iter().flat_map(|run| run.iter().copied());
    let most_excess = match (pool, need) {
        (PoolId::DEFAULT, _) | (_, Need::Urgent | Need::Last) => usize::MAX,
        _ => ((table.pools[pool].reserved.current as usize + missing) / EXCESS_SHARE).max(GRANULE),
    };
    let mut chosen = Vec::new();
    while missing > 0
        && let Some(page) = pages.find(|it| it.extent.len.saturating_sub(missing) < most_excess)
    {
        missing = missing.saturating_sub(page.extent.len);
        chosen.push(page);
    }
    let cache = &table.caches[to];
    if pool == PoolId::DEFAULT && cache.key.size_class == SizeClass::Small {
        let small = pages.filter(|page| page.extent.len == GRANULE);
        chosen.extend(small.take(cache.pages.len() / BATCH_SHARE));
    }
    chosen
}

pub(super) fn hand_over(table: &mut BlockTable, mut chosen: Vec<IdlePage>, to: CacheId) {
    // One cut for each cache, since a cut reads all of its free ranges.
    chosen.sort_by_key(|page| page.cache);
    for group in chosen.chunk_by(|a, b| a.cache == b.cache) {
        let (from, extents) = (
            group[0].cache,
            Vec::from_iter(group.iter().map(|page| page.extent)),
        );
        let (source, target) = (table.caches[from].key, table.caches[to].key);
        let is_between_streams = source.stream != target.stream && source.pool == target.pool;
        for mut page in table.caches[from].remove_pages(&extents) {
            if is_between_streams && page.transfers.0 == 0 {
                table.policy.note_shared(page.extent.len);
            }
            let blocks = table.stats.all.allocated_blocks.added;
            page.transfers = (page.transfers.0.saturating_add(1), blocks);
            table.trace_page(from, page.extent, false);
            table.trace_page(to, page.extent, true);
            pages::count(table, source, page.extent.len, Gauge::remove);
            pages::count(table, target, page.extent.len, Gauge::add);
            table.caches[to].add_page(page);
        }
        if source.pool != PoolId::DEFAULT {
            while pages::evict_stitch(table, source) {}
            table.release_if_unused(source.pool);
        }
    }
}
