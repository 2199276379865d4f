//! Finding memory for a request that the arena cannot serve: grow, release, wait, or give up.

use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use pinhold_os::{Extent, HUGE_PAGE, Memory, PageFile, page_size};

use super::allocation::Block;
use super::heap::Heap;
use super::ledger::Ledger;
use super::plan::Plan;
use super::wait::{Interrupt, Pace};
use super::windows::{Claim, Pinned, WindowId};
use crate::arena::{MAX_CAPACITY, Search};
use crate::driver::{DriverError, DriverResult, Relaxed};
use crate::{Error, OutOfMemory, Result, Shortage};

/// A stream can wait on something that the allocating thread would do next, so even the wait for
/// pending copies has an end.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Left to the rest of the process, since the OOM killer would not spare it.
const MAX_MARGIN: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// Our own pages, registered.
    Pages,
    /// The driver's allocator, which is slow and cannot be joined.
    Driver,
}

/// Runs on the ledger before each growth and straight after it, so that no other thread takes the
/// new memory first. It serves the request, or says how large a free range it lacks.
type Serve<'a, T> = &'a mut dyn FnMut(&mut Ledger) -> std::result::Result<T, usize>;

fn spare_memory() -> usize {
    let memory = Memory::read();
    memory
        .available
        .saturating_sub(MAX_MARGIN.min(memory.total / 32))
}

