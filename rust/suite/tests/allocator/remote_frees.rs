//! Blocks that one thread allocates and another frees.

use std::sync::Barrier;
use std::sync::mpsc::sync_channel;
use std::thread;

use pinhold_core::{Allocation, HostAllocator};
use pinhold_cpu::{Call, CpuDriver};
use pinhold_suite::{Before, Interrupted, KIB, MIB, all_are, filled};

use crate::thread_caches::{LARGE, SIZES, check_held_then_released, overwrite_what_is_free, send};
use crate::{many, open, reserved};

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// A block that goes back to this thread's cache, with 1 in every byte.
fn produced(host: &HostAllocator, size: usize) -> Allocation {
    let first = host.allocate(size).unwrap();
    elsewhere(|| drop(first));
    filled(host.allocate(size).unwrap(), 1)
}

#[test]
fn a_block_comes_back_to_its_thread_only_after_its_copy() {
    for size in SIZES {
        let (gpu, host) = open(None);
        let (stream, block) = (gpu.stream(), produced(&host, size));
        let out = elsewhere(|| send(&host, &{ block }, &stream));
        check_held_then_released(&gpu, &host, size, &stream, &out);
    }
}

#[test]
fn a_producer_gets_its_oldest_block_back_where_the_table_would_give_the_lowest() {
    let (_, host) = open(None);
    drop(host.allocate(4 * LARGE).unwrap());
    let mut blocks = many(&host, 4, LARGE);
    let last = blocks[3].as_ptr() as usize;
    blocks.reverse();
    elsewhere(|| drop(blocks));
    assert_eq!(host.allocate(LARGE).unwrap().as_ptr() as usize, last);
}

#[test]
fn a_pair_needs_no_more_blocks_or_events_than_it_has_in_flight() {
    let (gpu, host) = open(None);
    let (stream, (post, mail), step) = (gpu.stream(), sync_channel(3), Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            for (index, block) in mail.into_iter().enumerate() {
                let out = send(&host, &{ block }, &stream);
                stream.synchronize().unwrap();
                assert!(all_are(&out.bytes(), index as u8));
                (index % 3 == 2).then(|| step.wait());
            }
        });
        for first in (0..150).step_by(3) {
            let blocks = [0, 1, 2].map(|i| filled(host.allocate(LARGE).unwrap(), first + i));
            blocks.into_iter().for_each(|it| post.send(it).unwrap());
            step.wait();
        }
        drop(post);
    });
    let stats = host.stats();
    assert_eq!((stats.requested_bytes, stats.active_bytes.current), (0, 0));
    assert_eq!(stats.active_bytes.peak as usize, 3 * LARGE);
    assert_eq!(
        (stats.active_blocks.added, reserved(&host)),
        (150, 3 * LARGE)
    );
    assert!(gpu.calls(Call::CreateEvent) <= 6);
    host.trim().unwrap();
    assert_eq!(gpu.live_objects(), (0, 0));
}

#[test]
fn a_freed_block_shows_in_the_stats_and_has_no_owner_while_its_thread_does_nothing() {
    for size in SIZES {
        let (gpu, host) = open(None);
        let (stream, block) = (gpu.stream(), produced(&host, size));
        let address = block.as_ptr() as usize;
        elsewhere(|| {
            send(&host, &{ block }, &stream);
            assert_eq!(host.find(address), None);
            let stats = host.stats();
            assert_eq!((stats.requested_bytes, stats.stream_held_bytes), (0, size));
            stream.synchronize().unwrap();
            host.trim().unwrap();
        });
        assert_eq!(gpu.live_objects(), (0, 0));
    }
}

#[test]
fn another_thread_gets_such_a_block_before_more_is_pinned() {
    for limit in [None, Some(LARGE)] {
        let (_, host) = open(limit);
        let block = produced(&host, LARGE);
        elsewhere(|| {
            drop(block);
            host.allocate(LARGE).unwrap();
        });
        assert_eq!(host.stats().reserved_bytes.peak as usize, LARGE);
    }
}

