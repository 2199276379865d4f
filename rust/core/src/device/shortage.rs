//! A request that misses: what is tried before it fails, and what the failure says.

use pinhold_os::sync::MutexGuard;

use super::heap::{Heap, Queue, Served};
use super::ledger::{Ledger, Need, rounded};
use crate::arena::Search;
use crate::driver::{Capture, DriverError};
use crate::wait::{LONGEST_WAIT, Pace};
use crate::{Bytes, Error, PoolId, Result, lock};

/// How often a request starts again after it has had to let others in. They may go on for ever.
const MOST_LOST_TURNS: usize = 4;

/// While one request has this, others that miss wait for it. Once that request is short, so do
/// those that would hit: they would take what it has waited for. torch keeps its lock for the same
/// reason.
pub(super) struct Turn<'a> {
    heap: &'a Heap,
    _shortage: MutexGuard<'a, ()>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // After a panic the ledger is poisoned, and refuses every request anyway.
        if !std::thread::panicking() {
            self.heap.ledger().is_short = false;
        }
    }
}

type Attempt = std::result::Result<Served, Refusal>;

/// Why a lane did not grow.
pub(super) enum Refusal {
    Full,
    Limit,
    PoolLimit,
    /// The pool has a symmetric registration.
    Fixed,
    /// The pool's own allocator had no memory.
    Supplier,
    NoPool,
    /// Another request is short.
    Queued,
    Driver(DriverError),
}

impl From<DriverError> for Refusal {
    fn from(error: DriverError) -> Self {
        match error.out_of_memory {
            true => Self::Full,
            false => Self::Driver(error),
        }
    }
}

impl Refusal {
    /// Whether freeing other memory could help.
    fn is_for_room(&self) -> bool {
        matches!(
            self,
            Self::Full | Self::Limit | Self::PoolLimit | Self::Supplier
        )
    }
}

fn is_short(attempt: &Attempt) -> bool {
    attempt.as_ref().is_err_and(Refusal::is_for_room)
}

/// Changes whenever a block loses its owner or its last hold.
fn progress(ledger: &Ledger) -> i64 {
    ledger.stats.all.allocated_blocks.removed + ledger.stats.all.active_blocks.removed
}

impl Heap {
    /// Grows; else moves every idle page that can; else releases all idle memory and grows; else
    /// borrows from the pools that lend.
    #[cold]
    pub(super) fn serve_miss(&self, pool: PoolId, size: usize, queue: Queue) -> Result<Served> {
        let mut turn = None;
        let mut result = self.attempt(pool, size, queue, Need::Ordinary, &mut turn);
        if matches!(result, Err(Refusal::Queued)) {
            turn = Some(self.wait_for_turn());
            result = self.attempt(pool, size, queue, Need::Ordinary, &mut turn);
        }
        if is_short(&result) && pool == PoolId::DEFAULT {
            turn.get_or_insert_with(|| self.wait_for_turn());
            result = self.attempt(pool, size, queue, Need::Urgent, &mut turn);
        }
        if is_short(&result) && self.may_drain_for(queue) {
            result = self.make_room(pool, size, queue, &mut turn)?;
        }
        if is_short(&result)
            && pool == PoolId::DEFAULT
            && let Some(served) = self.borrow(size, queue)
        {
            return Ok(served);
        }
        result.map_err(|refusal| self.refuse(pool, size, refusal))
    }

