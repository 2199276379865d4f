//! One process's state of an allocator, and the paths that take its lock.

use std::sync::{Arc, OnceLock};

use pinhold_os::sync::{Mutex, MutexGuard};
use pinhold_os::{PageFile, Process};

use super::allocation::{Block, Extra};
use super::cache::{self, Caches};
use super::ledger::{BlockId, Ledger, Lifetime, Taken, ToMark};
use super::loans::Loans;
use super::settings::Settings;
use crate::arena::{SMALL, Search, capacity_for};
use crate::driver::{Capture, Driver, DriverError, DriverResult, Stream, StreamRef};
use crate::lock;
use crate::pools::captures::Captures;
use crate::pools::registry;
use crate::wait::{Interrupt, Pace};
use crate::{Covers, Error, Result, Stats};

pub(super) struct Heap {
    pub driver: Arc<dyn Driver>,
    pub settings: Arc<Settings>,
    pub process: Process,
    pub pages: OnceLock<PageFile>,
    pub caches: Mutex<Caches>,
    pub captures: Mutex<Captures>,
    pub loans: Mutex<Loans>,
    /// The turn to pin or unpin in place.
    pub turn: Mutex<()>,
    pub ledger: Mutex<Ledger>,
}

impl Heap {
    pub fn new(driver: Arc<dyn Driver>, settings: Arc<Settings>) -> Self {
        Self {
            driver,
            settings,
            process: Process::current(),
            pages: OnceLock::new(),
            caches: Mutex::default(),
            captures: Mutex::default(),
            loans: Mutex::default(),
            turn: Mutex::default(),
            ledger: Mutex::default(),
        }
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    /// The ledger, told of this thread's cache hits.
    fn reported_ledger(&self) -> MutexGuard<'_, Ledger> {
        let usage = self.take_own_usage();
        let mut ledger = self.ledger();
        ledger.usage.append(usage);
        ledger
    }

