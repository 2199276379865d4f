//! One block table's part in a sleep and a wake. The thread must be relaxed.

use rustc_hash::{FxHashMap, FxHashSet};

use super::backups::Backup;
use super::block_table::BlockTable;
use super::cache::{CacheId, Extent};
use super::pages;
use super::pool::SleepState;
use crate::driver::DriverResult;
use crate::holds::HoldTracker;
use crate::{Gauge, PoolId};

pub(super) type Pools = FxHashSet<PoolId>;
/// Pages, by their addresses.
pub(super) type Pages = FxHashSet<usize>;

fn caches_of(table: &BlockTable, pools: &Pools) -> Vec<CacheId> {
    let known = pools.iter().filter_map(|&pool| table.pools.peek(pool));
    Vec::from_iter(known.flat_map(|pool| pool.memory.caches.iter().copied()))
}

/// No request finds the caches of a pool that is not awake, so a hit needs no test for sleep.
pub(super) fn set_state(table: &mut BlockTable, pools: &Pools, state: SleepState) {
    for &pool in pools {
        (table.pools.get(pool).into_iter()).for_each(|pool| pool.memory.sleep = state);
    }
    for id in caches_of(table, pools) {
        match state {
            SleepState::Awake => table.cache_ids.insert(table.caches[id].key, id),
            _ => table.cache_ids.remove(&table.caches[id].key),
        };
    }
}

/// Ends the peer holds that no receiver needs.
pub(super) fn end_idle_exports(
    table: &mut BlockTable,
    pools: &Pools,
    awaited: &dyn Fn(usize) -> bool,
) {
    for address in Vec::from_iter(table.exports.owned.keys().copied()) {
        if table.pool_of(address).is_some_and(|it| pools.contains(&it))
            && !awaited(address)
            && table.exports.owned[&address].try_end()
        {
            table.exports.owned.remove(&address);
            table.update(address, |holds| holds.peers -= 1);
        }
    }
}

/// The pages of the blocks that have a peer hold.
pub(super) fn sent_pages(table: &BlockTable) -> Pages {
    let mut sent = Pages::default();
    for block in table.blocks.values().filter(|block| block.holds.peers > 0) {
        for part in table.parts(block) {
            let under = table.caches[block.cache].pages_under(part);
            sent.extend(under.map(|page| page.extent.start));
        }
    }
    sent
}

/// A backup with no copy for all that could be read after a wake. A receiver may write a sent block
/// meanwhile, so that has none.
pub(super) fn plan_backups(table: &mut BlockTable, pools: &Pools) -> Vec<Backup> {
    let (device, mut all) = (table.gpu.device, Vec::new());
    let mut add = |pool, block, start, len| {
        let (bytes, copy) = (start..start + len, None);
        all.push(Backup {
            device,
            pool,
            block,
            bytes,
            copy,
        });
    };
    for (&address, block) in &table.blocks {
        let key = table.caches[block.cache].key;
        if pools.contains(&key.pool) && !key.is_legacy && block.holds.peers == 0 {
            let len = match table.replays_read(key.pool) {
                true => block.extent.len,
                false => block.size,
            };
            add(key.pool, Some(address), address, len);
        }
    }
    for id in caches_of(table, pools) {
        let key = table.caches[id].key;
        if table.replays_read(key.pool) && !key.is_legacy {
            let free = table.caches[id].free().ranges();
            free.for_each(|range| add(key.pool, None, range.start, range.len));
        }
    }
    all.retain(|backup| !backup.bytes.is_empty());
    all
}

/// The pools' device pages that are asleep or not, and that are not from `cudaMalloc`. With each comes whether it
/// is this table's to create, and not a supplier's.
pub(super) fn pages_of(table: &BlockTable, pools: &Pools, is_asleep: bool) -> Vec<(Extent, bool)> {
    let caches = caches_of(table, pools)
        .into_iter()
        .map(|id| &table.caches[id]);
    let pages = (caches.filter(|cache| !cache.key.is_legacy)).flat_map(|it| it.pages.values());
    let pages = pages.filter(|page| page.is_asleep == is_asleep && !page.is_on_host);
    Vec::from_iter(pages.map(|page| (page.extent, page.mapping.is_some())))
}

/// Unmaps some of the pools' pages from every address that they have. No work may use them. It
/// reads every pool's stitches, since a page that has passed to another pool may still be in those
/// of its old one.
pub(super) fn unmap(table: &mut BlockTable, pools: &Pools, chosen: &Pages) -> DriverResult<()> {
    for (page, mapping) in table.stitches.mappings_mut() {
        if chosen.contains(&page) && mapping.page().is_some() {
            mapping.sleep()?;
            table.stats.unmaps += 1;
        }
    }
    for id in caches_of(table, pools) {
        for start in starts(table, id, false) {
            if chosen.contains(&start) {
                let page = table.caches[id].pages.get_mut(&start).expect("its page");
                page.mapping.iter_mut().try_for_each(|it| it.sleep())?;
                set_asleep(table, id, start, true);
            }
        }
    }
    Ok(())
}

/// Gives each sleeping address of the pools' pages a new page.
pub(super) fn map(table: &mut BlockTable, pools: &Pools) -> DriverResult<()> {
    let mut physical = FxHashMap::default();
    for id in caches_of(table, pools) {
        for start in starts(table, id, true) {
            let page = table.caches[id].pages.get_mut(&start).expect("its page");
            if let Some(mapping) = &mut page.mapping {
                mapping.wake(table.gpu.create_page(page.extent.len)?, &table.peers)?;
            }
            set_asleep(table, id, start, false);
        }
        // After a failed unmap, a page that is awake may be missing from a stitch too.
        let pages = table.caches[id].pages.iter();
        let pages = pages.filter_map(|(&at, it)| Some((at, it.mapping.as_ref()?.page()?.clone())));
        physical.extend(pages);
    }
    for (page, mapping) in table.stitches.mappings_mut() {
        if let (Some(page), None) = (physical.get(&page), mapping.page()) {
            mapping.wake(page.clone(), &table.peers)?;
            table.stats.maps += 1;
        }
    }
    Ok(())
}

fn starts(table: &BlockTable, cache: CacheId, is_asleep: bool) -> Vec<usize> {
    let pages = table.caches[cache].pages.values();
    Vec::from_iter((pages.filter(|it| it.is_asleep == is_asleep)).map(|it| it.extent.start))
}

fn set_asleep(table: &mut BlockTable, id: CacheId, start: usize, is_asleep: bool) {
    let cache = &mut table.caches[id];
    let (key, page) = (cache.key, cache.pages.get_mut(&start).expect("its page"));
    let len = page.extent.len;
    page.is_asleep = is_asleep;
    if is_asleep {
        pages::count_out(table, key, len);
        pages::count_sleeping(table, key, len, Gauge::add);
    } else {
        pages::count_sleeping(table, key, len, Gauge::remove);
        pages::count_in(table, key, len);
    }
}
