//! Pinning more memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use pinhold_os::sync::MutexGuard;
use pinhold_os::{Extent, HUGE_PAGE, Memory, PageFile, page_size, warn};

use super::heap::Heap;
use super::ledger::Ledger;
use super::plan::Plan;
use super::windows::{Claim, Pinned, WIDE, WindowId};
use crate::arena::{MAX_CAPACITY, SMALL};
use crate::driver::{DriverError, DriverResult, Relaxed};
use crate::{Bytes, Shortage};

/// Left to the rest of the process, since the OOM killer would not spare it.
const MAX_MARGIN: usize = 256 << 20;
/// The share of the heap that may be pinned only to keep small blocks out of wide windows.
const SHELTER_SHARE: usize = 32;
/// The same under an idle ceiling, whose user has asked for memory to go back.
const CEILING_SHELTER_SHARE: usize = 8;

/// What a growth is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// Reaching the floor.
    Floor,
    /// A narrow window for a block of this capacity.
    Shelter(usize),
    /// A free range of this capacity.
    Range(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// Our own pages, registered.
    Pages,
    /// The driver's allocator, which is slow and cannot be joined.
    Driver,
}

pub(super) fn spare_memory() -> usize {
    let memory = Memory::read();
    memory
        .available
        .saturating_sub(MAX_MARGIN.min(memory.total / 32))
}

impl Heap {
    /// Whether a block should stay out of wide windows even if that takes new pages. What the
    /// floor keeps is not released anyway.
    pub(super) fn should_shelter(&self, ledger: &Ledger, capacity: usize) -> bool {
        let has_ceiling = self.settings.max_idle() < usize::MAX;
        let share = match capacity {
            ..=SMALL => SHELTER_SHARE,
            _ if has_ceiling && capacity <= WIDE / 2 && ledger.windows.fits_in_wide(capacity) => {
                CEILING_SHELTER_SHARE
            }
            _ => return false,
        };
        let window = capacity.next_multiple_of(HUGE_PAGE);
        ledger.reserved().saturating_sub(self.floor(ledger)) > WIDE
            && ledger.sheltering + window <= ledger.reserved() / share
            && ledger.committed() + window <= self.settings.limit()
    }

    /// The floor, as a figure of reserved bytes. Memory that is pinned in place serves no request,
    /// so it is no part of a reserve.
    pub(super) fn floor(&self, ledger: &Ledger) -> usize {
        self.settings.floor().saturating_add(ledger.in_place())
    }

    /// Pins up to the floor.
    pub(super) fn fill_floor(&self) -> crate::Result<()> {
        self.drain_caches();
        (self.grow_to_floor()).map_err(|shortage| self.failure(self.settings.floor(), shortage))
    }

    fn grow_to_floor(&self) -> Result<(), Shortage> {
        self.grow(Goal::Floor, |ledger| {
            (self.below_floor(ledger) == 0).then_some(())
        })
    }

    /// To be called after a growth that should have reached the floor. It speaks once for a floor.
    fn warn_if_below_floor(&self, spare: usize) {
        let (floor, missing) = (self.settings.floor(), self.below_floor(&self.ledger()));
        if missing == 0 || self.settings.unmet_floor.swap(floor, Ordering::Relaxed) == floor {
            return;
        }
        let cause = match missing > spare {
            true => format!(
                "this machine or container has only {} to spare",
                Bytes(spare)
            ),
            false => "the driver refused to pin that much".into(),
        };
        warn(format_args!(
            "the reserve of {} is not pinned, because {cause}. Memory is pinned as requests come \
             instead: lower the reserve",
            Bytes(floor)
        ));
    }

    fn below_floor(&self, ledger: &Ledger) -> usize {
        let most = self.settings.limit().min(MAX_CAPACITY) / page_size() * page_size();
        let floor = self.floor(ledger).min(most);
        floor.saturating_sub(ledger.committed() - ledger.in_flight.unpinning)
    }

