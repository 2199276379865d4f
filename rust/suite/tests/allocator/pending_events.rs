//! Holds that other threads meet half made.

use std::sync::{Arc, Mutex, mpsc};

use pinhold_core::Covers;
use pinhold_cpu::CpuDriver;
use pinhold_suite::{Before, Copier, CpuCopier, Interrupted, KIB, MIB, all_are, filled, hooked};

#[test]
fn at_the_limit_a_request_waits_for_a_hold_that_has_no_event_yet() {
    let gpu = CpuDriver::default();
    let copier = CpuCopier::on(&gpu);
    let ((entered, recording), (shut, gate)) = (mpsc::channel(), mpsc::channel::<()>());
    let gate = Mutex::new(gate);
    // The thread is stuck, as on a stream whose queue is full, until the gate's sender is gone.
    let host = hooked(&gpu, Before::RecordEvent, move || {
        let _ = entered.send(());
        let _ = gate.lock().unwrap().recv();
    });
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
fn a_block_that_is_freed_in_the_middle_of_a_record_comes_back_once() {
    let (gpu, owner) = (CpuDriver::default(), Arc::new(Mutex::new(None)));
    let (copier, its_owner) = (CpuCopier::on(&gpu), owner.clone());
    let host = hooked(&gpu, Before::Resolve, move || {
        *its_owner.lock().unwrap() = None
    });
    // This starts the thread's cache, so that the hook's free takes no lock.
    drop(host.allocate(KIB));
    let block = filled(host.allocate(KIB).unwrap(), 1);
    let address = block.as_ptr() as usize;
    assert!(copier.upload(address, KIB));
    *owner.lock().unwrap() = Some(block);

    let record = || host.record_stream(address, copier.stream(), Covers::Queued);
    assert!(record().unwrap());
    host.trim().unwrap();
    assert_eq!(host.stats().stream_held_bytes, KIB);
    assert!(all_are(&copier.finish(KIB), 1));
    assert!(!record().unwrap());
    assert_eq!(host.stats().active_bytes.current, 0);
    host.check_invariants();
}

#[test]
fn a_record_that_races_with_a_free_to_the_threads_cache_leaves_the_table_whole() {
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
        let (stream, covers) = (gpu.stream(), Covers::Queued);
        while !freeing.is_finished() {
            (host.record_stream(address.load(Relaxed), stream.as_ref(), covers)).unwrap();
        }
    });
    host.check_invariants();
}

#[test]
fn a_capture_that_is_invalidated_in_the_middle_of_a_record_holds_nothing() {
    let gpu = CpuDriver::default();
    let copier = Arc::new(CpuCopier::on(&gpu));
    let spoiler = copier.clone();
    let host = hooked(&gpu, Before::WatchGraph, move || spoiler.spoil());
    let block = host.allocate(KIB).unwrap();
    assert!(copier.capture(|| copier.send(&block)).is_none());
    drop(block);
    host.trim().unwrap();
    assert_eq!(host.stats().active_bytes.current, 0);
}

#[test]
fn an_event_that_lands_in_a_capture_is_neither_queried_nor_destroyed() {
    let gpu = CpuDriver::default();
    let (rig, stream) = (Interrupted::before(Before::RecordEvent, &gpu), gpu.stream());
    let (block, stream) = (rig.host.allocate(KIB).unwrap(), Arc::new(stream));
    let ((send, graph), capturing) = (mpsc::channel(), stream.clone());
    rig.during(
        || block.record_stream(stream.as_ref().as_ref()).unwrap(),
        move |_| send.send(capturing.begin_capture().unwrap()).unwrap(),
    );
    drop(block);
    rig.host.trim().unwrap();
    assert_eq!(rig.host.stats().stream_held_bytes, KIB);
    graph.recv().unwrap().end_capture().unwrap();
    rig.host.trim().unwrap();
    assert_eq!(gpu.live_objects(), (0, 1));
}
