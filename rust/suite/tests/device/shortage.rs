//! Full devices, limits and failing drivers.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pinhold_core::{Error, PoolId};
use pinhold_cpu::{DeviceCall, SimulatedStream};
use pinhold_suite::{CpuCopier, MIB, PooledGraph};

use crate::{Rig, queue, touch};

/// A freed block, and the stream whose queued work still holds it.
fn held_by_another_stream(rig: &Rig, size: usize) -> (usize, SimulatedStream) {
    let (block, other) = (rig.take(size), rig.gpu.stream());
    touch(&other, block);
    rig.heap().record_stream(block, queue(&other)).unwrap();
    rig.free([block]);
    (block, other)
}

#[test]
fn a_full_device_is_an_error_with_its_figures() {
    let rig = Rig::new(1000 * MIB);
    let kept = rig.take(700 * MIB);
    for size in [302 * MIB, usize::MAX] {
        let error = rig.try_take(size).unwrap_err();
        assert!(matches!(error, Error::DeviceOutOfMemory(_)));
        assert!(
            error
                .to_string()
                .contains("GPU 0 has 300.00 MiB of 1000.00 MiB free")
        );
        assert_eq!(rig.reserved(), 700 * MIB);
    }
    rig.free([kept, rig.take(300 * MIB)]);
    assert_eq!(rig.heap().stats().ooms, 2);
    rig.ends_empty();
}

#[test]
fn scattered_idle_pages_serve_a_request_with_no_wait() {
    let rig = Rig::new(100 * MIB);
    let blocks = [10 * MIB; 10].map(|size| rig.take(size));
    rig.free(blocks.into_iter().step_by(2));
    rig.take(50 * MIB);
    assert_eq!(rig.gpu.device_calls(DeviceCall::DeviceSync), 0);
}

#[test]
fn a_short_request_waits_for_what_other_streams_hold() {
    let rig = Rig::new(100 * MIB);
    let (_, other) = held_by_another_stream(&rig, 60 * MIB);
    rig.free([rig.take(76 * MIB)]);
    other.synchronize().unwrap();
    assert_eq!(rig.heap().stats().retries, 1);
    rig.ends_empty();
}

#[test]
fn what_a_short_request_frees_is_kept_for_it() {
    let (rig, stop) = (Rig::new(100 * MIB), AtomicBool::new(false));
    let (own, reader) = (rig.pooled_stream(), rig.pooled_stream());
    let load = || {
        let mut failures = 0;
        while !stop.load(SeqCst) {
            let Ok(block) = rig.heap().allocate(20 * MIB, queue(&own)) else {
                failures += 1;
                continue;
            };
            touch(&reader, block);
            rig.heap().record_stream(block, queue(&reader)).unwrap();
            rig.free([block]);
        }
        failures
    };
    std::thread::scope(|scope| {
        let loader = scope.spawn(load);
        let requests = (0..300).map(|_| rig.try_take(70 * MIB).map(|block| rig.free([block])));
        let failures = requests.filter(Result::is_err).count();
        stop.store(true, SeqCst);
        assert_eq!((failures, loader.join().unwrap()), (0, 0));
    });
    rig.ends_empty();
}

#[test]
fn a_cached_block_is_not_served_while_a_short_request_waits() {
    let rig = Rig::new(100 * MIB);
    // Its idle pages can reach another stream only through the driver.
    let (_stream, external) = rig.external_stream();
    let take_cached = || rig.heap().allocate(20 * MIB, external);
    let cached = take_cached().unwrap();
    let (_, _other) = held_by_another_stream(&rig, 60 * MIB);
    rig.free([cached]);
    std::thread::scope(|scope| {
        let (short, late) = rig.gpu.while_blocked(|| {
            let short = scope.spawn(|| rig.try_take(90 * MIB));
            while rig.gpu.device_calls(DeviceCall::DeviceSync) == 0 {
                std::thread::yield_now();
            }
            let late = scope.spawn(take_cached);
            std::thread::sleep(Duration::from_millis(50));
            (short, late)
        });
        let [short, late] = [short, late].map(|request| request.join().unwrap());
        assert!(matches!(late, Err(Error::DeviceOutOfMemory(_))));
        rig.free([short.unwrap()]);
    });
    rig.ends_empty();
}

#[test]
fn during_another_threads_capture_a_short_request_waits_for_events() {
    let rig = Rig::new(100 * MIB);
    let (block, _other) = held_by_another_stream(&rig, 60 * MIB);
    let take = || std::thread::scope(|scope| scope.spawn(|| rig.take(60 * MIB)).join().unwrap());
    let copier = CpuCopier::on(&rig.gpu);
    let graph = PooledGraph::capture(rig.heap(), &copier, PoolId(1, 0), || {
        assert_eq!(take(), block)
    });
    assert!(graph.is_some());
}

#[test]
fn devices_are_apart_until_one_is_granted_the_other() {
    let rig = Rig::new(100 * MIB);
    let second = rig.all.device(1).unwrap();
    second.set_fraction(0.5).unwrap();
    let take = |size| second.allocate(size, queue(&rig.stream));
    let (here, there) = (rig.take(90 * MIB), take(40 * MIB).unwrap());
    assert!(
        take(20 * MIB)
            .unwrap_err()
            .to_string()
            .contains("may have 50.00 MiB")
    );
    assert_eq!(
        [rig.heap(), second].map(|h| h.headroom().unwrap()),
        [10 * MIB; 2]
    );

    assert!(rig.gpu.can_access(1, there) && !rig.gpu.can_access(0, there));
    second.grant_peer(0).unwrap();
    let later = take(MIB).unwrap();
    assert!(rig.gpu.can_access(0, there) && rig.gpu.can_access(0, later));
    assert!(!rig.gpu.can_access(1, here));
    rig.free([here, there, later]);
    rig.ends_empty();
}

#[test]
fn a_block_outlives_its_allocator() {
    let rig = Rig::new(1 << 30);
    let kept = rig.take(4 * MIB);
    rig.free([rig.take(8 * MIB)]);
    let Rig { gpu, all, .. } = rig;
    drop(all);
    assert!(gpu.can_access(0, kept) && !gpu.can_access(0, kept + 4 * MIB));
}
