//! What other threads see while one is stuck recording an event, as on a stream whose queue is full.

use std::sync::{Arc, Mutex, mpsc};

use pinhold_core::driver::{Capture, CaptureMode, Context, DriverResult, Event, Stream, StreamRef};
use pinhold_core::{Covers, Driver, HostAllocator};
use pinhold_cpu::CpuDriver;
use pinhold_os::Mapping;
use pinhold_suite::{Copier, CpuCopier, MIB, all_are, filled};

/// Says when a thread starts to record an event, and keeps it there until the gate's sender is gone.
struct Gated {
    gpu: CpuDriver,
    entered: mpsc::Sender<()>,
    gate: Mutex<mpsc::Receiver<()>>,
}

impl Driver for Gated {
    fn record_event(&self, event: &Event, stream: Stream) -> DriverResult<()> {
        let _ = self.entered.send(());
        let _ = self.gate.lock().unwrap().recv();
        self.gpu.record_event(event, stream)
    }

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
        event_done(event: &Event) -> DriverResult<bool>;
        will_wait_for(event: &Event) -> ();
        destroy_event(event: Event) -> ();
    }
}

#[test]
fn at_the_limit_a_request_waits_for_a_hold_that_has_no_event_yet() {
    let gpu = CpuDriver::default();
    let copier = CpuCopier::on(&gpu);
    let ((entered, recording), (shut, gate)) = (mpsc::channel(), mpsc::channel());
    let host = HostAllocator::new(Arc::new(Gated {
        gpu,
        entered,
        gate: Mutex::new(gate),
    }));
    host.set_limit(Some(2 * MIB)).unwrap();

    let block = filled(host.allocate(2 * MIB).unwrap(), 1);
    let address = block.as_ptr() as usize;
    assert!(copier.upload(address, block.size()));
    host.record_stream(address, copier.stream(), Covers::UntilFreeOnLastingStream)
        .unwrap();
    std::thread::scope(|scope| {
        let mut shut = Some(shut);
        scope.spawn(move || drop(block));
        recording.recv().unwrap();
        // The interrupt is asked only during a wait, so only a request that waits opens the gate.
        let next = host.allocate_or_interrupt(2 * MIB, &mut || {
            shut = None;
            false
        });
        filled(next.unwrap(), 2);
    });
    assert!(all_are(&copier.finish(2 * MIB), 1));
}

#[test]
fn a_record_that_races_with_a_free_to_the_threads_cache_harms_nothing() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    let ((gpu, host), address) = (crate::open(None), AtomicUsize::new(0));
    let _keeps_the_segment = host.allocate(512 << 10).unwrap();
    std::thread::scope(|scope| {
        let freeing = scope.spawn(|| {
            for round in 0..200_000 {
                address.store(host.allocate(256).unwrap().as_ptr() as usize, Relaxed);
                if round % 20 == 0 {
                    host.trim().unwrap();
                }
            }
        });
        let (stream, covers) = (gpu.stream(), pinhold_core::Covers::Queued);
        while !freeing.is_finished() {
            (host.record_stream(address.load(Relaxed), stream.as_ref(), covers)).unwrap();
        }
    });
    host.check_invariants();
}
