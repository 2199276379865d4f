//! A program's own driver is safe code, so the allocator cannot trust the addresses that it gives.

use std::ops::Range;
use std::sync::Arc;

use pinhold_core::driver::{
    Capture, CaptureMode, Context, DriverError, DriverResult, Event, SeenNodes, Stream, StreamRef,
};
use pinhold_core::{Driver, HostAllocator, PoolId};
use pinhold_cpu::CpuDriver;
use pinhold_os::{Mapping, Reservation};
use pinhold_suite::{Copier, CpuCopier, KIB, MIB, PooledGraph, forward};

/// Its pinned memory cannot be read, and it says that every capture copies from there.
struct Unreadable {
    gpu: CpuDriver,
    addresses: Reservation,
}

impl Driver for Unreadable {
    fn register(&self, _: &Mapping) -> DriverResult<()> {
        Err(DriverError::new("this driver only allocates"))
    }

    fn allocate_pinned(&self, _: usize) -> DriverResult<usize> {
        Ok(self.addresses.address())
    }

    fn captured_reads(&self, _: Stream, _: &mut SeenNodes) -> DriverResult<Vec<Range<usize>>> {
        let start = self.addresses.address();
        Ok(Vec::from_iter(Some(start..start + KIB)))
    }

    forward! {
        name() -> &'static str;
        unregister(mapping: &Mapping) -> DriverResult<()>;
        free_pinned(address: usize) -> DriverResult<()>;
        resolve(stream: StreamRef) -> DriverResult<Stream>;
        capture(stream: Stream) -> DriverResult<Capture>;
        on_graph_gone(stream: Stream, done: Box<dyn FnOnce() + Send>) -> DriverResult<()>;
        swap_capture_mode(mode: CaptureMode) -> CaptureMode;
        create_event(context: Context) -> DriverResult<Event>;
        record_event(event: &Event, stream: Stream) -> DriverResult<()>;
        event_done(event: &Event) -> DriverResult<bool>;
        destroy_event(event: Event) -> ();
    }
}

#[test]
fn the_hazard_check_skips_memory_that_cannot_be_read() {
    let (gpu, addresses) = (CpuDriver::default(), Reservation::new(64 * MIB).unwrap());
    let (copier, start) = (CpuCopier::on(&gpu), addresses.address());
    let host = HostAllocator::new(Arc::new(Unreadable { gpu, addresses }));
    host.check_hazards(|| None);
    let block = host.allocate(KIB).unwrap();
    assert!((start..start + 64 * MIB).contains(&(block.as_ptr() as usize)));
    let record = || block.record_stream(copier.stream()).unwrap();
    let graph = PooledGraph::capture(&host, &copier, PoolId(1, 0), record);
    assert_eq!(graph.unwrap().hazards, []);
}
