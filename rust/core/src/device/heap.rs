//! One device's allocator: its locks, and the way of a request through them.
//!
//! The locks are taken in the order of their fields. No wait for the GPU, no event record and no
//! hook runs under the ledger's.

use std::sync::{Arc, Once};

use pinhold_os::sync::{Mutex, MutexGuard, RwLock};

use super::ledger::{Growth, Layout, Ledger, Need, Origin, Segment, Share, rounded};
use super::shortage::{Refusal, Turn};
use super::{Client, CurrentContext, DeviceDriver, DeviceStats, Memory};
use crate::arena::Search;
use crate::driver::{Relaxed, Stream, StreamRef};
use crate::holds::{Mark, StreamHolds, ToMark};
use crate::pools::captures::Captures;
use crate::pools::{Entry, Home, registry};
use crate::{Gauge, PoolId, Result, history, lock};

/// The stream that a block is for.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    /// The stream.
    pub stream: StreamRef,
    /// Whether it is never destroyed. Memory leaves any other stream only after a drain.
    pub lasting: bool,
}

impl Queue {
    /// The same for two requests only if one stream orders them.
    #[inline]
    pub(super) fn identity(self) -> usize {
        #[cold]
        fn of_this_thread() -> usize {
            // Odd, so that it is no stream's handle.
            thread_local!(static OWN: usize = 2 * crate::pools::next_serial() as usize + 1);
            OWN.with(|own| *own)
        }
        match self.stream.handle() {
            Stream::PER_THREAD => of_this_thread(),
            handle => handle,
        }
    }
}

/// The memory of one device.
pub struct Heap {
    pub(super) driver: Arc<dyn DeviceDriver>,
    pub(super) device: u32,
    pub(super) home: Arc<Home>,
    /// The default pool, whose limit is the device's.
    pub(super) default: Arc<Entry>,
    pub(super) all_peers: Once,
    /// Held by a request that is short, and waited for by all others meanwhile.
    pub(super) shortage: Mutex<()>,
    /// Held across a drain or an event for the context, which would break a capture, and while a
    /// capture is announced.
    pub(super) gate: Mutex<()>,
    /// The same for other allocators' frees. They may need the GIL or come back here, so only a
    /// capture waits for them.
    pub(super) foreign_frees: RwLock<()>,
    pub(super) captures: Mutex<Captures>,
    ledger: Mutex<Ledger>,
}

/// A new block's address, and its stream.
pub(super) type Served = (usize, Stream);

impl Heap {
    pub(super) fn new(
        driver: Arc<dyn DeviceDriver>,
        device: u32,
        client: Option<Arc<dyn Client>>,
    ) -> Arc<Self> {
        let home = Home::new("device", Some(device));
        let default = Entry::default_of(&home);
        let share = Share::new(&default, Layout::Pages, None);
        let heap = Arc::new(Self {
            ledger: Mutex::new(Ledger::new(driver.clone(), device, client, share)),
            driver,
            device,
            home,
            default,
            all_peers: Once::new(),
            shortage: Mutex::default(),
            gate: Mutex::default(),
            foreign_frees: RwLock::default(),
            captures: Mutex::default(),
        });
        registry::add_books(&heap.home, Arc::<Self>::downgrade(&heap));
        heap
    }

    /// The device's ordinal.
    pub fn ordinal(&self) -> u32 {
        self.device
    }

    /// The address of `size` bytes with arbitrary contents, aligned to 512, for work on `queue`.
    ///
    /// It waits for the GPU only when it would otherwise run out of memory.
    #[inline]
    pub fn allocate(&self, size: usize, queue: Queue) -> Result<usize> {
        if self.home.has_detours() || history::is_on() {
            return self.allocate_routed(size, queue);
        }
        self.allocate_in(PoolId::DEFAULT, size, queue)
    }

    /// [`allocate`](Self::allocate), from a given pool.
    #[inline(always)]
    pub fn allocate_in(&self, pool: PoolId, size: usize, queue: Queue) -> Result<usize> {
        let served = self.serve(pool, size, queue)?;
        self.hold_if_captured(served, queue, None);
        Ok(served.0)
    }

    #[inline(always)]
    pub(super) fn serve(&self, pool: PoolId, size: usize, queue: Queue) -> Result<Served> {
        let mut ledger = self.ledger();
        if !ledger.holds.is_empty() {
            ledger = self.poll_streams(ledger);
        }
        let capacity = ledger.capacity(pool, size);
        if !ledger.is_short
            && let Some(lane) = ledger.find_lane(pool, size, queue)
            && let Some(address) = ledger.take(lane, size, capacity, Search::Quick)
        {
            return Ok((address, ledger.lanes[lane].stream));
        }
        drop(ledger);
        self.serve_miss(pool, size, queue)
    }

