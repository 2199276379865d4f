//! pinhold's allocation policy.
//!
//! One rule governs it: **bytes are reused only when nothing holds them, and as soon as nothing
//! does.** [`HostAllocator`] applies the rule to pinned host memory, on any [`Driver`].
//!
//! Policy works on addresses and ids. It never reads or writes the memory that it manages.

#![deny(unsafe_code)]

mod address_map;
mod arena;
pub mod driver;
mod error;
mod holds;
mod host;
mod stats;

pub use driver::Driver;
pub use error::{Bytes, Error, OutOfMemory, Result, Shortage};
pub use host::{Allocation, Covers, HostAllocator, Interrupt};
pub use stats::{Gauge, Stats, Timing};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
