//! Giving memory back: on request, at the limit, and when a heap's last user is gone.

use std::sync::Arc;
use std::time::Instant;

use pinhold_os::sync::{Mutex, MutexGuard};
use pinhold_os::{HUGE_PAGE, PerProcess};

use super::heap::Heap;
use super::ledger::Ledger;
use super::upkeep::Upkeep;
use super::windows::{Dismantled, Pinned, WindowId};
use crate::driver::{DriverError, DriverResult, Relaxed};
use crate::holds::sweep_stranded;
use crate::lock;
use crate::pools::ended::note_ended;
use crate::{Detail, PoolId, Result};

/// How far above the floor is not worth pinning the floor again.
pub(super) fn floor_slack(floor: usize) -> usize {
    (floor / 8).max(HUGE_PAGE)
}

impl Heap {
    /// Releases what it can, down to the floor, and returns how much.
    pub(super) fn trim(&self) -> Result<usize> {
        self.unpin_ended_sites()?;
        let floor = self.floor(&self.ledger());
        let mut released = self.release(|reserved, bytes| reserved - bytes >= floor)?;
        let mut ledger = self.ledger();
        ledger.holds.trim(&*self.driver);
        // An idle window that straddles the floor goes whole, and the floor is pinned again.
        let excess = ledger.reserved().saturating_sub(floor);
        if excess.min(ledger.windows.releasable()) > floor_slack(self.settings.floor()) {
            drop(ledger);
            released += self.shrink_below(floor)?.min(excess);
            // If this fails, the next growth tries again.
            let _ = self.fill_floor();
        }
        Ok(released)
    }

    /// Releases what it can until at most `target` is pinned, and returns how much.
    pub(super) fn shrink_below(&self, target: usize) -> Result<usize> {
        self.release(|reserved, _| reserved > target)
    }

    /// Takes a named pool's idle ranges back, releases the windows that this leaves idle, and
    /// returns the bytes of the ranges.
    pub(super) fn trim_pool(&self, pool: PoolId) -> Result<usize> {
        self.drain_caches();
        let mut ledger = self.settled_ledger();
        let (floor, (bytes, windows)) = (self.floor(&ledger), ledger.trim_pool(pool));
        if bytes > 0 {
            let above_floor = |reserved, bytes| reserved - bytes >= floor;
            self.release_among(ledger, |window| windows.contains(window), above_floor)?;
        }
        Ok(bytes)
    }

    /// Releases the idle windows that `wanted` accepts, given the reserved bytes and the window's.
    fn release(&self, wanted: impl Fn(usize, usize) -> bool) -> Result<usize> {
        self.drain_caches();
        let mut ledger = self.settled_ledger();
        ledger.trim_named_pools();
        self.release_among(ledger, |_| true, wanted)
    }

    pub(super) fn release_among(
        &self,
        mut ledger: MutexGuard<'_, Ledger>,
        among: impl Fn(&WindowId) -> bool,
        wanted: impl Fn(usize, usize) -> bool,
    ) -> Result<usize> {
        let reserved = ledger.reserved() - ledger.in_flight.unpinning;
        let gone = ledger
            .windows
            .dismantle(among, |so_far, bytes| wanted(reserved - so_far, bytes));
        if gone.pinned.is_empty() {
            return Ok(0);
        }
        let allocated = gone
            .pinned
            .iter()
            .filter(|p| matches!(p, Pinned::Allocated { .. }));
        let (bytes, extents) = (gone.bytes, gone.pages.len() + allocated.count());
        ledger.sheltering = 0;
        ledger.in_flight.begin(0, bytes);
        drop(ledger);

        let started = Instant::now();
        let unpinned = self.unpin(gone);

        let mut ledger = self.ledger();
        ledger.in_flight.end(0, bytes);
        ledger.note_unpinned(bytes, extents, started);
        unpinned?;
        Ok(bytes)
    }

    /// Goes on past a failure, and returns the first.
    fn unpin(&self, gone: Dismantled) -> DriverResult<()> {
        let _relaxed = Relaxed::enter(&*self.driver);
        let mut result = Ok(());
        for pinned in gone.pinned {
            result = result.and(match pinned {
                Pinned::Allocated { address, .. } => self.driver.free_pinned(address),
                // If the driver still claims these addresses, nothing else may get them.
                Pinned::Registered(mapping) => self
                    .driver
                    .unregister(&mapping)
                    .inspect_err(|_| std::mem::forget(mapping)),
            });
        }
        for extent in gone.pages {
            let discarded = self
                .pages
                .get()
                .expect("extents come from the file")
                .discard(extent);
            result = result.and(discarded.map_err(|e| DriverError::os("releasing pages", &e)));
        }
        result
    }
}

/// Heaps that no user can reach, with blocks that something still holds.
static ORPHANS: PerProcess<Mutex<Vec<Arc<Heap>>>> = PerProcess::new();

/// Releases what the orphans no longer need. Those that are still held come back by their `drop`.
pub(super) fn sweep_orphans() {
    sweep_stranded();
    if let Some(orphans) = ORPHANS.get() {
        let heaps = std::mem::take(&mut *lock(orphans));
        drop(heaps);
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        if self.ledger.is_poisoned() {
            std::mem::forget(std::mem::take(&mut self.ledger));
            return;
        }
        // Nobody is left to release a pool.
        self.fresh_ledger().release_all_begins();
        let _ = self.shrink_below(0);
        if !self.ledger().has_holds() {
            let figures = self.ledger().figures(Detail::Totals);
            note_ended(&self.settings.pool, &figures[&PoolId::DEFAULT].stats);
        }
        self.ledger().holds.trim(&*self.driver);
        if self.ledger().has_holds() {
            let mut orphan = Heap::new(self.driver.clone(), self.settings.clone());
            std::mem::swap(&mut orphan.ledger, &mut self.ledger);
            std::mem::swap(&mut orphan.loans, &mut self.loans);
            orphan.pages = std::mem::take(&mut self.pages);
            orphan.ledger().upkeep = Upkeep::Stopped;
            let orphan = orphan.enrol();
            orphan.wake_upkeep();
            lock(ORPHANS.get_or_init(Mutex::default)).push(orphan);
        }
    }
}
