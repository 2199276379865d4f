//! The locks, atomics and thread calls on which the allocator's protocols rest.
//!
//! They are the standard library's. The `shuttle` feature puts a model checker's in their place,
//! which work only inside its runs.

#[cfg(feature = "shuttle")]
use shuttle as provider;
#[cfg(not(feature = "shuttle"))]
use std as provider;

pub use provider::sync::{Mutex, MutexGuard, RwLock, atomic};
pub use provider::{thread, thread_local};

/// Sleeps. The model checker has no time, and lets other threads run only if it is told to.
pub fn sleep(duration: std::time::Duration) {
    if cfg!(feature = "shuttle") {
        thread::yield_now();
    } else {
        thread::sleep(duration);
    }
}
