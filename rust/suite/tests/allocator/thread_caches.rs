//! What a thread does with no lock: reusing its last large block, and recording blocks that it knows.

use std::sync::mpsc::channel;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use pinhold_core::{Allocation, Covers, HostAllocator};
use pinhold_cpu::{Call, CpuDriver, DeviceBuffer, Place, SimulatedStream};
use pinhold_suite::{Before, Interrupted, KIB, MIB, all_are, filled};

use crate::{open, reserved};

pub const LARGE: usize = 4 * MIB;
pub const SIZES: [usize; 2] = [4 * KIB, LARGE];
const STAMP: usize = 64;

/// Queues a copy of the block's first bytes, as torch does.
pub fn send(host: &HostAllocator, block: &Allocation, stream: &SimulatedStream) -> DeviceBuffer {
    let (address, out) = (block.as_ptr() as usize, DeviceBuffer::new(vec![0; STAMP]));
    (stream.copy(Place::Device(out.clone()), Place::Host(address), STAMP)).unwrap();
    let covers = Covers::UntilFreeOnLastingStream;
    assert!(
        host.record_stream(address, stream.as_ref(), covers)
            .unwrap()
    );
    out
}

/// A block that this thread has recorded before and reused, with 1 in every byte.
fn familiar(host: &HostAllocator, size: usize, stream: &SimulatedStream) -> Allocation {
    for _ in 0..4 {
        send(host, &host.allocate(size).unwrap(), stream);
        stream.synchronize().unwrap();
        if size == LARGE {
            continue;
        }
        (0..64).for_each(|_| _ = send(host, &host.allocate(size).unwrap(), stream));
        stream.synchronize().unwrap();
    }
    filled(host.allocate(size).unwrap(), 1)
}

pub fn overwrite_what_is_free(host: &HostAllocator, size: usize) {
    let count = if size == LARGE { 3 } else { 300 };
    drop(Vec::from_iter(
        (0..count).map(|_| filled(host.allocate(size).unwrap(), 2)),
    ));
}

/// Checks that a freed block is held until its copy has put 1 in all of `out`, and that nothing is left after.
pub fn check_held_then_released(
    gpu: &CpuDriver,
    host: &HostAllocator,
    size: usize,
    stream: &SimulatedStream,
    out: &DeviceBuffer,
) {
    overwrite_what_is_free(host, size);
    stream.synchronize().unwrap();
    assert!(all_are(&out.bytes(), 1));
    host.trim().unwrap();
    assert_eq!(gpu.live_objects(), (0, 0));
}

#[test]
fn a_loop_whose_copies_finish_reuses_one_block_and_one_event() {
    let (gpu, host) = open(None);
    let stream = gpu.stream();
    for value in 0..50 {
        let out = send(
            &host,
            &filled(host.allocate(LARGE).unwrap(), value),
            &stream,
        );
        stream.synchronize().unwrap();
        assert!(all_are(&out.bytes(), value));
    }
    let stats = host.stats();
    assert_eq!(
        (stats.active_bytes.current, stats.active_bytes.peak),
        (0, LARGE as i64)
    );
    assert_eq!((stats.active_blocks.added, stats.requested_bytes), (50, 0));
    assert_eq!((reserved(&host), gpu.calls(Call::CreateEvent)), (LARGE, 1));
    host.trim().unwrap();
    assert_eq!(gpu.live_objects(), (0, 0));
}

#[test]
fn a_block_that_was_recorded_before_waits_for_each_of_its_streams() {
    for (size, finished) in SIZES
        .into_iter()
        .flat_map(|s| [None, Some(0), Some(1)].map(|f| (s, f)))
    {
        let (gpu, host) = open(None);
        let streams = [gpu.stream(), gpu.stream()];
        let block = familiar(&host, size, &streams[0]);
        let used = &streams[..1 + usize::from(finished.is_some())];
        let outs = Vec::from_iter(used.iter().map(|stream| send(&host, &block, stream)));
        drop(block);
        (finished.iter()).for_each(|&index: &usize| streams[index].synchronize().unwrap());
        overwrite_what_is_free(&host, size);
        streams.iter().for_each(|it| it.synchronize().unwrap());
        assert!(outs.iter().all(|out| all_are(&out.bytes(), 1)));
    }
}

