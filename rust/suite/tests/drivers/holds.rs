//! The rule, checked on the bytes that the GPU reads.

use pinhold_core::{Allocation, Covers, Error};
use pinhold_suite::{KIB, Lane, MIB, all_are, filled, holds};

use crate::{eventually, new, open, scribble};

/// One size that thread caches serve, and one that they do not.
const SIZES: [usize; 2] = [4 * KIB, 4 * MIB];
const UNTIL_FREE: [Covers; 2] = [Covers::UntilFree, Covers::UntilFreeOnLastingStream];

pub fn a_block_is_reused_only_after_its_copy<L: Lane>() {
    for size in SIZES {
        let (host, [lane]) = open::<L, 1>();
        let block = new(&host, size, 1);
        lane.stall();
        lane.send(&block);
        drop(block);
        assert_eq!(host.stats().stream_held_bytes, size);
        scribble(&host, size);
        assert!(all_are(&lane.finish(size), 1));
        assert_eq!(host.stats().held_bytes(), 0);
    }
}

pub fn a_block_waits_for_every_stream<L: Lane>() {
    let (host, [first, second]) = open::<L, 2>();
    let block = new(&host, MIB, 1);
    first.send(&block);
    first.finish(1);
    second.stall();
    second.send(&block);
    first.send(&block);
    drop(block);
    first.finish(1);
    scribble(&host, MIB);
    assert!(all_are(&second.finish(MIB), 1));
}

pub fn a_busy_stream_hides_no_finished_copy<L: Lane>() {
    let (host, [busy, quick]) = open::<L, 2>();
    busy.stall();
    busy.send(&new(&host, 4 * MIB, 200));
    for round in 0..20 {
        quick.send(&new(&host, 4 * MIB, round));
        assert!(all_are(&quick.finish(4 * MIB), round));
    }
    assert_eq!(host.stats().reserved_bytes.peak as usize, 8 * MIB);
    assert!(all_are(&busy.finish(4 * MIB), 200));
}

pub fn until_free_covers_work_queued_after_the_record<L: Lane>() {
    [false, true]
        .into_iter()
        .for_each(queue_after_the_record::<L>);
}

/// Asking whether the block is idle must not use the promise up.
fn queue_after_the_record<L: Lane>(asked: bool) {
    for (size, covers) in SIZES
        .into_iter()
        .flat_map(|size| UNTIL_FREE.map(|covers| (size, covers)))
    {
        let (host, [lane]) = open::<L, 1>();
        let block = new(&host, size, 1);
        let last_byte = block.as_ptr() as usize + size - 1;
        assert!(
            host.record_stream(last_byte, lane.stream(), covers)
                .unwrap()
        );
        if asked {
            block.wait(&mut || false).unwrap();
        }
        lane.stall();
        assert!(lane.upload(block.as_ptr() as usize, size));
        std::thread::spawn(move || drop(block)).join().unwrap();
        scribble(&host, size);
        assert!(all_are(&lane.finish(size), 1));
        assert_eq!(host.stats().held_bytes(), 0);
    }
}

pub fn a_shared_event_frees_only_the_blocks_before_it<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let use_once = |block: Allocation| {
        let address = block.as_ptr() as usize;
        host.record_stream(address, lane.stream(), Covers::UntilFreeOnLastingStream)
            .unwrap();
        assert!(lane.upload(address, block.size()));
    };
    // Some round ends just before a batch is marked, and some just after.
    for (earlier, hand_over) in (0..70).flat_map(|n| [(n, false), (n, true)]) {
        lane.stall();
        (0..earlier).for_each(|_| use_once(new(&host, 4 * KIB, 0)));
        let last = new(&host, 4 * KIB, 1);
        lane.finish(1);
        lane.stall();
        use_once(last);
        if hand_over {
            host.stats();
        }
        drop(
            (0..100)
                .map(|_| new(&host, 4 * KIB, 0xEE))
                .collect::<Vec<_>>(),
        );
        assert!(all_are(&lane.finish(4 * KIB), 1));
        host.trim().unwrap();
    }
}

