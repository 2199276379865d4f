//! Bringing spilled pages to the device, at the same addresses.

use std::sync::Arc;

use super::block_table::{Block, BlockTable};
use super::cache::{CacheId, Extent};
use super::locks::Locks;
use super::mapping::Mapping;
use super::pool::SleepState;
use super::sleeping_pages::{self, Pools};
use super::{growth, pages, release};
use crate::device_ipc::tell_receivers_of_releases;
use crate::driver::{DriverError, DriverResult, SharingDriver};
use crate::vmm::{PageMapping, Peers, PhysicalPage};
use crate::{PoolId, Result};

/// A host page, and the device page that is to take its place.
struct Move {
    cache: CacheId,
    page: Extent,
    /// At addresses that only the copy uses.
    new: PageMapping,
}

/// Releases idle memory, and moves as many host pages as the device then has room for. Those of a block
/// that another process has open or `awaits` stay, and in a capture all do. No work may be queued on a
/// spilled block meanwhile. No error loses a page's bytes.
pub(super) fn bring_to_device(
    locks: &Locks,
    driver: &dyn SharingDriver,
    awaits: &dyn Fn(usize) -> bool,
) -> Result<()> {
    let (_relaxed, mut table) = (locks.gpu.relaxed(), locks.polled());
    map_again(&mut table)?;
    if table.count_spilled() == 0 || table.check_awake(PoolId::DEFAULT).is_err() {
        return Ok(());
    }
    drop(table);
    release::trim(locks, || ())?;
    let _shortage = locks.lock_shortage();
    // It also keeps trims from taking a page away.
    let _capture_lock = locks.budget.lock_captures();
    if locks.budget.is_capturing() {
        return Ok(());
    }
    locks.table.lock().is_short = true;
    locks.device_sync()?;
    let moves = new_pages(&mut locks.processed(), awaits)?;
    let mut moved = copy(driver, locks.gpu.device, &moves)?;
    for Move { cache, page, new } in moves {
        moved = moved.and_then(|()| replace(&mut locks.table.lock(), cache, page, &new.page));
        let _ = new.unmap();
    }
    tell_receivers_of_releases();
    Ok(moved?)
}

/// For the oldest host pages that may move, as far as there is room.
fn new_pages(table: &mut BlockTable, awaits: &dyn Fn(usize) -> bool) -> DriverResult<Vec<Move>> {
    let mut room = growth::room_to_spare(table)?;
    // A handle stays good if its block has no host page, or the device has no room at all.
    let may_move = |it: &Block| room > 0 && table.caches[it.cache].spilled_in(&table.parts(it)) > 0;
    let exported = table.exports.owned.keys().copied();
    let movable = Vec::from_iter(exported.filter(|at| may_move(&table.blocks[at]) && !awaits(*at)));
    let default = Pools::from_iter([PoolId::DEFAULT]);
    sleeping_pages::end_idle_exports(table, &default, &|at| !movable.contains(&at));
    let (sent, mut on_host) = (sleeping_pages::sent_pages(table), Vec::new());
    for (id, cache) in &table.caches {
        let pages = cache.pages.values().filter(|page| page.is_on_host);
        on_host.extend(pages.map(|page| (page.serial, id, page.extent)));
    }
    on_host.sort_unstable_by_key(|&(serial, ..)| serial);
    let mut moves = Vec::new();
    for (_, cache, page) in on_host {
        if sent.contains(&page.start) || page.len > room {
            continue;
        }
        let created = table.gpu.create_page(page.len);
        match created.and_then(|new| PageMapping::alone(new, &Peers::default())) {
            Ok(new) => moves.push(Move { cache, page, new }),
            Err(error) if error.out_of_memory || !moves.is_empty() => break,
            Err(error) => return Err(error),
        }
        room -= page.len;
    }
    Ok(moves)
}

/// The inner result says whether all were copied. After an outer error work may still use the new
/// mappings, which are therefore lost.
#[allow(unsafe_code)]
fn copy(driver: &dyn SharingDriver, device: u32, moves: &[Move]) -> DriverResult<DriverResult<()>> {
    let mut stream = None;
    let queued = moves.iter().try_for_each(|Move { page, new, .. }| {
        // SAFETY: neither end is memory that the host can touch, and both stay mapped until the wait.
        stream = Some(unsafe { driver.copy(device, new.address, page.start, page.len) }?);
        Ok(())
    });
    stream.map_or(Ok(()), |stream| driver.finish(stream))?;
    Ok(queued)
}

/// Puts `new` in the place of a host page. After an error the host page is there again, or else the pool
/// refuses requests until it is.
fn replace(
    table: &mut BlockTable,
    cache: CacheId,
    extent: Extent,
    new: &Arc<PhysicalPage>,
) -> DriverResult<()> {
    // It may have been sent since it was chosen.
    if !table.exports.is_empty() && sleeping_pages::sent_pages(table).contains(&extent.start) {
        return Ok(());
    }
    let home = table.caches[cache].pages[&extent.start].mapping.as_ref();
    let old = home.and_then(Mapping::page).expect("it is mapped").clone();
    if let Err(error) = map_everywhere(table, cache, extent, new) {
        table.spill.unmapped = Some((cache, extent, old));
        return map_again(table).and(Err(error));
    }
    let (key, pages) = (table.caches[cache].key, &mut table.caches[cache].pages);
    (pages.entry(extent.start)).and_modify(|page| page.is_on_host = false);
    table.caches[cache].free().note_not_on_host(extent);
    table.spill.reserved -= extent.len;
    pages::count_in(table, key, extent.len);
    Ok(())
}

/// Undoes a move that has failed, if there is one.
fn map_again(table: &mut BlockTable) -> DriverResult<()> {
    let Some((cache, extent, old)) = table.spill.unmapped.take() else {
        return Ok(());
    };
    let (mapped, mut state) = (
        map_everywhere(table, cache, extent, &old),
        SleepState::Awake,
    );
    if mapped.is_err() {
        (table.spill.unmapped, state) = (Some((cache, extent, old)), SleepState::Changing);
    }
    sleeping_pages::set_state(table, &Pools::from_iter([PoolId::DEFAULT]), state);
    mapped.map_err(|error| {
        DriverError::new(format!(
            "a spilled page could not be mapped again ({error}). Its bytes are kept, but use no tensor \
             of this GPU until wake() has succeeded"
        ))
    })
}

/// Maps `page` at each address that a cache's page has.
fn map_everywhere(
    table: &mut BlockTable,
    cache: CacheId,
    extent: Extent,
    page: &Arc<PhysicalPage>,
) -> DriverResult<()> {
    let home = table.caches[cache].pages.get_mut(&extent.start);
    let stitched = (table.stitches.mappings_mut()).filter(|&(at, _)| at == extent.start);
    let all = (stitched.map(|(_, mapping)| mapping)).chain(home.and_then(|it| it.mapping.as_mut()));
    (all.filter(|mapping| !mapping.page().is_some_and(|it| Arc::ptr_eq(it, page)))).try_for_each(
        |it| {
            it.sleep()
                .and_then(|()| it.wake(page.clone(), &table.peers))
        },
    )
}
