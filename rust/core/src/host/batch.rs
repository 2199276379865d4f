//! Small freed blocks that wait for one stream, under one event for many.
//!
//! Recording and querying an event cost ten times a cache hit. So a thread collects such blocks,
//! marks the stream once when it has enough, and reuses them all when that mark is reached. The
//! mark comes after every free, so it can only be late. Draining a cache hands its batches to the
//! ledger as ordinary holds.

use std::collections::VecDeque;

use super::allocation::Block;
use super::ledger::Ledger;
use crate::driver::{Driver, Stream};
use crate::holds::Mark;

const ENOUGH_BLOCKS: usize = 32;
const ENOUGH_BYTES: usize = 256 << 10;

pub(super) struct Batch {
    pub stream: Stream,
    /// Oldest first.
    blocks: VecDeque<Box<Block>>,
    /// A mark, and how many of the blocks were freed before it.
    marked: Option<(Mark, usize)>,
    unmarked_bytes: usize,
}

impl Batch {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            blocks: VecDeque::new(),
            marked: None,
            unmarked_bytes: 0,
        }
    }

    pub fn push(&mut self, block: Box<Block>) {
        self.unmarked_bytes += block.capacity;
        self.blocks.push_back(block);
    }

    pub fn wants_mark(&self) -> bool {
        self.marked.is_none()
            && (self.blocks.len() >= ENOUGH_BLOCKS || self.unmarked_bytes >= ENOUGH_BYTES)
    }

    /// `mark` must have been taken after the last push.
    pub fn set_mark(&mut self, mark: Mark) {
        self.marked = Some((mark, self.blocks.len()));
        self.unmarked_bytes = 0;
    }

    /// The mark, if it is reached, and the blocks that it frees.
    pub fn take_finished(
        &mut self,
        driver: &dyn Driver,
    ) -> Option<(Mark, impl Iterator<Item = Box<Block>> + use<'_>)> {
        let (mark, count) = self.marked.take_if(|(mark, _)| mark.is_reached(driver))?;
        Some((mark, self.blocks.drain(..count)))
    }

    /// Makes the blocks the ledger's to wait for. Calls no driver, so an exiting thread may do it.
    pub fn hand_over(mut self, ledger: &mut Ledger) {
        if let Some((mark, count)) = self.marked {
            ledger.hold_cached(
                self.blocks.drain(..count).map(|block| block.id).collect(),
                mark,
            );
        }
        if !self.blocks.is_empty() {
            ledger.hold_cached(
                self.blocks.iter().map(|block| block.id).collect(),
                Mark::postponed(self.stream),
            );
        }
    }

    pub fn bytes(&self) -> usize {
        self.blocks.iter().map(|block| block.capacity).sum()
    }
}