    /// The ledger, told of this thread's cache hits and of finished work.
    ///
    /// A failed query only keeps its block held. Calls that wait for the block report it.
    pub fn fresh_ledger(&self) -> MutexGuard<'_, Ledger> {
        self.reclaim().0
    }

    /// [`fresh_ledger`](Self::fresh_ledger), also told what other processes have let go of, and with
    /// ended sites unpinned. That takes system calls, and unpinning waits for running kernels.
    pub fn settled_ledger(&self) -> MutexGuard<'_, Ledger> {
        self.sweep_loans();
        let _ = self.unpin_ended_sites();
        self.fresh_ledger()
    }

    /// The ledger for figures, which must never block on the GPU. So this records no event and
    /// unpins nothing: the registry's `catch_up` has another thread do that.
    pub fn polled_ledger(&self) -> MutexGuard<'_, Ledger> {
        self.sweep_loans();
        let mut ledger = self.reported_ledger();
        let _ = ledger.poll(&*self.driver);
        ledger
    }

    /// [`fresh_ledger`](Self::fresh_ledger), and how the queries went.
    pub fn reclaim(&self) -> (MutexGuard<'_, Ledger>, DriverResult<()>) {
        let mut ledger = self.reported_ledger();
        let unparked = ledger.holds.unpark(&*self.driver);
        if !unparked.is_empty() {
            drop(ledger);
            self.mark(unparked);
            ledger = self.ledger();
        }
        let polled = ledger.poll(&*self.driver);
        (ledger, polled)
    }

    /// Serves a request from the default pool.
    #[inline(always)]
    pub fn allocate(self: &Arc<Self>, size: usize, interrupt: Interrupt<'_>) -> Result<Box<Block>> {
        match cache::pop(self, size) {
            Some(block) => Ok(block),
            None => self.allocate_after_miss(size, interrupt),
        }
    }

    #[inline(never)]
    fn allocate_after_miss(
        self: &Arc<Self>,
        size: usize,
        interrupt: Interrupt<'_>,
    ) -> Result<Box<Block>> {
        if size <= SMALL {
            self.tend_batches();
            if let Some(block) = cache::pop(self, size) {
                return Ok(block);
            }
        }
        let capacity = capacity_for(size);
        {
            let mut ledger = self.fresh_ledger();
            let narrow_only = self.should_shelter(&ledger, capacity);
            if self.within_limit(&ledger, capacity)
                && let Some(block) = self.take(&mut ledger, size, Search::Quick, narrow_only)
            {
                return Ok(block);
            }
        }
        self.allocate_by_growing(size, capacity, interrupt)
    }

    /// More than the limit can be pinned already, if it was lowered under live blocks.
    pub fn within_limit(&self, ledger: &Ledger, capacity: usize) -> bool {
        ledger.taken() + capacity <= self.settings.limit()
    }

    pub fn take(
        self: &Arc<Self>,
        ledger: &mut Ledger,
        size: usize,
        search: Search,
        narrow_only: bool,
    ) -> Option<Box<Block>> {
        let taken = ledger.take(size, capacity_for(size), search, narrow_only)?;
        Some(self.block(taken, size))
    }

    pub fn block(self: &Arc<Self>, (id, address, tag): Taken, size: usize) -> Box<Block> {
        Box::new(Block {
            heap: self.clone(),
            process: self.process,
            id,
            tag,
            address,
            capacity: capacity_for(size),
            size,
            birth: None,
            extra: None,
            next: None,
        })
    }

    /// Frees a block that the thread's cache did not take at once.
    #[inline(never)]
    pub fn free(block: Box<Block>) {
        match cache::push_with_room(block) {
            Ok(()) => {}
            Err(block) if block.extra.is_some() => Self::free_unusual(block),
            Err(block) => block.heap.end_owner_hold(&block),
        }
    }

    #[cold]
    fn free_unusual(mut block: Box<Block>) {
        match block.extra.take().map(|extra| *extra) {
            Some(Extra::Lent(id, own)) => {
                block.heap.end_owner_hold(&block);
                block.heap.leave_loan(block.id, id, own);
            }
            _in_place => block.heap.leave_site(block.id),
        }
    }

    #[inline(always)]
    fn end_owner_hold(&self, block: &Block) {
        if let Some(birth) = &block.birth {
            self.clear_if_untouched(block.id, birth);
        }
        let to_mark = (self.reported_ledger()).free(&*self.driver, block.id, block.size);
        self.mark(to_mark);
    }

    pub fn record(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
        let driver = &*self.driver;
        let mut ledger = self.ledger();
        let Some(id) = ledger.owned_at(address) else {
            return Ok(false);
        };
        let stream = driver.resolve(stream)?;
        // Another context may be gone by the free, so its default stream is marked now.
        let promised = driver.in_primary_context(stream);
        // To the thread that frees, a per-thread handle would mean another stream.
        // Unpinning in place waits for later work anyway, and a mark at the free would put it off.
        let promises = stream.handle() != Stream::PER_THREAD && !ledger.is_in_place(id);
        match (driver.capture(stream)?, covers) {
            (Capture::Active(capture), _) => self.record_captured(ledger, id, stream, capture),
            (Capture::Broken, _) | (_, Covers::Captured) => {}
            (_, Covers::UntilFreeOnLastingStream) if promises && promised == stream => {
                ledger.hold_at_free(id, stream, Lifetime::ForEver)
            }
            _ => {
                if promises && covers != Covers::Queued {
                    ledger.hold_at_free(id, promised, Lifetime::Brief);
                }
                // Polling here bounds the queue of a buffer that is used for ever.
                let _ = ledger.poll(driver);
                let to_mark = ledger.hold_now(id, stream);
                drop(ledger);
                self.mark([to_mark]);
            }
        }
        Ok(true)
    }

    #[cold]
    fn record_captured(
        &self,
        mut ledger: MutexGuard<'_, Ledger>,
        id: BlockId,
        stream: Stream,
        capture: u64,
    ) {
        ledger.hold_for_capture(&*self.driver, id, stream, capture);
        if self.settings.locate.get().is_some() {
            ledger.watch_reads(&*self.driver, stream, capture);
        }
        drop(ledger);
        lock(&self.captures).watch_graphs_that_hold(self);
    }

    /// The id of the capture that `stream` is in.
    pub fn capture_of(&self, stream: StreamRef) -> DriverResult<Option<u64>> {
        Ok(self.driver.capture(self.driver.resolve(stream)?)?.id())
    }

    pub fn mark(&self, holds: impl IntoIterator<Item = ToMark>) {
        for hold in holds {
            let marked = hold.record(&*self.driver);
            self.ledger().holds.finish_marking(marked);
        }
    }

    pub fn is_idle(&self, id: BlockId) -> Result<bool> {
        let to_mark = self.ledger().keep_promises(&*self.driver, id, false);
        self.mark(to_mark);
        let (ledger, polled) = self.reclaim();
        if !ledger.has_stream_holds(id) {
            return Ok(!ledger.is_in_flight(id));
        }
        polled?;
        Ok(false)
    }

    pub fn wait_until_idle(&self, id: BlockId, interrupt: Interrupt<'_>) -> Result<()> {
        let (mut pace, mut unmarkable) = (Pace::new(interrupt), 0);
        while !self.is_idle(id)? {
            let ledger = self.ledger();
            if ledger.is_in_flight(id) {
                return Err(Error::InFlight);
            }
            if let Some(stream) = ledger.holds.parked_on(id) {
                if self.driver.capture(stream)? != Capture::None {
                    return Err(Error::Capturing);
                }
                // Once may be a capture that has only just ended.
                unmarkable += 1;
                if unmarkable > 2 {
                    return Err(DriverError::new("the driver could not record an event").into());
                }
            }
            ledger
                .holds
                .will_wait_for(&*self.driver, |block| block == id);
            drop(ledger);
            pace.pause()?;
        }
        Ok(())
    }

    pub fn stats(self: &Arc<Self>, change: impl FnOnce(&mut Stats)) -> Stats {
        registry::catch_up(self.clone());
        self.polled_ledger().stats(change)
    }
}
