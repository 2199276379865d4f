//! The device allocator's policy, on the `cpu` driver.

mod faults;
mod fences;
mod hooks;
mod oracle;
mod packing;
mod pools;
mod shadow;
mod shortage;

use std::sync::{Arc, Mutex};

use pinhold_core::device::{Client, ClientStream, DeviceAllocator, Heap, StreamList};
use pinhold_core::driver::StreamRef;
use pinhold_cpu::{CpuDriver, DeviceCall, Place, SimulatedStream};

/// Stands for torch's pool of streams.
#[derive(Default)]
struct StreamPool(Mutex<Vec<StreamRef>>);

impl Client for StreamPool {
    fn streams(&self, _: u32) -> StreamList {
        StreamList {
            streams: self.0.lock().unwrap().clone(),
            is_final: false,
        }
    }
}

/// Two devices, and a stream that is never destroyed.
struct Rig {
    gpu: CpuDriver,
    all: DeviceAllocator,
    stream: SimulatedStream,
    stream_pool: Arc<StreamPool>,
}

/// Queues work that uses the block, and that runs only when something waits for it.
fn touch(stream: &SimulatedStream, block: usize) {
    (stream.copy(Place::Host(block), Place::Host(block + 8), 8)).unwrap();
}

fn queue(stream: &SimulatedStream) -> ClientStream {
    ClientStream {
        stream: stream.as_ref(),
        lasting: true,
    }
}

impl Rig {
    fn new(bytes_each: usize) -> Self {
        let gpu = CpuDriver::default();
        gpu.set_devices(2, bytes_each);
        let stream_pool = Arc::<StreamPool>::default();
        Self {
            all: DeviceAllocator::new(Arc::new(gpu.clone())).serving(stream_pool.clone()),
            stream_pool,
            stream: gpu.stream(),
            gpu,
        }
    }

    /// A stream that the heap hears of only if it asks its client.
    fn pooled_stream(&self) -> SimulatedStream {
        let stream = self.gpu.stream();
        self.stream_pool.0.lock().unwrap().push(stream.as_ref());
        stream
    }

    /// A stream that the heap knows of, and may not touch.
    fn external_stream(&self) -> (SimulatedStream, ClientStream) {
        let stream = self.gpu.stream();
        let queue = ClientStream {
            stream: stream.as_ref(),
            lasting: false,
        };
        self.heap().include_stream(queue).unwrap();
        (stream, queue)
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

    /// How many pages have been mapped at a new address.
    fn moves(&self) -> usize {
        let calls = |call| self.gpu.device_calls(call);
        calls(DeviceCall::Map).saturating_sub(calls(DeviceCall::CreatePage))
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
