//! pinhold's allocation policy.
//!
//! One rule governs it: **bytes are reused only when nothing holds them, and as soon as nothing
//! does.** [`HostAllocator`] applies the rule to pinned host memory, on any [`Driver`].
//!
//! Policy works on addresses and ids. It never writes the memory that it manages, and reads it only
//! when asked to look for hazards.
//!
//! # Example
//!
//! This runs on the simulated GPU of `pinhold-cpu`. For a real one, take the driver from
//! `pinhold_cuda::CudaDriver::open`, and name streams with [`StreamRef::new`](driver::StreamRef::new).
//!
//! ```
//! use std::sync::Arc;
//!
//! use pinhold_core::HostAllocator;
//! use pinhold_cpu::{CpuDriver, DeviceBuffer, Place};
//!
//! let gpu = CpuDriver::default();
//! let host = HostAllocator::new(Arc::new(gpu.clone()));
//! let (stream, out) = (gpu.stream(), DeviceBuffer::new(vec![0; 4]));
//!
//! let block = host.allocate(4)?;
//! // SAFETY: the allocation has 4 bytes, and no copy is using them.
//! unsafe { block.as_ptr().copy_from(b"data".as_ptr(), 4) };
//! stream.copy(Place::Device(out.clone()), Place::Host(block.as_ptr() as usize), 4)?;
//! block.record_stream(stream.as_ref())?;
//!
//! drop(block);
//! assert!(host.stats().held_bytes() > 0);
//! stream.synchronize()?;
//! assert_eq!(*out.bytes(), b"data");
//! assert_eq!(host.stats().held_bytes(), 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(unsafe_code)]

#[doc(hidden)]
mod address_map;
#[doc(hidden)]
mod arena;
#[doc(hidden)]
mod budget;
mod collective;
#[doc(hidden)]
pub mod device;
#[doc(hidden)]
pub mod device_ipc;
pub mod driver;
#[doc(hidden)]
mod ended_pools;
mod error;
mod hazards;
#[doc(hidden)]
pub mod history;
#[doc(hidden)]
mod holds;
mod host;
#[doc(hidden)]
mod info;
mod pools;
mod registry;
mod report;
mod stats;
mod stitch;
mod types;
#[doc(hidden)]
mod vmm;
mod wait;

pub use collective::Collective;
pub use driver::Driver;
pub use error::{Bytes, Error, OutOfMemory, Result, Shortage};
pub use hazards::Hazard;
pub use host::{Allocation, HostAllocator};
pub use pinhold_ipc::shared_blocks::{
    IpcHandle, IpcHandle as Ticket, SharedBlock, SharedBlock as Loan,
};
#[doc(hidden)]
pub use pinhold_os::sync::lock;
pub use pools::{Filter, Pool, Scope};
pub use registry::{after_capture_fails, before_capture_ends, pools, record_anywhere};
pub use report::{BlockReport, Detail, PoolReport};
pub use stats::{Gauge, Stats, Timing};
pub use types::{Covers, Hold, PoolId, Role};
pub use wait::Interrupt;

/// What pinhold's other crates share with this one. Not stable API.
#[doc(hidden)]
pub mod parts {
    pub use crate::address_map::AddressMap;
    pub use crate::arena::{Arena, GRAIN, PAGE, Span, capacity_for};
    pub use crate::budget::{Budget, Effort, MOST_ROUNDS, Reclaim};
    pub use crate::ended_pools::{Ended, ended_pools, note_ended};
    pub use crate::holds::{
        Fence, Fences, HoldTracker, Holders, Holds, Keys, PendingEvent, TableLock, is_capturing,
    };
    pub use crate::info::{AllocatorInfo, PoolInfo};
    pub use crate::registry::{
        Allocator, add_allocator, device_snapshots, pools_as_last_seen, process_events_briefly,
    };
    pub use crate::report::{PoolUsage, UsageByPool};
    pub use crate::vmm::{Gpu, PageMapping, Peers, PhysicalPage};
    pub use crate::wait::{Backoff, LONGEST_WAIT};
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
