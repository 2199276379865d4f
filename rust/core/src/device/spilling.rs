//! Serving a request of the default pool with host pages for what the device lacks. No other request is
//! served meanwhile, and no trim runs.
//!
//! A host page belongs to a block cache like any other. So it is reused only where torch would
//! reuse its bytes, and holds, frees and exports need no second form. Only this step offers its
//! free ranges to a request that names no address, so no block gets one while the device has room, at
//! no cost to a hit. A block with both kinds of page is a stitch, which is found again by its parts, so
//! a step that spills as the last one did creates and maps nothing.
//!
//! Only new blocks spill. Spilling those that are seldom used would cost less, but moving a live
//! block is safe only while no thread launches work on it, which a request cannot know.

use std::fmt;
use std::sync::Arc;

use pinhold_os::Memory;

use super::block_table::BlockTable;
use super::cache::{CacheId, rounded};
use super::growth::{self, Failure};
use super::growth_policy::LARGEST_PAGE;
use super::locks::Locks;
use super::pages;
use super::spill_plan::SpillPlan;
use crate::driver::{DriverError, DriverResult, GRANULE};
use crate::vmm::PhysicalPage;
use crate::{Bytes, Error};

/// One block may keep a whole page. So that is at most about this share of the spill size.
const PAGE_SHARE: usize = 64;

/// Why a request has not spilled.
pub(super) enum Refusal {
    /// It is not of a kind that may.
    Excluded(&'static str),
    /// It has this shortfall, and the host pages of others have this much.
    SpillSize(usize, usize),
    /// It needs this much in new pages, and the host can spare this much.
    HostFull(usize, usize),
    Failed(Error),
}

impl From<DriverError> for Refusal {
    fn from(error: DriverError) -> Self {
        Self::Failed(error.into())
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Other(error) => Self::Failed(error),
            _ => DriverError::out_of_memory("the driver is out of memory").into(),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Excluded(what) => write!(f, "is not for {what}"),
            Self::SpillSize(shortfall, taken) => write!(
                f,
                "is too small: the request has a shortfall of {}, and the host pages of other blocks have {}",
                Bytes(shortfall),
                Bytes(taken)
            ),
            Self::HostFull(needed, spare) => write!(
                f,
                "cannot be had: the request needs {} more of the host, and this machine or container \
                 can spare {}",
                Bytes(needed),
                Bytes(spare)
            ),
            Self::Failed(ref error) => write!(f, "cannot be had: {error}"),
        }
    }
}

/// The address of an owned block. `open_cache` gives the request's cache, each time that the table has
/// been unlocked. The thread must be relaxed.
pub(super) fn serve(
    locks: &Locks,
    size: usize,
    open_cache: impl Fn(&mut BlockTable) -> Result<CacheId, Failure>,
) -> Result<usize, Refusal> {
    // They join the cache only once they are enough, so that a failure leaves none.
    let mut new = Vec::<Arc<PhysicalPage>>::new();
    loop {
        let mut table = locks.processed();
        let cache = open_cache(&mut table)?;
        let created = new.iter().map(|page| page.size()).sum();
        if let Some(address) = take_from_device(&mut table, cache, size)? {
            return Ok(address);
        }
        let mut planned = plan(&mut table, cache, size);
        if planned.lacks > created {
            let needed = check_spill_size(&mut table, &planned, 0)? - created;
            let page = (table.spill_size() / PAGE_SHARE).next_multiple_of(GRANULE);
            drop(table);
            create_pages(locks, needed, page.clamp(GRANULE, LARGEST_PAGE), &mut new)?;
            continue;
        }
        if planned.lacks > 0 {
            (new.into_iter()).try_for_each(|page| pages::map_on_host(&mut table, cache, page))?;
            planned = plan(&mut table, cache, size);
        }
        return Ok(take(&mut table, cache, size, planned)?);
    }
}

