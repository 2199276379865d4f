//! Serving a request that the arena cannot: grow, release, wait, and only then give up.

use std::sync::Arc;

use pinhold_os::page_size;

use super::allocation::Block;
use super::grow::Goal;
use super::heap::Heap;
use super::release::sweep_orphans;
use crate::arena::Search;
use crate::wait::{Interrupt, LONGEST_WAIT, Pace};
use crate::{Error, Result, Shortage};

/// How often to try again only because other threads changed something. Busy threads always have.
const MAX_RETRIES: usize = 64;

/// What the ladder makes room for.
#[derive(Clone, Copy)]
pub(super) struct Need {
    /// As it was asked for.
    size: usize,
    /// What it takes of the limit.
    capacity: usize,
    /// What must be pinned for it at least.
    pinned: usize,
}

impl Need {
    pub fn exactly(size: usize) -> Self {
        Self {
            size,
            capacity: size,
            pinned: size,
        }
    }
}

impl Heap {
    #[cold]
    pub(super) fn allocate_by_growing(
        self: &Arc<Self>,
        size: usize,
        capacity: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<Box<Block>> {
        self.sweep_loans_if_due();
        self.drain_caches();
        let block = self.grow_or_climb(size, capacity, interrupt);
        self.wake_upkeep();
        block
    }

    fn grow_or_climb(
        self: &Arc<Self>,
        size: usize,
        capacity: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<Box<Block>> {
        let shelter = self.should_shelter(&self.fresh_ledger(), capacity);
        if shelter && let Ok(block) = self.attempt(size, capacity, true) {
            return Ok(block);
        }
        let attempt = || self.attempt(size, capacity, false);
        if let Ok(block) = attempt() {
            return Ok(block);
        }
        let need = Need {
            size,
            capacity,
            pinned: capacity.next_multiple_of(page_size()),
        };
        self.climb(need, Pace::new(interrupt), attempt)
    }

    fn attempt(
        self: &Arc<Self>,
        size: usize,
        capacity: usize,
        shelter: bool,
    ) -> std::result::Result<Box<Block>, Shortage> {
        if !self.within_limit(&self.ledger(), capacity) {
            return Err(Shortage::Limit);
        }
        let goal = if shelter {
            Goal::Shelter(capacity)
        } else {
            Goal::Range(capacity)
        };
        self.grow(goal, |ledger| {
            self.take(ledger, size, Search::Thorough, shelter)
        })
    }

    /// Makes room until `attempt` succeeds.
    pub(super) fn climb<T>(
        &self,
        Need {
            size,
            capacity,
            pinned,
        }: Need,
        mut pace: Pace<'_>,
        mut attempt: impl FnMut() -> std::result::Result<T, Shortage>,
    ) -> Result<T> {
        let _suspension = self.suspend_caches();
        sweep_orphans();
        let mut retries = 0;
        loop {
            let mut ledger = self.settled_ledger();
            ledger.trim_named_pools();
            let before = ledger.progress;
            drop(ledger);
            let shortage = match attempt() {
                Ok(served) => return Ok(served),
                Err(shortage) => shortage,
            };
            if self.is_hopeless(capacity, &shortage) || pace.waited() > LONGEST_WAIT {
                return Err(self.failure(size, shortage));
            }
            // A refused pin is a change too, but no reason to try again.
            let refused = matches!(shortage, Shortage::Driver(_));
            let since = if refused {
                self.ledger().progress
            } else {
                before
            };
            if self.release_for(pinned, &shortage)? || self.await_progress(since, &mut pace)? {
                continue;
            }
            retries += 1;
            if self.ledger().progress == since || retries > MAX_RETRIES {
                return Err(self.failure(size, shortage));
            }
        }
    }

    /// Whether neither releasing nor waiting could make room, so that the refusal can be quick.
    fn is_hopeless(&self, capacity: usize, shortage: &Shortage) -> bool {
        let ledger = self.ledger();
        let needed = ledger.taken_for_good().saturating_add(capacity);
        match shortage {
            Shortage::Limit => needed > self.settings.limit(),
            Shortage::Machine { available } => {
                needed > ledger.committed().saturating_add(*available)
            }
            Shortage::Driver(error) => !error.out_of_memory,
            Shortage::PoolLimit(_) => true,
        }
    }

    /// Releases idle memory if that can help, even below the floor. Unpinning waits for running
    /// kernels, so at the limit it is done only when it is sure to make room.
    fn release_for(&self, pinned: usize, shortage: &Shortage) -> Result<bool> {
        let mut target = 0;
        if let Shortage::Limit = shortage {
            target = self.settings.limit().saturating_sub(pinned);
            let ledger = self.ledger();
            if ledger.committed() - ledger.windows.releasable() > target {
                return Ok(false);
            }
        }
        Ok(self.shrink_below(target)? > 0)
    }

    /// Waits until a block is freed or another thread has pinned or unpinned. False if nothing is
    /// on its way.
    fn await_progress(&self, since: u64, pace: &mut Pace<'_>) -> Result<bool> {
        let mut waited = false;
        while pace.waited() <= LONGEST_WAIT {
            let (ledger, polled) = self.reclaim();
            if ledger.has_ended_sites() {
                return Ok(true);
            }
            if ledger.progress != since {
                return Ok(waited || ledger.taken() > ledger.taken_for_good());
            }
            polled?;
            if !ledger.will_wait_for_freed(&*self.driver, None)
                && !ledger.holds.is_marking()
                && ledger.in_flight.calls == 0
            {
                break;
            }
            drop(ledger);
            pace.pause()?;
            waited = true;
        }
        Ok(false)
    }

    pub(super) fn failure(&self, requested: usize, cause: Shortage) -> Error {
        if let Shortage::Driver(error) = &cause
            && !error.out_of_memory
        {
            return error.clone().into();
        }
        let limit = self.settings.pool.limit_if_set();
        self.report_caches();
        let stats = self.fresh_ledger().stats(|_| {});
        Error::out_of_memory(requested, &stats, limit, cause)
    }
}
