//! Fences: numbered points in the work of every stream that an allocator knows.
//!
//! An event on a block's own stream would do for programs that record every other use. But torch
//! hands a block only to its own stream, so many programs order just that stream behind the others,
//! some time after the free. Unmapping, and reuse anywhere else, must not outrun those.
//!
//! The stream that receives the memory is not left out, since a new tensor may first be written on
//! another. An event on an idle stream is complete at once, so a fence costs an idle GPU no wait.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::streams::{PendingEvent, StreamEvent, StreamHolds};
use crate::driver::{Driver, Event, Stream};

/// Events pile up on a stream that is stuck, and once its queue is full, recording one blocks. So
/// past this many open fences, all who ask share the next one, which opens when there is room.
const MOST_OPEN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence(u64);

#[derive(Default)]
pub struct Fences {
    /// Only those that are never destroyed.
    streams: FxHashSet<Stream>,
    pub events: StreamHolds<Fence>,
    /// How many events each fence that has not passed still waits for.
    open: VecDeque<usize>,
    passed: u64,
    is_requested: bool,
    /// Whether work may be on a stream that is not in `streams`, and cannot be.
    has_external_streams: bool,
    /// An open fence whose event for the context is yet to be recorded.
    unrecorded: Option<Fence>,
}

impl Fences {
    pub fn include(&mut self, stream: Stream) {
        self.streams.insert(stream);
    }

    pub fn streams(&self) -> &FxHashSet<Stream> {
        &self.streams
    }

    /// From now on, only [`open_for_context`](Self::open_for_context) opens a fence.
    pub(crate) fn note_external_streams(&mut self) {
        self.has_external_streams = true;
    }

    pub(crate) fn has_external_streams(&self) -> bool {
        self.has_external_streams
    }

    /// Whether some fence has yet to pass.
    pub(crate) fn is_open(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.open.len() >= MOST_OPEN
    }

    /// Whether [`due_events`](Self::due_events) would open a fence.
    pub(crate) fn is_due(&self) -> bool {
        self.is_requested && !self.is_full() && !self.has_external_streams
    }

    /// A fence behind all work so far. A later [`due_events`](Self::due_events) opens it.
    pub fn request(&mut self) -> Fence {
        self.is_requested = true;
        Fence(self.passed + self.open.len() as u64)
    }

    pub(crate) fn is_recorded(&self, fence: Fence) -> bool {
        let next = self.passed + self.open.len() as u64;
        fence.0 < self.unrecorded.map_or(next, |unrecorded| unrecorded.0)
    }

    pub fn has_passed(&self, fence: Fence) -> bool {
        fence.0 < self.passed
    }

    /// Opens the fence that was requested, and returns the events to record with no lock held.
    pub fn due_events(&mut self, driver: &dyn Driver) -> Vec<PendingEvent<Fence>> {
        let mut pending = self.events.resume_deferred(driver);
        if self.is_due() {
            let fence = self.open_next(self.streams.len());
            for &stream in &self.streams {
                pending.push(self.events.begin([fence].into(), stream));
            }
        }
        pending
    }

    /// Opens a fence for one event that stands for the work of every stream, unless one still waits
    /// for its event. False if there is no room.
    pub(crate) fn open_for_context(&mut self) -> bool {
        if self.unrecorded.is_none() && !self.is_full() {
            self.unrecorded = Some(self.open_next(1));
        }
        self.unrecorded.is_some()
    }

    /// Gives that fence its event, which was recorded after it was opened. It is queued and pooled
    /// as one of `stream`'s.
    pub(crate) fn finish_for_context(&mut self, stream: Stream, event: Event) {
        let fences = self.unrecorded.take().into_iter().collect();
        self.events
            .add(fences, StreamEvent::recorded(stream, event));
    }

    fn open_next(&mut self, events: usize) -> Fence {
        let fence = self.request();
        self.is_requested = false;
        self.open.push_back(events);
        fence
    }

    /// A fence whose events cannot be queried never passes.
    pub fn poll(&mut self, driver: &dyn Driver) {
        let reached = |fence: Fence| self.open[(fence.0 - self.passed) as usize] -= 1;
        let _ = self.events.poll(driver, reached);
        while self.open.front() == Some(&0) {
            self.open.pop_front();
            self.passed += 1;
        }
    }
}
