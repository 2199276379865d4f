//! The locks, atomics and thread calls on which the allocator's protocols rest.
//!
//! They are the standard library's. The `shuttle` feature puts a model checker's in their place,
//! which work only inside its runs.

use std::sync::PoisonError;

#[cfg(feature = "shuttle")]
use shuttle as provider;
#[cfg(not(feature = "shuttle"))]
use std as provider;

pub use provider::sync::{Mutex, MutexGuard, RwLock, atomic};
pub use provider::{thread, thread_local};

/// After a panic the lock's data cannot be trusted, and refusing to go on is safer than reuse.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    (mutex.lock()).expect("the allocator stopped after an internal error")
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
