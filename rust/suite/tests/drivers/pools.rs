//! Graphs and their private pools.
//!
//! A copy that is not recorded stands for a kernel, which reads pinned memory and tells nobody.

use std::sync::Barrier;

use pinhold_core::{Allocation, Detail, Hold, HostAllocator, PoolId};
use pinhold_suite::{CurrentStream, KIB, Lane, MIB, PooledGraph, all_are, on_stream};

use crate::{address, ends_empty, eventually, new, open, pool, scribble};

const POOL: PoolId = PoolId(1, 0);
const SIZE: usize = 64 * KIB;

fn capture<'a, L: Lane>(
    host: &'a HostAllocator,
    lane: &L,
    body: impl FnOnce(),
) -> PooledGraph<'a, L> {
    PooledGraph::capture(host, lane, POOL, body).expect("the capture broke")
}

fn kernel(lane: &impl Lane, slot: usize, block: &Allocation) {
    lane.upload_to(slot, address(block), SIZE);
}

fn copy(lane: &impl Lane, slot: usize, block: &Allocation) {
    kernel(lane, slot, block);
    block.record_stream(lane.stream()).unwrap();
}

#[track_caller]
fn check_slots(lane: &impl Lane, values: &[u8]) {
    for (slot, &value) in values.iter().enumerate() {
        assert!(all_are(&lane.slot(slot, SIZE), value), "slot {slot}");
    }
}

pub fn only_the_captures_streams_allocate_from_its_pool<L: Lane + Sync>() {
    let (host, [lane, other]) = open::<L, 2>();
    let mut kept = Vec::new();
    let graph = capture(&host, &lane, || {
        kept.push(new(&host, 1, 0));
        kept.push(on_stream(&other, || new(&host, 10, 0)));
        std::thread::scope(|scope| {
            let loader = scope.spawn(|| new(&host, 100, 0));
            let worker = scope.spawn(|| on_stream(&lane, || new(&host, 1000, 0)));
            kept.extend([loader, worker].map(|thread| thread.join().unwrap()));
        });
        assert!(pool(&host, POOL).unwrap().recording);
    });
    kept.push(on_stream(&lane, || new(&host, 10_000, 0)));
    let [default, private] = [PoolId::DEFAULT, POOL].map(|id| pool(&host, id).unwrap());
    assert_eq!(default.stats.requested_bytes, 10_110);
    assert_eq!(private.stats.requested_bytes, 1001);
    assert_eq!((private.use_count, private.recording), (1, false));
    assert_eq!(private.blocks[0].holds, [Hold::Owner, Hold::Graph]);
    drop((graph, kept));
    ends_empty(&host);
}

pub fn an_untouched_block_is_reused_in_its_pool_alone<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let mut addresses = Vec::new();
    let mut unused = || addresses.push(address(&new(&host, SIZE, 1)));
    let first = capture(&host, &lane, || (0..3).for_each(|_| unused()));
    let second = capture(&host, &lane, unused);
    assert_eq!(addresses, [addresses[0]; 4]);
    assert_eq!(pool(&host, POOL).unwrap().use_count, 2);

    drop(first);
    host.trim().unwrap();
    scribble(&host, SIZE);
    let other = PooledGraph::capture(&host, &lane, PoolId(2, 0), || {
        assert_ne!(address(&new(&host, SIZE, 2)), addresses[0]);
    });
    assert_eq!(pool(&host, POOL).unwrap().stats.graph_held_bytes, SIZE);
    assert_eq!(host.stats().graph_held_bytes, 2 * SIZE);
    drop((second, other));
    ends_empty(&host);
}

pub fn a_block_that_a_kernel_could_read_is_not_reused<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let first = capture(&host, &lane, || {
        kernel(&lane, 0, &new(&host, SIZE, 1));
        copy(&lane, 1, &new(&host, SIZE, 2));
        drop(new(&host, SIZE, 0xEE));
    });
    let second = capture(&host, &lane, || {
        copy(&lane, 2, &new(&host, SIZE, 3));
        drop([(); 4].map(|()| new(&host, SIZE, 0xEE)));
    });
    scribble(&host, SIZE);
    for graph in [&second, &first, &second] {
        lane.replay(&graph.graph);
    }
    check_slots(&lane, &[1, 2, 3]);
}

