//! The one large block that a thread's cache may keep.
//!
//! It is kept only for a thread that asks for the same size again and again, and it goes back before
//! that thread next allocates or frees in the table. Until then the table counts it as in use, so the limit and
//! the peaks cover it. Its event is recorded at its free, as any large block's is.

use super::block::{Block, BlockId};
use super::block_table::BlockTable;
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
    /// What that block waits for.
    hold: Option<StreamEvent>,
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
            hold: None,
            spare: None,
        }
    }

    #[inline]
    pub fn note(&mut self, request: Request) {
        let least = usize::from(std::mem::replace(&mut self.last, request) != request);
        self.repeats_to_go = self.repeats_to_go.saturating_sub(1).max(least);
    }

    #[inline]
    pub fn wants(&self, capacity: usize) -> bool {
        self.repeats_to_go == 0 && self.last.capacity == capacity && self.kept.is_none()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.kept.is_none()
    }

    /// Keeps a freed block. If it was used on a stream, it is held with no event until
    /// [`set_event`](Self::set_event), and this returns a spare one to record.
    #[inline]
    pub fn keep(
        &mut self,
        block: Box<Block<H>>,
        used_on: Option<Stream>,
        usage: &mut Usage,
    ) -> Option<Event> {
        let capacity = self.kept.insert(block).capacity;
        let Some(stream) = used_on else {
            usage.reusable(capacity);
            return None;
        };
        self.hold = Some(StreamEvent::deferred(stream));
        let spare = (self.spare).take_if(|spare| spare.stream.context() == stream.context());
        spare?.event
    }

    /// Takes an event that was recorded for a block, unless another thread has taken that back.
    pub fn set_event(&mut self, block: BlockId, event: &mut Option<StreamEvent>) {
        let is_it = self.kept.as_ref().is_some_and(|kept| kept.id == block);
        if is_it && self.hold.as_ref().is_some_and(|hold| hold.event.is_none()) {
            self.hold = event.take();
        }
    }

    /// The kept block, if it will do. An event that is one too many goes to `discard`.
    #[inline]
    pub fn take(
        &mut self,
        request: Request,
        driver: &dyn Driver,
        usage: &mut Usage,
        discard: impl FnOnce(StreamEvent),
    ) -> Option<Box<Block<H>>> {
        let is_done = || self.hold.as_ref().is_none_or(|it| it.is_complete(driver));
        let block = (self.kept)
            .take_if(|it| it.capacity == request.capacity && self.last == request && is_done())?;
        self.pause = 1;
        if let Some(event) = self.hold.take() {
            usage.reusable(block.capacity);
            self.spare.replace(event).map(discard);
        }
        Some(block)
    }

    /// Gives the table the block. Calls no driver, so an exiting thread may do it.
    pub fn hand_over(&mut self, table: &mut BlockTable) {
        if let Some(block) = self.kept.take() {
            (self.repeats_to_go, self.pause) = (self.pause, LONGEST_PAUSE.min(2 * self.pause));
            table.take_back_cached(block.id, u32::from(self.hold.is_some()));
            let streams = &mut table.holders.streams;
            (self.hold.take().into_iter()).for_each(|it| streams.add([block.id].into(), it));
        }
    }

    /// Gives up all, because memory is wanted elsewhere.
    pub fn flush(&mut self, table: &mut BlockTable) {
        self.repeats_to_go = self.repeats_to_go.max(1);
        self.hand_over(table);
        (self.spare.take().into_iter()).for_each(|spare| table.holders.streams.discard(spare));
    }
}