    /// Reclaims, and then grows if that is not enough.
    pub(super) fn attempt(
        &self,
        pool: PoolId,
        size: usize,
        queue: Queue,
        need: Need,
        turn: &mut Option<Turn<'_>>,
    ) -> std::result::Result<Served, Refusal> {
        let _relaxed = Relaxed::enter(&*self.driver);
        let mut may_fence = true;
        loop {
            let mut ledger = self.reclaimed();
            if ledger.is_short && turn.is_none() {
                return Err(Refusal::Queued);
            }
            let layout = ledger.find_share(pool).ok_or(Refusal::NoPool)?.layout;
            let lane = ledger.open_lane(pool, size, queue)?;
            let stream = ledger.lanes[lane].stream;
            let capacity = match need {
                Need::Ordinary => ledger.capacity(pool, size),
                Need::Urgent => rounded(size),
            };
            if let Some(address) = ledger.take(lane, size, capacity, Search::Thorough) {
                return Ok((address, stream));
            }
            if layout != Layout::Pages {
                return Ok((self.add_segment(ledger, pool, size, queue, turn)?, stream));
            }
            let grown = ledger.grow(lane, size, capacity, need, std::mem::take(&mut may_fence));
            if matches!(grown, Ok(Growth::AskedForFence)) {
                continue;
            }
            let address = grown.map(|_| {
                let taken = ledger.take(lane, size, capacity, Search::Thorough);
                taken.expect("the lane has grown to fit")
            });
            let is_due = self.raise_fence(ledger).is_context_event_due();
            if is_due {
                self.raise_fence_for_context(stream);
            }
            return Ok((address?, stream));
        }
    }

    /// Ends the owner's hold. False if no live block starts at `address`.
    #[inline]
    pub fn free(&self, address: usize) -> bool {
        if self.home.has_recordings() {
            self.hold_if_capturing(address);
        }
        let mut ledger = self.ledger();
        let Some(marks) = ledger.free(address) else {
            return false;
        };
        if !marks.is_empty() {
            drop(self.mark(ledger, marks, |ledger| &mut ledger.holds));
        }
        true
    }

    /// Holds a live block for what `queue` has been given by the time of the free, or for the graph
    /// that it is capturing. False if no live block starts at `address`.
    pub fn record_stream(&self, address: usize, queue: Queue) -> Result<bool> {
        Ok(self.ledger().record(address, queue)?)
    }

    /// Makes fences wait for a stream of this device, though it has no block, and for the calling
    /// thread's context.
    pub fn include_stream(&self, queue: Queue) -> Result<()> {
        Ok(self.ledger().note_stream(queue)?)
    }

    /// Makes the client hear of each block and page from now on.
    pub fn start_tracing(&self) {
        self.ledger().is_tracing = true;
    }

    /// Whether the calling thread has a context, of whatever device.
    pub fn thread_has_context(&self) -> bool {
        self.driver.current_context(self.device) != CurrentContext::None
    }

    /// The device's memory, as the driver sees it.
    pub fn memory(&self) -> Result<Memory> {
        let _relaxed = Relaxed::enter(&*self.driver);
        Ok(self.driver.memory(self.device)?)
    }

    /// The share of the device that all pools together may have.
    pub fn fraction(&self) -> Result<f64> {
        let share = |limit| Ok(limit as f64 / self.driver.total_memory(self.device)? as f64);
        self.default.limit_if_set().map_or(Ok(1.0), share)
    }

    /// Sets that share. What is above it stays until a request is short. It makes no context.
    pub fn set_fraction(&self, fraction: f64) -> Result<()> {
        let limit = (fraction * self.driver.total_memory(self.device)? as f64) as usize;
        self.default.set_limit((fraction < 1.0).then_some(limit));
        Ok(())
    }

    /// The most that a request to the default pool could get.
    pub fn headroom(&self) -> Result<usize> {
        let (free, all) = (self.memory()?.free, self.ledger().stats.all);
        let most = (free + all.reserved_bytes.current as usize).min(self.default.limit());
        Ok(most.saturating_sub(all.active_bytes.current as usize))
    }

    /// The figures now, with finished work reclaimed first. It never blocks on the GPU.
    pub fn stats(&self) -> DeviceStats {
        *self.polled().fresh_stats()
    }

    /// Does what a miss does first: records the events that are due, and unmaps old addresses.
    pub fn reclaim(&self) {
        drop(self.reclaimed());
    }

    /// The reserved bytes of all pools. This is much cheaper than [`stats`](Self::stats).
    pub fn reserved(&self) -> usize {
        self.ledger().stats.all.reserved_bytes.current as usize
    }

