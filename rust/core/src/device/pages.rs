//! Pages entering and leaving a device's caches, and their stats. The thread must be relaxed.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::block_table::BlockTable;
use super::cache::{CacheId, CacheKey, Extent, LastUse, Page, PendingUnmap, whole};
use super::graphs::{CapturesSeen, LiveGraphs};
use super::mapping::Mapping;
use super::pool::DevicePool;
use super::reuse::{Reuse, caches_of_last_resort, reusable_caches};
use crate::driver::DriverResult;
use crate::history::{self, MemoryKind};
use crate::pools::{PoolState, PoolTracker};
use crate::vmm::{PageMapping, PhysicalPage};
use crate::{Gauge, PoolId};

/// Fills the start of a gap with a new page.
pub(super) fn create(table: &mut BlockTable, cache: CacheId, at: Extent) -> DriverResult<()> {
    let (page, range) = (table.gpu.create_page(at.len)?, table.addresses.range_of(at));
    let mapping = PageMapping::new(page, range, at.start, &table.peers)?;
    table.addresses.fill(at);
    add(table, cache, at, Some(mapping.into()));
    Ok(())
}

/// Maps a new host page, in an address range of its own. So when a device page takes its place, its
/// free ranges change arena without touching a neighbour's.
pub(super) fn map_on_host(
    table: &mut BlockTable,
    cache: CacheId,
    page: Arc<PhysicalPage>,
) -> DriverResult<()> {
    let mapping = PageMapping::alone(page, &table.peers)?;
    let extent = whole(mapping.address, mapping.size());
    (table.addresses).add_full(table.caches[cache].key, mapping.range());
    table.spill.reserved += extent.len;
    enter(table, cache, extent, Some(mapping.into()), true);
    Ok(())
}

/// Enters new device memory, which is mapped.
pub(super) fn add(
    table: &mut BlockTable,
    cache: CacheId,
    extent: Extent,
    mapping: Option<Mapping>,
) {
    count_in(table, table.caches[cache].key, extent.len);
    enter(table, cache, extent, mapping, false);
}

fn enter(
    table: &mut BlockTable,
    cache: CacheId,
    extent: Extent,
    mapping: Option<Mapping>,
    is_on_host: bool,
) {
    table.last_page += 1;
    table.caches[cache].add_page(Page {
        extent,
        mapping,
        is_asleep: false,
        is_on_host,
        is_for_large: table.addresses.is_for_large(extent),
        serial: table.last_page,
        captures: CapturesSeen::default(),
        last_use: LastUse::Unknown,
        transfers: (0, 0),
        stack: history::stack(MemoryKind::Device),
    });
    table.trace_page(cache, extent, true);
}

/// Counts a page that has come from the driver.
pub(super) fn count_in(table: &mut BlockTable, key: CacheKey, len: usize) {
    table.stats.all.count_page(len, Gauge::add);
    table.stats.maps += 1;
    table.spill.known_room = table.spill.known_room.saturating_sub(len);
    table.pools[key.pool].driver_allocations += 1;
    count(table, key, len, Gauge::add);
}

/// Counts one that has gone back.
pub(super) fn count_out(table: &mut BlockTable, key: CacheKey, len: usize) {
    table.stats.all.count_page(len, Gauge::remove);
    table.stats.unmaps += 1;
    count(table, key, len, Gauge::remove);
}

pub(super) fn count_sleeping(
    table: &mut BlockTable,
    key: CacheKey,
    len: usize,
    change: fn(&mut Gauge, usize),
) {
    change(&mut table.sleeping, len);
    change(&mut table.pools[key.pool].sleeping, len);
}

/// Counts a page in or out of a size class and a pool.
pub(super) fn count(
    table: &mut BlockTable,
    key: CacheKey,
    len: usize,
    change: fn(&mut Gauge, usize),
) {
    table.stats.class(key.size_class).count_page(len, change);
    change(&mut table.pools[key.pool].reserved, len);
    (table.reserved_by_pool).count(key.pool, key.size_class, |gauge| change(gauge, len));
}

/// Lets `peer` use every page, now and later. False if it could already.
pub(super) fn grant_peer(table: &mut BlockTable, peer: u32) -> DriverResult<bool> {
    let peers = &mut table.peers;
    if peer == table.gpu.device || peers.required.contains(&peer) || peers.optional.contains(&peer)
    {
        return Ok(false);
    }
    let pages = table.caches.values().flat_map(|cache| cache.pages.values());
    let stitched = table.stitches.mappings_mut().map(|(_, mapping)| &*mapping);
    let mut mappings = (pages.flat_map(|page| &page.mapping)).chain(stitched);
    mappings.try_for_each(|mapping| mapping.grant(peer))?;
    peers.required.push(peer);
    table.fences.include_peer(peer);
    Ok(true)
}

/// A pool in use keeps the stitches that its graphs and checkpoints may name.
fn may_evict_from(pool: Option<&mut PoolState<DevicePool>>, graphs: &LiveGraphs) -> bool {
    pool.is_none_or(|pool| {
        let is_eager_mem_pool =
            pool.memory.hooks.is_some() && pool.graphs == 0 && !pool.memory.has_checkpoint;
        (pool.is_freeable() || is_eager_mem_pool) && !graphs.may_use(&pool.memory.captures)
    })
}

/// Takes away the stitch that a cache needs least, which is unmapped after a fence. False if none
/// can go.
pub(super) fn evict_stitch(table: &mut BlockTable, key: CacheKey) -> bool {
    let may_evict = may_evict_from(table.pools.get(key.pool), &table.graphs);
    let evicted = may_evict.then(|| table.stitches.evict(key, &table.graphs));
    let evicted = evicted.flatten().map(|mappings| {
        mappings.for_each(|mapping| table.fences.add_old_address(mapping));
    });
    evicted.is_some()
}

