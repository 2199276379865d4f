//! One process's state of an allocator, and the paths that take its lock.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use pinhold_os::{PageFile, Process};

use super::Bounds;
use super::allocation::Block;
use super::cache::{self, Caches};
use super::ledger::{BlockId, Ledger};
use super::wait::{Interrupt, Pace};
use crate::arena::{Search, capacity_for};
use crate::driver::{Capture, Driver, DriverError, Event, Stream, StreamRef};
use crate::holds::Mark;
use crate::{Error, Result, Stats};

/// Which of a stream's work a hold is for. On a capturing stream each means the whole graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Covers {
    /// The work queued so far. The stream may be destroyed afterwards.
    Queued,
    /// All work queued until the block is freed, as torch's `record_event` promises.
    UntilFree,
    /// No eager work.
    Captured,
}

pub(super) struct Heap {
    pub driver: Arc<dyn Driver>,
    pub bounds: Arc<Bounds>,
    pub process: Process,
    pub pages: OnceLock<PageFile>,
    pub caches: Mutex<Caches>,
    pub ledger: Mutex<Ledger>,
}

/// After a panic the books cannot be trusted, and refusing to go on is safer than reuse.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex
        .lock()
        .expect("the allocator stopped after an internal error")
}

impl Heap {
    pub fn new(driver: Arc<dyn Driver>, bounds: Arc<Bounds>) -> Self {
        Self {
            driver,
            bounds,
            process: Process::current(),
            pages: OnceLock::new(),
            caches: Mutex::default(),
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
        let mut ledger = self.reported_ledger();
        let _ = ledger.reclaim(&*self.driver);
        ledger
    }

    /// Serves a request that missed the thread's cache.
    #[inline(never)]
    pub fn allocate(self: &Arc<Self>, size: usize, interrupt: Interrupt<'_>) -> Result<Box<Block>> {
        let capacity = capacity_for(size);
        {
            let mut ledger = self.fresh_ledger();
            if self.within_limit(&ledger, capacity)
                && let Some(block) = self.take(&mut ledger, size, Search::Quick)
            {
                return Ok(block);
            }
        }
        self.allocate_by_growing(size, capacity, interrupt)
    }

    /// More than the limit can be pinned already, if it was lowered under live blocks.
    pub fn within_limit(&self, ledger: &Ledger, capacity: usize) -> bool {
        ledger.taken() + capacity <= self.bounds.limit()
    }

    pub fn take(
        self: &Arc<Self>,
        ledger: &mut Ledger,
        size: usize,
        search: Search,
    ) -> Option<Box<Block>> {
        let capacity = capacity_for(size);
        let (id, address, tag) = ledger.take(size, capacity, search)?;
        let (heap, process) = (self.clone(), self.process);
        Some(Box::new(Block {
            heap,
            process,
            id,
            tag,
            address,
            capacity,
            size,
            next: None,
        }))
    }

    /// Frees a block that the thread's cache did not take at once.
    #[inline(never)]
    pub fn free(block: Box<Block>) {
        if let Err(block) = cache::push_with_room(block) {
            let to_mark = block.heap.reported_ledger().free(block.id, block.size);
            block.heap.mark(block.id, to_mark);
        }
    }

    pub fn record(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
        let driver = &*self.driver;
        let mut ledger = self.ledger();
        let Some(id) = ledger.owned_at(address) else {
            return Ok(false);
        };
        let stream = driver.resolve(stream)?;
        match (driver.capture(stream)?, covers) {
            (Capture::Active(capture), _) => ledger.hold_for_graph(driver, id, stream, capture),
            (Capture::Broken, _) | (_, Covers::Captured) => {}
            // The freeing thread may have another per-thread stream, so that one is marked now.
            (_, Covers::UntilFree) if stream.handle() != Stream::PER_THREAD => {
                ledger.hold_at_free(id, stream);
            }
            _ => {
                // Reclaiming here bounds the queue of a buffer that is used for ever.
                let _ = ledger.reclaim(driver);
                let to_mark = ledger.hold_now(id, stream);
                drop(ledger);
                self.mark(id, [to_mark]);
            }
        }
        Ok(true)
    }

    fn mark(&self, id: BlockId, streams: impl IntoIterator<Item = (Stream, Option<Event>)>) {
        for (stream, spare) in streams {
            let mark = Mark::record(&*self.driver, stream, spare);
            self.ledger().holds.add_stream(id, mark);
        }
    }

    pub fn is_idle(&self, id: BlockId) -> Result<bool> {
        let to_mark = self.ledger().take_unmarked(id);
        self.mark(id, to_mark);
        let mut ledger = self.ledger();
        let reclaimed = ledger.reclaim(&*self.driver);
        if !ledger.has_stream_holds(id) {
            return Ok(true);
        }
        reclaimed?;
        Ok(false)
    }

    pub fn wait_until_idle(&self, id: BlockId, interrupt: Interrupt<'_>) -> Result<()> {
        let mut pace = Pace::new(interrupt);
        while !self.is_idle(id)? {
            let ledger = self.ledger();
            if let Some(stream) = ledger.holds.parked_on(id) {
                return Err(match self.driver.capture(stream)? {
                    Capture::None => {
                        DriverError::new("the driver could not record an event").into()
                    }
                    _ => Error::Capturing,
                });
            }
            ledger
                .holds
                .will_wait_for(&*self.driver, |block| block == id);
            drop(ledger);
            pace.pause()?;
        }
        Ok(())
    }

    pub fn stats(&self, change: impl FnOnce(&mut Stats)) -> Stats {
        self.report_caches();
        self.fresh_ledger().stats(change)
    }
}
