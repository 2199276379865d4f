//! The host allocator's policy, on the `cpu` driver.

mod blocking;
mod ceiling;
mod contexts;
mod faults;
mod foreign_driver;
mod in_place;
mod largest;
mod named;
mod pending_events;
mod recording;
mod release;
mod remote_frees;
mod reuse;
mod sharing;
mod shortage;
mod stitches;
mod thread_caches;

use std::sync::Arc;

use pinhold_core::{Allocation, HostAllocator};
use pinhold_cpu::CpuDriver;

fn open(limit: Option<usize>) -> (CpuDriver, HostAllocator) {
    let gpu = CpuDriver::default();
    let host = HostAllocator::new(Arc::new(gpu.clone()));
    host.set_limit(limit).unwrap();
    (gpu, host)
}

fn reserved(host: &HostAllocator) -> usize {
    host.stats().reserved_bytes.current as usize
}

fn many(host: &HostAllocator, count: usize, size: usize) -> Vec<Allocation> {
    (0..count).map(|_| host.allocate(size).unwrap()).collect()
}
