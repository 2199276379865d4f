//! What the policy needs from a GPU: pinning, events, capture state and graph lifetime.

use std::ops::Range;

use pinhold_os::Mapping;

use super::error::{DriverError, DriverResult, RegisterError};
use super::handles::{
    Capture, CaptureMode, CaptureStatus, Context, Event, SeenNodes, Stream, StreamRef,
};

/// From driver 580, a registration of 512 GiB fails: its table of pages is too large for the kernel.
pub const LARGEST_REGISTRATION: usize = 511 << 30;

/// A GPU, or a stand-in for one.
///
/// Handles passed in must have come from the same driver. Only the calls that unpin
/// may wait for GPU work. Calls that reach into a capture's graph come only from threads that are
/// in that capture, so it cannot end meanwhile.
pub trait Driver: Send + Sync {
    /// `"cuda"` or `"cpu"`.
    fn name(&self) -> &'static str;

    /// Pins `mapping` for every GPU, near the current one. Its pages may already be pinned at
    /// another address. A copy must lie within one registration.
    fn register(&self, mapping: &Mapping) -> DriverResult<()>;
    /// The most bytes that one registration is sure to take, a multiple of 2 MiB.
    fn largest_registration(&self) -> usize {
        LARGEST_REGISTRATION
    }
    /// Undoes [`register`](Self::register).
    fn unregister(&self, mapping: &Mapping) -> DriverResult<()>;
    /// [`register`](Self::register), such that neither it nor its undoing waits for GPU work or
    /// holds up a launch. That may cost the driver some memory, once.
    fn register_aside(&self, mapping: &Mapping) -> DriverResult<()> {
        self.register(mapping)
    }
    /// Pins exactly `bytes`, which someone else has mapped. They may share a page with other pinned
    /// bytes. `read_only` is for a shared mapping alone: on a private one CUDA never returns.
    ///
    /// A driver implements this, and callers use [`register_range`](Self::register_range), whose
    /// condition holds here too. This one is stable API and so cannot be `unsafe`, though a
    /// simulated copy into bytes that are borrowed or freed is undefined.
    #[deprecated = "call the unsafe register_range, whose condition this has too"]
    fn register_in_place(
        &self,
        _bytes: Range<usize>,
        _read_only: bool,
    ) -> Result<(), RegisterError> {
        Err(DriverError::new("the driver cannot pin memory in place").into())
    }
    /// [`register_in_place`](Self::register_in_place).
    ///
    /// # Safety
    /// Until they are unregistered, the bytes stay mapped, and none is borrowed while GPU work uses it.
    #[allow(unsafe_code, deprecated)]
    unsafe fn register_range(
        &self,
        bytes: Range<usize>,
        read_only: bool,
    ) -> Result<(), RegisterError> {
        self.register_in_place(bytes, read_only)
    }
    /// Undoes [`register_in_place`](Self::register_in_place), after all queued GPU work. So a copy
    /// that began while the bytes were pinned is safe, even if nobody recorded it.
    fn unregister_in_place(&self, _address: usize) -> DriverResult<()> {
        Err(DriverError::new("the driver cannot pin memory in place"))
    }
    /// Pinned memory from the driver's own allocator, page aligned.
    fn allocate_pinned(&self, len: usize) -> DriverResult<usize>;
    /// Undoes [`allocate_pinned`](Self::allocate_pinned).
    fn free_pinned(&self, address: usize) -> DriverResult<()>;

