//! The driver calls.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};
use pinhold_core::Driver;
use pinhold_core::driver::{
    Capture, CaptureMode, CaptureStatus, Context, DriverError, DriverResult, Event,
    LARGEST_REGISTRATION, RegisterError, SeenNodes, Stream, StreamRef,
};
use pinhold_os::sync::lock_anyway;
use pinhold_os::{Mapping, Placement, page_size, populate};

use crate::capture::{self, captured_graph};
use crate::context::{self, Gpu, Gpus, inside};
use crate::ending_capture::unless_ending;
use crate::handles::{Events, known_context};
use crate::library::{self, call, check};
use crate::stream::{context_of, with_stream};
use crate::symbols::raw_call;
use crate::{nodes, user_objects};

const EVERYWHERE: u32 = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;

/// The machine's NVIDIA GPUs.
pub struct CudaDriver {
    pub(crate) gpus: Gpus,
    huge_pages: bool,
    pub(crate) events: Events,
    /// The driver's own address for each aligned one that `allocate_pinned` returned.
    bases: Mutex<HashMap<usize, usize>>,
}

impl CudaDriver {
    /// Starts the driver, with no context. `None` where there is no NVIDIA driver or device.
    ///
    /// `huge_pages` says whether to back new memory with them where the kernel can.
    pub fn open(huge_pages: bool) -> DriverResult<Option<Self>> {
        let gpus = library::start()?.then(Gpus::list).transpose()?;
        Ok(gpus.map(|gpus| Self {
            gpus,
            huge_pages,
            events: Events::Checked,
            bases: Mutex::default(),
        }))
    }

    /// Spares each call on an event its lookup, which takes a lock.
    ///
    /// # Safety
    /// Each event that it is given must be from `create_event` of a driver like it, and must not
    /// have been destroyed. pinhold's allocators keep to that, so long as nothing else calls it.
    #[doc(hidden)]
    pub unsafe fn with_unchecked_events(self) -> Self {
        let events = Events::Unchecked;
        Self { events, ..self }
    }

    /// The memory is then known to every context, but unpinning it waits for `context` alone.
    pub(crate) fn register_near(
        &self,
        gpu: &Gpu,
        context: Context,
        mapping: &Mapping,
    ) -> DriverResult<()> {
        self.gpus.check_can_register()?;
        let placement = Placement {
            numa_node: gpu.device.numa_node,
            huge_pages: self.huge_pages,
            lock: gpu.device.uses_host_page_tables,
        };
        populate(mapping, placement)
            .map_err(|error| DriverError::os("faulting pages in", &error))?;
        let (start, len) = (mapping.address() as *mut c_void, mapping.size());
        // SAFETY: the range is a live mapping.
        inside(context, || unsafe {
            call!(cuMemHostRegister_v2(start, len, EVERYWHERE))
        })
    }

    fn on_current_gpu<T>(&self, f: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        inside(self.gpus.current()?.primary()?, f)
    }

    /// For a stream whose context the driver does not tell. torch's are of the primary one.
    #[cold]
    fn likely_context(&self, stream: StreamRef) -> DriverResult<Context> {
        let named = stream.device().map(|ordinal| self.gpus.get(ordinal));
        named.unwrap_or_else(|| self.gpus.current())?.primary()
    }
}

/// The driver says only that it is out of memory.
fn blame_size(mut error: DriverError, len: usize) -> DriverError {
    if error.out_of_memory && len > LARGEST_REGISTRATION {
        error.message += ". From driver 580, one buffer must be below 512 GiB: use several";
    }
    error
}

impl Driver for CudaDriver {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn register(&self, mapping: &Mapping) -> DriverResult<()> {
        let gpu = self.gpus.current()?;
        self.register_near(gpu, gpu.primary()?, mapping)
    }

    fn register_aside(&self, mapping: &Mapping) -> DriverResult<()> {
        let gpu = self.gpus.current()?;
        self.register_near(gpu, gpu.aside()?, mapping)
    }

    fn unregister(&self, mapping: &Mapping) -> DriverResult<()> {
        self.unregister_in_place(mapping.address())
    }

    fn register_in_place(&self, bytes: Range<usize>, read_only: bool) -> Result<(), RegisterError> {
        self.gpus.check_can_register()?;
        let flags = EVERYWHERE | (u32::from(read_only) * sys::CU_MEMHOSTREGISTER_READ_ONLY);
        let (start, mut kind) = (bytes.start as *mut c_void, 0u32);
        self.on_current_gpu(|| {
            // SAFETY: the driver checks the addresses.
            let result = unsafe { raw_call!(cuMemHostRegister_v2(start, bytes.len(), flags)) };
            // For memory from its own allocators, the driver says only that a value is invalid.
            let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
            let out = (&raw mut kind).cast();
            // SAFETY: this attribute is 32 bits, and the pointer is to a live local.
            let is_known = || unsafe { call!(cuPointerGetAttribute(out, attribute, start as u64)) };
            Ok(match check("cuMemHostRegister", result) {
                Err(_) if result == CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => {
                    Err(RegisterError::Pinned)
                }
                Err(_) if is_known().is_ok() => Err(RegisterError::Pinned),
                other => {
                    other.map_err(|error| RegisterError::Failed(blame_size(error, bytes.len())))
                }
            })
        })?
    }

    fn unregister_in_place(&self, address: usize) -> DriverResult<()> {
        // SAFETY: the driver checks the address. A portable registration is known to every context.
        self.on_current_gpu(|| unsafe { call!(cuMemHostUnregister(address as *mut c_void)) })
    }

