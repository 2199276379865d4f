//! Lets threads record and query events one at a time.
//!
//! The driver has a lock of its own, at which threads that meet sleep. That takes twice as long as
//! spinning here does. This lock protects nothing, so a thread that has spun for long just goes ahead:
//! recording blocks while a stream's queue is full.

use std::hint::spin_loop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// The pauses before each further try, which come to some tens of microseconds.
const BACKOFF: [usize; 9] = [4, 8, 16, 32, 64, 128, 256, 256, 256];

/// Aligned so that spinning slows nothing that lies beside it.
#[repr(align(128))]
struct Flag(AtomicBool);

static IS_TAKEN: Flag = Flag(AtomicBool::new(false));

#[inline]
pub(crate) fn one_at_a_time<T>(call: impl FnOnce() -> T) -> T {
    for pauses in BACKOFF {
        if !IS_TAKEN.0.load(Relaxed) && !IS_TAKEN.0.swap(true, Relaxed) {
            break;
        }
        (0..pauses).for_each(|_| spin_loop());
    }
    let result = call();
    // Also if another thread has it and is blocked, so that only one call waits for that.
    IS_TAKEN.0.store(false, Relaxed);
    result
}