    /// The size of a live block, and the device's allocated and reserved bytes.
    pub fn usage(&self, address: usize) -> Option<[usize; 3]> {
        let ledger = self.ledger();
        let all = &ledger.stats.all;
        let [allocated, reserved] = [all.allocated_bytes, all.reserved_bytes].map(|g| g.current);
        Some([
            ledger.size_of(address)?,
            allocated as usize,
            reserved as usize,
        ])
    }

    /// The pool of a live block.
    pub fn pool_of(&self, address: usize) -> Option<PoolId> {
        self.ledger().pool_of(address)
    }

    /// Where a live block came from.
    pub fn origin(&self, address: usize) -> Option<Origin> {
        self.ledger().origin(address)
    }

    /// The reserved bytes of each pool but the default one: all, small and large. A pool's row
    /// outlasts it.
    pub fn reserved_by_pool(&self) -> Vec<(PoolId, [Gauge; 3])> {
        self.ledger().reserved_by_pool.rows()
    }

    /// Sets each peak to the current value.
    pub fn reset_peaks(&self) {
        let mut ledger = self.ledger();
        ledger.fresh_stats().reset_peaks();
        ledger.reserved_by_pool.reset(Gauge::reset_peak);
    }

    /// Sets the running totals to zero.
    pub fn reset_totals(&self) {
        let mut ledger = self.ledger();
        ledger.fresh_stats().reset_totals();
        ledger.reserved_by_pool.reset(Gauge::reset_totals);
    }

    /// The segments of one pool or of all, in the order of their addresses.
    pub fn segments(&self, pool: Option<PoolId>) -> Vec<Segment> {
        self.polled().segments(pool)
    }

    /// Panics unless the books agree with each other. For tests, while no other thread is inside.
    pub fn check_invariants(&self) {
        self.ledger().check();
    }

    #[inline]
    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    /// The ledger, told of the holds that have ended. It only queries events, which cannot block.
    pub(super) fn polled(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger();
        let _ = ledger.poll_streams();
        ledger.poll_graphs();
        ledger
    }

    /// The ledger, with every hold ended that can be. It waits for no GPU work of its own accord.
    pub(super) fn reclaimed(&self) -> MutexGuard<'_, Ledger> {
        let _relaxed = Relaxed::enter(&*self.driver);
        let mut ledger = self.raise_fence(self.poll_streams(self.ledger()));
        ledger.poll_graphs();
        ledger.poll_fences();
        ledger
    }

    fn raise_fence<'a>(&'a self, mut ledger: MutexGuard<'a, Ledger>) -> MutexGuard<'a, Ledger> {
        let marks = ledger.raise_fence();
        self.mark(ledger, marks, |ledger| &mut ledger.fences.holds)
    }

    /// Puts up a fence that covers external streams, unless a capture is known. `stream` is the
    /// calling thread's. After a failure, a later miss tries again.
    #[cold]
    fn raise_fence_for_context(&self, stream: Stream) {
        let Ok(_no_capture) = self.gate.try_lock() else {
            return;
        };
        if self.is_capturing() || !self.ledger().open_context_fence(stream) {
            return;
        }
        let Ok(event) = self.driver.create_event(stream.context()) else {
            return;
        };
        match self.driver.record_context_event(self.device, &event) {
            Ok(()) => (self.ledger().fences).finish_for_context(Mark::recorded(stream, event)),
            Err(_) => self.driver.destroy_event(event),
        }
    }

    #[inline(never)]
    fn poll_streams<'a>(&'a self, mut ledger: MutexGuard<'a, Ledger>) -> MutexGuard<'a, Ledger> {
        let marks = ledger.holds.unpark(&*self.driver);
        let mut ledger = self.mark(ledger, marks, |ledger| &mut ledger.holds);
        let _ = ledger.poll_streams();
        ledger
    }

    /// Takes the marks, if there are any, with the ledger let go.
    #[inline(never)]
    pub(super) fn mark<'a, K: Copy + Eq>(
        &'a self,
        ledger: MutexGuard<'a, Ledger>,
        marks: Vec<ToMark<K>>,
        holds: fn(&mut Ledger) -> &mut StreamHolds<K>,
    ) -> MutexGuard<'a, Ledger> {
        if marks.is_empty() {
            return ledger;
        }
        drop(ledger);
        let taken: Vec<_> = marks.into_iter().map(|m| m.record(&*self.driver)).collect();
        let mut ledger = self.ledger();
        for mark in taken {
            holds(&mut ledger).finish_marking(mark);
        }
        ledger
    }
}
