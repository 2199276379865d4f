//! Each thread's cache of small freed blocks.
//!
//! A cache is behind a lock that is biased to its thread. So a hit costs no atomic instruction,
//! and limit, trim and stats still see every byte.
//!
//! Locks nest in this order: the list of caches, one cache, the ledger.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use pinhold_os::sync::thread_local;
use pinhold_os::{Owner, Process, Visitor};

use super::allocation::Block;
use super::batch::Batch;
use super::heap::Heap;
use super::ledger::Ledger;
use super::tag::State;
use super::usage::Usage;
use crate::arena::{GRAIN, PAGE, SMALL, capacity_for};
use crate::driver::Stream;
use crate::holds::Mark;
use crate::lock;

const MAX_BYTES: usize = 1 << 20;
const CLASSES: usize = class_of(SMALL) + 1;

/// Each capacity has its own class, so caching wastes nothing on rounding.
#[inline]
const fn class_of(capacity: usize) -> usize {
    if capacity < PAGE {
        capacity / GRAIN
    } else {
        PAGE / GRAIN + capacity / PAGE
    }
}

struct Cache {
    bytes: usize,
    /// Zero while the caches are suspended.
    max_bytes: usize,
    /// The hits that the ledger has not heard of yet.
    usage: Usage,
    /// Blocks that nothing holds.
    lists: [Option<Box<Block>>; CLASSES],
    batches: Vec<Batch>,
}

impl Cache {
    #[inline]
    fn shelve(&mut self, mut block: Box<Block>) {
        self.usage.reusable(block.capacity);
        let list = &mut self.lists[class_of(block.capacity)];
        block.next = list.take();
        *list = Some(block);
    }

    #[inline(never)]
    fn add_to_batch(&mut self, block: Box<Block>, stream: Stream) {
        let index = self.batches.iter().position(|batch| batch.stream == stream);
        let index = index.unwrap_or_else(|| {
            self.batches.push(Batch::new(stream));
            self.batches.len() - 1
        });
        self.batches[index].push(block);
    }

    /// Tells the ledger of everything but the blocks that nothing holds.
    fn report(&mut self, ledger: &mut Ledger) {
        ledger.usage.append(std::mem::take(&mut self.usage));
        for batch in self.batches.drain(..) {
            self.bytes -= batch.bytes();
            batch.hand_over(ledger);
        }
    }

    fn drain(&mut self, ledger: &mut Ledger) {
        self.report(ledger);
        for list in &mut self.lists {
            while let Some(mut block) = list.take() {
                *list = block.next.take();
                ledger.take_back_cached(block.id);
            }
        }
        self.bytes = 0;
    }
}

/// Every thread's cache of one heap.
#[derive(Default)]
pub(super) struct Caches {
    all: Vec<Visitor<Cache>>,
    suspensions: usize,
}

impl Caches {
    fn max_bytes(&self) -> usize {
        if self.suspensions == 0 { MAX_BYTES } else { 0 }
    }
}

/// While this lives the caches are empty, and the ledger sees every free at once.
pub(super) struct Suspension<'a>(&'a Heap);

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.0.change_suspensions(-1);
    }
}

/// A thread's cache of one heap. The weak pointer keeps the heap's address from being reused.
struct Local {
    heap: Weak<Heap>,
    process: Process,
    cache: Owner<Cache>,
}

impl Drop for Local {
    fn drop(&mut self) {
        if self.process.is_current()
            && let Some(heap) = self.heap.upgrade()
        {
            let mut caches = lock(&heap.caches);
            caches.all.retain(|cache| !self.cache.admits(cache));
            self.cache.with(|cache| cache.drain(&mut heap.ledger()));
        }
    }
}

thread_local! {
    static LOCAL: RefCell<Vec<Local>> = const { RefCell::new(Vec::new()) };
}

/// Runs `f` on this thread's cache of `heap`, unless it has none or is exiting.
#[inline(always)]
fn with_cache<T>(heap: *const Heap, f: impl FnOnce(&mut Cache) -> T) -> Option<T> {
    LOCAL
        .try_with(|locals| {
            let mut locals = locals.try_borrow_mut().ok()?;
            let local = locals
                .iter_mut()
                .find(|local| local.heap.as_ptr() == heap)?;
            Some(local.cache.with(f))
        })
        .ok()?
}

/// A cached block for `size` bytes.
#[inline(always)]
pub(super) fn pop(heap: &Arc<Heap>, size: usize) -> Option<Box<Block>> {
    if size > SMALL {
        return None;
    }
    with_cache(Arc::as_ptr(heap), |cache| {
        let list = &mut cache.lists[class_of(capacity_for(size))];
        let mut block = list.take()?;
        *list = block.next.take();
        block.size = size;
        block.tag.set(State::Unused);
        cache.bytes -= block.capacity;
        cache.usage.allocated(size, block.capacity);
        Some(block)
    })?
}