impl Heap {
    #[cold]
    pub(super) fn allocate_by_growing(
        self: &Arc<Self>,
        size: usize,
        capacity: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<Box<Block>> {
        let mut pace = Pace::new(interrupt);
        let mut last_try = false;
        loop {
            self.drain_caches();
            let (allowed, progress) = {
                let ledger = self.fresh_ledger();
                (self.within_limit(&ledger, capacity), ledger.progress)
            };
            let serve = &mut |ledger: &mut Ledger| {
                self.take(ledger, size, Search::Thorough).ok_or(capacity)
            };
            let shortage = match allowed.then(|| self.grow(serve)) {
                Some(Ok(block)) => return Ok(block),
                Some(Err(shortage)) => shortage,
                None => Shortage::Limit,
            };
            let in_time = pace.waited() <= LONGEST_WAIT;
            if self.is_hopeless(capacity, &shortage) {
                return Err(self.failure(size, shortage));
            } else if in_time && self.release_for(capacity, &shortage)? {
                continue;
            } else if last_try {
                return Err(self.failure(size, shortage));
            }
            // One more try sees what other threads did since this one looked.
            last_try = !self.await_progress(progress, &mut pace)?;
        }
    }

    /// Pins up to the floor.
    pub(super) fn fill_floor(&self) -> Result<()> {
        self.drain_caches();
        let floor = self.bounds.floor();
        let serve = &mut |ledger: &mut Ledger| match self.below_floor(ledger) {
            0 => Ok(()),
            missing => Err(missing),
        };
        self.grow(serve)
            .map_err(|shortage| self.failure(floor, shortage))
    }

    fn below_floor(&self, ledger: &Ledger) -> usize {
        let most = self.bounds.limit().min(MAX_CAPACITY) / page_size() * page_size();
        let floor = self.bounds.floor().min(most);
        floor.saturating_sub(ledger.committed() - ledger.in_flight.unpinning)
    }

    fn grow<T>(&self, serve: Serve<'_, T>) -> std::result::Result<T, Shortage> {
        let mut source = Source::Pages;
        loop {
            let spare = spare_memory();
            let mut ledger = self.ledger();
            let capacity = match serve(&mut ledger) {
                Ok(served) => return Ok(served),
                Err(capacity) => capacity,
            };
            let (plan, len) = self.choose(&ledger, capacity, source, spare)?;
            match self.pin(ledger, plan, len, source, serve) {
                Ok(Some(served)) => return Ok(served),
                Ok(None) => {}
                Err(_) if source == Source::Pages => source = Source::Driver,
                Err(error) => return Err(Shortage::Driver(error)),
            }
        }
    }

    /// The best plan that there is room for, and the new bytes that it gets.
    fn choose(
        &self,
        ledger: &Ledger,
        capacity: usize,
        source: Source,
        spare: usize,
    ) -> std::result::Result<(Plan<WindowId>, usize), Shortage> {
        let spare = spare.saturating_sub(ledger.in_flight.pinning);
        let room = self.bounds.limit().saturating_sub(ledger.committed());
        let edges = if source == Source::Pages {
            ledger.windows.edges()
        } else {
            Vec::new()
        };
        let missing = self.below_floor(ledger);
        let mut plans = Vec::new();
        if missing >= capacity {
            plans.push(Plan::top_up(&edges, missing));
        }
        // Filling the floor asks for exactly what is missing, and no lesser plan will do for that.
        if missing != capacity {
            plans.push(Plan::thrifty(&edges, capacity, ledger.reserved()));
            plans.push(Plan::leanest(&edges, capacity));
        }
        let mut shortage = Shortage::Limit;
        for plan in plans {
            let needed = plan.needed.next_multiple_of(page_size());
            if needed > spare {
                shortage = Shortage::Machine { available: spare };
            } else if needed > room {
                shortage = Shortage::Limit;
            } else {
                // What is merely wanted never takes more than half of the machine's spare memory.
                let most = room.min(needed.next_multiple_of(HUGE_PAGE).clamp(spare / 2, spare));
                let len = plan.wanted.min(most / page_size() * page_size());
                return Ok((plan, len));
            }
        }
        Err(shortage)
    }

    /// Carries out `plan` with the lock released, and serves the request if it then can.
    fn pin<T>(
        &self,
        mut ledger: MutexGuard<'_, Ledger>,
        plan: Plan<WindowId>,
        len: usize,
        source: Source,
        serve: Serve<'_, T>,
    ) -> DriverResult<Option<T>> {
        let claim = ledger.windows.claim(plan);
        ledger.in_flight.calls += 1;
        ledger.in_flight.pinning += len;
        drop(ledger);

        let started = Instant::now();
        let relaxed = Relaxed::enter(&*self.driver);
        let pinned = match source {
            Source::Pages => self.register(&claim, len),
            Source::Driver => self
                .driver
                .allocate_pinned(len)
                .map(|address| (Pinned::Allocated { address, len }, None)),
        };
        drop(relaxed);

        let mut ledger = self.ledger();
        ledger.in_flight.calls -= 1;
        ledger.in_flight.pinning -= len;
        ledger.progress += 1;
        let (pinned, new_pages) = match pinned {
            Ok(pinned) => pinned,
            Err(error) => {
                ledger.windows.unclaim(claim);
                return Err(error);
            }
        };
        let superseded = ledger.windows.add(claim, pinned, new_pages);
        ledger.stats.driver_allocations += 1;
        ledger.stats.pin_time.add(started.elapsed());
        ledger.stats.reserved_bytes.add(len);
        ledger.stats.reserved_extents.add(usize::from(len > 0));
        let served = serve(&mut ledger).ok();
        drop(ledger);
        superseded
            .iter()
            .for_each(|mapping| mapping.forget_residency());
        Ok(served)
    }

    fn register(&self, claim: &Claim, len: usize) -> DriverResult<(Pinned, Option<Extent>)> {
        let failed = |error| DriverError::os("mapping shared pages", &error);
        if self.pages.get().is_none() {
            let _ = self.pages.set(PageFile::new().map_err(failed)?);
        }
        let file = self.pages.get().expect("set above");
        let new_pages = (len > 0)
            .then(|| file.extend(len))
            .transpose()
            .map_err(failed)?;
        let pages = [&claim.pages[0], new_pages.as_slice(), &claim.pages[1]].concat();
        let mapping = file.map(&pages).map_err(failed)?;
        if let Err(error) = self.driver.register(&mapping) {
            if let Some(extent) = new_pages {
                let _ = file.discard(extent);
            }
            return Err(error);
        }
        Ok((Pinned::Registered(Arc::new(mapping)), new_pages))
    }

    /// Whether neither releasing nor waiting could make room, so that the refusal can be quick.
    fn is_hopeless(&self, capacity: usize, shortage: &Shortage) -> bool {
        self.drain_caches();
        let ledger = self.ledger();
        let needed = ledger.taken_for_good() + capacity;
        match shortage {
            Shortage::Limit => needed > self.bounds.limit(),
            Shortage::Machine { available } => {
                needed > ledger.committed().saturating_add(*available)
            }
            Shortage::Driver(error) => !error.out_of_memory,
        }
    }

    /// Releases idle memory if that can help, even below the floor. Unpinning waits for running
    /// kernels, so at the limit it is done only when it is sure to make room.
    fn release_for(&self, capacity: usize, shortage: &Shortage) -> Result<bool> {
        let mut target = 0;
        if let Shortage::Limit = shortage {
            target = self
                .bounds
                .limit()
                .saturating_sub(capacity.next_multiple_of(page_size()));
            let ledger = self.ledger();
            if ledger.committed() - ledger.windows.releasable() > target {
                return Ok(false);
            }
        } else {
            super::release::sweep_orphans();
        }
        Ok(self.shrink_below(target)? > 0)
    }

    /// Waits until a block is freed or another thread has pinned or unpinned. False if nothing is
    /// on its way.
    fn await_progress(&self, since: u64, pace: &mut Pace<'_>) -> Result<bool> {
        let mut expected = false;
        while pace.waited() <= LONGEST_WAIT {
            let mut ledger = self.ledger();
            let stream_held = ledger.taken() > ledger.taken_for_good();
            let reclaimed = ledger.reclaim(&*self.driver);
            expected |= stream_held || ledger.in_flight.calls > 0;
            if expected && ledger.progress != since {
                return Ok(true);
            }
            reclaimed?;
            if !ledger.will_wait_for_freed(&*self.driver) && ledger.in_flight.calls == 0 {
                break;
            }
            drop(ledger);
            pace.pause()?;
        }
        Ok(false)
    }

    fn failure(&self, requested: usize, cause: Shortage) -> Error {
        if let Shortage::Driver(error) = &cause
            && !error.out_of_memory
        {
            return error.clone().into();
        }
        let stats = self.stats(|_| {});
        Error::OutOfMemory(Box::new(OutOfMemory {
            requested,
            owned: stats.requested_bytes,
            held: stats.held_bytes(),
            reserved: stats.reserved_bytes.current as usize,
            limit: self.bounds.limit_if_set(),
            cause,
        }))
    }
}
