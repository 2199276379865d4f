//! A `MemPool` with no allocator of its own, which begins with segments and turns to pages.

use std::sync::Arc;

use pinhold_core::PoolId;
use pinhold_core::device::Registration;
use pinhold_cpu::DeviceCall;
use pinhold_suite::{KIB, MIB};

use crate::{NoHooks, Rig, queue, touch};

const ID: PoolId = PoolId(0, 7);

fn with_a_pool(bytes: usize) -> Rig {
    let rig = Rig::new(bytes);
    rig.heap().open_pool(ID, Arc::new(NoHooks));
    rig
}

fn take(rig: &Rig, size: usize) -> usize {
    (rig.heap().allocate_in(ID, size, queue(&rig.stream))).unwrap()
}

/// It needs more stitches than a block cache keeps.
fn grow_a_cache(rig: &Rig, pool: PoolId) {
    let take = |size| (rig.heap().allocate_in(pool, size, queue(&rig.stream))).unwrap();
    let mut cache = [48 * KIB; 24].map(take);
    for token in 2..=1000 {
        for layer in &mut cache {
            rig.free([std::mem::replace(layer, take(token * 48 * KIB))]);
        }
    }
}

fn is_paged(rig: &Rig) -> bool {
    rig.heap().segments(Some(ID))[0].paged
}

#[test]
fn it_turns_only_when_it_grows_for_a_large_block_after_much_was_freed() {
    for (freed, size, turns) in [
        (32 * MIB, 512 * MIB, false),
        (256 * MIB, 64 * MIB, false),
        (256 * MIB, 8, false),
        (256 * MIB, 258 * MIB, true),
        (256 * MIB, 1 << 40, false),
    ] {
        for is_held in [false, size > freed] {
            let rig = with_a_pool(1 << 30);
            let (other, block) = (rig.gpu.stream(), take(&rig, freed));
            if is_held {
                touch(&other, block);
                rig.heap().record_stream(block, queue(&other)).unwrap();
            }
            rig.free([block]);
            let _ = rig.heap().allocate_in(ID, size, queue(&rig.stream));
            assert_eq!(is_paged(&rig), turns, "{freed}, {size}");
            let kept = [None, Some(ID), Some(ID)].map(|id| rig.heap().keep_segments(id));
            assert_eq!(kept, [true, !turns, true]);
        }
    }
}

#[test]
fn a_request_that_would_fail_is_stitched_from_any_segments() {
    for is_in_capture in [false, true] {
        let rig = with_a_pool(2200 * MIB);
        rig.free([1000 * MIB; 2].map(|size| take(&rig, size)));
        let graph = rig.stream.begin_capture().unwrap();
        rig.free([take(&rig, 8)]);
        if is_in_capture {
            take(&rig, 1500 * MIB);
        }
        graph.end_capture().unwrap();
        if !is_in_capture {
            take(&rig, 1500 * MIB);
        }
        assert!(rig.reserved() <= 2002 * MIB);
    }
}

#[test]
fn but_not_one_that_the_default_pools_idle_pages_can_serve() {
    for (total, idle, size, has_graph) in [(3000, 50, 1010, false), (3100, 54, 1040, true)] {
        let rig = with_a_pool(total * MIB);
        let segments = [1000 * MIB; 2].map(|size| take(&rig, size));
        rig.free(Vec::from_iter((0..idle).map(|_| rig.take(20 * MIB))));
        let graph = has_graph.then(|| {
            let graph = rig.stream.begin_capture().unwrap();
            rig.free([take(&rig, 8)]);
            graph.end_capture().unwrap();
            graph
        });
        rig.free(segments);
        take(&rig, size * MIB);
        drop(graph);
        assert!(rig.heap().release_pool(ID));
        rig.heap().trim().unwrap();
        assert!(rig.reserved() <= (size + 22) * MIB);
    }
}

#[test]
fn a_stitched_block_keeps_no_large_segment_for_its_start() {
    let rig = with_a_pool(4 << 30);
    rig.free([1000 * MIB; 2].map(|size| take(&rig, size)));
    take(&rig, 1010 * MIB);
    assert!(rig.reserved() <= 2032 * MIB && rig.heap().release_pool(ID));
    rig.heap().trim().unwrap();
    assert!(rig.reserved() <= 1032 * MIB, "{}", rig.reserved());
}

