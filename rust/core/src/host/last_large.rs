//! The one large block that a thread's cache may keep.
//!
//! It is kept only for a thread that asks for the same size again and again, and goes back at that
//! thread's first request for which it will not do. So it changes little of where other blocks lie.
//! Its event is recorded at its free, as any large block's is.

use super::block::Block;
use super::block_table::BlockTable;
use crate::driver::Stream;
use crate::holds::{StreamEvent, TableLock};

/// Filling a larger block takes thousands of times as long as the table's lock does.
const MAX_CAPACITY: usize = 64 << 20;
/// Threads that take turns with one block would flush each other's caches at every request. So a
/// thread that loses its block to a flush keeps none for this many requests.
const REQUESTS_AFTER_A_FLUSH: usize = 1 << 10;

/// A freed block, and the event that it waits for if it was used on a stream.
pub(super) type Freed<H> = (Box<Block<H>>, Option<StreamEvent>);

pub(super) struct LastLarge<H> {
    /// The capacities of the thread's last two large requests.
    requests: [usize; 2],
    requests_to_skip: usize,
    kept: Option<Freed<H>>,
    /// An event that has completed.
    spare: Option<StreamEvent>,
}

impl<H> LastLarge<H> {
    pub fn new() -> Self {
        Self {
            requests: [0; 2],
            requests_to_skip: 0,
            kept: None,
            spare: None,
        }
    }

    pub fn is_repeated(&self, capacity: usize) -> bool {
        self.requests == [capacity; 2] && self.requests_to_skip == 0 && capacity <= MAX_CAPACITY
    }

    pub fn has_room_for(&self, capacity: usize) -> bool {
        self.kept.is_none() && self.is_repeated(capacity)
    }

    pub fn keep(&mut self, freed: Freed<H>) {
        self.kept = Some(freed);
    }

    /// Notes a request, and serves it if the kept block can. That says whether it had an event.
    pub fn take(
        &mut self,
        capacity: usize,
        table: &TableLock<BlockTable>,
    ) -> Option<(Box<Block<H>>, bool)> {
        self.requests = [capacity, self.requests[0]];
        self.requests_to_skip = self.requests_to_skip.saturating_sub(1);
        let is_done = |event: &StreamEvent| event.is_complete(table.driver());
        let will_do = |(block, event): &mut Freed<H>| {
            block.capacity == capacity && event.as_ref().is_none_or(is_done)
        };
        let (block, event) = self.kept.take_if(will_do)?;
        let had_event = event.is_some();
        if let Some(older) = event.and_then(|event| self.spare.replace(event)) {
            table.lock().holders.streams.discard(older);
        }
        Some((block, had_event))
    }

    pub fn is_empty(&self) -> bool {
        self.kept.is_none()
    }

    pub fn waits_for_an_event(&self) -> bool {
        matches!(self.kept, Some((_, Some(_))))
    }

    /// An event to record on `stream`.
    pub fn take_spare(&mut self, stream: Stream) -> Option<StreamEvent> {
        (self.spare).take_if(|spare| spare.stream.context() == stream.context())
    }

    /// [`hand_over`](Self::hand_over), because the memory is wanted elsewhere.
    pub fn flush(&mut self, table: &mut BlockTable) {
        if self.kept.is_some() {
            self.requests_to_skip = REQUESTS_AFTER_A_FLUSH;
        }
        self.hand_over(table);
    }

    /// Gives the table the block and the events. Calls no driver, so an exiting thread may do it.
    pub fn hand_over(&mut self, table: &mut BlockTable) {
        if let Some((block, event)) = self.kept.take() {
            table.take_back_cached(block.id, u32::from(event.is_some()));
            (event.into_iter())
                .for_each(|event| table.holders.streams.add([block.id].into(), event));
        }
        (self.spare.take().into_iter()).for_each(|spare| table.holders.streams.discard(spare));
    }
}