#[test]
fn a_block_that_was_recorded_before_is_held_by_a_graph() {
    for size in SIZES {
        let (gpu, host) = open(None);
        let stream = gpu.stream();
        let block = familiar(&host, size, &stream);
        let graph = stream.begin_capture().unwrap();
        let out = send(&host, &block, &stream);
        graph.end_capture().unwrap();
        drop(block);
        overwrite_what_is_free(&host, size);
        host.trim().unwrap();
        graph.replay().unwrap();
        assert!(all_are(&out.bytes(), 1));
    }
}

#[test]
fn an_address_that_was_recorded_before_means_the_block_that_has_it_now() {
    let (gpu, host) = open(None);
    let (stream, covers) = (gpu.stream(), Covers::UntilFreeOnLastingStream);
    let address = familiar(&host, LARGE, &stream).as_ptr() as usize;
    assert!(
        !host
            .record_stream(address, stream.as_ref(), covers)
            .unwrap()
    );
    let other = filled(host.allocate(LARGE - MIB).unwrap(), 1);
    assert_eq!(other.as_ptr() as usize, address);
    let out = send(&host, &other, &stream);
    drop(other);
    overwrite_what_is_free(&host, LARGE);
    stream.synchronize().unwrap();
    assert!(all_are(&out.bytes(), 1));
}

#[test]
fn a_large_block_stays_held_if_its_event_fails() {
    for call in [Call::RecordEvent, Call::QueryEvent] {
        let (gpu, host) = open(None);
        let stream = gpu.stream();
        let block = familiar(&host, LARGE, &stream);
        let out = send(&host, &block, &stream);
        gpu.fail(call, 0, 2);
        drop(block);
        check_held_then_released(&gpu, &host, LARGE, &stream, &out);
    }
}

#[test]
fn a_kept_block_shows_as_held_until_its_copy_is_done() {
    let (gpu, host) = open(None);
    let stream = gpu.stream();
    send(&host, &familiar(&host, LARGE, &stream), &stream);
    assert_eq!(host.stats().stream_held_bytes, LARGE);
    stream.synchronize().unwrap();
    assert_eq!(host.stats().active_bytes.current, 0);
}

#[test]
fn another_thread_gets_a_kept_block_before_more_is_pinned() {
    for (limit, is_copied) in [(None, false), (None, true), (Some(LARGE), true)] {
        let (gpu, host) = open(limit);
        let stream = gpu.stream();
        let ((is_kept, kept), (is_taken, taken)) = (channel(), channel::<()>());
        thread::scope(|scope| {
            let (host, stream) = (&host, &stream);
            scope.spawn(move || {
                let block = familiar(host, LARGE, stream);
                is_copied.then(|| send(host, &block, stream));
                drop(block);
                is_kept.send(()).unwrap();
                taken.recv().unwrap_err();
            });
            kept.recv().unwrap();
            if limit.is_none() {
                stream.synchronize().unwrap();
            }
            let _block = host.allocate(LARGE).unwrap();
            drop(is_taken);
        });
        assert_eq!(host.stats().reserved_bytes.peak as usize, LARGE);
    }
}

#[test]
fn a_loop_whose_copies_lag_needs_few_events() {
    let (gpu, host) = open(None);
    let stream = gpu.stream();
    for _ in 0..50 {
        (0..3).for_each(|_| _ = send(&host, &host.allocate(LARGE).unwrap(), &stream));
        stream.synchronize().unwrap();
    }
    assert_eq!(reserved(&host), 3 * LARGE);
    assert!(gpu.calls(Call::CreateEvent) <= 4);
}