    /// Grows until `serve` succeeds. After a refusal it tries the other source, and then asks each
    /// for no more than is needed.
    pub(super) fn grow<T>(
        &self,
        goal: Goal,
        mut serve: impl FnMut(&mut Ledger) -> Option<T>,
    ) -> Result<T, Shortage> {
        let (mut source, mut frugal) = (Source::Pages, false);
        loop {
            let spare = spare_memory();
            let mut ledger = self.ledger();
            if let Some(served) = serve(&mut ledger) {
                return Ok(served);
            }
            let fills_floor =
                matches!(goal, Goal::Range(needed) if self.below_floor(&ledger) >= needed);
            let plans = self.plans(&ledger, goal, source, frugal);
            let (plan, len) = match self.choose(&ledger, plans, spare) {
                Ok((_, len)) if ledger.windows.reopen_rather_than_pin(len) => continue,
                Err(_) if ledger.windows.reopen() => continue,
                chosen => chosen?,
            };
            if let Goal::Shelter(_) = goal {
                ledger.sheltering += len;
            }
            let could_ask_less =
                matches!(goal, Goal::Range(needed) if len > needed.next_multiple_of(page_size()));
            let is_first_of_several = plan.wanted < plan.needed;
            match self.pin(ledger, plan, len, source, &mut serve) {
                Ok(Some(served)) => {
                    if fills_floor {
                        if is_first_of_several {
                            let _ = self.grow_to_floor();
                        }
                        self.warn_if_below_floor(spare);
                    }
                    return Ok(served);
                }
                Ok(None) => {}
                Err(_) if self.ledger().windows.reopen() => {}
                Err(_) if source == Source::Pages => source = Source::Driver,
                Err(_) if could_ask_less => (source, frugal) = (Source::Pages, true),
                Err(error) => return Err(Shortage::Driver(error)),
            }
        }
    }

    /// The ways to reach `goal`, best first.
    fn plans(
        &self,
        ledger: &Ledger,
        goal: Goal,
        source: Source,
        frugal: bool,
    ) -> Vec<Plan<WindowId>> {
        let edges = match source {
            Source::Pages => ledger.windows.edges(),
            Source::Driver => Vec::new(),
        };
        let missing = self.below_floor(ledger);
        let mut most = self.driver.largest_registration();
        if let Goal::Range(capacity) = goal {
            // A block lies in one window, and some drivers do take a larger one.
            most = most.max(capacity.next_multiple_of(HUGE_PAGE));
        }
        match goal {
            Goal::Floor => vec![Plan::top_up(&edges, missing.max(1), most)],
            Goal::Shelter(capacity) => vec![Plan::alone(capacity.max(HUGE_PAGE), 0)],
            Goal::Range(capacity) if frugal => {
                let plan = Plan::leanest(&edges, capacity, most);
                vec![Plan {
                    wanted: plan.needed.next_multiple_of(page_size()),
                    ..plan
                }]
            }
            Goal::Range(capacity) => {
                let top_up = (missing >= capacity).then(|| Plan::top_up(&edges, missing, most));
                let others = [
                    Plan::thrifty(&edges, capacity, ledger.reserved(), most),
                    Plan::leanest(&edges, capacity, most),
                ];
                top_up.into_iter().chain(others).collect()
            }
        }
    }

    /// The first plan that there is room for, and the new bytes that it gets.
    fn choose(
        &self,
        ledger: &Ledger,
        plans: Vec<Plan<WindowId>>,
        spare: usize,
    ) -> Result<(Plan<WindowId>, usize), Shortage> {
        let spare = spare.saturating_sub(ledger.in_flight.pinning);
        let room = self.settings.limit().saturating_sub(ledger.committed());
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

    /// Carries out `plan` with the lock released, and serves the request before another thread
    /// can take the new memory.
    fn pin<T>(
        &self,
        mut ledger: MutexGuard<'_, Ledger>,
        plan: Plan<WindowId>,
        len: usize,
        source: Source,
        serve: impl FnOnce(&mut Ledger) -> Option<T>,
    ) -> DriverResult<Option<T>> {
        let claim = ledger.windows.claim(plan);
        ledger.in_flight.begin(len, 0);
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
        ledger.in_flight.end(len, 0);
        ledger.progress += 1;
        let (pinned, new_pages) = match pinned {
            Ok(pinned) => pinned,
            Err(error) => {
                ledger.windows.unclaim(claim);
                return Err(error);
            }
        };
        let superseded = ledger.windows.add(claim, pinned, new_pages);
        ledger.note_pinned(len, started);
        ledger.patience.note_growth(len, started);
        let served = serve(&mut ledger);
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
        let registered = file.map(&pages).map_err(failed).and_then(|mapping| {
            match self.settings.max_idle() {
                usize::MAX => self.driver.register(&mapping),
                _ => self.driver.register_aside(&mapping),
            }
            .map(|()| mapping)
        });
        if let (Err(_), Some(extent)) = (&registered, new_pages) {
            let _ = file.discard(extent);
        }
        let mapping = registered?;
        Ok((Pinned::Registered(Arc::new(mapping)), new_pages))
    }
}
