//! A copier on a real GPU.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult::CUDA_SUCCESS};
use pinhold_core::driver::SharingDriver;
use pinhold_core::driver::{Stream, StreamRef};
use pinhold_cuda::{CudaDriver, EndingCapture};

use crate::{COPIER_BYTES, Copier, SLOT_BYTES, SLOTS};

/// Calls the driver, and expects success.
macro_rules! cuda {
    ($($call:tt)*) => {
        // SAFETY: each handle is the copier's own, and each pointer is to live memory.
        assert_eq!(unsafe { sys::$($call)* }, CUDA_SUCCESS, stringify!($($call)*))
    };
}

/// A CUDA stream and its device buffer. Neither is ever freed, since freeing synchronizes.
pub struct CudaCopier {
    context: usize,
    stream: usize,
    buffer: u64,
    /// A stalled stream waits for this word of pinned memory to become 1.
    gate: &'static AtomicU32,
}

/// An executable graph.
pub struct CudaGraph(sys::CUgraphExec);

impl Drop for CudaGraph {
    fn drop(&mut self) {
        cuda!(cuGraphExecDestroy(self.0));
    }
}

impl CudaCopier {
    fn new() -> Self {
        let (mut context, mut stream, mut buffer, mut gate) =
            (null_mut(), null_mut(), 0, null_mut());
        cuda!(cuDevicePrimaryCtxRetain(&mut context, 0));
        cuda!(cuCtxSetCurrent(context));
        cuda!(cuStreamCreate(
            &mut stream,
            sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32
        ));
        cuda!(cuMemAlloc_v2(
            &mut buffer,
            COPIER_BYTES + SLOTS * SLOT_BYTES
        ));
        cuda!(cuMemHostAlloc(&mut gate, 4, sys::CU_MEMHOSTALLOC_DEVICEMAP));
        // SAFETY: the word is aligned, and is never freed.
        let gate = unsafe { AtomicU32::from_ptr(gate.cast()) };
        Self {
            context: context as usize,
            stream: stream as usize,
            buffer,
            gate,
        }
    }

    fn enter(&self) -> sys::CUstream {
        cuda!(cuCtxSetCurrent(self.context as sys::CUcontext));
        self.stream as sys::CUstream
    }

    /// The slots come after the buffer.
    fn slot_address(&self, slot: usize) -> u64 {
        self.buffer + (COPIER_BYTES + slot * SLOT_BYTES) as u64
    }

    fn read(&self, from: u64, len: usize) -> Vec<u8> {
        self.gate.store(1, Ordering::SeqCst);
        let mut bytes = vec![0u8; len];
        cuda!(cuStreamSynchronize(self.enter()));
        cuda!(cuMemcpyDtoHAsync_v2(
            bytes.as_mut_ptr().cast(),
            from,
            len,
            self.enter()
        ));
        cuda!(cuStreamSynchronize(self.enter()));
        bytes
    }

    fn wait_for(&self, other: &Self) {
        let mut event = null_mut();
        cuda!(cuEventCreate(&mut event, 0));
        cuda!(cuEventRecord(event, other.enter()));
        cuda!(cuStreamWaitEvent(self.enter(), event, 0));
        cuda!(cuEventDestroy_v2(event));
    }
}

impl Copier for CudaCopier {
    type Graph = CudaGraph;

    fn open<const N: usize>() -> (Arc<dyn SharingDriver>, [Self; N]) {
        let driver = CudaDriver::open(true)
            .unwrap()
            .expect("these tests need a GPU");
        (Arc::new(driver), std::array::from_fn(|_| Self::new()))
    }

    fn on_per_thread_stream(mut self) -> Self {
        self.stream = Stream::PER_THREAD;
        self
    }

    fn stream(&self) -> StreamRef {
        // SAFETY: the stream is never destroyed.
        unsafe { StreamRef::new(self.stream, None) }
    }

    fn stall(&self) {
        self.gate.store(0, Ordering::SeqCst);
        cuda!(cuStreamWaitValue32_v2(
            self.enter(),
            self.gate.as_ptr() as u64,
            1,
            0
        ));
    }

    fn upload(&self, address: usize, len: usize) -> bool {
        // SAFETY: callers pass mapped memory, and the driver checks the device buffer's size.
        let result = unsafe {
            sys::cuMemcpyHtoDAsync_v2(self.buffer, address as *const c_void, len, self.enter())
        };
        result == CUDA_SUCCESS
    }

    fn copy(&self, to: usize, from: usize, len: usize) {
        cuda!(cuMemcpyAsync(to as u64, from as u64, len, self.enter()));
    }

    fn finish(&self, len: usize) -> Vec<u8> {
        self.read(self.buffer, len)
    }

    /// A GPU does that by itself, and to synchronize would hang.
    fn run_ahead(&self) {
        std::thread::sleep(Duration::from_millis(50));
    }

    fn upload_to(&self, slot: usize, address: usize, len: usize) {
        let (to, from) = (self.slot_address(slot), address as *const c_void);
        cuda!(cuMemcpyHtoDAsync_v2(to, from, len, self.enter()));
    }

    fn slot(&self, slot: usize, len: usize) -> Vec<u8> {
        self.read(self.slot_address(slot), len)
    }

    fn fork(&self, branch: &Self, body: impl FnOnce()) {
        branch.wait_for(self);
        body();
        self.wait_for(branch);
    }

    fn announce_end(&self) -> Option<EndingCapture> {
        EndingCapture::new(self.stream())
    }

    fn spoil(&self) {
        // SAFETY: the stream is the copier's own.
        let result = unsafe { sys::cuStreamSynchronize(self.enter()) };
        assert_ne!(result, CUDA_SUCCESS);
    }

    fn capture(&self, body: impl FnOnce()) -> Option<CudaGraph> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        cuda!(cuStreamBeginCapture_v2(
            self.enter(),
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
        ));
        body();
        // SAFETY: the stream is the copier's own, and the pointer is to a live local.
        if unsafe { sys::cuStreamEndCapture(self.enter(), &mut graph) } != CUDA_SUCCESS {
            return None;
        }
        // Another thread may still be capturing.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        cuda!(cuThreadExchangeStreamCaptureMode(&mut mode));
        cuda!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        cuda!(cuGraphDestroy(graph));
        cuda!(cuThreadExchangeStreamCaptureMode(&mut mode));
        Some(CudaGraph(executable))
    }

    fn replay(&self, graph: &CudaGraph) {
        cuda!(cuGraphLaunch(graph.0, self.enter()));
    }
}

impl Drop for CudaCopier {
    /// A test that fails with its stream stalled must not hang the next one.
    fn drop(&mut self) {
        self.gate.store(1, Ordering::SeqCst);
    }
}