    fn wait_for_turn(&self) -> Turn<'_> {
        Turn {
            heap: self,
            _shortage: lock(&self.shortage),
        }
    }

    /// Waits and releases, for as long as blocks come free. No other request is served meanwhile,
    /// so there is an end to that.
    fn make_room<'a>(
        &'a self,
        pool: PoolId,
        size: usize,
        queue: Queue,
        turn: &mut Option<Turn<'a>>,
    ) -> Result<Attempt> {
        self.ledger().stats.retries += 1;
        let mut lost_turns = 0;
        loop {
            let before = self.hold_others_back(turn);
            self.trim_in(turn)?;
            if self.is_capturing() {
                self.wait_for_recorded_streams()?;
            }
            lost_turns += usize::from(turn.is_none());
            self.hold_others_back(turn);
            let result = self.attempt(pool, size, queue, Need::Urgent, turn);
            lost_turns += usize::from(turn.is_none());
            let ledger = self.ledger();
            let may_help = progress(&ledger) != before || ledger.holds.is_marking();
            if !is_short(&result) || !may_help || lost_turns >= MOST_LOST_TURNS {
                return Ok(result);
            }
        }
    }

    /// Returns the progress so far.
    fn hold_others_back<'a>(&'a self, turn: &mut Option<Turn<'a>>) -> i64 {
        turn.get_or_insert_with(|| self.wait_for_turn());
        let mut ledger = self.ledger();
        ledger.is_short = true;
        progress(&ledger)
    }

    /// Another thread's capture rules out a drain, but not a wait for events.
    fn wait_for_recorded_streams(&self) -> Result<()> {
        let mut never = || false;
        let mut pace = Pace::new(&mut never);
        while pace.waited() < LONGEST_WAIT {
            let mut ledger = self.ledger();
            ledger.poll_streams()?;
            if !ledger.holds.will_wait_for(&*self.driver, |_| true) {
                break;
            }
            drop(ledger);
            pace.pause()?;
        }
        Ok(())
    }

    fn may_drain_for(&self, queue: Queue) -> bool {
        let capture = self
            .driver
            .resolve(queue.stream)
            .and_then(|s| self.driver.capture(s));
        matches!(capture, Ok(Capture::None))
    }

    fn borrow(&self, size: usize, queue: Queue) -> Option<Served> {
        let mut ledger = self.ledger();
        ledger.lending_pools().into_iter().find_map(|pool| {
            let lane = ledger.find_lane(pool, size, queue)?;
            let address = ledger.take(lane, size, rounded(size), Search::Thorough)?;
            Some((address, ledger.lanes[lane].stream))
        })
    }

    fn refuse(&self, pool: PoolId, size: usize, refusal: Refusal) -> Error {
        let memory = self.memory();
        let mut ledger = self.ledger();
        let share = ledger.find_share(pool);
        let figures = share.map(|s| (s.tenure.pool.clone(), Bytes(s.reserved.current as usize)));
        ledger.settle(pool);
        let Some((entry, has)) = figures else {
            return Error::PoolClosed(pool.to_string());
        };
        let name = &entry.name;
        let cause = match refusal {
            Refusal::Driver(error) => return error.into(),
            Refusal::NoPool => return Error::PoolClosed(name.clone()),
            Refusal::Queued => unreachable!("a request that has the turn is not queued"),
            Refusal::Full => "Free some tensors, or use a smaller batch".into(),
            Refusal::Limit => format!(
                "The process may have {}: raise its memory fraction, or free some tensors",
                Bytes(self.default.limit())
            ),
            Refusal::PoolLimit => format!(
                "The pool {name:?} has {has}, and a limit of {}: raise that, or free its tensors",
                Bytes(entry.limit())
            ),
            Refusal::Fixed => format!(
                "The pool {name:?} has a symmetric registration, so it cannot grow past its {has}: \
                 allocate all that it needs before registering it"
            ),
            Refusal::Supplier => format!("The allocator of {name} refused"),
        };
        ledger.stats.refusals += 1;
        let all = ledger.stats.all;
        let [allocated, active, reserved] =
            [all.allocated_bytes, all.active_bytes, all.reserved_bytes]
                .map(|gauge| gauge.current as usize);
        let free = memory.map_or("an unknown amount".into(), |memory| {
            format!("{} of {}", Bytes(memory.free), Bytes(memory.total))
        });
        // Libraries that retry with a smaller batch look for the first sentence.
        Error::DeviceOutOfMemory(format!(
            "CUDA out of memory. Tried to allocate {}. GPU {} has {free} free. pinhold has reserved \
             {}, of which {} is allocated and {} is held by streams, graphs and collectives. {cause}",
            Bytes(size),
            self.device,
            Bytes(reserved),
            Bytes(allocated),
            Bytes(active - allocated),
        ))
    }
}