    fn allocate_pinned(&self, len: usize) -> DriverResult<usize> {
        let mut base = ptr::null_mut();
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // The driver packs allocations into shared pages, so aligning takes one page more.
        let padded = len.saturating_add(page_size());
        // SAFETY: the pointer is to a live local.
        self.on_current_gpu(|| unsafe { call!(cuMemHostAlloc(&mut base, padded, flags)) })
            .map_err(|error| blame_size(error, len))?;
        let address = (base as usize).next_multiple_of(page_size());
        lock_anyway(&self.bases).insert(address, base as usize);
        Ok(address)
    }

    fn free_pinned(&self, address: usize) -> DriverResult<()> {
        let base = lock_anyway(&self.bases).remove(&address);
        let base = base.ok_or_else(|| DriverError::new("the address was not allocated here"))?;
        // SAFETY: the driver gave this address, and it is freed once.
        self.on_current_gpu(|| unsafe { call!(cuMemFreeHost(base as *mut c_void)) })
    }

    fn resolve(&self, stream: StreamRef) -> DriverResult<Stream> {
        let handle = stream.handle();
        let context = if handle > Stream::PER_THREAD {
            context_of(handle)?.map_or_else(|| self.likely_context(stream), Ok)?
        } else if let Some(ordinal) = stream.device() {
            let gpu = self.gpus.get(ordinal)?;
            gpu.secondary().map_or_else(|| gpu.primary(), Ok)?
        } else {
            let current = context::current()?.map(known_context);
            current.map_or_else(|| self.gpus.current()?.primary(), Ok)?
        };
        Ok(stream.in_context(context))
    }

    fn in_primary_context(&self, stream: Stream) -> Stream {
        if stream.handle() > Stream::PER_THREAD
            || self.gpus.with_primary(stream.context()).is_some()
        {
            return stream;
        }
        let primary = inside(stream.context(), || self.gpus.current()?.primary());
        primary.map_or(stream, |primary| stream.as_seen_from(primary))
    }

    fn in_current_context(&self, stream: Stream) -> Stream {
        let gpu = (stream.handle() <= Stream::PER_THREAD)
            .then(|| self.gpus.with_primary(stream.context()));
        let secondary = gpu.flatten().and_then(Gpu::secondary);
        secondary.map_or(stream, |context| stream.as_seen_from(context))
    }

    fn capture(&self, stream: Stream) -> DriverResult<Capture> {
        // This is the cheaper call, and nearly always the only one.
        match capture::status(stream)? {
            CaptureStatus::Active => unless_ending(Some(stream), || capture::status_and_id(stream))
                .unwrap_or(Ok(Capture::Blocked)),
            status => Ok(capture::with_id(status, 0)),
        }
    }

    fn capture_status(&self, stream: Stream) -> DriverResult<CaptureStatus> {
        capture::status(stream)
    }

    fn graph_handle(&self, stream: Stream) -> Option<u64> {
        let (_, graph) = capture::status_and_graph(stream).ok()?;
        graph.map(|graph| graph as u64)
    }

    fn unless_capture_is_ending(&self, stream: Option<Stream>, call: &mut dyn FnMut()) {
        unless_ending(stream, call);
    }

    fn on_graph_gone(&self, stream: Stream, done: Box<dyn FnOnce() + Send>) -> DriverResult<()> {
        let (graph, capture) = captured_graph(stream)?;
        // SAFETY: the graph lives until its capture ends, which the caller rules out.
        inside(stream.context(), || unsafe {
            user_objects::watch(graph, capture, done)
        })
    }

    fn captured_nodes(&self, stream: Stream) -> DriverResult<usize> {
        // SAFETY: the graph lives until its capture ends, which the caller rules out.
        unsafe { nodes::count(captured_graph(stream)?.0) }
    }

    fn captured_reads(
        &self,
        stream: Stream,
        seen: &mut SeenNodes,
    ) -> DriverResult<Vec<Range<usize>>> {
        let (graph, _) = captured_graph(stream)?;
        // SAFETY: as above.
        inside(stream.context(), || unsafe { nodes::reads(graph, seen) })
    }

    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        let mut mode = match mode.0 {
            0 => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            1 => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            _ => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        // SAFETY: the pointer is to a live local. The call fails only once the driver has shut down.
        let _ = unsafe { raw_call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        CaptureMode(mode as u32)
    }

    fn create_event(&self, context: Context) -> DriverResult<Event> {
        let mut event = ptr::null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is to a live local.
        inside(context, || unsafe {
            call!(cuEventCreate(&mut event, flags))
        })?;
        Ok(self.events.add(event))
    }

    fn record_event(&self, event: &Event, stream: Stream) -> DriverResult<()> {
        let (event, _live) = self.events.get(event)?;
        with_stream(stream, |handle| {
            // SAFETY: the event is live, and so is the stream by `StreamRef`'s contract.
            unsafe { call!(cuEventRecord(event, handle)) }
        })
    }

    fn event_done(&self, event: &Event) -> DriverResult<bool> {
        let (event, _live) = self.events.get(event)?;
        // SAFETY: the event is live.
        match unsafe { raw_call!(cuEventQuery(event)) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    fn wait_event(&self, stream: Stream, event: &Event) -> DriverResult<()> {
        let (event, _live) = self.events.get(event)?;
        // SAFETY: the event is live, and so is the stream by `StreamRef`'s contract.
        with_stream(stream, |handle| unsafe {
            call!(cuStreamWaitEvent(handle, event, 0))
        })
    }

    fn destroy_event(&self, event: Event) {
        self.events.destroy(event);
    }
}
