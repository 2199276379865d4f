//! One event that tells several freeing threads that their stream is idle.
//!
//! The driver takes its calls one at a time. So while one thread records and queries an event, the others
//! wait here, and not in the driver. An event that is complete answers every free that began before it was
//! recorded. One that is not serves only its own thread.
//!
//! The gain is in the calls that are saved. A plain spin lock in front of the driver's calls makes
//! threads slower.

use pinhold_os::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use pinhold_os::sync::atomic::{AtomicBool, AtomicU64};
use pinhold_os::sync::spin_briefly;

use crate::driver::{Driver, Event, Stream};
use crate::holds::StreamEvent;

/// Once a stream is found busy, this many frees neither wait nor query.
const UNCHECKED_FREES: u64 = 64;

/// Of one stream, whose frees are numbered from 1. Aligned so that two streams never share a cache line.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct IdleChecks {
    frees: AtomicU64,
    /// The work that came before each free up to this one is done.
    idle_through: AtomicU64,
    unchecked_through: AtomicU64,
    is_checking: AtomicBool,
}

enum Turn {
    Answered,
    Check,
    RecordOnly,
}

impl IdleChecks {
    /// A point behind the work queued on `stream` so far. `record` is given `spare` if that takes an event.
    #[inline]
    pub fn point(
        &self,
        driver: &dyn Driver,
        stream: Stream,
        spare: Option<Event>,
        record: impl FnOnce(Option<Event>) -> Option<StreamEvent>,
    ) -> Option<StreamEvent> {
        // With the load in `check`, this orders the thread's work before any event that answers it.
        let free = self.frees.fetch_add(1, AcqRel) + 1;
        match spin_briefly(|| self.turn(free)) {
            Some(Turn::Answered) => Some(StreamEvent::passed(stream, spare)),
            Some(Turn::Check) => self.check(driver, || record(spare)),
            Some(Turn::RecordOnly) => record(spare),
            // The other thread is blocked, or is not running.
            None => {
                self.pause();
                record(spare)
            }
        }
    }

    #[inline]
    fn turn(&self, free: u64) -> Option<Turn> {
        if self.idle_through.load(Acquire) >= free {
            return Some(Turn::Answered);
        }
        if self.unchecked_through.load(Relaxed) >= free {
            return Some(Turn::RecordOnly);
        }
        let is_taken = self.is_checking.load(Relaxed) || self.is_checking.swap(true, Acquire);
        (!is_taken).then_some(Turn::Check)
    }

    #[inline]
    fn check(
        &self,
        driver: &dyn Driver,
        record: impl FnOnce() -> Option<StreamEvent>,
    ) -> Option<StreamEvent> {
        let begun = self.frees.load(Acquire);
        let mut point = record();
        match point.take_if(|it| it.is_complete(driver)) {
            Some(done) => {
                self.idle_through.store(begun, Release);
                point = Some(StreamEvent::passed(done.stream, done.event));
            }
            None => self.pause(),
        }
        self.is_checking.store(false, Release);
        point
    }

    fn pause(&self) {
        let through = self.frees.load(Relaxed) + UNCHECKED_FREES;
        self.unchecked_through.store(through, Relaxed);
    }
}