pub fn a_graph_holds_the_live_blocks_of_its_pool<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let mut shared = None;
    let first = capture(&host, &lane, || shared = Some(new(&host, SIZE, 1)));
    let second = capture(&host, &lane, || kernel(&lane, 0, shared.as_ref().unwrap()));
    drop((first, shared));
    drop(capture(&host, &lane, || drop(new(&host, SIZE, 0xEE))));
    lane.stall();
    lane.replay(&second.graph);
    drop(second);
    assert_eq!(pool(&host, POOL).unwrap().use_count, 0);
    scribble(&host, SIZE);
    check_slots(&lane, &[1]);
    ends_empty(&host);
}

pub fn a_hold_outlasts_the_last_replay<L: Lane>() {
    let (host, [lane, elsewhere]) = open::<L, 2>();
    let early = new(&host, SIZE, 1);
    let graph = lane.capture(|| copy(&lane, 0, &early)).unwrap();
    elsewhere.stall();
    elsewhere.replay(&graph);
    drop((graph, early));
    scribble(&host, SIZE);
    assert_eq!(host.stats().graph_held_bytes, SIZE);
    elsewhere.finish(1);
    check_slots(&lane, &[1]);
    ends_empty(&host);
}

pub fn a_thousand_cycles_leave_memory_flat<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let keeps_the_pool = capture(&host, &lane, || {});
    for cycle in 0..1000 {
        let (value, early) = (cycle as u8, new(&host, SIZE, !(cycle as u8)));
        let id = [POOL, PoolId(0, cycle)][cycle as usize % 2];
        let graph = PooledGraph::capture(&host, &lane, id, || {
            copy(&lane, 0, &new(&host, SIZE, value));
            copy(&lane, 1, &early);
        });
        drop(early);
        lane.replay(&graph.unwrap().graph);
        check_slots(&lane, &[value, !value]);
        // What is left is the one idle range of the shared pool.
        eventually(|| host.stats().active_bytes.current == 0);
    }
    assert_eq!(host.stats().reserved_bytes.peak as usize, 2 * MIB);
    eventually(|| host.pools(Detail::Totals).len() == 2);
    drop(keeps_the_pool);
    ends_empty(&host);
}

pub fn the_capturing_thread_may_grow_and_trim<L: Lane>() {
    let (host, [lane, other]) = open::<L, 2>();
    other.send(&new(&host, 4 * MIB, 0));
    other.finish(1);
    let graph = capture(&host, &lane, || {
        assert_eq!(host.trim().unwrap(), 4 * MIB);
        lane.send(&new(&host, 12 * MIB, 1));
    });
    lane.replay(&graph.graph);
    assert!(all_are(&lane.finish(12 * MIB), 1));
    assert_eq!(pool(&host, POOL).unwrap().stats.driver_allocations, 1);
}

pub fn a_branch_allocates_and_holds_like_its_origin<L: Lane>() {
    let (host, [lane, branch]) = open::<L, 2>();
    let (eager, early) = (new(&host, SIZE, 1), new(&host, SIZE, 2));
    let until_free = pinhold_core::Covers::UntilFreeOnLastingStream;
    kernel(&branch, 0, &eager);
    host.record_stream(address(&eager), branch.stream(), until_free)
        .unwrap();
    let graph = capture(&host, &lane, || {
        lane.fork(&branch, || {
            drop(eager);
            copy(&branch, 1, &early);
            on_stream(&branch, || kernel(&branch, 2, &new(&host, SIZE, 3)));
        });
        // The origin's own work did not change between this block's birth and its free.
        let made_on_the_origin = new(&host, SIZE, 4);
        lane.fork(&branch, || {
            kernel(&branch, 3, &made_on_the_origin);
            drop(made_on_the_origin);
        });
        drop(new(&host, SIZE, 0xEE));
    });
    drop(early);
    scribble(&host, SIZE);
    branch.replay(&graph.graph);
    check_slots(&branch, &[1, 2, 3, 4]);
    drop(graph);
    ends_empty(&host);
}

pub fn two_threads_capture_at_once<L: Lane + Sync>() {
    let (host, lanes) = open::<L, 2>();
    let together = Barrier::new(2);
    std::thread::scope(|scope| {
        for (me, lane) in (1u8..).zip(&lanes) {
            let (host, together, id) = (&host, &together, PoolId(me.into(), 0));
            scope.spawn(move || {
                let graph = PooledGraph::capture(host, lane, id, || {
                    together.wait();
                    for slot in 0..8 * me {
                        copy(lane, slot.into(), &new(host, SIZE, 100 * me + slot));
                    }
                    together.wait();
                });
                together.wait();
                let held = pool(host, id).unwrap().stats.graph_held_bytes;
                together.wait();
                lane.replay(&graph.unwrap().graph);
                check_slots(lane, &Vec::from_iter((0..8 * me).map(|n| 100 * me + n)));
                assert_eq!(held, 8 * usize::from(me) * SIZE);
            });
        }
    });
    ends_empty(&host);
}