#[test]
fn requests_behind_a_busy_stream_query_few_events_each() {
    let (gpu, host) = open(None);
    let stream = gpu.stream();
    (0..1000).for_each(|_| _ = send(&host, &host.allocate(256 * KIB).unwrap(), &stream));
    assert!(gpu.calls(Call::QueryEvent) < 5000);
}

#[test]
fn a_kept_block_whose_copy_is_done_is_not_hidden_by_a_later_copy() {
    let (gpu, host) = open(None);
    let (stream, other) = (gpu.stream(), host.allocate(LARGE + MIB).unwrap());
    send(&host, &familiar(&host, LARGE, &stream), &stream);
    stream.synchronize().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            send(&host, &other, &stream);
            drop(other);
            let pins = gpu.calls(Call::Register);
            host.allocate(LARGE).unwrap();
            assert_eq!(gpu.calls(Call::Register), pins);
        });
    });
}

#[test]
fn nor_by_the_kept_blocks_of_other_threads() {
    for finished in 0..3 {
        let (gpu, host) = open(None);
        let (stream, turns) = (gpu.stream(), Barrier::new(4));
        drop(host.allocate(3 * LARGE).unwrap());
        thread::scope(|scope| {
            for index in 0..3 {
                let (host, stream, turns) = (&host, &stream, &turns);
                scope.spawn(move || {
                    let mut block = None;
                    for turn in 0..7 {
                        if turn == index {
                            (0..3).for_each(|_| drop(host.allocate(LARGE).unwrap()));
                            block = host.allocate(LARGE).ok();
                        } else if turn == 3 + (index + 3 - finished) % 3 {
                            send(host, &block.take().unwrap(), stream);
                            (index == finished).then(|| stream.synchronize().unwrap());
                        }
                        turns.wait();
                    }
                });
            }
            (0..6).for_each(|_| _ = turns.wait());
            let _block = host.allocate(LARGE);
            turns.wait();
        });
        assert_eq!(reserved(&host), 3 * LARGE);
    }
}

#[test]
fn a_request_at_the_limit_waits_for_a_block_whose_free_is_still_recording() {
    let gpu = CpuDriver::default();
    let (rig, stream) = (Interrupted::before(Before::RecordEvent, &gpu), gpu.stream());
    rig.host.set_limit(Some(LARGE)).unwrap();
    let block = familiar(&rig.host, LARGE, &stream);
    let out = send(&rig.host, &block, &stream);
    let overwrite = |host: &HostAllocator| drop(filled(host.allocate(LARGE).unwrap(), 2));
    rig.during(
        || drop(block),
        move |host| thread::scope(|scope| drop(scope.spawn(|| overwrite(host)))),
    );
    assert!(all_are(&out.bytes(), 1));
    rig.host.trim().unwrap();
    assert_eq!(gpu.live_objects(), (0, 0));
}

/// A block of this thread's, with 1 in every byte, that goes to its cache when it is freed.
fn repeated(host: &HostAllocator) -> Allocation {
    (0..3).for_each(|_| drop(host.allocate(LARGE).unwrap()));
    filled(host.allocate(LARGE).unwrap(), 1)
}

#[test]
fn a_stream_that_was_idle_at_one_free_is_asked_again_at_the_next() {
    let (gpu, host) = open(None);
    let stream = gpu.stream();
    drop(repeated(&host));
    for _ in 0..10 {
        let block = host.allocate(LARGE).unwrap();
        send(&host, &block, &stream);
        stream.synchronize().unwrap();
    }
    let calls = [Call::RecordEvent, Call::QueryEvent, Call::CreateEvent];
    assert_eq!(calls.map(|call| gpu.calls(call)), [10, 10, 1]);
    assert_eq!(host.stats().active_bytes.current, 0);

    let out = send(&host, &repeated(&host), &stream);
    check_held_then_released(&gpu, &host, LARGE, &stream, &out);
}