#[test]
fn a_stitched_block_keeps_no_large_segment_for_its_end() {
    let rig = with_a_pool(4 << 30);
    let weights = [1000 * MIB + 4096; 2].map(|size| take(&rig, size));
    let [first, second, third, fourth] = [32 * MIB; 4].map(|size| take(&rig, size));
    rig.free([first, third]);
    take(&rig, 64 * MIB);
    assert!(rig.stitched() > 0 && rig.heap().release_pool(ID));
    rig.free(weights.into_iter().chain([second, fourth]));
    rig.heap().trim().unwrap();
    assert_eq!(rig.reserved(), 64 * MIB);
}

#[test]
fn a_checkpoint_keeps_its_stitch_however_many_others_are_made() {
    let rig = with_a_pool(8 << 30);
    rig.free([40 * MIB; 2].map(|size| take(&rig, size)));
    let stitched = take(&rig, 80 * MIB);
    let checkpoint = rig.heap().checkpoint(ID);
    rig.free([stitched]);
    // They keep that stitch from being used.
    let _others = [40 * MIB; 2].map(|size| take(&rig, size));
    grow_a_cache(&rig, ID);
    assert!(rig.gpu.device_calls(DeviceCall::ReserveAddresses) >= 1024);
    let restored = rig.heap().restore(&checkpoint).unwrap();
    assert_eq!(restored.allocated, [stitched]);
}

#[test]
fn so_does_a_graph_whose_capture_was_not_announced() {
    let rig = with_a_pool(8 << 30);
    rig.free([40 * MIB; 2].map(|size| take(&rig, size)));
    let graph = rig.stream.begin_capture().unwrap();
    rig.free([take(&rig, 80 * MIB)]);
    graph.end_capture().unwrap();
    assert!(rig.stitched() > 0);
    grow_a_cache(&rig, ID);
    assert_eq!(rig.gpu.device_calls(DeviceCall::Unmap), 0);
}

#[test]
fn it_keeps_its_segments_once_they_have_been_registered() {
    let ways: [fn(&Rig); 4] = [
        |rig| assert!(rig.heap().keep_segments(Some(ID))),
        |rig| assert!(rig.heap().keep_segments(None)),
        |rig| rig.heap().set_no_split(ID),
        |rig| {
            rig.heap().register(ID, Registration::Local);
            rig.heap().deregister(ID, Registration::Local);
        },
    ];
    for keep in ways {
        let rig = with_a_pool(1 << 30);
        keep(&rig);
        (1..=3).for_each(|times| rig.free([take(&rig, times * 32 * MIB)]));
        assert_eq!((is_paged(&rig), rig.reserved()), (false, 192 * MIB));
    }
}

#[test]
fn its_first_segments_are_stitched_and_later_go_back_to_the_driver_alone() {
    let rig = with_a_pool(1 << 30);
    rig.free([128 * MIB; 2].map(|size| take(&rig, size)));
    rig.free([take(&rig, 256 * MIB)]);
    assert_eq!(rig.reserved(), 256 * MIB);
    assert!(rig.heap().release_pool(ID));
    let survivor = rig.take(16 * MIB);
    assert_eq!(rig.heap().trim().unwrap(), 256 * MIB);
    rig.free([survivor]);
    rig.ends_empty();
}

#[test]
fn a_growing_cache_takes_about_as_much_memory_and_as_many_calls_as_in_the_default_pool() {
    let [default, own] = [PoolId::DEFAULT, ID].map(|pool| {
        let rig = with_a_pool(8 << 30);
        grow_a_cache(&rig, pool);
        [rig.reserved(), rig.gpu.device_calls(DeviceCall::Map)]
    });
    assert!(
        own[0] <= default[0] + default[0] / 32,
        "{own:?} {default:?}"
    );
    assert!(own[1] <= default[1] + default[1] / 4, "{own:?} {default:?}");
}

#[test]
fn its_stitches_serve_a_short_request_if_it_is_for_use_on_oom() {
    let rig = with_a_pool(100 * MIB);
    rig.heap().set_use_on_oom(ID, true);
    rig.free([40 * MIB; 2].map(|size| take(&rig, size)));
    let stitched = take(&rig, 80 * MIB);
    rig.free([stitched]);
    assert_eq!(rig.take(80 * MIB), stitched);
}
