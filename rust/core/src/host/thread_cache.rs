//! Each thread's cache of freed blocks: small ones, and the [last large one](super::last_large).
//!
//! A cache is behind a lock that is biased to its thread. So a hit costs no atomic instruction,
//! and limit, trim and stats still see every byte.
//!
//! Locks nest in this order: the list of caches, one cache, the block table, a queue of
//! [remote frees](super::remote_frees).

use std::sync::Arc;

use pinhold_os::sync::{Mutex, lock};
use pinhold_os::{Owner, Visitor};

use super::batch::Batch;
use super::block::Block;
use super::block_table::{BlockTable, RemoteQueue};
use super::last_large::{self, LastLarge};
use super::recorded_blocks::RecordedBlocks;
use super::remote_frees::RemoteFrees;
use super::usage::Usage;
use crate::arena::{GRAIN, PAGE, SMALL, capacity_for};
use crate::driver::{Event, Stream};
use crate::holds::{StreamEvent, TableLock};

const MAX_BYTES: usize = 1 << 20;
const CLASSES: usize = class_of(SMALL) + 1;

/// Each capacity has its own size class, so caching wastes nothing on rounding.
#[inline]
const fn class_of(capacity: usize) -> usize {
    if capacity < PAGE {
        capacity / GRAIN
    } else {
        PAGE / GRAIN + capacity / PAGE
    }
}

pub(super) struct ThreadCache<H> {
    bytes: usize,
    /// Zero while the caches are suspended.
    max_bytes: usize,
    /// The hits that the block table has not heard of yet.
    pub usage: Usage,
    /// Blocks that nothing holds.
    lists: [Option<Box<Block<H>>>; CLASSES],
    batches: Vec<Batch<H>>,
    /// Its small blocks that other threads have freed.
    pub remote: Arc<RemoteFrees<Box<Block<H>>>>,
    pub large: LastLarge<H>,
    pub recorded: RecordedBlocks,
}

impl<H: Send + Sync> ThreadCache<H> {
    /// A block for a `size` that is small.
    #[inline(always)]
    pub fn pop(&mut self, size: usize) -> Option<Box<Block<H>>> {
        let list = &mut self.lists[class_of(capacity_for(size))];
        let mut block = list.take()?;
        *list = block.next.take();
        self.bytes -= block.capacity;
        Some(self.hand_out(block, size))
    }

    /// The same for one that is not, and repeats the [last request](LastLarge::is_last).
    #[inline]
    pub fn pop_large(
        &mut self,
        size: usize,
        table: &TableLock<BlockTable>,
    ) -> Option<Box<Block<H>>> {
        let discard = |event| table.lock().holders.streams.discard(event);
        let block = (self.large).take(table.driver(), &mut self.usage, discard)?;
        Some(self.hand_out(block, size))
    }

    #[inline(always)]
    fn hand_out(&mut self, mut block: Box<Block<H>>, size: usize) -> Box<Block<H>> {
        block.size = size;
        block.state.set_unused();
        self.usage.allocated(size, block.capacity);
        block
    }

    #[inline(always)]
    pub fn has_room(&self, capacity: usize) -> bool {
        self.bytes + capacity <= self.max_bytes
    }

    #[inline(always)]
    pub fn is_home_of(&self, block: &Block<H>) -> bool {
        let is_own =
            |home| Arc::ptr_eq(home, &self.remote) || Arc::ptr_eq(home, &self.large.remote);
        block.home.as_ref().is_some_and(is_own)
    }

    /// Takes a freed small block of its own, if there is room for it.
    #[inline(always)]
    pub fn push(&mut self, block: &mut Option<Box<Block<H>>>, used_on: Option<Stream>) {
        if let Some(block) = block.take_if(|it| self.has_room(it.capacity) && self.is_home_of(it)) {
            block.state.set_unowned();
            self.add(block, used_on);
        }
    }

    /// The same for a large one. It returns what [`LastLarge::keep`] does.
    #[inline]
    pub fn push_large(
        &mut self,
        block: &mut Option<Box<Block<H>>>,
        used_on: Option<Stream>,
    ) -> Option<Event> {
        let block = block.take_if(|it| self.max_bytes > 0 && self.large.wants(it.capacity))?;
        self.large.keep(block, used_on, &mut self.usage)
    }

    /// Takes in the small blocks that other threads have freed.
    #[inline]
    pub fn receive(&mut self, table: &TableLock<BlockTable>) {
        if self.remote.is_empty() {
            return;
        }
        self.remote.clone().drain(|mut block| {
            let used_on = block.hold.take().map(|hold| hold.stream);
            self.add(block, used_on);
        });
        if !self.has_room(0) {
            self.flush(&mut table.lock());
        }
    }

    #[inline(always)]
    fn add(&mut self, block: Box<Block<H>>, used_on: Option<Stream>) {
        self.usage.requested -= block.size as i64;
        self.bytes += block.capacity;
        match used_on {
            Some(stream) => self.add_to_batch(block, stream),
            None => self.add_to_list(block),
        }
    }

