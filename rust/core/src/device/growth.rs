//! Making room in a block cache of pages. The thread must be relaxed.

use super::addresses::{Gap, Region};
use super::block_table::BlockTable;
use super::cache::{CacheId, SizeClass, rounded};
use super::growth_policy::{Demand, Need, is_worth_a_stitch};
use super::pool::Layout;
use super::stitch_plan::StitchPlan;
use super::stitches::Stitch;
use super::{pages, transfer};
use crate::driver::{DriverError, DriverResult, GRANULE};
use crate::pools::PoolMemory;
use crate::types::PoolId;

/// Asking what is free costs more than this much memory does to create and give back.
const WORTH_ASKING: usize = 128 * GRANULE;

/// What [`grow`] has done.
pub(super) enum Growth {
    /// With the address of an owned block.
    Served(usize),
    /// Nothing but request a fence. On idle streams it passes at once, in time for a second call.
    RequestedFence,
}

/// Why a request was not served.
pub(super) enum Failure {
    DeviceFull,
    Limit,
    PoolLimit,
    SymmetricRegistration,
    /// The pool's own allocator had no memory, which may be for a limit of its own.
    Supplier {
        is_device_full: bool,
    },
    NoPool,
    /// Another request is short.
    MustWait,
    Driver(DriverError),
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        match error.out_of_memory {
            true => Self::DeviceFull,
            false => Self::Driver(error),
        }
    }
}

/// Serves a request of `size` with a block of `capacity`, for which the cache has no free range and
/// no stitch.
pub(super) fn grow(
    table: &mut BlockTable,
    cache: CacheId,
    size: usize,
    capacity: usize,
    need: Need,
    may_fence: bool,
) -> Result<Growth, Failure> {
    let key = table.caches[cache].key;
    let demand = demand(table, key.pool, rounded(size), need);
    let region = Region::of(key, size);
    let gap = |table: &mut BlockTable| {
        (table.addresses).gap(
            region,
            capacity,
            Some(table.caches[cache].free()),
            demand.is_on_a_grid,
        )
    };
    let has_an_offer = key.pool != PoolId::DEFAULT && table.graphs.may_take_idle_pages;
    if gap(table).need > demand.slack || has_an_offer {
        let can_stitch = key.size_class == SizeClass::Large && has_room_for_a_stitch(table, cache);
        let missing = |table: &mut BlockTable| {
            let plan = can_stitch.then(|| StitchPlan::new(&mut table.caches[cache], &table.graphs));
            capacity.saturating_sub(plan.map_or(0, |plan| plan.most()))
        };
        // A private pool never gives pages back, so it takes only those that it can use, and no others
        // than were kept for it unless it would fail.
        let can_use = can_stitch || key.size_class == SizeClass::Small;
        let may_take =
            key.pool == PoolId::DEFAULT || can_use && (has_an_offer || need != Need::Ordinary);
        let mut lacks = missing(table);
        if lacks > 0 && may_take {
            if may_fence && transfer::request_fence(table, cache, need) {
                return Ok(Growth::RequestedFence);
            }
            if take_idle_pages(table, cache, lacks, need) {
                if let Some(address) = table.take_anywhere(cache, size, capacity) {
                    return Ok(Growth::Served(address));
                }
                lacks = missing(table);
            }
        }
        // A new page may join the two ends of a stitch, which then lacks more.
        while can_stitch && is_worth_a_stitch(gap(table).need, lacks, capacity, need) {
            if lacks == 0 {
                // With no addresses left for a stitch, the pool can still grow.
                let Some(address) = stitch(table, cache, size, capacity) else {
                    break;
                };
                return Ok(Growth::Served(address));
            }
            let anywhere = table.addresses.gap(region, lacks, None, true);
            add_pages(table, cache, region, anywhere, &demand)?;
            if let Some(address) = table.take(cache, size, capacity) {
                return Ok(Growth::Served(address));
            }
            lacks = missing(table);
        }
    }
    let gap = gap(table);
    add_pages(table, cache, region, gap, &demand)?;
    let address = table.take(cache, size, capacity);
    Ok(Growth::Served(address.expect("the cache has grown to fit")))
}