#[test]
fn a_free_does_not_wait_for_a_thread_that_is_stuck_in_the_driver() {
    let gpu = CpuDriver::default();
    let (rig, stream) = (
        Interrupted::before(Before::QueryEvent, &gpu),
        Arc::new(gpu.stream()),
    );
    let (block, its_stream, (post, mail)) = (repeated(&rig.host), stream.clone(), channel());
    send(&rig.host, &block, &stream);
    stream.synchronize().unwrap();
    let stage = move |host: &HostAllocator| {
        post.send(send(host, &repeated(host), &its_stream)).unwrap();
        overwrite_what_is_free(host, LARGE);
    };
    rig.during(
        || drop(block),
        move |host| thread::scope(|scope| drop(scope.spawn(|| stage(host)))),
    );
    overwrite_what_is_free(&rig.host, LARGE);
    stream.synchronize().unwrap();
    assert!(all_are(&mail.try_recv().unwrap().bytes(), 1));
}

#[test]
fn a_lowered_limit_binds_a_thread_that_reuses_a_block() {
    let (gpu, host) = open(None);
    let block = familiar(&host, LARGE, &gpu.stream());
    host.set_limit(Some(MIB)).unwrap();
    drop(block);
    assert!(host.allocate(LARGE).is_err());
}

#[test]
fn the_peak_has_the_large_blocks_of_all_threads() {
    let (_, host) = open(None);
    let (turn, all) = (Mutex::new(()), Barrier::new(3));
    drop(host.allocate(3 * LARGE).unwrap());
    host.reset_peaks();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let alone = turn.lock().unwrap();
                (0..5).for_each(|_| drop(host.allocate(LARGE).unwrap()));
                drop(alone);
                all.wait();
                let _block = host.allocate(LARGE).unwrap();
                all.wait();
            });
        }
    });
    assert_eq!(host.stats().active_bytes.peak as usize, 3 * LARGE);
}

#[test]
fn one_threads_peak_is_exact_though_it_keeps_a_block() {
    let (_, host) = open(None);
    for size in [
        LARGE, LARGE, LARGE, LARGE, KIB, KIB, LARGE, LARGE, LARGE, MIB,
    ] {
        drop(host.allocate(size).unwrap());
    }
    assert_eq!(host.stats().active_bytes.peak as usize, LARGE);
}

#[test]
fn a_driver_may_call_the_allocator_while_it_is_asked_about_a_kept_block() {
    let gpu = CpuDriver::default();
    let (rig, stream) = (Interrupted::before(Before::QueryEvent, &gpu), gpu.stream());
    let others = SIZES.map(|size| rig.host.allocate(size).unwrap());
    send(&rig.host, &familiar(&rig.host, LARGE, &stream), &stream);
    stream.synchronize().unwrap();
    drop(rig.during(|| rig.host.allocate(LARGE).unwrap(), |_| drop(others)));
    assert_eq!(rig.host.stats().active_bytes.current, 0);
}

#[test]
fn a_record_that_races_with_a_free_leaves_the_next_owner_its_own_stream() {
    let gpu = CpuDriver::default();
    let rig = Interrupted::before(Before::Resolve, &gpu);
    let (late, own) = (gpu.stream(), gpu.stream());
    let block = familiar(&rig.host, LARGE, &late);
    let (address, (sent, next)) = (block.as_ptr() as usize, channel());
    let covers = Covers::UntilFreeOnLastingStream;
    rig.during(
        || {
            rig.host
                .record_stream(address, late.as_ref(), covers)
                .unwrap()
        },
        move |host| {
            drop(block);
            let block = filled(host.allocate(LARGE).unwrap(), 1);
            assert_eq!(block.as_ptr() as usize, address);
            sent.send((send(host, &block, &own), block, own)).unwrap();
        },
    );
    let (out, block, own) = next.recv().unwrap();
    drop(block);
    late.synchronize().unwrap();
    overwrite_what_is_free(&rig.host, LARGE);
    own.synchronize().unwrap();
    assert!(all_are(&out.bytes(), 1));
}
