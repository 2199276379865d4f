//! Small freed blocks that wait for one stream, under one event for many.
//!
//! Recording and querying an event cost ten times a cache hit. So a thread collects such blocks,
//! records one event when it has enough, and reuses them all when that is complete. The event comes
//! after every free, so it can only be late. Emptying a cache hands its batches to the block table
//! as ordinary holds.
//!
//! A late event can follow unrelated work on the stream. So up to a cache's size for each thread
//! may be held longer than its copies need, and a request at the limit may wait for that work.

use std::collections::VecDeque;

use super::block::Block;
use super::block_table::BlockTable;
use crate::driver::{Driver, Stream};
use crate::holds::{Keys, StreamEvent};

const ENOUGH_BLOCKS: usize = 32;
const ENOUGH_BYTES: usize = 256 << 10;

type Blocks<'a, H> = std::collections::vec_deque::Drain<'a, Box<Block<H>>>;

pub(super) struct Batch<H> {
    pub stream: Stream,
    /// Oldest first.
    blocks: VecDeque<Box<Block<H>>>,
    /// An event, and how many of the blocks were freed before it.
    recorded: Option<(StreamEvent, usize)>,
    bytes_after_event: usize,
}

impl<H> Batch<H> {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            blocks: VecDeque::new(),
            recorded: None,
            bytes_after_event: 0,
        }
    }

    pub fn push(&mut self, block: Box<Block<H>>) {
        self.bytes_after_event += block.capacity;
        self.blocks.push_back(block);
    }

    pub fn wants_event(&self) -> bool {
        self.recorded.is_none()
            && (self.blocks.len() >= ENOUGH_BLOCKS || self.bytes_after_event >= ENOUGH_BYTES)
    }

    /// `event` must have been recorded after the last push.
    pub fn set_event(&mut self, event: StreamEvent) {
        self.recorded = Some((event, self.blocks.len()));
        self.bytes_after_event = 0;
    }

    /// The event, if it is complete, and the blocks that it frees.
    pub fn take_finished(&mut self, driver: &dyn Driver) -> Option<(StreamEvent, Blocks<'_, H>)> {
        let (event, count) = self.recorded.take_if(|(it, _)| it.is_complete(driver))?;
        Some((event, self.blocks.drain(..count)))
    }

    /// Makes the blocks the table's to wait for, and returns their bytes. Calls no driver, so an
    /// exiting thread may do it.
    pub fn hand_over(mut self, table: &mut BlockTable) -> usize {
        let bytes = self.blocks.iter().map(|block| block.capacity).sum();
        let deferred = (StreamEvent::deferred(self.stream), usize::MAX);
        for (event, count) in self.recorded.into_iter().chain([deferred]) {
            let blocks = self.blocks.drain(..count.min(self.blocks.len()));
            let ids: Keys<_> = blocks.map(|block| block.id).collect();
            if !ids.is_empty() {
                ids.iter().for_each(|&id| table.take_back_cached(id, 1));
                table.holders.streams.add(ids, event);
            }
        }
        bytes
    }
}
