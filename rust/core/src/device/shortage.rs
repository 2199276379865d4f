//! A request that misses: what is tried before it fails, and what the failure says.

use super::heap::{Heap, Queue, Served};
use super::ledger::{Need, rounded};
use crate::arena::Search;
use crate::driver::{Capture, DriverError};
use crate::{Bytes, Error, PoolId, Result};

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

impl Heap {
    /// Grows; else moves every idle page that can; else releases all idle memory and grows; else
    /// borrows from the pools that lend.
    #[cold]
    pub(super) fn serve_miss(&self, pool: PoolId, size: usize, queue: Queue) -> Result<Served> {
        let is_short = |result: &std::result::Result<_, Refusal>| {
            result.as_ref().is_err_and(Refusal::is_for_room)
        };
        let mut result = self.attempt(pool, size, queue, Need::Ordinary);
        if is_short(&result) && pool == PoolId::DEFAULT {
            result = self.attempt(pool, size, queue, Need::Urgent);
        }
        if is_short(&result) && self.may_drain_for(queue) {
            self.ledger().stats.retries += 1;
            self.trim()?;
            result = self.attempt(pool, size, queue, Need::Urgent);
        }
        if is_short(&result)
            && pool == PoolId::DEFAULT
            && let Some(served) = self.borrow(size, queue)
        {
            return Ok(served);
        }
        result.map_err(|refusal| self.refuse(pool, size, refusal))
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
