//! Giving memory back. The driver unmaps under running kernels, so the device is drained first.

use std::sync::TryLockError;
use std::time::{Duration, Instant};

use pinhold_os::sync::sleep;

use super::heap::Heap;
use super::ledger::Retired;
use super::shortage::Turn;
use crate::driver::Relaxed;
use crate::holds::sweep_stranded;
use crate::{PoolId, Result, lock};

/// The driver says that a graph is gone some time after it is destroyed and idle.
const GRAPH_LAG: Duration = Duration::from_millis(20);
const POLL: Duration = Duration::from_micros(100);

impl Heap {
    /// Releases the idle pages of the default pool and of the pools that are over, and returns how
    /// many bytes. Where there are any, it waits for the device. In a capture it does nothing.
    pub fn trim(&self) -> Result<usize> {
        self.trim_in(&mut None)
    }

    /// [`trim`](Self::trim) for a request that is short. Its `turn` ends before another allocator
    /// is called, which may need the GIL or come back here.
    pub(super) fn trim_in(&self, turn: &mut Option<Turn<'_>>) -> Result<usize> {
        sweep_stranded();
        let released = self.release(|_| true, turn)?;
        let mut ledger = self.ledger();
        ledger.thrift.start_over();
        ledger.holds.trim(&*self.driver);
        ledger.fences.holds.trim(&*self.driver);
        Ok(released)
    }

    /// [`trim`](Self::trim), for the `wanted` pools alone.
    pub fn trim_where(&self, wanted: impl Fn(PoolId) -> bool) -> Result<usize> {
        self.release(wanted, &mut None)
    }

    fn release(
        &self,
        wanted: impl Fn(PoolId) -> bool,
        turn: &mut Option<Turn<'_>>,
    ) -> Result<usize> {
        let _relaxed = Relaxed::enter(&*self.driver);
        let gate = lock(&self.gate);
        if self.is_capturing() {
            return Ok(0);
        }
        self.outwait_holds()?;
        let retired = self.reclaimed().retire_idle(wanted);
        if retired.is_empty() {
            return Ok(0);
        }
        if let Err(error) = self.drain() {
            self.ledger().postpone(retired);
            return Err(error);
        }
        let pages = retired.iter().filter(|retired| retired.page.is_some());
        let released = pages.map(|page| page.extent.len).sum();
        let (foreign, own): (Vec<_>, Vec<_>) = retired.into_iter().partition(Retired::is_foreign);
        own.into_iter().for_each(|retired| self.dispose(retired));
        let _no_capture = self.foreign_frees.read();
        drop((gate, turn.take_if(|_| !foreign.is_empty())));
        foreign
            .into_iter()
            .for_each(|retired| self.dispose(retired));
        Ok(released)
    }

    /// Keeps releases out for as long as the result lives. A foreign free may come back for the
    /// gate, so that is not kept while one is waited for.
    pub(super) fn exclude_releases(&self) -> impl Sized {
        loop {
            let gate = lock(&self.gate);
            match self.foreign_frees.try_write() {
                Err(TryLockError::WouldBlock) => drop(gate),
                no_free => return (gate, no_free),
            }
            sleep(POLL);
        }
    }

    /// Waits for the holds that will end by themselves. The gate must be held, with no capture.
    fn outwait_holds(&self) -> Result<()> {
        let mut ledger = self.reclaimed();
        let for_graphs = ledger.waits_for_a_graph() && std::mem::take(&mut ledger.graph_may_end);
        if !for_graphs && ledger.holds.is_empty() {
            return Ok(());
        }
        drop(ledger);
        self.drain()?;
        let started = Instant::now();
        while for_graphs && self.reclaimed().waits_for_a_graph() && started.elapsed() < GRAPH_LAG {
            sleep(POLL);
        }
        Ok(())
    }

    pub(super) fn drain(&self) -> Result<()> {
        self.ledger().stats.drains += 1;
        Ok(self.driver.device_sync(self.device)?)
    }

    fn dispose(&self, retired: Retired) {
        if let Some(hooks) = &retired.hooks {
            hooks.removing(retired.extent.start, retired.extent.len, retired.key.stream);
        }
        self.ledger().dispose(retired);
    }
}
