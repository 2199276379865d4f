//! Each thread's cache of small blocks that nothing holds.
//!
//! A cache has a spin lock that only its thread takes, except when another drains it. So a hit
//! costs one uncontended atomic, and limit, trim and stats still see every byte.
//!
//! Locks nest in this order: the list of caches, one cache, the ledger.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use pinhold_os::Process;
use spin::mutex::SpinMutex;

use super::allocation::Block;
use super::heap::{Heap, lock};
use super::ledger::{Ledger, Usage};
use crate::arena::{GRAIN, PAGE, capacity_for};

const MAX_BLOCK: usize = 128 << 10;
const MAX_BYTES: usize = 1 << 20;
const CLASSES: usize = class_of(MAX_BLOCK) + 1;

/// Each capacity has its own class, so caching wastes nothing on rounding.
#[inline]
const fn class_of(capacity: usize) -> usize {
    if capacity < PAGE {
        capacity / GRAIN
    } else {
        PAGE / GRAIN + capacity / PAGE
    }
}

/// Aligned so that two threads' caches never share a cache line.
#[repr(align(128))]
struct Cache {
    bytes: usize,
    /// Zero once the allocator is gone, since cached blocks would keep its heap alive.
    max_bytes: usize,
    /// The hits that the ledger has not heard of yet.
    usage: Usage,
    lists: [Option<Box<Block>>; CLASSES],
}

impl Cache {
    fn report(&mut self, ledger: &mut Ledger) {
        ledger.usage.append(std::mem::take(&mut self.usage));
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

type SharedCache = Arc<SpinMutex<Cache, spin::Yield>>;

/// Every thread's cache of one heap.
#[derive(Default)]
pub(super) struct Caches {
    all: Vec<SharedCache>,
    closed: bool,
}

/// A thread's cache of one heap. The weak pointer keeps the heap's address from being reused.
struct Local {
    heap: Weak<Heap>,
    process: Process,
    cache: SharedCache,
}

impl Drop for Local {
    fn drop(&mut self) {
        if self.process.is_current()
            && let Some(heap) = self.heap.upgrade()
        {
            let mut caches = lock(&heap.caches);
            caches.all.retain(|cache| !Arc::ptr_eq(cache, &self.cache));
            self.cache.lock().drain(&mut heap.ledger());
        }
    }
}

thread_local! {
    static LOCAL: RefCell<Vec<Local>> = const { RefCell::new(Vec::new()) };
}

/// Runs `f` on this thread's cache of `heap`, unless it has none or is exiting.
#[inline]
fn with_cache<T>(heap: *const Heap, f: impl FnOnce(&mut Cache) -> T) -> Option<T> {
    let run = |locals: &RefCell<Vec<Local>>| {
        let locals = locals.try_borrow().ok()?;
        let local = locals.iter().find(|local| local.heap.as_ptr() == heap)?;
        Some(f(&mut local.cache.lock()))
    };
    LOCAL.try_with(run).ok().flatten()
}

/// A cached block for `size` bytes.
#[inline]
pub(super) fn pop(heap: &Arc<Heap>, size: usize) -> Option<Box<Block>> {
    if size > MAX_BLOCK {
        return None;
    }
    with_cache(Arc::as_ptr(heap), |cache| {
        let list = &mut cache.lists[class_of(capacity_for(size))];
        let mut block = list.take()?;
        *list = block.next.take();
        block.size = size;
        block.tag.set_owned(true);
        cache.bytes -= block.capacity;
        cache.usage.allocated(size, block.capacity);
        Some(block)
    })?
}

fn is_cacheable(block: &Block) -> bool {
    block.capacity <= MAX_BLOCK && !block.tag.is_recorded()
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
        if let Some(mut block) = left.take_if(|_| cache.bytes + capacity <= cache.max_bytes) {
            block.tag.set_owned(false);
            cache.bytes += capacity;
            cache.usage.requested -= block.size as i64;
            cache.usage.reusable(capacity);
            let list = &mut cache.lists[class_of(capacity)];
            block.next = list.take();
            *list = Some(block);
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
    if !caches.closed {
        let cache = Arc::new(SpinMutex::new(Cache {
            bytes: 0,
            max_bytes: MAX_BYTES,
            usage: Usage::default(),
            lists: [const { None }; CLASSES],
        }));
        caches.all.push(cache.clone());
        locals.push(Local {
            heap: Arc::downgrade(heap),
            process: heap.process,
            cache,
        });
    }
}

impl Heap {
    /// The hits of this thread that the ledger has not heard of. Reporting them before each other
    /// change keeps a single thread's peaks exact.
    pub(super) fn take_own_usage(&self) -> Usage {
        with_cache(self, |cache| std::mem::take(&mut cache.usage)).unwrap_or_default()
    }

    /// Tells the ledger of every thread's hits.
    pub(super) fn report_caches(&self) {
        self.each_cache(Cache::report);
    }

    /// Returns every thread's cached blocks to the arena.
    pub(super) fn drain_caches(&self) {
        self.each_cache(Cache::drain);
    }

    /// Drains the caches for good.
    pub(super) fn close_caches(&self) {
        lock(&self.caches).closed = true;
        self.each_cache(|cache, ledger| {
            cache.max_bytes = 0;
            cache.drain(ledger);
        });
    }

    fn each_cache(&self, f: impl Fn(&mut Cache, &mut Ledger)) {
        for cache in &lock(&self.caches).all {
            f(&mut cache.lock(), &mut self.ledger());
        }
    }
}
