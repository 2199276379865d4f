//! The rule, checked on the bytes that the GPU reads.

use pinhold_core::{Allocation, Covers, Error};
use pinhold_suite::{Copier, KIB, MIB, all_are, filled, holds};

use crate::{eventually, new, open, scribble};

/// One size that thread caches serve, and one that they do not.
const SIZES: [usize; 2] = [4 * KIB, 4 * MIB];
const UNTIL_FREE: [Covers; 2] = [Covers::UntilFree, Covers::UntilFreeOnLastingStream];

pub fn a_block_is_reused_only_after_its_copy<C: Copier>() {
    for size in SIZES {
        let (host, [copier]) = open::<C, 1>();
        let block = new(&host, size, 1);
        copier.stall();
        copier.send(&block);
        drop(block);
        assert_eq!(host.stats().stream_held_bytes, size);
        scribble(&host, size);
        assert!(all_are(&copier.finish(size), 1));
        assert_eq!(host.stats().held_bytes(), 0);
    }
}

pub fn a_block_waits_for_every_stream<C: Copier>() {
    let (host, [first, second]) = open::<C, 2>();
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

pub fn a_busy_stream_hides_no_finished_copy<C: Copier>() {
    let (host, [busy, quick]) = open::<C, 2>();
    busy.stall();
    busy.send(&new(&host, 4 * MIB, 200));
    for round in 0..20 {
        quick.send(&new(&host, 4 * MIB, round));
        assert!(all_are(&quick.finish(4 * MIB), round));
    }
    assert_eq!(host.stats().reserved_bytes.peak as usize, 8 * MIB);
    assert!(all_are(&busy.finish(4 * MIB), 200));
}

pub fn until_free_covers_work_queued_after_the_record<C: Copier>() {
    [false, true]
        .into_iter()
        .for_each(queue_after_the_record::<C>);
}

/// Asking whether the block is idle must not use the promise up.
fn queue_after_the_record<C: Copier>(asked: bool) {
    for (size, covers) in SIZES
        .into_iter()
        .flat_map(|size| UNTIL_FREE.map(|covers| (size, covers)))
    {
        let (host, [copier]) = open::<C, 1>();
        let block = new(&host, size, 1);
        let last_byte = block.as_ptr() as usize + size - 1;
        assert!(
            host.record_stream(last_byte, copier.stream(), covers)
                .unwrap()
        );
        if asked {
            block.wait(&mut || false).unwrap();
        }
        copier.stall();
        assert!(copier.upload(block.as_ptr() as usize, size));
        std::thread::spawn(move || drop(block)).join().unwrap();
        scribble(&host, size);
        assert!(all_are(&copier.finish(size), 1));
        assert_eq!(host.stats().held_bytes(), 0);
    }
}

pub fn a_shared_event_frees_only_the_blocks_before_it<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let use_once = |block: Allocation| {
        let address = block.as_ptr() as usize;
        host.record_stream(address, copier.stream(), Covers::UntilFreeOnLastingStream)
            .unwrap();
        assert!(copier.upload(address, block.size()));
    };
    // Some round ends just before a batch is marked, and some just after.
    for (earlier, hand_over) in (0..70).flat_map(|n| [(n, false), (n, true)]) {
        copier.stall();
        (0..earlier).for_each(|_| use_once(new(&host, 4 * KIB, 0)));
        let last = new(&host, 4 * KIB, 1);
        copier.finish(1);
        copier.stall();
        use_once(last);
        if hand_over {
            host.stats();
        }
        drop(
            (0..100)
                .map(|_| new(&host, 4 * KIB, 0xEE))
                .collect::<Vec<_>>(),
        );
        assert!(all_are(&copier.finish(4 * KIB), 1));
        host.trim().unwrap();
    }
}

pub fn a_live_block_knows_when_it_is_idle<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let block = new(&host, 8 * MIB, 1);
    copier.stall();
    copier.send(&block);
    assert!(!block.is_idle().unwrap());
    copier.finish(1);
    assert!(block.is_idle().unwrap());
    let block = filled(block, 2);
    copier.send(&block);
    block.wait(&mut || false).unwrap();
    let _refilled = filled(block, 3);
    assert!(all_are(&copier.finish(8 * MIB), 2));
}

pub fn a_graph_keeps_its_block_until_it_is_destroyed<C: Copier>() {
    for size in SIZES {
        let (host, [copier]) = open::<C, 1>();
        let block = new(&host, size, 1);
        let graph = copier
            .capture(|| (0..2).for_each(|_| copier.send(&block)))
            .unwrap();
        drop(block);
        host.trim().unwrap();
        scribble(&host, size);
        copier.replay(&graph);
        assert!(all_are(&copier.finish(size), 1));
        assert_eq!(host.stats().graph_held_bytes, size);
        drop(graph);
        eventually(|| host.stats().held_bytes() == 0);
    }
}

pub fn a_hold_for_captures_alone_ignores_eager_work<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let record = || {
        let block = new(&host, KIB, 1);
        let found = host.record_stream(block.as_ptr() as usize, copier.stream(), Covers::Captured);
        assert!(found.unwrap());
    };
    record();
    let _graph = copier.capture(record).unwrap();
    assert_eq!(host.stats().active_bytes.current as usize, KIB);
    assert_eq!(host.stats().graph_held_bytes, KIB);
}

pub fn a_free_during_its_streams_capture_waits_for_the_end<C: Copier>() {
    UNTIL_FREE.into_iter().for_each(free_during_a_capture::<C>);
}

fn free_during_a_capture<C: Copier>(covers: Covers) {
    let (host, [copier]) = open::<C, 1>();
    let [freed, kept] = [1, 2].map(|value| new(&host, MIB, value));
    copier.stall();
    for (block, covers) in [(&kept, Covers::UntilFreeOnLastingStream), (&freed, covers)] {
        let address = block.as_ptr() as usize;
        assert!(copier.upload(address, MIB));
        host.record_stream(address, copier.stream(), covers)
            .unwrap();
    }
    let graph = copier.capture(|| {
        drop(freed);
        scribble(&host, MIB);
        assert!(matches!(kept.wait(&mut || false), Err(Error::Capturing)));
    });
    scribble(&host, MIB);
    assert!(all_are(&copier.finish(MIB), 1));
    assert!(graph.is_some());
    assert_eq!(host.stats().held_bytes(), 0);
}

pub fn another_thread_may_do_anything_during_a_capture<C: Copier>() {
    let (host, [capturing, eager]) = open::<C, 2>();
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

pub fn joining_segments_keeps_live_and_held_blocks<C: Copier>() {
    let (host, [first, second]) = open::<C, 2>();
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

pub fn a_held_block_outlives_its_allocator<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let block = new(&host, MIB, 1);
    drop(host);
    copier.stall();
    copier.send(&block);
    drop(block);
    assert!(all_are(&copier.finish(MIB), 1));
}
