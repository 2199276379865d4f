//! The streams that a device's fences cover, and the old addresses that wait behind them.

use super::Ledger;
use crate::device::{CurrentContext, Queue};
use crate::driver::{Capture, DriverResult, Stream, StreamRef};
use crate::holds::{Fence, ToMark};

/// With external streams, a fence is an event for the whole context. That would break a capture
/// which nobody announced, so it is recorded only once for this many old addresses. They cost no
/// memory but their page tables.
const UNMAPS_FOR_A_CONTEXT_EVENT: usize = 16 << 10;
/// While this many wait, behind a stream that is stuck, no page moves.
const MOST_PENDING_UNMAPS: usize = 2 * UNMAPS_FOR_A_CONTEXT_EVENT;
/// So that no one request pays for all that have piled up.
const MOST_UNMAPS_AT_ONCE: usize = 1 << 10;

impl Ledger {
    /// A stream in the form in which it may be remembered.
    pub(super) fn resolve(&self, stream: StreamRef) -> DriverResult<Stream> {
        Ok(self.driver.in_primary_context(self.driver.resolve(stream)?))
    }

    /// Makes fences cover a stream that may use this device's memory. One that is not lasting is
    /// not touched: it may be gone already.
    pub fn note_stream(&mut self, queue: Queue) -> DriverResult<()> {
        // Such a context has a default stream of its own, and may be destroyed too.
        if self.driver.current_context(self.device) == CurrentContext::Secondary {
            self.fences.note_external_streams();
        }
        if queue.lasting {
            self.fences.include(self.resolve(queue.stream)?);
        } else if !self.fences.has_external_streams() {
            // It may be only another name for one of the client's.
            self.include_client_streams();
            let mut known = self.fences.streams().iter();
            if !known.any(|stream| stream.handle() == queue.stream.handle()) {
                self.fences.note_external_streams();
            }
        }
        Ok(())
    }

    /// Asked under the lock, so that no stream is missed which has used a block that is free now.
    fn include_client_streams(&mut self) {
        let Some(client) = &self.client else {
            return;
        };
        let mut streams = Vec::new();
        self.unlisted_devices.retain(|&device| {
            let list = client.streams(device);
            streams.extend(list.streams);
            !list.is_final
        });
        for stream in streams {
            match self.resolve(stream) {
                Ok(stream) => self.fences.include(stream),
                Err(_) => self.fences.note_external_streams(),
            }
        }
    }

    /// The marks of the fences that are due, to be taken with no lock held.
    pub fn raise_fence(&mut self) -> Vec<ToMark<Fence>> {
        if self.fences.is_due() {
            self.include_client_streams();
        }
        self.fences.raise(&*self.driver)
    }

    pub fn is_context_event_due(&self) -> bool {
        let oldest_of_enough = self.moved.iter().rev().nth(UNMAPS_FOR_A_CONTEXT_EVENT - 1);
        self.fences.has_external_streams()
            && oldest_of_enough.is_some_and(|&(fence, _)| !self.fences.is_raised(fence))
    }

    /// False if that event would break a capture on `stream` or on a known one, or there is no
    /// room.
    pub fn open_context_fence(&mut self, stream: Stream) -> bool {
        self.include_client_streams();
        let is_eager = |&stream: &Stream| matches!(self.driver.capture(stream), Ok(Capture::None));
        self.fences.streams().iter().chain([&stream]).all(is_eager)
            && self.fences.open_for_context()
    }

    pub(super) fn has_room_for_old_addresses(&self) -> bool {
        self.moved.len() < MOST_PENDING_UNMAPS
    }

    /// Unmaps the old addresses whose fence has passed.
    pub fn poll_fences(&mut self) {
        self.fences.poll(&*self.driver);
        let oldest = self.moved.iter().take(MOST_UNMAPS_AT_ONCE);
        let passed = oldest.take_while(|&&(fence, _)| self.fences.has_passed(fence));
        for (_, old) in Vec::from_iter(self.moved.drain(..passed.count())) {
            self.dispose(old);
        }
    }
}