    /// Finds the stream's context. That of a default handle is the calling thread's, if the thread
    /// has one on the stream's device.
    fn resolve(&self, stream: StreamRef) -> DriverResult<Stream>;
    /// For a default stream that has just been resolved, that of its device's primary context.
    /// Other contexts, such as green ones, can be destroyed, so this is the stream to remember.
    fn in_primary_context(&self, stream: Stream) -> Stream {
        stream
    }
    /// For a default stream of a primary context, what its handle means to the calling thread now.
    fn in_current_context(&self, stream: Stream) -> Stream {
        stream
    }
    /// The capture state of a stream that the caller uses. CUDA crashes if another thread is ending
    /// the capture unannounced, since it reads the id from the graph.
    fn capture(&self, stream: Stream) -> DriverResult<Capture>;
    /// That of any stream, at any time.
    #[doc(hidden)]
    fn capture_status(&self, stream: Stream) -> DriverResult<CaptureStatus> {
        Ok(match self.capture(stream)? {
            Capture::None => CaptureStatus::None,
            Capture::Active(_) => CaptureStatus::Active,
            Capture::Broken => CaptureStatus::Broken,
            Capture::Blocked => CaptureStatus::Blocked,
        })
    }
    /// Tells the active captures apart, for any stream at any time. A later capture may get the same
    /// handle, and a stream has none for a moment as it joins or leaves one.
    #[doc(hidden)]
    fn graph_handle(&self, stream: Stream) -> Option<u64> {
        self.capture(stream).ok()?.id()
    }
    /// Whether any two streams are in one active capture, at any time.
    #[doc(hidden)]
    fn share_a_capture(&self, one: Stream, other: Stream) -> bool {
        (self.graph_handle(one)).is_some_and(|graph| self.graph_handle(other) == Some(graph))
    }
    /// Runs `call`, unless another thread has announced the end of the stream's capture, or with `None`
    /// that of any. An end that is announced meanwhile waits for it.
    #[doc(hidden)]
    fn unless_capture_is_ending(&self, _stream: Option<Stream>, call: &mut dyn FnMut()) {
        call();
    }
    /// Calls `done`, on any thread, once the graph that `stream` is capturing and all its
    /// executables are gone and idle. `done` must not call the driver or block. After an error
    /// it is never called.
    fn on_graph_gone(&self, stream: Stream, done: Box<dyn FnOnce() + Send>) -> DriverResult<()>;
    /// How many nodes the graph that `stream` is capturing has.
    fn captured_nodes(&self, _stream: Stream) -> DriverResult<usize> {
        Err(DriverError::new("the driver cannot look into a graph"))
    }
    /// The addresses that the copies of that graph read, for the nodes that it adds to `seen`.
    /// Some may be of device memory.
    fn captured_reads(
        &self,
        _stream: Stream,
        _seen: &mut SeenNodes,
    ) -> DriverResult<Vec<Range<usize>>> {
        Err(DriverError::new("the driver cannot look into a graph"))
    }
    /// Sets the calling thread's capture mode, and returns the previous one.
    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode;

    /// Whether creating or recording an event can block. CUDA's calls do, for as long as another
    /// thread is unpinning or is launching into a full queue. Querying an event never does.
    fn can_block(&self) -> bool {
        true
    }
    /// An event for the streams of `context`.
    fn create_event(&self, context: Context) -> DriverResult<Event>;
    /// Makes `event` stand for the work queued on `stream` so far. CUDA crashes if another thread is
    /// ending or invalidating the stream's capture.
    fn record_event(&self, event: &Event, stream: Stream) -> DriverResult<()>;
    /// Whether that work is done. Querying an event recorded in a capture breaks the capture.
    fn event_done(&self, event: &Event) -> DriverResult<bool>;
    /// Says that the host now waits for `event`. A GPU gets there by itself; a simulated one runs
    /// only when told to.
    fn will_wait_for(&self, _event: &Event) {}
    /// Makes later work on `stream` wait for that of `event`, or joins it in their capture.
    fn wait_event(&self, _stream: Stream, _event: &Event) -> DriverResult<()> {
        Err(DriverError::new("the driver cannot order streams"))
    }
    /// Frees the event, done or not. CUDA crashes if another thread is ending the capture that it is in.
    fn destroy_event(&self, event: Event);
}

/// Keeps the calling thread in relaxed capture mode, so that its calls cannot break a capture.
#[must_use]
pub struct Relaxed<'a> {
    driver: &'a dyn Driver,
    previous: CaptureMode,
}

impl<'a> Relaxed<'a> {
    /// Relaxes the thread until the value is dropped.
    pub fn enter(driver: &'a dyn Driver) -> Self {
        Self {
            driver,
            previous: driver.swap_capture_mode(CaptureMode::RELAXED),
        }
    }
}

impl Drop for Relaxed<'_> {
    fn drop(&mut self) {
        self.driver.swap_capture_mode(self.previous);
    }
}