/// Which idle pages go back to the driver.
#[derive(Clone, Copy)]
pub(super) enum Release<'a> {
    /// Those of the wanted pools that give theirs up.
    Pools(&'a dyn Fn(PoolId) -> bool),
    /// Those of the wanted pools in use that can do without them.
    LastResort(&'a dyn Fn(PoolId) -> bool),
    /// As the first for every pool, less the host pages, and less those that this cache can use.
    ForSpill(Option<CacheKey>),
}

/// Takes away all that can go after a device sync: the pages, and their mappings in stitches. Every
/// old address goes with those, since a page that is still mapped is not released.
pub(super) fn take_releasable(
    table: &mut BlockTable,
    release: Release<'_>,
) -> (Vec<PendingUnmap>, Vec<Mapping>) {
    let mut pending = std::mem::take(&mut table.unmap_after_sync);
    let mut ends_old_addresses = false;
    match release {
        Release::Pools(wanted) => {
            ends_old_addresses = wanted(PoolId::DEFAULT);
            for (cache, reuse) in reusable_caches(table, wanted) {
                if reuse != Reuse::Never {
                    pending.extend(take_idle(table, cache, |_, _| true));
                }
            }
        }
        Release::ForSpill(key) => {
            for (cache, reuse) in reusable_caches(table, |_| true) {
                let is_anothers = Some(table.caches[cache].key) != key;
                if reuse != Reuse::Never {
                    pending.extend(take_idle(table, cache, |graphs, page| {
                        !page.is_on_host && (is_anothers || graphs.may_use(&page.captures))
                    }));
                }
            }
        }
        Release::LastResort(wanted) => {
            for cache in caches_of_last_resort(table, wanted) {
                pending.extend(take_idle(table, cache, |graphs, page| {
                    !graphs.may_use(&page.captures)
                }));
            }
        }
    }
    let mut stitched = take_from_stitches(table, &pending, may_evict_from);
    if !pending.is_empty() || ends_old_addresses {
        stitched.extend(table.fences.take_old_addresses());
    }
    (pending, stitched)
}

/// Takes away the pages' mappings in stitches, and the rest of an unused stitch if its pool `may_evict`.
fn take_from_stitches(
    table: &mut BlockTable,
    pages: &[PendingUnmap],
    may_evict: fn(Option<&mut PoolState<DevicePool>>, &LiveGraphs) -> bool,
) -> Vec<Mapping> {
    if pages.is_empty() {
        return Vec::new();
    }
    let starts: FxHashSet<_> = pages.iter().map(|page| page.extent.start).collect();
    let may_evict = |key: CacheKey| may_evict(table.pools.get(key.pool), &table.graphs);
    (table.stitches).remove_pages(&starts, &table.graphs, may_evict)
}

/// Releases the pages that were kept for a capture and have been idle since. A device sync has come
/// after their last use, so this needs none, and works in the capture. False if there are none.
pub(super) fn release_kept(table: &mut BlockTable) -> bool {
    let mut pending = Vec::new();
    let caches = reusable_caches(table, |pool| pool == PoolId::DEFAULT).into_iter();
    for (cache, _) in caches.filter(|&(_, reuse)| reuse == Reuse::AfterFence) {
        table.caches[cache].read_frees();
        pending.extend(take_idle(table, cache, |graphs, page| {
            let is_kept = page.last_use == LastUse::BeforeDeviceSync && !page.is_on_host;
            is_kept && !graphs.may_use(&page.captures)
        }));
    }
    // Queued work may use a stitch's other pages.
    for old in take_from_stitches(table, &pending, |_, _| false) {
        unmap_old_address(table, old);
    }
    let has_released = !pending.is_empty();
    pending.into_iter().for_each(|page| unmap(table, page));
    has_released
}

/// Takes the `wanted` idle pages out of a cache.
pub(super) fn take_idle(
    table: &mut BlockTable,
    id: CacheId,
    wanted: impl Fn(&LiveGraphs, &Page) -> bool,
) -> Vec<PendingUnmap> {
    let cache = &mut table.caches[id];
    let idle = cache
        .all_idle_pages()
        .filter(|page| wanted(&table.graphs, page));
    let idle = Vec::from_iter(idle.map(|page| page.extent));
    let (key, pages) = (cache.key, cache.remove_pages(&idle));
    (idle.iter()).for_each(|&extent| table.trace_page(id, extent, false));
    let pending = |page: Page| PendingUnmap {
        key,
        extent: page.extent,
        mapping: page.mapping,
        is_asleep: page.is_asleep,
        is_on_host: page.is_on_host,
    };
    pages.into_iter().map(pending).collect()
}

/// Unmaps a page that no work can use any more. It goes back to the driver with its last mapping.
/// What the driver refuses is lost.
pub(super) fn unmap(table: &mut BlockTable, pending: PendingUnmap) {
    let PendingUnmap { key, extent, .. } = pending;
    if let Some(Ok(())) = pending.mapping.map(Mapping::unmap) {
        table.addresses.vacate(extent);
    }
    match pending.is_asleep {
        _ if pending.is_on_host => table.spill.reserved -= extent.len,
        true => count_sleeping(table, key, extent.len, Gauge::remove),
        false => count_out(table, key, extent.len),
    }
    table.release_if_unused(key.pool);
}

/// The same for what was a page's mapping in a stitch.
pub(super) fn unmap_old_address(table: &mut BlockTable, old: Mapping) {
    table.stats.unmaps += i64::from(old.page().is_some());
    let _ = old.unmap();
}
