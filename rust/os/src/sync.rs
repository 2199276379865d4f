//! The locks, atomics and thread calls on which the allocator's protocols rest.
//!
//! They are the standard library's. The `shuttle` feature puts a model checker's in their place,
//! which work only inside its runs.

use std::iter::successors;
use std::sync::PoisonError;

#[cfg(feature = "shuttle")]
use shuttle as provider;
#[cfg(not(feature = "shuttle"))]
use std as provider;

pub use provider::sync::{Mutex, MutexGuard, RwLock, atomic};
pub use provider::{thread, thread_local};

/// In turns of a spin loop.
const FIRST_PAUSE: usize = 4;
const LONGEST_PAUSE: usize = 256;
const PAUSES: usize = 32;

/// After a panic the lock's data cannot be trusted, and refusing to go on is safer than reuse.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    (mutex.lock()).expect("the allocator stopped after an internal error")
}

/// [`lock`], for one that many threads take briefly. Putting a thread to sleep and waking it takes longer.
#[inline]
pub fn lock_spinning<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    spin_for(|| mutex.try_lock().ok()).unwrap_or_else(|| lock(mutex))
}

/// Tries with growing pauses, for about a tenth of a millisecond. The model checker has no time, so
/// there it gives up at once.
#[inline]
pub fn spin_for<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    #[cold]
    fn again<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        let pauses = successors(Some(FIRST_PAUSE), |last| Some(LONGEST_PAUSE.min(2 * last)));
        pauses.take(PAUSES).find_map(|pause| {
            (0..pause).for_each(|_| std::hint::spin_loop());
            attempt()
        })
    }
    if cfg!(feature = "shuttle") {
        return None;
    }
    attempt().or_else(|| again(attempt))
}

/// For data that a panic cannot leave half changed. The lock is never the model checker's.
pub fn lock_anyway<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sleeps. The model checker has no time, and lets other threads run only if it is told to.
pub fn sleep(duration: std::time::Duration) {
    if cfg!(feature = "shuttle") {
        thread::yield_now();
    } else {
        thread::sleep(duration);
    }
}
