//! A lane on the simulated GPU.

use std::sync::Arc;

use pinhold_core::Driver;
use pinhold_core::driver::StreamRef;
use pinhold_cpu::{CpuDriver, DeviceBuffer, Graph, Place, SimulatedStream};

use crate::{LANE_BYTES, Lane};

/// A simulated stream and its device buffer.
pub struct CpuLane {
    stream: SimulatedStream,
    buffer: DeviceBuffer,
}

impl CpuLane {
    /// A lane on `gpu`.
    pub fn on(gpu: &CpuDriver) -> Self {
        Self {
            stream: gpu.stream(),
            buffer: DeviceBuffer::new(vec![0; LANE_BYTES]),
        }
    }
}

impl Lane for CpuLane {
    type Graph = Graph;

    fn open<const N: usize>() -> (Arc<dyn Driver>, [Self; N]) {
        let gpu = CpuDriver::default();
        (
            Arc::new(gpu.clone()),
            std::array::from_fn(|_| Self::on(&gpu)),
        )
    }

    fn stream(&self) -> StreamRef {
        self.stream.as_ref()
    }

    /// A simulated stream is always stalled.
    fn stall(&self) {}

    fn upload(&self, address: usize, len: usize) -> bool {
        self.stream
            .copy(
                Place::Device(self.buffer.clone()),
                Place::Host(address),
                len,
            )
            .is_ok()
    }

    fn finish(&self, len: usize) -> Vec<u8> {
        self.stream.synchronize().unwrap();
        self.buffer.bytes()[..len].to_vec()
    }

    fn capture(&self, body: impl FnOnce()) -> Option<Graph> {
        let graph = self.stream.begin_capture().unwrap();
        body();
        graph.end_capture().ok().map(|()| graph)
    }

    fn replay(&self, graph: &Graph) {
        graph.replay().unwrap();
    }
}
