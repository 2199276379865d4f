//! Fences: numbered points in the work of every stream that the heap knows.
//!
//! An event on a block's own stream would do for programs that record every other use. But torch
//! hands a block only to its own stream, so many programs order just that stream behind the others,
//! some time after the free. Unmapping, and reuse on another stream, must not outrun those.

use std::collections::VecDeque;

use smallvec::smallvec;

use crate::driver::{Driver, Stream};
use crate::holds::{StreamHolds, ToMark};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence(u64);

#[derive(Default)]
pub struct Fences {
    /// Only those that are never destroyed.
    streams: Vec<Stream>,
    pub holds: StreamHolds<Fence>,
    /// How many marks each fence that has not passed still waits for.
    open: VecDeque<usize>,
    passed: u64,
    wanted: bool,
}

impl Fences {
    pub fn include(&mut self, stream: Stream) {
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
        }
    }

    pub fn streams(&self) -> &[Stream] {
        &self.streams
    }

    /// A fence behind all work so far. The next [`raise`](Self::raise) puts it up.
    pub fn ahead(&mut self) -> Fence {
        self.wanted = true;
        Fence(self.passed + self.open.len() as u64)
    }

    pub fn has_passed(&self, fence: Fence) -> bool {
        fence.0 < self.passed
    }

    /// The marks that are due, to be taken with no lock held.
    pub fn raise(&mut self, driver: &dyn Driver) -> Vec<ToMark<Fence>> {
        let mut marks = self.holds.unpark(driver);
        if self.wanted {
            let fence = self.ahead();
            self.wanted = false;
            self.open.push_back(self.streams.len());
            for &stream in &self.streams {
                marks.push(self.holds.start_marking(smallvec![fence], stream));
            }
        }
        marks
    }

    /// A fence whose events cannot be queried never passes.
    pub fn poll(&mut self, driver: &dyn Driver) {
        let reached = |fence: Fence| self.open[(fence.0 - self.passed) as usize] -= 1;
        let _ = self.holds.poll(driver, reached);
        while self.open.front() == Some(&0) {
            self.open.pop_front();
            self.passed += 1;
        }
    }
}