/// Takes other caches' pages for the bytes that a request lacks, unless it would fail even so. False
/// if it takes none.
fn take_idle_pages(table: &mut BlockTable, cache: CacheId, lacks: usize, need: Need) -> bool {
    let pool = table.caches[cache].key.pool;
    let chosen = transfer::choose(table, cache, lacks, need);
    let found: usize = chosen.iter().map(|page| page.extent.len).sum();
    let rest = lacks.saturating_sub(found).next_multiple_of(GRANULE);
    let has_room = || {
        check_room(table, pool, rest).is_ok()
            && most_available(table).is_ok_and(|free| rest <= free)
    };
    let is_harmless = pool == PoolId::DEFAULT && need != Need::Last;
    let takes = found > 0 && (rest == 0 || is_harmless || has_room());
    if takes {
        transfer::hand_over(table, chosen, cache);
    }
    takes
}

/// What the growth policy needs to know of a pool, for a request of `size`.
fn demand(table: &mut BlockTable, pool: PoolId, size: usize, need: Need) -> Demand {
    let device = table.stats.all.active_bytes;
    if pool != PoolId::DEFAULT {
        let pool = &table.pools[pool];
        return Demand::of_private_pool(pool.active, pool.reserved, device, size, need);
    }
    // The pools whose pages it may take count as its own.
    let pools = table.pools.candidates();
    let giving = pools.filter(|pool| pool.memory.layout == Layout::Pages && pool.is_freeable());
    let reserved = giving.map(|pool| pool.reserved.current as usize).sum();
    table
        .policy
        .demand(reserved, device, size, need, table.graphs.are_any())
}

/// Maps new pages for what a gap needs, and for the padding that the policy wants.
fn add_pages(
    table: &mut BlockTable,
    cache: CacheId,
    region: Region,
    gap: Gap,
    demand: &Demand,
) -> Result<(), Failure> {
    let pool = region.key.pool;
    check_room(table, pool, gap.need)?;
    let unmapped = match gap.unmapped {
        Some(unmapped) => unmapped,
        None => table.addresses.reserve(&table.gpu, region, gap.need)?,
    };
    let mut len = demand.padded(gap.need).min(unmapped.len);
    if len > gap.need && check_room(table, pool, len).is_err() {
        len = gap.need;
    }
    let (new, page) = (
        unmapped.clip(0, unmapped.start + len),
        demand.page_size(len),
    );
    let mut starts = (new.start..new.end()).step_by(page);
    let grown = starts.try_for_each(|at| pages::create(table, cache, new.clip(at, at + page)));
    grown.inspect_err(|_| table.addresses.vacate(unmapped.clip(0, 0)))?;
    if pool == PoolId::DEFAULT {
        table.policy.note_growth(len);
    }
    Ok(())
}

/// Evicts stitches if need be.
fn has_room_for_a_stitch(table: &mut BlockTable, cache: CacheId) -> bool {
    let key = table.caches[cache].key;
    while table.stitches.is_full(key) {
        if !(table.fences.has_room_for_old_addresses() && pages::evict_stitch(table, key)) {
            return false;
        }
    }
    true
}

/// Serves a request from a new stitch.
fn stitch(table: &mut BlockTable, id: CacheId, size: usize, capacity: usize) -> Option<usize> {
    let cache = &mut table.caches[id];
    let parts = StitchPlan::new(cache, &table.graphs).parts(capacity)?;
    let (stitch, block) = Stitch::new(&table.gpu, &table.peers, cache, &parts).ok()?;
    table.stats.maps += stitch.pages() as i64;
    table.stitches.add(cache.key, stitch);
    table.take_exactly(id, block, size)
}

/// Refuses `len` new bytes that a limit forbids, or that the device surely lacks.
pub(super) fn check_room(table: &BlockTable, pool: PoolId, len: usize) -> Result<(), Failure> {
    let limit = table.pools[PoolId::DEFAULT].info.limit();
    let pool = &table.pools[pool];
    if len == 0 {
        Ok(())
    } else if pool.memory.symmetric_registrations > 0 {
        Err(Failure::SymmetricRegistration)
    } else if table.reserved() + pool.pending_bytes + len > limit {
        Err(Failure::Limit)
    } else if pool.reserved.current as usize + len > pool.info.limit() {
        Err(Failure::PoolLimit)
    } else if len >= WORTH_ASKING && !pool.memory.is_external() && len > most_available(table)? {
        Err(Failure::DeviceFull)
    } else {
        Ok(())
    }
}

/// No more than this can be had from the driver.
pub(super) fn most_available(table: &BlockTable) -> DriverResult<usize> {
    let (driver, device) = (&table.gpu.driver, table.gpu.device);
    let memory = driver.memory(device)?;
    Ok(match driver.knows_free_memory(device) {
        true => memory.free,
        false => memory.total.saturating_sub(table.reserved()),
    })
}