pub fn a_live_block_knows_when_it_is_idle<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let block = new(&host, 8 * MIB, 1);
    lane.stall();
    lane.send(&block);
    assert!(!block.is_idle().unwrap());
    lane.finish(1);
    assert!(block.is_idle().unwrap());
    let block = filled(block, 2);
    lane.send(&block);
    block.wait(&mut || false).unwrap();
    let _refilled = filled(block, 3);
    assert!(all_are(&lane.finish(8 * MIB), 2));
}

pub fn a_graph_keeps_its_block_until_it_is_destroyed<L: Lane>() {
    for size in SIZES {
        let (host, [lane]) = open::<L, 1>();
        let block = new(&host, size, 1);
        let graph = lane
            .capture(|| (0..2).for_each(|_| lane.send(&block)))
            .unwrap();
        drop(block);
        host.trim().unwrap();
        scribble(&host, size);
        lane.replay(&graph);
        assert!(all_are(&lane.finish(size), 1));
        assert_eq!(host.stats().graph_held_bytes, size);
        drop(graph);
        eventually(|| host.stats().held_bytes() == 0);
    }
}

pub fn a_hold_for_captures_alone_ignores_eager_work<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let record = || {
        let block = new(&host, KIB, 1);
        let found = host.record_stream(block.as_ptr() as usize, lane.stream(), Covers::Captured);
        assert!(found.unwrap());
    };
    record();
    let _graph = lane.capture(record).unwrap();
    assert_eq!(host.stats().active_bytes.current as usize, KIB);
    assert_eq!(host.stats().graph_held_bytes, KIB);
}

pub fn a_free_during_its_streams_capture_waits_for_the_end<L: Lane>() {
    UNTIL_FREE.into_iter().for_each(free_during_a_capture::<L>);
}

fn free_during_a_capture<L: Lane>(covers: Covers) {
    let (host, [lane]) = open::<L, 1>();
    let [freed, kept] = [1, 2].map(|value| new(&host, MIB, value));
    lane.stall();
    for (block, covers) in [(&kept, Covers::UntilFreeOnLastingStream), (&freed, covers)] {
        let address = block.as_ptr() as usize;
        assert!(lane.upload(address, MIB));
        host.record_stream(address, lane.stream(), covers).unwrap();
    }
    let graph = lane.capture(|| {
        drop(freed);
        scribble(&host, MIB);
        assert!(matches!(kept.wait(&mut || false), Err(Error::Capturing)));
    });
    scribble(&host, MIB);
    assert!(all_are(&lane.finish(MIB), 1));
    assert!(graph.is_some());
    assert_eq!(host.stats().held_bytes(), 0);
}

pub fn another_thread_may_do_anything_during_a_capture<L: Lane>() {
    let (host, [capturing, eager]) = open::<L, 2>();
    let input = new(&host, MIB, 1);
    eager.send(&new(&host, 8 * MIB, 2));
    eager.finish(1);
    let graph = capturing.capture(|| {
        capturing.send(&input);
        let loader = || {
            drop(new(&host, 12 * MIB, 3));
            assert!(host.trim().unwrap() > 0);
        };
        std::thread::scope(|scope| scope.spawn(loader).join().unwrap());
    });
    let graph = graph.expect("the capture broke");
    capturing.replay(&graph);
    assert!(all_are(&capturing.finish(MIB), 1));
}

pub fn joining_windows_keeps_live_and_held_blocks<L: Lane>() {
    let (host, [first, second]) = open::<L, 2>();
    drop(new(&host, 8 * MIB, 0));
    let (live, held) = (new(&host, MIB, 1), new(&host, MIB, 2));
    first.stall();
    first.send(&held);
    drop(held);

    let large = new(&host, 14 * MIB, 3);
    assert_eq!(host.stats().reserved_bytes.current as usize, 16 * MIB);
    second.send(&large);
    assert!(all_are(&second.finish(14 * MIB), 3));
    assert!(all_are(&first.finish(MIB), 2));

    drop(large);
    assert_eq!(host.trim().unwrap(), 8 * MIB);
    assert!(holds(&live, 1));
    second.send(&live);
    assert!(all_are(&second.finish(MIB), 1));
    host.check_invariants();
}

pub fn a_held_block_outlives_its_allocator<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let block = new(&host, MIB, 1);
    drop(host);
    lane.stall();
    lane.send(&block);
    drop(block);
    assert!(all_are(&lane.finish(MIB), 1));
}