pub fn a_capture_on_a_per_thread_stream_is_not_ended_by_other_threads<L: Lane + Sync>() {
    let (host, [lane, branch]) = open::<L, 2>();
    let lane = lane.on_per_thread_stream();
    let elsewhere =
        |work: &(dyn Fn() + Sync)| std::thread::scope(|s| s.spawn(work).join().unwrap());
    let graph = capture(&host, &lane, || {
        lane.fork(&branch, || {
            elsewhere(&|| on_stream(&branch, || kernel(&branch, 0, &new(&host, SIZE, 1))));
        });
        kernel(&lane, 0, &new(&host, SIZE, 2));
        elsewhere(&|| drop(new(&host, SIZE, 0xEE)));
        kernel(&lane, 1, &new(&host, SIZE, 3));
    });
    scribble(&host, SIZE);
    lane.replay(&graph.graph);
    check_slots(&lane, &[2, 3]);
    check_slots(&branch, &[1]);
    drop(graph);
    ends_empty(&host);
}

pub fn rising_sizes_do_not_add_up_in_a_shared_pool<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let keeps_the_pool = capture(&host, &lane, || {});
    let largest = 200 * 32 * KIB;
    for size in (32 * KIB..=largest).step_by(32 * KIB) {
        drop(capture(&host, &lane, || lane.send(&new(&host, size, 1))));
        eventually(|| host.stats().active_bytes.current == 0);
        host.trim().unwrap();
    }
    // Exact ranges take 40 times the largest.
    assert!(pool(&host, POOL).unwrap().stats.graph_held_bytes <= 4 * largest);
    drop(keeps_the_pool);
    ends_empty(&host);
}

/// As for a graph that is captured from C++, where nothing says that the capture is about to end.
pub fn a_record_is_enough_for_a_graph_to_be_watched<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let (early, mut shared) = (new(&host, SIZE, 2), None);
    drop(capture(&host, &lane, || shared = Some(new(&host, SIZE, 1))));
    let graph = on_stream(&lane, || {
        host.begin_pool(POOL, Box::new(CurrentStream)).unwrap();
        lane.capture(|| {
            kernel(&lane, 0, shared.as_ref().unwrap());
            copy(&lane, 1, &early);
        })
    });
    lane.stall();
    lane.replay(&graph.unwrap());
    drop(shared);
    assert!(host.end_pool(POOL) && host.release_pool(POOL));
    scribble(&host, SIZE);
    check_slots(&lane, &[1, 2]);
}

pub fn the_innermost_of_a_scope_and_a_capture_wins<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let named = host.create_pool("named", None).unwrap();
    let outer = named.enter().unwrap();
    let graph = capture(&host, &lane, || {
        drop(new(&host, KIB, 0));
        let _inner = named.enter().unwrap();
        kernel(&lane, 0, &new(&host, SIZE, 1));
    });
    assert_eq!(named.stats().graph_held_bytes, SIZE);
    assert_eq!(pool(&host, POOL).unwrap().stats.graph_held_bytes, KIB);
    drop((new(&host, SIZE, 0xEE), outer));
    named.close().unwrap();
    scribble(&host, SIZE);
    lane.replay(&graph.graph);
    check_slots(&lane, &[1]);
    drop(graph);
    ends_empty(&host);
}

pub fn a_resumed_capture_is_released_once<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let graph = capture(&host, &lane, || {
        let before = new(&host, SIZE, 1);
        assert!(host.end_pool(POOL));
        host.begin_pool(POOL, Box::new(CurrentStream)).unwrap();
        kernel(&lane, 0, &before);
        drop(before);
        kernel(&lane, 1, &new(&host, SIZE, 2));
    });
    assert_eq!(pool(&host, POOL).unwrap().use_count, 1);
    scribble(&host, SIZE);
    lane.replay(&graph.graph);
    check_slots(&lane, &[1, 2]);
    drop(graph);
    ends_empty(&host);
}