    #[inline]
    fn add_to_list(&mut self, mut block: Box<Block<H>>) {
        self.usage.reusable(block.capacity);
        let list = &mut self.lists[class_of(block.capacity)];
        block.next = list.take();
        *list = Some(block);
    }

    #[inline(never)]
    fn add_to_batch(&mut self, block: Box<Block<H>>, stream: Stream) {
        let index = self.batches.iter().position(|batch| batch.stream == stream);
        let index = index.unwrap_or_else(|| {
            self.batches.push(Batch::new(stream));
            self.batches.len() - 1
        });
        self.batches[index].push(block);
    }

    /// The stream of a batch that is full.
    pub fn wants_event(&mut self) -> Option<Stream> {
        (self.batches.iter()).find_map(|batch| batch.wants_event().then_some(batch.stream))
    }

    /// Takes the event, unless another thread has emptied its batch meanwhile.
    pub fn set_event(&mut self, event: &mut Option<StreamEvent>) {
        for batch in &mut self.batches {
            if let Some(event) = event.take_if(|event| event.stream == batch.stream) {
                batch.set_event(event);
            }
        }
    }

    /// Makes the blocks of the finished batches reusable.
    pub fn poll_batches(&mut self, table: &TableLock<BlockTable>) {
        let mut batches = std::mem::take(&mut self.batches);
        for (event, blocks) in (batches.iter_mut()).filter_map(|b| b.take_finished(table.driver()))
        {
            blocks.for_each(|block| self.add_to_list(block));
            table.lock().holders.streams.discard(event);
        }
        self.batches = batches;
    }

    /// Tells the table of the hits, and gives it the large block.
    pub fn report_hits(&mut self, table: &mut BlockTable) {
        table.usage.append(std::mem::take(&mut self.usage));
        self.large.hand_over(table);
    }

    /// Tells the table of everything but the small blocks that nothing holds.
    pub fn report(&mut self, table: &mut BlockTable) {
        self.report_hits(table);
        self.remote.hand_over(table);
        self.large.remote.hand_over(table);
        for batch in self.batches.drain(..) {
            self.bytes -= batch.hand_over(table);
        }
    }

    /// Gives every block back.
    pub fn flush(&mut self, table: &mut BlockTable) {
        table.usage.append(std::mem::take(&mut self.usage));
        self.large.flush(table);
        self.report(table);
        for list in &mut self.lists {
            while let Some(mut block) = list.take() {
                *list = block.next.take();
                table.take_back_cached(block.id, 0);
            }
        }
        self.bytes = 0;
    }

    /// One that is not open takes no block.
    fn set_open(&mut self, is_open: bool) {
        self.max_bytes = usize::from(is_open) * MAX_BYTES;
        self.remote.set_max_bytes(self.max_bytes);
        (self.large.remote).set_max_bytes(usize::from(is_open) * last_large::MAX_CAPACITY);
    }
}

/// Every thread's cache of one heap.
pub(super) struct ThreadCaches<H>(Mutex<List<H>>);

struct List<H> {
    all: Vec<Visitor<ThreadCache<H>>>,
    suspensions: usize,
}

impl<H: Send + Sync + 'static> ThreadCaches<H> {
    pub fn new() -> Self {
        let (all, suspensions) = (Vec::new(), 0);
        Self(Mutex::new(List { all, suspensions }))
    }

    /// A cache for the calling thread.
    pub fn add(&self, table: &TableLock<BlockTable>) -> Owner<ThreadCache<H>> {
        let mut list = lock(&self.0);
        let mut cache = ThreadCache {
            bytes: 0,
            max_bytes: 0,
            usage: Usage::default(),
            lists: [const { None }; CLASSES],
            batches: Vec::new(),
            remote: Arc::new(RemoteFrees::new()),
            large: LastLarge::new(),
            recorded: RecordedBlocks::default(),
        };
        cache.set_open(list.suspensions == 0);
        table.lock().large_queues.push(cache.large.remote.clone());
        let cache = Owner::new(cache);
        list.all.push(cache.visitor());
        cache
    }

    pub fn remove(&self, cache: &mut Owner<ThreadCache<H>>, table: &TableLock<BlockTable>) {
        let mut list = lock(&self.0);
        list.all.retain(|other| !cache.admits(other));
        cache.with(|cache| {
            cache.set_open(false);
            let (mut table, own) = (table.lock(), Arc::as_ptr(&cache.large.remote));
            cache.flush(&mut table);
            (table.large_queues).retain(|queue| !std::ptr::addr_eq(Arc::as_ptr(queue), own));
        });
    }

    pub fn visit(
        &self,
        table: &TableLock<BlockTable>,
        f: fn(&mut ThreadCache<H>, &mut BlockTable),
    ) {
        Visitor::visit_all(&lock(&self.0).all, |cache| f(cache, &mut table.lock()));
    }

    /// While there is any suspension the caches are empty, and the table sees every free at once.
    pub fn change_suspensions(&self, table: &TableLock<BlockTable>, change: isize) {
        let mut list = lock(&self.0);
        list.suspensions = list.suspensions.saturating_add_signed(change);
        Visitor::visit_all(&list.all, |cache| {
            cache.set_open(list.suspensions == 0);
            cache.flush(&mut table.lock());
        });
    }
}
