//! Making room in a block cache of separate segments. The thread must be relaxed.

use super::block_table::BlockTable;
use super::cache::{CacheId, CacheKey, SizeClass, rounded, whole};
use super::free_ranges::MEDIUM_REQUEST;
use super::growth::{Failure, check_room};
use super::pages;
use super::pool::Layout;
use crate::driver::{DriverResult, GRANULE};
use crate::pools::PoolMemory;
use crate::types::PoolId;
use crate::vmm::PageMapping;

/// torch's size, so that a pool which was filled for a registration holds what it would there, and
/// ranks whose segments would agree there agree here.
const MEDIUM_SEGMENT: usize = 20 << 20;

/// A pool in which less has been freed wastes little more than that, and may be about to be registered.
const FREED_BEFORE_PAGES: usize = 64 << 20;

/// Turns a pool to pages if that is due, and could serve a request that it has no room for.
///
/// Its segments stay, as pages. NCCL is then shown none of the pool, since otherwise each block's
/// place would decide whether it is registered.
pub(super) fn turn_to_pages(table: &mut BlockTable, id: PoolId, size: usize) -> bool {
    let pool = &table.pools[id];
    let idle = (pool.reserved.current - pool.active.current) as usize;
    let turns = pool.memory.may_page
        && pool.memory.layout == Layout::Segments
        && pool.memory.freed >= FREED_BEFORE_PAGES
        && SizeClass::of(size) == SizeClass::Large
        && check_room(table, id, rounded(size).saturating_sub(idle)).is_ok();
    if turns {
        table.pools[id].memory.layout = Layout::Pages;
    }
    turns
}

/// The size of the segment for a request to a pool of segments, if the pool may have it.
pub(super) fn plan(table: &BlockTable, key: CacheKey, size: usize) -> Result<usize, Failure> {
    let (pool, capacity) = (key.pool, rounded(size));
    let is_external = key.is_legacy || table.pools[pool].memory.is_external();
    let is_torchs_size = table.layout(key) == Layout::Segments || is_external;
    let is_medium = SizeClass::of(capacity) == SizeClass::Large && capacity < MEDIUM_REQUEST;
    let len = match is_torchs_size && is_medium {
        true => MEDIUM_SEGMENT,
        false => capacity.next_multiple_of(GRANULE),
    };
    check_room(table, pool, len).map(|()| len)
}

/// Gives the cache a segment, and returns an owned block in it. The segment is at `supplied`, or
/// else is made here.
pub(super) fn add(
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
        let mapping = PageMapping::alone(table.gpu.create_page(len)?, &table.peers)?;
        segment = whole(mapping.address, len);
        pages::add(table, cache, segment, Some(mapping.into()));
    }
    let block = match table.layout(table.caches[cache].key) {
        Layout::Segments => segment.clip(0, segment.start + rounded(size)),
        _ => segment,
    };
    let free = table.caches[cache].free();
    free.remove(segment);
    free.give(segment.clip(block.end(), usize::MAX));
    Ok(table.own(cache, block, false, size))
}
