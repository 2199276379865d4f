//! The `cpu` driver with a hook, by which a test acts in the middle of an allocator's call.

use std::sync::Arc;

use pinhold_core::driver::{Capture, CaptureMode, Context, DriverResult, Event, Stream, StreamRef};
use pinhold_core::{Driver, HostAllocator};
use pinhold_cpu::CpuDriver;
use pinhold_os::Mapping;

/// Methods of a driver that pass the call on to its `gpu`.
#[macro_export]
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($argument: $type),*) -> $result { self.gpu.$name($($argument),*) })*
    };
}

/// The driver call before which a hook runs.
#[derive(PartialEq)]
pub enum Before {
    /// Made with the block table locked, once a record has found its block.
    Resolve,
    /// Made with no lock.
    RecordEvent,
    /// Made with the block table locked, by a request that waits.
    WillWaitFor,
}

/// An allocator on `gpu`, whose driver runs `hook` before each such call.
pub fn hooked(
    gpu: &CpuDriver,
    call: Before,
    hook: impl Fn() + Send + Sync + 'static,
) -> HostAllocator {
    let (gpu, hook) = (gpu.clone(), Box::new(hook));
    HostAllocator::new(Arc::new(Hooked { gpu, call, hook }))
}

struct Hooked {
    gpu: CpuDriver,
    call: Before,
    hook: Box<dyn Fn() + Send + Sync>,
}

impl Hooked {
    fn before(&self, call: Before) -> &CpuDriver {
        if self.call == call {
            (self.hook)();
        }
        &self.gpu
    }
}

impl Driver for Hooked {
    fn resolve(&self, stream: StreamRef) -> DriverResult<Stream> {
        self.before(Before::Resolve).resolve(stream)
    }

    fn record_event(&self, event: &Event, stream: Stream) -> DriverResult<()> {
        self.before(Before::RecordEvent).record_event(event, stream)
    }

    fn will_wait_for(&self, event: &Event) {
        self.before(Before::WillWaitFor).will_wait_for(event);
    }

    forward! {
        name() -> &'static str;
        register(mapping: &Mapping) -> DriverResult<()>;
        unregister(mapping: &Mapping) -> DriverResult<()>;
        allocate_pinned(len: usize) -> DriverResult<usize>;
        free_pinned(address: usize) -> DriverResult<()>;
        capture(stream: Stream) -> DriverResult<Capture>;
        on_graph_gone(stream: Stream, done: Box<dyn FnOnce() + Send>) -> DriverResult<()>;
        swap_capture_mode(mode: CaptureMode) -> CaptureMode;
        create_event(context: Context) -> DriverResult<Event>;
        event_done(event: &Event) -> DriverResult<bool>;
        destroy_event(event: Event) -> ();
    }
}
