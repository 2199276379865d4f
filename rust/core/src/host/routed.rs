//! Serving a request while some pool is in use or recording, or hazards are looked for.

use std::sync::Arc;

use pinhold_os::sync::MutexGuard;

use super::allocation::Block;
use super::captures::Birth;
use super::heap::Heap;
use super::ledger::{Ledger, Origin};
use crate::arena::capacity_for;
use crate::pools::{Entry, scope};
use crate::wait::{Interrupt, LONGEST_WAIT, Pace};
use crate::{Error, Hold, PoolId, Result, Shortage};

/// A block, with the ledger still locked so that its books can be finished.
type Served<'a> = (Box<Block>, MutexGuard<'a, Ledger>);

impl Heap {
    #[inline(never)]
    pub(super) fn allocate_routed(
        self: &Arc<Self>,
        size: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<Box<Block>> {
        let locate = self.settings.locate.get();
        let site = locate.and_then(|(locate, _)| locate()).map(Arc::from);
        let (pool, birth) = self.route(size);
        let (mut block, mut ledger) = match &pool {
            Some(pool) => self.allocate_in(pool, size, interrupt)?,
            None if locate.is_some() => (self.allocate(size, interrupt)?, self.ledger()),
            None => return self.allocate(size, interrupt),
        };
        let pool = pool.map_or(PoolId::DEFAULT, |pool| pool.id);
        ledger.set_origin(block.id, Origin { pool, size, site });
        if let Some(birth) = birth {
            ledger.hold_for_graph(block.id, birth.graph);
            block.birth = Some(Box::new(birth));
        }
        Ok(block)
    }

    /// The innermost pool. A capture's graph holds the block even where a named pool wins.
    fn route(&self, size: usize) -> (Option<Arc<Entry>>, Option<Birth>) {
        let home = &self.settings.pool.home;
        let recording = home.has_recordings().then(|| self.find_recording(size));
        let (recorded, birth) = recording.flatten().unzip();
        let scoped = scope::innermost(home);
        let routes = recorded.iter().chain(scoped.as_deref());
        let innermost = routes.max_by_key(|route| route.serial);
        (innermost.map(|route| route.pool.clone()), birth.flatten())
    }

    fn allocate_in<'a>(
        self: &'a Arc<Self>,
        pool: &Arc<Entry>,
        size: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<Served<'a>> {
        pool.check_open()?;
        let capacity = capacity_for(size);
        let mut ledger = self.with_room_in(pool, size, &mut *interrupt)?;
        if ledger.account(pool).is_splintered(capacity) {
            self.widen(ledger, pool, 2 * capacity, &mut *interrupt)?;
            ledger = self.with_room_in(pool, size, &mut *interrupt)?;
        }
        if (ledger.account(pool).is_private() || self.within_limit(&ledger, capacity))
            && let Some(taken) = ledger.take_idle(pool.id, size)
        {
            return Ok((self.block(taken, size), ledger));
        }
        // Ranges that are too small here can be joined in the default pool.
        ledger.trim_pool(pool.id);
        self.borrow(ledger, pool, size, interrupt)
    }

    /// Gives the pool one more idle range, if there is memory for it.
    fn widen(
        self: &Arc<Self>,
        ledger: MutexGuard<'_, Ledger>,
        pool: &Arc<Entry>,
        size: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        match self.borrow(ledger, pool, size, interrupt) {
            Ok((block, mut ledger)) => {
                let (pool, site) = (pool.id, None);
                ledger.set_origin(block.id, Origin { pool, size, site });
                drop(ledger);
                Self::free(block);
                Ok(())
            }
            Err(Error::OutOfMemory(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Takes a block from the default pool.
    fn borrow<'a>(
        self: &'a Arc<Self>,
        mut ledger: MutexGuard<'_, Ledger>,
        pool: &Arc<Entry>,
        size: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<Served<'a>> {
        let capacity = capacity_for(size);
        ledger.account(pool).promised += capacity;
        let pins_before = ledger.stats.driver_allocations;
        drop(ledger);

        let block = self.allocate(size, interrupt);
        let mut ledger = self.ledger();
        ledger.account(pool).promised -= capacity;
        let block = block.inspect_err(|_| ledger.settle(pool.id))?;
        let pins = ledger.stats.driver_allocations - pins_before;
        ledger.lend(block.id, pool.id, pins);
        Ok((block, ledger))
    }

    /// The ledger, once `size` fits in the pool's limit. Waits for pending copies if that can help.
    fn with_room_in(
        &self,
        pool: &Arc<Entry>,
        size: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<MutexGuard<'_, Ledger>> {
        let (mut pace, mut is_swept) = (Pace::new(interrupt), false);
        loop {
            let (mut ledger, polled) = self.reclaim();
            let account = ledger.account(pool);
            let needed = account.tally.total() + account.promised;
            let needed = needed.saturating_add(capacity_for(size));
            if needed <= pool.limit() {
                return Ok(ledger);
            }
            if account.tally.of(Hold::Peer) > 0 && !std::mem::replace(&mut is_swept, true) {
                drop(ledger);
                self.sweep_loans();
                continue;
            }
            let stats = account.stats();
            if needed - account.tally.of(Hold::Stream) > pool.limit()
                || pace.waited() > LONGEST_WAIT
                || !(ledger.will_wait_for_freed(&*self.driver, Some(pool.id))
                    || ledger.holds.is_marking())
            {
                let cause = Shortage::PoolLimit(pool.name.clone());
                return Err(Error::out_of_memory(
                    size,
                    &stats,
                    pool.limit_if_set(),
                    cause,
                ));
            }
            polled?;
            drop(ledger);
            pace.pause()?;
        }
    }
}
