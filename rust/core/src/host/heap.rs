//! One process's state of an allocator: its locks, and the fast path through this thread's cache.

use std::cell::RefCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak};

use pinhold_os::sync::{Mutex, MutexGuard, lock, thread_local};
use pinhold_os::{Owner, PageFile, Process};

use super::block;
use super::block_table::{BlockTable, Taken};
use super::exports::Exports;
use super::last_large::{self, LastLarge, Request};
use super::owner_state::{LastingStreams, SharedState, StreamNumber};
use super::report;
use super::settings::Settings;
use super::thread_cache::{ThreadCache, ThreadCaches};
use crate::arena::{SMALL, capacity_for};
use crate::driver::{Driver, DriverResult, Event, Stream};
use crate::error::{Error, Shortage};
use crate::holds::{HoldTracker, StreamEvent, TableLock};
use crate::pools::Captures;

pub(super) type Block = Box<block::Block<Heap>>;
pub(super) type Table<'a> = MutexGuard<'a, BlockTable>;

/// Each of its other locks is taken before the table's.
pub(super) struct Heap {
    pub driver: Arc<dyn Driver>,
    pub settings: Arc<Settings>,
    process: Process,
    pub pages: OnceLock<PageFile>,
    caches: ThreadCaches<Self>,
    /// The table's.
    pub lasting_streams: Arc<LastingStreams>,
    pub captures: Mutex<Captures>,
    pub exports: Mutex<Exports>,
    /// Held to pin or unpin in place. Without it, a request could meet a registration that the
    /// table does not show.
    pub registration: Mutex<()>,
    pub table: TableLock<BlockTable>,
}

/// A thread's cache of one heap. The weak pointer keeps the heap's address from being reused.
struct Local {
    heap: Weak<Heap>,
    process: Process,
    cache: Owner<ThreadCache<Heap>>,
}

impl Drop for Local {
    fn drop(&mut self) {
        // After an internal error the locks panic, which at a thread's exit would abort.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            if self.process.is_current()
                && let Some(heap) = self.heap.upgrade()
            {
                heap.caches.remove(&mut self.cache, &heap.table);
            }
        }));
    }
}

thread_local! {
    static LOCAL: RefCell<Vec<Local>> = const { RefCell::new(Vec::new()) };
}

/// Runs `f` on this thread's cache of `heap`, unless it has none or is exiting.
#[inline(always)]
pub(super) fn with_cache<T>(
    heap: *const Heap,
    f: impl FnOnce(&mut ThreadCache<Heap>) -> T,
) -> Option<T> {
    let run = |locals: &RefCell<Vec<Local>>| {
        let mut locals = locals.try_borrow_mut().ok()?;
        let local = (locals.iter_mut()).find(|local| local.heap.as_ptr() == heap)?;
        Some(local.cache.with(f))
    };
    LOCAL.try_with(run).ok()?
}

/// While this lives the thread caches are empty, and the table sees every free at once.
pub(super) struct Suspension<'a>(&'a Heap);

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        // A second panic would abort.
        if !self.0.table.is_poisoned() {
            self.0.caches.change_suspensions(&self.0.table, -1);
        }
    }
}

impl Heap {
    pub fn new(driver: Arc<dyn Driver>, settings: Arc<Settings>) -> Self {
        let table = BlockTable::new(&driver, &settings.pool.allocator);
        Self {
            lasting_streams: table.lasting_streams.clone(),
            process: Process::current(),
            pages: OnceLock::new(),
            caches: ThreadCaches::new(),
            captures: Mutex::new(Captures::new(&settings.pool.allocator)),
            exports: Mutex::default(),
            registration: Mutex::default(),
            table: TableLock::new(table),
            driver,
            settings,
        }
    }

    /// A block for `size` bytes from this thread's cache.
    #[inline(always)]
    pub fn pop_cached(&self, size: usize) -> Option<Block> {
        if size > SMALL {
            return None;
        }
        with_cache(self, |cache| cache.pop(size))?
    }

    /// The same for a `size` that is not small, and whether it differs from the last such request that the
    /// table has served this thread.
    #[inline]
    pub fn pop_large(&self, size: usize, request: Request) -> (Option<Block>, bool) {
        let pop = |cache: &mut ThreadCache<Self>| match cache.large.is_last(request) {
            true => (cache.pop_large(size, &self.table), false),
            false => (None, true),
        };
        with_cache(self, pop).unwrap_or((None, true))
    }

    /// Notes a block that the table has served, so that other threads may free it to this one's cache.
    /// Under an idle ceiling, a large block that is reused for ever would keep a segment that is closed.
    #[inline]
    pub fn note_served(self: &Arc<Self>, block: &mut Block, request: Request) {
        if request.capacity <= SMALL {
            block.home = self.with_started_cache(|cache| cache.remote.clone());
        } else if request.capacity <= last_large::MAX_CAPACITY
            && self.settings.max_idle() == usize::MAX
        {
            let note =
                |large: &mut LastLarge<Self>| large.note(request).then(|| large.remote.clone());
            block.home = (self.with_started_cache(|cache| note(&mut cache.large))).flatten();
        }
    }

    /// [`with_cache`], after starting one if need be.
    #[inline]
    pub fn with_started_cache<T>(
        self: &Arc<Self>,
        f: impl Fn(&mut ThreadCache<Self>) -> T,
    ) -> Option<T> {
        with_cache(&**self, &f).or_else(|| {
            self.start_cache();
            with_cache(&**self, f)
        })
    }

    #[cold]
    fn start_cache(self: &Arc<Self>) {
        let _ = LOCAL.try_with(|locals| {
            // A program's own driver may call the allocator while a cache is in use.
            if let Ok(mut locals) = locals.try_borrow_mut() {
                locals.retain(|local| local.heap.strong_count() > 0);
                locals.push(Local {
                    heap: Arc::downgrade(self),
                    process: self.process,
                    cache: self.caches.add(&self.table),
                });
            }
        });
    }

