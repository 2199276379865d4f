//! Lets threads record and query one stream's events in turn.
//!
//! The driver has a lock for each stream, at which threads that meet sleep, and that takes much longer
//! than the calls do. This lock protects nothing, so a thread that has spun for long just goes ahead:
//! recording blocks while a stream's queue is full.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pinhold_os::sync::spin_for;
use rustc_hash::FxBuildHasher;

use crate::driver::Stream;

/// Enough that few streams share one.
const LOCKS: usize = 256;

/// Aligned so that spinning slows nothing that lies beside it.
#[repr(align(128))]
struct Flag(AtomicBool);

static IS_TAKEN: [Flag; LOCKS] = [const { Flag(AtomicBool::new(false)) }; LOCKS];

#[inline]
pub(super) fn in_turn<T>(stream: Stream, calls: impl FnOnce() -> T) -> T {
    let Flag(is_taken) = &IS_TAKEN[FxBuildHasher.hash_one(stream) as usize % LOCKS];
    spin_for(|| (!is_taken.load(Relaxed) && !is_taken.swap(true, Relaxed)).then_some(()));
    let result = calls();
    // Also if another thread has it and is blocked, so that only one call waits for that.
    is_taken.store(false, Relaxed);
    result
}
