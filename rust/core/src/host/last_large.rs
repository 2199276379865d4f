//! The one large block that a thread's cache may keep, and those that other threads free to it.
//!
//! They are kept only for a thread that asks for the same size again and again. The one goes back before
//! that thread next allocates or frees in the table, and the others before any request of a new large size. Until
//! then the table counts them as in use, so the limit and the peaks cover them. Each one's event is recorded
//! at its free, as any large block's is.
//!
//! Caching large blocks of every size would take at most a third off the time of 8 threads that
//! contend for the table's lock, and would hide free blocks from the best fit.

use std::sync::Arc;

use super::block::{Block, BlockId};
use super::block_table::BlockTable;
use super::remote_frees::RemoteFrees;
use super::usage::Usage;
use crate::driver::{Driver, Event, Stream};
use crate::holds::StreamEvent;

/// Filling a larger block takes thousands of times as long as the table's lock does.
pub(super) const MAX_CAPACITY: usize = 64 << 20;
/// Keeping is of no use while threads take turns with one block, or while copies lag. So after each
/// block that does not serve again, none is kept for twice as many requests, up to this.
const LONGEST_PAUSE: usize = 64;

/// A request that the table has served, and the limit that it was within.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Request {
    pub capacity: usize,
    pub limit: usize,
}

pub(super) struct LastLarge<H> {
    last: Request,
    /// How many more like it must come before a block is kept.
    repeats_to_go: usize,
    /// What that becomes if the kept block does not serve again.
    pause: usize,
    kept: Option<Box<Block<H>>>,
    pub remote: Arc<RemoteFrees<Box<Block<H>>>>,
    /// An event that has completed.
    spare: Option<StreamEvent>,
}

impl<H> LastLarge<H> {
    pub fn new() -> Self {
        Self {
            last: Request::default(),
            repeats_to_go: 1,
            pause: 1,
            kept: None,
            remote: Arc::new(RemoteFrees::new()),
            spare: None,
        }
    }

    /// Returns whether the request's block is worth keeping.
    #[inline]
    pub fn note(&mut self, request: Request) -> bool {
        let least = usize::from(std::mem::replace(&mut self.last, request) != request);
        self.repeats_to_go = self.repeats_to_go.saturating_sub(1).max(least);
        self.repeats_to_go == 0
    }

    #[inline]
    pub fn is_last(&self, request: Request) -> bool {
        self.last == request
    }

    #[inline]
    pub fn wants(&self, capacity: usize) -> bool {
        self.repeats_to_go == 0 && self.last.capacity == capacity && self.kept.is_none()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.kept.is_none()
    }

    /// Keeps a freed block. If it was used on a stream, this returns a spare event to record.
    #[inline]
    pub fn keep(
        &mut self,
        block: Box<Block<H>>,
        used_on: Option<Stream>,
        usage: &mut Usage,
    ) -> Option<Event> {
        let block = self.kept.insert(block);
        block.end_ownership(used_on);
        block.count_free(usage);
        let context = used_on?.context();
        (self.spare.take_if(|it| it.stream.context() == context))?.event
    }

    /// Takes an event that was recorded for a block, unless another thread has taken that back.
    pub fn set_event(&mut self, block: BlockId, event: &mut Option<StreamEvent>) {
        (self.kept.iter_mut()).for_each(|kept| _ = kept.set_event(block, event));
    }

    /// The kept block or else the oldest of the queue, if it will do for the last request. An event
    /// that is one too many goes to `discard`.
    #[inline]
    pub fn take(
        &mut self,
        driver: &dyn Driver,
        usage: &mut Usage,
        discard: impl FnOnce(StreamEvent),
    ) -> Option<Box<Block<H>>> {
        if self.kept.is_none() && !self.remote.is_empty() {
            let oldest = self.remote.pop_if(|it| !it.lacks_event(), &mut self.spare);
            self.kept = oldest.inspect(|it| it.count_free(usage));
        }
        let is_done =
            |block: &Block<H>| block.hold.as_ref().is_none_or(|it| it.is_complete(driver));
        let mut block =
            (self.kept).take_if(|it| it.capacity == self.last.capacity && is_done(it))?;
        self.pause = 1;
        if let Some(event) = block.hold.take() {
            usage.reusable(block.capacity);
            self.spare.replace(event).map(discard);
        }
        Some(block)
    }

    /// Gives the table the kept block.
    pub fn hand_over(&mut self, table: &mut BlockTable) {
        if let Some(mut block) = self.kept.take() {
            (self.repeats_to_go, self.pause) = (self.pause, LONGEST_PAUSE.min(2 * self.pause));
            table.take_back_with_hold(&mut block);
        }
    }

    /// Gives up that block and the spare events, because memory is wanted elsewhere.
    pub fn flush(&mut self, table: &mut BlockTable) {
        self.repeats_to_go = self.repeats_to_go.max(1);
        self.hand_over(table);
        let mut spares = self.remote.take_spares();
        spares.extend(self.spare.take());
        (spares.into_iter()).for_each(|spare| table.holders.streams.discard(spare));
    }
}
