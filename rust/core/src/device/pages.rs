//! Pages entering and leaving a device's caches, and their stats. The thread must be relaxed.

use std::sync::Arc;

use super::block_table::BlockTable;
use super::cache::{CacheId, CacheKey, Extent, Page, PendingUnmap};
use super::pool::Layout;
use super::reuse::{Reuse, reusable_caches};
use crate::driver::DriverResult;
use crate::history::Action;
use crate::pools::PoolTracker;
use crate::vmm::{PageMapping, PhysicalPage};
use crate::{Gauge, PoolId};

/// Maps a page at unmapped addresses of a cache, for this device and its peers.
pub(super) fn map(
    table: &BlockTable,
    cache: CacheId,
    page: Arc<PhysicalPage>,
    at: Extent,
) -> DriverResult<PageMapping> {
    let range = &table.caches[cache].address_ranges[&at.segment];
    PageMapping::new(page, range, at.start, &table.peers)
}

/// Fills the start of a gap with a new page.
pub(super) fn create(table: &mut BlockTable, cache: CacheId, at: Extent) -> DriverResult<()> {
    let mapping = map(table, cache, table.gpu.create_page(at.len)?, at)?;
    add(table, cache, at, Some(mapping));
    Ok(())
}

/// Enters new memory, which is mapped.
pub(super) fn add(
    table: &mut BlockTable,
    cache: CacheId,
    extent: Extent,
    mapping: Option<PageMapping>,
) {
    table.last_page += 1;
    table.caches[cache].add_page(Page {
        extent,
        mapping,
        serial: table.last_page,
        captures: None,
    });
    let key = table.caches[cache].key;
    table.stats.all.count_page(extent.len, Gauge::add);
    table.stats.maps += 1;
    table.pools[key.pool].driver_allocations += 1;
    count(table, key, extent.len, Gauge::add);
    trace(table, cache, extent, true);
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

pub(super) fn trace(table: &BlockTable, cache: CacheId, page: Extent, is_added: bool) {
    let pool = &table.pools[table.caches[cache].key.pool];
    let action = match (pool.memory.layout, is_added) {
        (Layout::Pages, true) => Action::MapPage,
        (Layout::Pages, false) => Action::UnmapPage,
        (_, true) => Action::AddSegment,
        (_, false) => Action::RemoveSegment,
    };
    table.trace(action, cache, page.start, page.len);
}

/// Lets `peer` use every page, now and later.
pub(super) fn grant_peer(table: &mut BlockTable, peer: u32) -> DriverResult<()> {
    let peers = &mut table.peers;
    if peer == table.gpu.device || peers.required.contains(&peer) || peers.optional.contains(&peer)
    {
        return Ok(());
    }
    let pages = table.caches.values().flat_map(|cache| cache.pages.values());
    (pages.flat_map(|page| &page.mapping)).try_for_each(|mapping| mapping.grant(peer))?;
    peers.required.push(peer);
    table.fences.include_peer(peer);
    Ok(())
}

/// Takes away all that can go after a device sync: the idle pages of the `wanted` pools that give
/// theirs up, and then every old address, since a page that is still mapped is not released.
pub(super) fn take_releasable(
    table: &mut BlockTable,
    wanted: impl Fn(PoolId) -> bool,
) -> Vec<PendingUnmap> {
    let mut pending = std::mem::take(&mut table.unmap_after_sync);
    for (cache, reuse) in reusable_caches(table, None, &wanted) {
        if reuse == Reuse::AfterDeviceSync {
            pending.extend(take_idle(table, cache, |_| true));
        }
    }
    if !pending.is_empty() || wanted(PoolId::DEFAULT) {
        pending.extend(table.fences.take_old_addresses());
    }
    pending
}

/// Takes the `wanted` idle pages out of a cache.
pub(super) fn take_idle(
    table: &mut BlockTable,
    id: CacheId,
    wanted: impl Fn(&Extent) -> bool,
) -> Vec<PendingUnmap> {
    let cache = &mut table.caches[id];
    let idle = Vec::from_iter(cache.idle_pages().map(|page| page.extent).filter(wanted));
    let (key, pages) = (cache.key, cache.remove_pages(&idle));
    (idle.iter()).for_each(|&extent| trace(table, id, extent, false));
    let pending = |page: Page| PendingUnmap {
        key,
        extent: page.extent,
        mapping: page.mapping,
        is_remapped: false,
    };
    pages.into_iter().map(pending).collect()
}

/// Unmaps what no work can use any more. A page goes back to the driver with its last mapping. What
/// the driver refuses is lost.
pub(super) fn unmap(table: &mut BlockTable, pending: PendingUnmap) {
    let PendingUnmap { key, extent, .. } = pending;
    table.stats.unmaps += 1;
    if let Some(Ok(())) = pending.mapping.map(PageMapping::unmap) {
        table.caches[table.cache_ids[&key]].vacate(extent);
    }
    if !pending.is_remapped {
        table.stats.all.count_page(extent.len, Gauge::remove);
        count(table, key, extent.len, Gauge::remove);
    }
    table.release_if_unused(key.pool);
}
