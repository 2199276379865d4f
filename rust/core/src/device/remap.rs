//! Mapping idle pages again where a request needs them. The thread must be relaxed.

use std::cmp::Reverse;

use super::block_table::BlockTable;
use super::cache::{CacheId, CacheKey, Extent, Gap, Page, PendingUnmap, SizeClass};
use super::pages;
use super::reuse::{Reuse, reusable_caches};
use crate::driver::{DriverResult, GRANULE};
use crate::stats::Gauge;

/// A cache of small blocks would want its last idle pages back at once.
const SMALL_PAGES_KEPT: usize = 2;

pub(super) struct IdlePage {
    cache: CacheId,
    pub extent: Extent,
}

/// Requests a fence behind the caches whose idle pages `to` could then use. False if there are none.
pub(super) fn request_fences(table: &mut BlockTable, to: CacheKey) -> bool {
    let mut is_requested = false;
    for (id, reuse) in reusable_caches(table, Some(to), |_| true) {
        let has_none = reuse == Reuse::AfterFence && table.caches[id].fence.is_none();
        if has_none && !movable_pages(table, id, to).is_empty() {
            table.caches[id].fence = Some(table.fences.all.request());
            is_requested = true;
        }
    }
    is_requested
}

/// The idle pages that `to` may use at once, largest first.
pub(super) fn idle_pages(table: &mut BlockTable, to: CacheKey) -> Vec<IdlePage> {
    let mut idle = Vec::new();
    for (cache, reuse) in reusable_caches(table, Some(to), |_| true) {
        let fence = table.caches[cache].fence;
        let has_passed = fence.is_some_and(|fence| table.fences.all.has_passed(fence));
        if reuse == Reuse::Now || reuse == Reuse::AfterFence && has_passed {
            let pages = movable_pages(table, cache, to).into_iter();
            idle.extend(pages.map(|extent| IdlePage { cache, extent }));
        }
    }
    idle.sort_unstable_by_key(|page| (Reverse(page.extent.len), page.extent.start));
    idle
}

/// A cache's idle pages that no graph may use, and that would be of use to `to`.
fn movable_pages(table: &mut BlockTable, from: CacheId, to: CacheKey) -> Vec<Extent> {
    let cache = &mut table.caches[from];
    let keeps_some = cache.key.size_class == SizeClass::Small && cache.key.pool == to.pool;
    let is_in_no_graph = |page: &&Page| {
        let captures = page.captures.clone();
        captures.is_none_or(|captures| table.announced.range(captures).next().is_none())
    };
    let pages = cache.idle_pages().filter(is_in_no_graph);
    let extents = (pages.skip(usize::from(keeps_some) * SMALL_PAGES_KEPT)).map(|page| page.extent);
    let fits = |extent: &Extent| to.size_class == SizeClass::Large || extent.len == GRANULE;
    extents.filter(fits).collect()
}

/// Keeps the first of `idle` that meet the need of `gap`.
pub(super) fn choose(idle: &mut Vec<IdlePage>, gap: Option<Gap>, capacity: usize) {
    // These are of use where they are.
    let lead = gap.map_or(0..0, |gap| {
        gap.unmapped.start - gap.lead..gap.unmapped.start
    });
    let mut missing = Gap::need(gap, capacity);
    idle.retain(|page| {
        let is_wanted = missing > 0 && !lead.contains(&page.extent.start);
        missing = missing.saturating_sub(usize::from(is_wanted) * page.extent.len);
        is_wanted
    });
}

/// Maps the pages end to end at the start of `unmapped`, which shrinks. Their old addresses stay
/// mapped until a fence has passed. After an error, those that were mapped have moved.
pub(super) fn remap(
    table: &mut BlockTable,
    to: CacheId,
    idle: &[IdlePage],
    unmapped: &mut Extent,
) -> DriverResult<()> {
    let mut mapped = Vec::new();
    let result = idle.iter().try_for_each(|from| {
        let at = unmapped.clip(0, unmapped.start + from.extent.len);
        let old = &table.caches[from.cache].pages[&from.extent.start].mapping;
        let page = old.as_ref().expect("a page of our own").page.clone();
        mapped.push((from, at, pages::map(table, to, page, at)?));
        *unmapped = unmapped.clip(at.end(), usize::MAX);
        Ok(())
    });
    // One cut for each cache, since a cut reads all of its free ranges.
    mapped.sort_by_key(|(from, ..)| from.cache);
    let mut removed = Vec::new();
    for group in mapped.chunk_by(|a, b| a.0.cache == b.0.cache) {
        let extents: Vec<_> = group.iter().map(|(from, ..)| from.extent).collect();
        removed.extend(table.caches[group[0].0.cache].remove_pages(&extents));
    }
    let mut moves = Vec::from_iter(mapped.into_iter().zip(removed));
    moves.sort_by_key(|((_, at, _), _)| at.start);
    for ((from, at, mapping), old) in moves {
        let (key, new_key) = (table.caches[from.cache].key, table.caches[to].key);
        pages::trace(table, from.cache, old.extent, false);
        pages::trace(table, to, at, true);
        table.fences.add_old_address(PendingUnmap {
            key,
            extent: old.extent,
            mapping: old.mapping,
            is_remapped: true,
        });
        table.caches[to].add_page(Page {
            extent: at,
            mapping: Some(mapping),
            serial: old.serial,
            captures: None,
        });
        table.stats.maps += 1;
        if key != new_key {
            pages::count(table, key, at.len, Gauge::remove);
            pages::count(table, new_key, at.len, Gauge::add);
        }
    }
    result
}
