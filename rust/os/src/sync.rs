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
const FIRST_PAUSE: usize = 64;
const LONGEST_PAUSE: usize = 1024;
const PAUSES: usize = 12;

/// After a panic the lock's data cannot be trusted, and refusing to go on is safer than reuse.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    (mutex.lock()).expect("the allocator stopped after an internal error")
}

/// [`lock`], for one that many threads take briefly. It first tries with growing pauses, for some tenths
/// of a millisecond. Long pauses let one thread go on while the data is in its processor's cache.
#[inline]
pub fn lock_spinning<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    #[cold]
    fn again<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        let pauses = successors(Some(FIRST_PAUSE), |last| Some(LONGEST_PAUSE.min(2 * last)));
        let guard = pauses.take(PAUSES).find_map(|pause| {
            (0..pause).for_each(|_| std::hint::spin_loop());
            mutex.try_lock().ok()
        });
        guard.unwrap_or_else(|| lock(mutex))
    }
    // The model checker has no time.
    if cfg!(feature = "shuttle") {
        return lock(mutex);
    }
    mutex.try_lock().ok().unwrap_or_else(|| again(mutex))
}

/// Tries `attempt` for some tens of microseconds at most.
#[inline]
pub fn spin_briefly<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    (0..LONGEST_PAUSE).find_map(|_| {
        attempt().or_else(|| {
            provider::hint::spin_loop();
            None
        })
    })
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
