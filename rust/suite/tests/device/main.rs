//! The device allocator's policy, on the `cpu` driver.

mod faults;
mod hooks;
mod packing;
mod pools;
mod shadow;
mod shortage;

use std::sync::Arc;

use pinhold_core::device::{DeviceAllocator, Heap, Queue};
use pinhold_cpu::{CpuDriver, SimulatedStream};

/// Two devices, and a stream that is never destroyed.
struct Rig {
    gpu: CpuDriver,
    all: DeviceAllocator,
    stream: SimulatedStream,
}

fn queue(stream: &SimulatedStream) -> Queue {
    Queue {
        stream: stream.as_ref(),
        lasting: true,
    }
}

impl Rig {
    fn new(bytes_each: usize) -> Self {
        let gpu = CpuDriver::default();
        gpu.set_devices(2, bytes_each);
        Self {
            all: DeviceAllocator::new(Arc::new(gpu.clone())),
            stream: gpu.stream(),
            gpu,
        }
    }

    fn heap(&self) -> &Heap {
        self.all.device(0).unwrap()
    }

    fn try_take(&self, size: usize) -> pinhold_core::Result<usize> {
        self.heap().allocate(size, queue(&self.stream))
    }

    fn take(&self, size: usize) -> usize {
        self.try_take(size).unwrap()
    }

    fn free(&self, blocks: impl IntoIterator<Item = usize>) {
        for block in blocks {
            assert!(self.all.free(block).is_some());
        }
    }

    fn reserved(&self) -> usize {
        self.heap().check_invariants();
        self.heap().stats().all.reserved_bytes.current as usize
    }

    /// Checks that a trim gives the driver back all that it gave.
    fn ends_empty(&self) {
        self.all.heaps().for_each(|heap| _ = heap.trim().unwrap());
        assert_eq!(
            (self.reserved(), self.gpu.live_device_objects()),
            (0, [0; 3])
        );
        let (_, events) = self.gpu.live_objects();
        assert_eq!(events, 0);
    }
}
