//! pinhold's allocation policy.
//!
//! One rule governs it: **bytes are reused only when nothing holds them, and as soon as nothing
//! does.** [`HostAllocator`] applies the rule to pinned host memory, on any [`Driver`].
//!
//! Policy works on addresses and ids. It never writes the memory that it manages, and reads it only
//! when asked to look for hazards.

#![deny(unsafe_code)]

mod address_map;
mod arena;
#[doc(hidden)]
pub mod device;
pub mod driver;
mod error;
mod hazards;
mod holds;
mod host;
mod pools;
mod stats;

pub use driver::Driver;
pub use error::{Bytes, Error, OutOfMemory, Result, Shortage};
pub use hazards::Hazard;
pub use holds::Hold;
pub use host::{Allocation, Covers, HostAllocator, Interrupt};
pub use pools::registry::{after_capture_fails, before_capture_ends, pools, record_anywhere};
pub use pools::{BlockReport, Detail, Filter, Pool, PoolId, PoolReport, Role, Scope};
pub use stats::{Gauge, Stats, Timing};

/// After a panic the books cannot be trusted, and refusing to go on is safer than reuse.
#[inline]
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .expect("the allocator stopped after an internal error")
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