#[test]
fn a_block_may_outlive_its_thread_and_its_allocator() {
    for size in SIZES {
        let (gpu, host) = open(None);
        drop(elsewhere(|| produced(&host, size)));
        host.trim().unwrap();
        assert_eq!(gpu.live_objects(), (0, 0));
        let block = produced(&host, size);
        drop(host);
        elsewhere(|| drop(block));
        assert_eq!(gpu.live_objects(), (0, 0));
    }
}

#[test]
fn it_stays_held_if_its_event_fails_or_its_stream_is_capturing() {
    for is_capturing in [false, true] {
        let (gpu, host) = open(None);
        let (stream, block) = (gpu.stream(), produced(&host, LARGE));
        let out = send(&host, &block, &stream);
        let graph = is_capturing.then(|| stream.begin_capture().unwrap());
        gpu.fail(Call::RecordEvent, 0, usize::from(!is_capturing));
        elsewhere(|| drop(block));
        overwrite_what_is_free(&host, LARGE);
        graph.inspect(|graph| graph.end_capture().unwrap());
        stream.synchronize().unwrap();
        assert!(all_are(&out.bytes(), 1));
        host.trim().unwrap();
        assert_eq!(gpu.live_objects(), (0, 0));
    }
}

#[test]
fn a_request_at_the_limit_waits_for_one_whose_free_is_still_recording() {
    let gpu = CpuDriver::default();
    let (rig, stream) = (Interrupted::before(Before::RecordEvent, &gpu), gpu.stream());
    rig.host.set_limit(Some(LARGE)).unwrap();
    let ((post, mail), done) = (sync_channel(1), Barrier::new(2));
    thread::scope(|scope| {
        let host = &*rig.host;
        scope.spawn(|| {
            post.send(produced(host, LARGE)).unwrap();
            done.wait();
        });
        let block = mail.recv().unwrap();
        let out = send(host, &block, &stream);
        let overwrite = |host: &HostAllocator| drop(filled(host.allocate(LARGE).unwrap(), 2));
        rig.during(|| drop(block), move |host| elsewhere(|| overwrite(host)));
        done.wait();
        assert!(all_are(&out.bytes(), 1));
    });
    rig.host.trim().unwrap();
    assert_eq!(gpu.live_objects(), (0, 0));
}

#[test]
fn what_waits_for_a_thread_is_bounded() {
    for (size, bound) in [(64 * KIB, MIB), (LARGE, 64 * MIB)] {
        let (_, host) = open(None);
        let count = 3 * bound / size;
        drop(many(&host, 3 * count, size));
        let blocks = many(&host, count, size);
        host.reset_peaks();
        // Until they are taken back, they count as in use.
        elsewhere(|| {
            drop(blocks);
            many(&host, count, size);
        });
        assert!(host.stats().active_bytes.peak as usize <= count * size + bound);
    }
}

#[test]
fn a_request_of_a_new_size_is_served_as_if_the_table_had_them() {
    let (_, host) = open(None);
    drop(host.allocate(16 * LARGE).unwrap());
    host.reset_peaks();
    let blocks = many(&host, 8, LARGE);
    let first = blocks[0].as_ptr() as usize;
    elsewhere(|| {
        drop(blocks);
        assert_eq!(host.allocate(8 * LARGE).unwrap().as_ptr() as usize, first);
    });
    assert_eq!(host.stats().active_bytes.peak as usize, 8 * LARGE);
}

#[test]
fn events_do_not_pile_up_for_a_consumer_that_records_none() {
    let (gpu, host) = open(None);
    let stream = gpu.stream();
    for _ in 0..50 {
        send(&host, &host.allocate(LARGE).unwrap(), &stream);
        stream.synchronize().unwrap();
        let block = host.allocate(LARGE).unwrap();
        elsewhere(|| drop(block));
    }
    assert_eq!(gpu.calls(Call::CreateEvent), 1);
}