fn plan(table: &mut BlockTable, cache: CacheId, size: usize) -> SpillPlan {
    SpillPlan::new(&mut table.caches[cache], &table.graphs, rounded(size))
}

/// First gives the cache what it needs of the device's room, unless the request would fail even so.
fn take_from_device(
    table: &mut BlockTable,
    cache: CacheId,
    size: usize,
) -> Result<Option<usize>, Refusal> {
    if let Some(address) = table.take_anywhere(cache, size, rounded(size)) {
        return Ok(Some(address));
    }
    let (room, planned) = (growth::room_to_spare(table)?, plan(table, cache, size));
    check_spill_size(table, &planned, room)?;
    let len = room.min(planned.shortfall.next_multiple_of(GRANULE));
    if len == 0 {
        return Ok(None);
    }
    // The driver may have less than it says, which is no error.
    if let Err(Failure::Other(error)) = growth::add_before_spill(table, cache, size, len) {
        return Err(Refusal::Failed(error));
    }
    Ok(table.take_anywhere(cache, size, rounded(size)))
}

/// The bytes of the new host pages that a plan needs, once the device has given it `room`.
fn check_spill_size(
    table: &mut BlockTable,
    plan: &SpillPlan,
    room: usize,
) -> Result<usize, Refusal> {
    let needed = plan.lacks.saturating_sub(room).next_multiple_of(GRANULE);
    if plan.shortfall > room && table.spill.reserved + needed > table.spill_size() {
        let taken = table.spill.reserved - (plan.shortfall - plan.lacks);
        return Err(Refusal::SpillSize(plan.shortfall - room, taken));
    }
    Ok(needed)
}

/// A GiB takes a quarter of a second, so the table is not locked.
fn create_pages(
    locks: &Locks,
    len: usize,
    page: usize,
    to: &mut Vec<Arc<PhysicalPage>>,
) -> Result<(), Refusal> {
    let spare = Memory::spare();
    if len > spare {
        return Err(Refusal::HostFull(len, spare));
    }
    for start in (0..len).step_by(page) {
        to.push(locks.gpu.create_host_page(page.min(len - start))?);
    }
    Ok(())
}

fn take(
    table: &mut BlockTable,
    cache: CacheId,
    size: usize,
    SpillPlan { parts, .. }: SpillPlan,
) -> DriverResult<usize> {
    let in_order = || {
        let mut parts = parts.clone();
        parts.sort_unstable_by_key(|part| part.start);
        parts
    };
    let key = table.caches[cache].key;
    let block = if let [only] = parts[..] {
        only
    } else if let Some(known) = table.stitches.find_in(key, rounded(size), in_order) {
        known
    } else {
        // With no room, one more stitch is still better than a failure.
        growth::has_room_for_a_stitch(table, cache);
        growth::add_stitch(table, cache, &parts)?
    };
    let address = table.take_exactly(cache, block, size);
    Ok(address.expect("the parts are free, and add up to the block"))
}

/// What the user is to be told, if the block for a request of `size` is the first that has spilled.
pub(super) fn count_and_describe(table: &mut BlockTable, size: usize) -> Option<String> {
    let spilled = table.count_spilled();
    if spilled == 0 || std::mem::replace(&mut table.spill.has_warned, true) {
        return None;
    }
    let spill_size = table.spill_size();
    Some(format!(
        "GPU {} is out of memory with {} reserved, so {} of a request for {} has spilled to host \
         memory. The spill size is {}. Kernels are much slower there, and new tensors go to the GPU \
         whenever it has room. If torch.cuda.memory_stats()[\"spilled_bytes.current\"] stays above 0 \
         between steps, a long-lived tensor such as optimizer state has spilled and slows each step: \
         call pinhold.torch.wake() to bring it to the GPU. This is said once",
        table.gpu.device,
        Bytes(table.reserved()),
        Bytes(spilled),
        Bytes(size),
        Bytes(spill_size),
    ))
}
