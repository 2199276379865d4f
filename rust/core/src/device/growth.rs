//! Making room in a block cache, with pages or with a segment. The thread must be relaxed.

use super::block_table::BlockTable;
use super::cache::{CacheId, Extent, Gap, SizeClass, rounded, whole};
use super::growth_policy::page_size;
use super::pool::Layout;
use super::{pages, remap};
use crate::driver::{DriverError, DriverResult, GRANULE};
use crate::pools::PoolMemory;
use crate::types::PoolId;

/// Addresses are not endless, and a program may have thousands of graphs. So a pool other than the
/// default one reserves this many times what it needs so far.
const ADDRESS_GROWTH: usize = 16;
const LEAST_ADDRESSES: usize = 1 << 30;

/// Asking what is free costs more than this much memory does to create and give back.
const WORTH_ASKING: usize = 128 * GRANULE;

/// torch's sizes, so that a pool which was filled for a registration holds what it would there, and
/// ranks whose segments would agree there agree here.
const MEDIUM_REQUEST: usize = 10 << 20;
const MEDIUM_SEGMENT: usize = 20 << 20;

/// How short memory is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    Ordinary,
    /// A first try has failed, so nothing is padded and whatever can move does.
    Urgent,
}

/// What [`grow`] has done.
pub(super) enum Growth {
    Done,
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

/// Gives a cache of pages a free range of `capacity`, for a request of `size`.
pub(super) fn grow(
    table: &mut BlockTable,
    cache: CacheId,
    size: usize,
    capacity: usize,
    need: Need,
    may_fence: bool,
) -> Result<Growth, Failure> {
    let (key, size) = (table.caches[cache].key, rounded(size));
    let mut gap = table.caches[cache].gap(capacity, 0);
    let (mut peak, mut slack, mut idle) = (table.reserved() + capacity, 0, Vec::new());
    if key.pool == PoolId::DEFAULT {
        (peak, slack) = (table.policy.peak_with(size), slack_for(table, size));
        let should_remap = need == Need::Urgent || Gap::need(gap, capacity) > slack;
        if should_remap && table.fences.has_room_for_old_addresses() {
            if may_fence && remap::request_fences(table, key) {
                return Ok(Growth::RequestedFence);
            }
            let found = remap::idle_pages(table, key);
            if let Some(largest) = found.first().map(|page| page.extent.len)
                && (need == Need::Urgent || table.policy.permits_remap(size))
            {
                (gap, idle) = (table.caches[cache].gap(capacity, largest), found);
                remap::choose(&mut idle, gap, capacity);
            }
        }
    }
    let page = match key.size_class {
        SizeClass::Small => GRANULE,
        SizeClass::Large => page_size(peak),
    };
    let moving: usize = idle.iter().map(|page| page.extent.len).sum();
    let mut fresh = Gap::need(gap, capacity).saturating_sub(moving);
    check_room(table, key.pool, fresh)?;

    let mut unmapped = match gap {
        Some(gap) => gap.unmapped,
        None => reserve_addresses(table, cache, moving + fresh)?,
    };
    // A whole last page is cheaper to move than the many small ones that would follow it.
    let ample = fresh.next_multiple_of(page).min(unmapped.len - moving);
    if need == Need::Ordinary && ample <= slack && check_room(table, key.pool, ample).is_ok() {
        fresh = ample;
    }
    let grown = remap::remap(table, cache, &idle, &mut unmapped).and_then(|()| {
        let new = unmapped.clip(0, unmapped.start + fresh);
        let mut starts = (new.start..new.end()).step_by(page);
        starts.try_for_each(|start| pages::create(table, cache, new.clip(start, start + page)))
    });
    grown.inspect_err(|_| table.caches[cache].vacate(unmapped.clip(0, 0)))?;
    Ok(Growth::Done)
}

/// The size of the segment for a request to a pool of segments, if the pool may have it.
pub(super) fn plan_segment(
    table: &BlockTable,
    pool: PoolId,
    size: usize,
) -> Result<usize, Failure> {
    let (memory, capacity) = (&table.pools[pool].memory, rounded(size));
    let is_torchs_size = memory.layout == Layout::Segments || memory.is_external();
    let is_medium = SizeClass::of(capacity) == SizeClass::Large && capacity < MEDIUM_REQUEST;
    let len = match is_torchs_size && is_medium {
        true => MEDIUM_SEGMENT,
        false => capacity.next_multiple_of(GRANULE),
    };
    check_room(table, pool, len).map(|()| len)
}

/// Gives the cache a segment, and returns an owned block in it. The segment is at `supplied`, or
/// else is made here.
pub(super) fn add_segment(
    table: &mut BlockTable,
    cache: CacheId,
    len: usize,
    supplied: Option<usize>,
    size: usize,
) -> DriverResult<usize> {
    let segment;
    if let Some(start) = supplied {
        segment = whole(start, len);
        pages::add(table, cache, segment, None);
    } else {
        segment = table.caches[cache].add_address_range(table.gpu.reserve(len)?);
        let created = pages::create(table, cache, segment);
        created.inspect_err(|_| table.caches[cache].vacate(segment.clip(0, 0)))?;
    }
    let block = match table.pools[table.caches[cache].key.pool].memory.layout {
        Layout::Segments => segment.clip(0, segment.start + rounded(size)),
        _ => segment,
    };
    let free = table.caches[cache].free();
    free.remove(segment);
    free.give(segment.clip(block.end(), usize::MAX));
    Ok(table.own(cache, block, size))
}

/// Refuses `len` new bytes that a limit forbids, or that the device surely lacks.
fn check_room(table: &BlockTable, pool: PoolId, len: usize) -> Result<(), Failure> {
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

/// How much the default pool may still grow for a request of `size` before it remaps pages. The
/// pools whose pages it may take count as its own.
fn slack_for(table: &mut BlockTable, size: usize) -> usize {
    let pools = table.pools.candidates();
    let giving = pools.filter(|pool| pool.memory.layout == Layout::Pages && pool.is_freeable());
    let movable = giving.map(|pool| pool.reserved.current as usize).sum();
    table.policy.allowance(size).saturating_sub(movable)
}

fn reserve_addresses(table: &mut BlockTable, cache: CacheId, need: usize) -> DriverResult<Extent> {
    let (gpu, cache) = (&table.gpu, &mut table.caches[cache]);
    let ample = if (cache.key.pool, cache.key.size_class) == (PoolId::DEFAULT, SizeClass::Large) {
        (2 * gpu.driver.memory(gpu.device)?.total).next_multiple_of(GRANULE)
    } else {
        let mapped: usize = cache.pages.values().map(|page| page.extent.len).sum();
        LEAST_ADDRESSES.max(ADDRESS_GROWTH * (mapped + need))
    };
    let range = gpu.reserve(ample.max(need)).or_else(|_| gpu.reserve(need));
    Ok(cache.add_address_range(range?))
}