    /// Runs `f` on the state of a block that this thread has recorded by `address` before.
    #[inline]
    pub fn with_recorded<T>(&self, address: usize, f: impl FnOnce(&SharedState) -> T) -> Option<T> {
        with_cache(self, |cache| cache.recorded.get(address).map(f))?
    }

    /// Notes such a block. The table must not be locked.
    pub fn note_recorded(&self, address: usize, block: (Range<usize>, Arc<SharedState>)) {
        with_cache(self, |cache| cache.recorded.insert(address, block));
    }

    /// Records `spare`, or else a pooled event. `None` if that has to be put off.
    pub fn record_event(&self, stream: Stream, spare: Option<Event>) -> Option<StreamEvent> {
        let spare = spare.or_else(|| self.table.lock().holders.streams.spare_event(stream));
        Some(StreamEvent::record(&*self.driver, stream, spare)).filter(|it| !it.is_deferred())
    }

    /// The same for a block that is being freed, which needs no event if its lasting stream is idle.
    #[inline]
    pub fn record_at_free(&self, on: StreamNumber, spare: Option<Event>) -> Option<StreamEvent> {
        let used = self.lasting_streams.get(on);
        let record = |spare| self.record_event(used.stream, spare);
        (used.idle_checks).point(&*self.driver, used.stream, spare, record)
    }

    pub fn discard(&self, event: Option<StreamEvent>) {
        (event.into_iter()).for_each(|unused| self.table.lock().holders.streams.discard(unused));
    }

    /// Takes in what other threads have freed, records an event for a full batch of this thread's, and
    /// polls those that have one.
    pub fn process_small_frees(&self) {
        let full = with_cache(self, |cache| {
            cache.receive(&self.table);
            cache.wants_event()
        });
        if let Some(stream) = full.flatten() {
            let mut event = self.record_event(stream, None);
            with_cache(self, |cache| cache.set_event(&mut event));
            self.discard(event);
        }
        with_cache(self, |cache| cache.poll_batches(&self.table));
    }

    /// Tells the table of every thread's hits and batches.
    pub fn report_caches(&self) {
        self.caches.visit(&self.table, ThreadCache::report);
    }

    /// Returns every thread's cached blocks to the arena.
    pub fn flush_caches(&self) {
        self.caches.visit(&self.table, ThreadCache::flush);
    }

    pub fn suspend_caches(&self) -> Suspension<'_> {
        self.caches.change_suspensions(&self.table, 1);
        Suspension(self)
    }

    /// The table, told of this thread's cache hits. That keeps a single thread's peaks exact.
    pub fn reported(&self) -> Table<'_> {
        let usage = with_cache(self, |cache| {
            if !cache.large.is_empty() {
                cache.report_hits(&mut self.table.lock());
            }
            std::mem::take(&mut cache.usage)
        });
        let mut table = self.table.lock();
        table.usage.append(usage.unwrap_or_default());
        table
    }

    /// The table, also told of finished work, and how the queries went.
    #[inline(always)]
    pub fn try_processed(&self) -> (Table<'_>, DriverResult<()>) {
        self.process(self.reported())
    }

    /// The same for a table that is [`reported`](Self::reported) already.
    #[inline(always)]
    pub fn process<'a>(&'a self, table: Table<'a>) -> (Table<'a>, DriverResult<()>) {
        if table.holders.is_empty() {
            return (table, Ok(()));
        }
        let mut table = self.table.record_deferred(table);
        let polled = table.poll();
        (table, polled)
    }

    /// The same where a failed query only keeps its block held. Calls that wait for it report it.
    #[inline]
    pub fn processed(&self) -> Table<'_> {
        self.try_processed().0
    }

    /// The table for stats, which must never block on the GPU. So this records no event and unpins
    /// nothing: the registry has another thread do that.
    pub fn polled(&self) -> Table<'_> {
        self.poll_exports();
        let mut table = self.reported();
        let _ = table.poll();
        table
    }

    /// Ends the hold on each freed block that every other process has let go of.
    pub fn poll_exports(&self) {
        lock(&self.exports).poll(&self.table);
    }

    /// The recordings, less those that are over.
    pub fn reviewed_captures(&self) -> MutexGuard<'_, Captures> {
        let mut captures = lock(&self.captures);
        captures.review(&self.table);
        captures
    }

    /// More than the limit can be pinned already, if it was lowered under live blocks.
    pub fn is_within_limit(&self, table: &BlockTable, capacity: usize) -> bool {
        table.taken() + capacity <= self.settings.limit()
    }

    /// The floor, in reserved bytes. Memory that is pinned in place serves no request, so it is no
    /// part of a reserve.
    pub fn floor(&self, table: &BlockTable) -> usize {
        self.settings.floor().saturating_add(table.registered.bytes)
    }

    pub fn new_block(self: &Arc<Self>, (id, address, state): Taken, size: usize) -> Block {
        Box::new(block::Block {
            heap: self.clone(),
            process: self.process,
            id,
            state,
            address,
            capacity: capacity_for(size),
            size,
            capture: None,
            extra: None,
            next: None,
            home: None,
            hold: None,
        })
    }

    pub fn failure(&self, requested: usize, cause: Shortage) -> Error {
        if let Shortage::Driver(error) = &cause
            && !error.out_of_memory
        {
            return error.clone().into();
        }
        self.report_caches();
        let stats = report::stats(&mut self.processed(), |_| {});
        Error::out_of_memory(requested, &stats, self.settings.pool.limit_if_set(), cause)
    }
}