#[inline]
fn is_cacheable(block: &Block) -> bool {
    block.capacity <= SMALL
        && match block.tag.get() {
            State::InLedger => false,
            // Under a green context the handle means a second stream, which a batch would miss.
            State::UsedOn(stream) => block.heap.driver.in_current_context(stream) == stream,
            _ => true,
        }
}

/// Caches a freed block, or hands it back.
#[inline]
pub(super) fn push(block: Box<Block>) -> Result<(), Box<Block>> {
    if !is_cacheable(&block) {
        return Err(block);
    }
    let (heap, capacity) = (Arc::as_ptr(&block.heap), block.capacity);
    let mut left = Some(block);
    with_cache(heap, |cache| {
        if let Some(block) = left.take_if(|_| cache.bytes + capacity <= cache.max_bytes) {
            let state = block.tag.get();
            block.tag.set(State::Unowned);
            cache.bytes += capacity;
            cache.usage.requested -= block.size as i64;
            match state {
                State::UsedOn(stream) => cache.add_to_batch(block, stream),
                _ => cache.shelve(block),
            }
        }
    });
    left.map_or(Ok(()), Err)
}

/// [`push`], after starting this thread's cache or emptying a full one. Emptying all of it drops
/// sizes that are no longer in use, and takes the ledger's lock once for many frees.
pub(super) fn push_with_room(block: Box<Block>) -> Result<(), Box<Block>> {
    if !is_cacheable(&block) {
        return Err(block);
    }
    let heap = &block.heap;
    if with_cache(Arc::as_ptr(heap), |cache| cache.drain(&mut heap.ledger())).is_none() {
        let _ = LOCAL.try_with(|locals| start(heap, &mut locals.borrow_mut()));
    }
    push(block)
}

fn start(heap: &Arc<Heap>, locals: &mut Vec<Local>) {
    locals.retain(|local| local.heap.strong_count() > 0);
    let mut caches = lock(&heap.caches);
    let cache = Owner::new(Cache {
        bytes: 0,
        max_bytes: caches.max_bytes(),
        usage: Usage::default(),
        lists: [const { None }; CLASSES],
        batches: Vec::new(),
    });
    caches.all.push(cache.visitor());
    locals.push(Local {
        heap: Arc::downgrade(heap),
        process: heap.process,
        cache,
    });
}

impl Heap {
    /// The hits of this thread that the ledger has not heard of. Reporting them before each other
    /// change keeps a single thread's peaks exact.
    pub(super) fn take_own_usage(&self) -> Usage {
        with_cache(self, |cache| std::mem::take(&mut cache.usage)).unwrap_or_default()
    }

    /// Marks this thread's full batches, and shelves the blocks of those that are finished.
    pub(super) fn tend_batches(&self) {
        let due = |cache: &mut Cache| {
            cache
                .batches
                .iter()
                .find(|b| b.wants_mark())
                .map(|b| b.stream)
        };
        if let Some(stream) = with_cache(self, due).flatten() {
            let spare = self.ledger().holds.spare_event(stream);
            let mut mark = Some(Mark::record(&*self.driver, stream, spare)).filter(Mark::is_taken);
            // Only this thread adds to the batch, but another may have drained it meanwhile.
            with_cache(self, |cache| {
                if let Some(batch) = cache
                    .batches
                    .iter_mut()
                    .find(|batch| batch.stream == stream)
                    && let Some(mark) = mark.take()
                {
                    batch.set_mark(mark);
                }
            });
            mark.into_iter()
                .for_each(|unused| self.ledger().holds.discard(unused));
        }
        with_cache(self, |cache| {
            let mut batches = std::mem::take(&mut cache.batches);
            for (mark, blocks) in batches
                .iter_mut()
                .filter_map(|b| b.take_finished(&*self.driver))
            {
                blocks.for_each(|block| cache.shelve(block));
                self.ledger().holds.discard(mark);
            }
            cache.batches = batches;
        });
    }

    /// Tells the ledger of every thread's hits and batches.
    pub(super) fn report_caches(&self) {
        self.visit(&lock(&self.caches), Cache::report);
    }

    /// Returns every thread's cached blocks to the arena.
    pub(super) fn drain_caches(&self) {
        self.visit(&lock(&self.caches), Cache::drain);
    }

    pub(super) fn suspend_caches(&self) -> Suspension<'_> {
        self.change_suspensions(1);
        Suspension(self)
    }

    fn change_suspensions(&self, change: isize) {
        let mut caches = lock(&self.caches);
        caches.suspensions = caches.suspensions.saturating_add_signed(change);
        self.visit(&caches, |cache, ledger| {
            cache.max_bytes = caches.max_bytes();
            cache.drain(ledger);
        });
    }

    fn visit(&self, caches: &Caches, f: impl Fn(&mut Cache, &mut Ledger)) {
        Visitor::visit_all(&caches.all, |cache| f(cache, &mut self.ledger()));
    }
}
