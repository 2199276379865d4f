//! Blocks that other threads have freed, on their way back to the cache of the thread that allocated them.
//!
//! So a producer and its consumer pass the same blocks round, and neither locks the block table. A free
//! is counted when its block leaves the queue. No other lock is taken under this one.

use std::collections::VecDeque;

use pinhold_os::sync::atomic::AtomicUsize;
use pinhold_os::sync::atomic::Ordering::Relaxed;
use pinhold_os::sync::{Mutex, lock};

use crate::driver::{Context, Event};
use crate::holds::StreamEvent;

/// `B` is a block. Aligned so that two queues never share a cache line.
#[repr(align(128))]
pub(super) struct RemoteFrees<B> {
    /// Changed only under the lock.
    bytes: AtomicUsize,
    queue: Mutex<Queue<B>>,
}

struct Queue<B> {
    /// Oldest first, each with its capacity and the context of its event.
    blocks: VecDeque<(B, usize, Option<Context>)>,
    max_bytes: usize,
    /// Events that have completed, for the next frees to record.
    spares: Vec<StreamEvent>,
}

impl<B> RemoteFrees<B> {
    /// It takes no block until it is given room.
    pub fn new() -> Self {
        Self {
            bytes: AtomicUsize::new(0),
            queue: Mutex::new(Queue {
                blocks: VecDeque::new(),
                max_bytes: 0,
                spares: Vec::new(),
            }),
        }
    }

    pub fn set_max_bytes(&self, max_bytes: usize) {
        lock(&self.queue).max_bytes = max_bytes;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.load(Relaxed) == 0
    }

    /// Takes what `free` gives, if there is room for it. Then returns a spare event of `context`.
    pub fn push(
        &self,
        capacity: usize,
        context: Option<Context>,
        free: impl FnOnce() -> B,
    ) -> Option<Event> {
        let mut queue = lock(&self.queue);
        let bytes =
            Some(self.bytes.load(Relaxed) + capacity).filter(|&it| it <= queue.max_bytes)?;
        self.bytes.store(bytes, Relaxed);
        queue.blocks.push_back((free(), capacity, context));
        let spare = (queue.spares.iter()).position(|it| Some(it.stream.context()) == context)?;
        queue.spares.swap_remove(spare).event
    }

    /// Shows the blocks to `is_it`, newest first, until it says so.
    pub fn find(&self, mut is_it: impl FnMut(&mut B) -> bool) {
        let _ = (lock(&self.queue).blocks.iter_mut().rev()).any(|(block, ..)| is_it(block));
    }

    /// The oldest block, if it `is_ready`. If its free took an event, `spare` stays here in its place, so
    /// spares do not pile up.
    pub fn pop_if(
        &self,
        is_ready: impl FnOnce(&B) -> bool,
        spare: &mut Option<StreamEvent>,
    ) -> Option<B> {
        let mut queue = lock(&self.queue);
        queue.blocks.front().filter(|(block, ..)| is_ready(block))?;
        let (block, capacity, context) = queue.blocks.pop_front()?;
        self.bytes
            .store(self.bytes.load(Relaxed) - capacity, Relaxed);
        (queue.spares).extend(spare.take_if(|it| Some(it.stream.context()) == context));
        Some(block)
    }

    #[inline]
    pub fn drain(&self, mut take: impl FnMut(B)) {
        if !self.is_empty() {
            let mut queue = lock(&self.queue);
            queue.blocks.drain(..).for_each(|(block, ..)| take(block));
            self.bytes.store(0, Relaxed);
        }
    }

    pub fn take_spares(&self) -> Vec<StreamEvent> {
        std::mem::take(&mut lock(&self.queue).spares)
    }
}
