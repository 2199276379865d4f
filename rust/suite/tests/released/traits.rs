//! A program's own `Driver` and `Filter`, which have no method that came after the release.

#![allow(deprecated, reason = "it was released")]

use std::ops::Range;
use std::sync::Arc;

use pinhold_core::driver::*;
use pinhold_core::{Detail, Filter, HostAllocator, PoolId};
use pinhold_cpu::{CpuDriver, DeviceBuffer, Place};
use pinhold_os::Mapping;

/// With the methods that a driver had to have.
struct Least(CpuDriver);
/// With those that had a default too.
struct Whole(CpuDriver);

macro_rules! forward {
    ($($method:ident($($name:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $method(&self, $($name: $type),*) $(-> $result)? {
            Driver::$method(&self.0, $($name),*)
        })*
    };
}

macro_rules! forward_required {
    () => {
        forward! {
            name() -> &'static str;
            register(mapping: &Mapping) -> DriverResult<()>;
            unregister(mapping: &Mapping) -> DriverResult<()>;
            allocate_pinned(len: usize) -> DriverResult<usize>;
            free_pinned(address: usize) -> DriverResult<()>;
            resolve(stream: StreamRef) -> DriverResult<Stream>;
            capture(stream: Stream) -> DriverResult<Capture>;
            on_graph_gone(stream: Stream, done: Box<dyn FnOnce() + Send>) -> DriverResult<()>;
            swap_capture_mode(mode: CaptureMode) -> CaptureMode;
            create_event(context: Context) -> DriverResult<Event>;
            record_event(event: &Event, stream: Stream) -> DriverResult<()>;
            event_done(event: &Event) -> DriverResult<bool>;
            destroy_event(event: Event);
        }
    };
}

impl Driver for Least {
    forward_required!();
}

impl Driver for Whole {
    forward_required!();
    forward! {
        register_aside(mapping: &Mapping) -> DriverResult<()>;
        register_in_place(bytes: Range<usize>, read_only: bool) -> Result<(), Refusal>;
        unregister_in_place(address: usize) -> DriverResult<()>;
        captured_nodes(stream: Stream) -> DriverResult<usize>;
        captured_reads(stream: Stream, seen: &mut SeenNodes) -> DriverResult<Vec<Range<usize>>>;
        will_wait_for(event: &Event);
        wait_event(stream: Stream, event: &Event) -> DriverResult<()>;
    }
}

fn a_queued_copy_reads_what_was_written(driver: impl Driver + 'static, gpu: &CpuDriver) {
    let host = HostAllocator::new(Arc::new(driver));
    let (stream, out) = (gpu.stream(), DeviceBuffer::new(vec![0; 4]));
    let filled = |bytes: &[u8; 4]| {
        let block = host.allocate(4).unwrap();
        // SAFETY: the allocation has 4 bytes, which nothing holds but this owner.
        unsafe { block.as_ptr().copy_from(bytes.as_ptr(), 4) };
        block
    };

    let block = filled(b"data");
    let source = Place::Host(block.as_ptr() as usize);
    stream.copy(Place::Device(out.clone()), source, 4).unwrap();
    block.record_stream(stream.as_ref()).unwrap();
    drop(block);
    drop(filled(b"next"));
    stream.synchronize().unwrap();

    assert_eq!(*out.bytes(), b"data");
    host.trim().unwrap();
    assert_eq!(host.stats().reserved_bytes.current, 0);
}

#[test]
fn a_driver_needs_only_the_released_methods() {
    let gpu = CpuDriver::default();
    a_queued_copy_reads_what_was_written(Least(gpu.clone()), &gpu);
    a_queued_copy_reads_what_was_written(Whole(gpu.clone()), &gpu);
}

struct Everything;

impl Filter for Everything {
    fn announces_capture(&self) -> bool {
        false
    }

    fn current_stream(&self) -> Option<StreamRef> {
        None
    }

    fn accepts(&self) -> bool {
        true
    }
}

#[test]
fn a_filter_needs_only_the_released_methods() {
    let (host, id) = (
        HostAllocator::new(Arc::new(CpuDriver::default())),
        PoolId(0, 7),
    );
    host.begin_pool(id, Box::new(Everything)).unwrap();
    let block = host.allocate(100).unwrap();
    assert!(host.end_pool(id));

    let pools = host.pools(Detail::Blocks);
    let pool = pools.iter().find(|pool| pool.id == id).unwrap();
    let addresses: Vec<_> = pool.blocks.iter().map(|block| block.address).collect();
    assert_eq!(addresses, [block.as_ptr() as usize]);
}
