//! The `cpu` driver with a hook, by which a test acts in the middle of an allocator's call.

use std::sync::{Arc, Mutex};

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
    /// Made with no lock.
    Register,
    /// Made with the block table locked, or inside the thread's cache.
    QueryEvent,
    /// Made with the block table locked, by a request that waits.
    WillWaitFor,
    /// Made with the block table locked, once a capture has been found active.
    WatchGraph,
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

    fn register(&self, mapping: &Mapping) -> DriverResult<()> {
        self.before(Before::Register).register(mapping)
    }

    fn event_done(&self, event: &Event) -> DriverResult<bool> {
        self.before(Before::QueryEvent).event_done(event)
    }

    fn will_wait_for(&self, event: &Event) {
        self.before(Before::WillWaitFor).will_wait_for(event);
    }

    fn on_graph_gone(&self, stream: Stream, done: Box<dyn FnOnce() + Send>) -> DriverResult<()> {
        self.before(Before::WatchGraph).on_graph_gone(stream, done)
    }

    forward! {
        name() -> &'static str;
        unregister(mapping: &Mapping) -> DriverResult<()>;
        allocate_pinned(len: usize) -> DriverResult<usize>;
        free_pinned(address: usize) -> DriverResult<()>;
        capture(stream: Stream) -> DriverResult<Capture>;
        swap_capture_mode(mode: CaptureMode) -> CaptureMode;
        create_event(context: Context) -> DriverResult<Event>;
        destroy_event(event: Event) -> ();
    }
}

type Action = Box<dyn FnOnce() + Send>;

/// An allocator that can be made to call itself in the middle of one of its driver's calls.
pub struct Interrupted {
    /// The allocator.
    pub host: Arc<HostAllocator>,
    next: Arc<Mutex<Option<Action>>>,
}

impl Interrupted {
    /// On `gpu`, for one kind of call.
    pub fn before(call: Before, gpu: &CpuDriver) -> Self {
        let next = Arc::<Mutex<Option<Action>>>::default();
        let due = next.clone();
        let host = Arc::new(hooked(gpu, call, move || {
            let due = due.lock().unwrap().take();
            due.into_iter().for_each(|action| action());
        }));
        Self { host, next }
    }

    /// Runs `action` before the first such call that `body` makes.
    pub fn during<T>(
        &self,
        body: impl FnOnce() -> T,
        action: impl FnOnce(&HostAllocator) + Send + 'static,
    ) -> T {
        let host = self.host.clone();
        *self.next.lock().unwrap() = Some(Box::new(move || action(&host)));
        let result = body();
        assert!(self.next.lock().unwrap().is_none(), "no such call was made");
        result
    }
}
