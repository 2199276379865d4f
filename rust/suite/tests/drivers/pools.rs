//! Graphs and their private pools.
//!
//! A copy that is not recorded stands for a kernel, which reads pinned memory and tells nobody.

use std::sync::Barrier;

use pinhold_core::{Allocation, Detail, Hold, HostAllocator, PoolId};
use pinhold_suite::{Copier, CurrentStream, KIB, MIB, PooledGraph, all_are, on_stream};

use crate::{address, ends_empty, eventually, new, open, pool, scribble};

const POOL: PoolId = PoolId(1, 0);
const SIZE: usize = 64 * KIB;

fn capture<'a, C: Copier>(
    host: &'a HostAllocator,
    copier: &C,
    body: impl FnOnce(),
) -> PooledGraph<'a, C> {
    PooledGraph::capture(host, copier, POOL, body).expect("the capture broke")
}

fn kernel(copier: &impl Copier, slot: usize, block: &Allocation) {
    copier.upload_to(slot, address(block), SIZE);
}

fn copy(copier: &impl Copier, slot: usize, block: &Allocation) {
    kernel(copier, slot, block);
    block.record_stream(copier.stream()).unwrap();
}

#[track_caller]
fn check_slots(copier: &impl Copier, values: &[u8]) {
    for (slot, &value) in values.iter().enumerate() {
        assert!(all_are(&copier.slot(slot, SIZE), value), "slot {slot}");
    }
}

pub fn only_the_captures_streams_allocate_from_its_pool<C: Copier + Sync>() {
    let (host, [copier, other]) = open::<C, 2>();
    let mut kept = Vec::new();
    let graph = capture(&host, &copier, || {
        kept.push(new(&host, 1, 0));
        kept.push(on_stream(&other, || new(&host, 10, 0)));
        std::thread::scope(|scope| {
            let loader = scope.spawn(|| new(&host, 100, 0));
            let worker = scope.spawn(|| on_stream(&copier, || new(&host, 1000, 0)));
            kept.extend([loader, worker].map(|thread| thread.join().unwrap()));
        });
        assert!(pool(&host, POOL).unwrap().recording);
    });
    kept.push(on_stream(&copier, || new(&host, 10_000, 0)));
    let [default, private] = [PoolId::DEFAULT, POOL].map(|id| pool(&host, id).unwrap());
    assert_eq!(default.stats.requested_bytes, 10_110);
    assert_eq!(private.stats.requested_bytes, 1001);
    assert_eq!((private.use_count, private.recording), (1, false));
    assert_eq!(private.blocks[0].holds, [Hold::Owner, Hold::Graph]);
    drop((graph, kept));
    ends_empty(&host);
}

pub fn an_untouched_block_is_reused_in_its_pool_alone<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let mut addresses = Vec::new();
    let mut unused = || addresses.push(address(&new(&host, SIZE, 1)));
    let first = capture(&host, &copier, || (0..3).for_each(|_| unused()));
    let second = capture(&host, &copier, unused);
    assert_eq!(addresses, [addresses[0]; 4]);
    assert_eq!(pool(&host, POOL).unwrap().use_count, 2);

    drop(first);
    host.trim().unwrap();
    scribble(&host, SIZE);
    let other = PooledGraph::capture(&host, &copier, PoolId(2, 0), || {
        assert_ne!(address(&new(&host, SIZE, 2)), addresses[0]);
    });
    assert_eq!(pool(&host, POOL).unwrap().stats.graph_held_bytes, SIZE);
    assert_eq!(host.stats().graph_held_bytes, 2 * SIZE);
    drop((second, other));
    ends_empty(&host);
}

pub fn a_block_that_a_kernel_could_read_is_not_reused<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let first = capture(&host, &copier, || {
        kernel(&copier, 0, &new(&host, SIZE, 1));
        copy(&copier, 1, &new(&host, SIZE, 2));
        drop(new(&host, SIZE, 0xEE));
    });
    let second = capture(&host, &copier, || {
        copy(&copier, 2, &new(&host, SIZE, 3));
        drop([(); 4].map(|()| new(&host, SIZE, 0xEE)));
    });
    scribble(&host, SIZE);
    for graph in [&second, &first, &second] {
        copier.replay(&graph.graph);
    }
    check_slots(&copier, &[1, 2, 3]);
}

pub fn a_graph_holds_the_live_blocks_of_its_pool<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let mut shared = None;
    let first = capture(&host, &copier, || shared = Some(new(&host, SIZE, 1)));
    let second = capture(&host, &copier, || {
        kernel(&copier, 0, shared.as_ref().unwrap())
    });
    drop((first, shared));
    drop(capture(&host, &copier, || drop(new(&host, SIZE, 0xEE))));
    copier.stall();
    copier.replay(&second.graph);
    drop(second);
    assert_eq!(pool(&host, POOL).unwrap().use_count, 0);
    scribble(&host, SIZE);
    check_slots(&copier, &[1]);
    ends_empty(&host);
}

pub fn a_hold_outlasts_the_last_replay<C: Copier>() {
    let (host, [copier, elsewhere]) = open::<C, 2>();
    let early = new(&host, SIZE, 1);
    let graph = copier.capture(|| copy(&copier, 0, &early)).unwrap();
    elsewhere.stall();
    elsewhere.replay(&graph);
    drop((graph, early));
    scribble(&host, SIZE);
    assert_eq!(host.stats().graph_held_bytes, SIZE);
    elsewhere.finish(1);
    check_slots(&copier, &[1]);
    ends_empty(&host);
}

pub fn a_thousand_cycles_leave_memory_flat<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let keeps_the_pool = capture(&host, &copier, || {});
    for cycle in 0..1000 {
        let (value, early) = (cycle as u8, new(&host, SIZE, !(cycle as u8)));
        let id = [POOL, PoolId(0, cycle)][cycle as usize % 2];
        let graph = PooledGraph::capture(&host, &copier, id, || {
            copy(&copier, 0, &new(&host, SIZE, value));
            copy(&copier, 1, &early);
        });
        drop(early);
        copier.replay(&graph.unwrap().graph);
        check_slots(&copier, &[value, !value]);
        // What is left is the one idle range of the shared pool.
        eventually(|| host.stats().active_bytes.current == 0);
    }
    assert_eq!(host.stats().reserved_bytes.peak as usize, 2 * MIB);
    eventually(|| host.pools(Detail::Totals).len() == 2);
    drop(keeps_the_pool);
    ends_empty(&host);
}

pub fn the_capturing_thread_may_grow_and_trim<C: Copier>() {
    let (host, [copier, other]) = open::<C, 2>();
    other.send(&new(&host, 4 * MIB, 0));
    other.finish(1);
    let graph = capture(&host, &copier, || {
        assert_eq!(host.trim().unwrap(), 4 * MIB);
        copier.send(&new(&host, 12 * MIB, 1));
    });
    copier.replay(&graph.graph);
    assert!(all_are(&copier.finish(12 * MIB), 1));
    assert_eq!(pool(&host, POOL).unwrap().stats.driver_allocations, 1);
}

pub fn a_branch_allocates_and_holds_like_its_origin<C: Copier>() {
    let (host, [copier, branch]) = open::<C, 2>();
    let (eager, early) = (new(&host, SIZE, 1), new(&host, SIZE, 2));
    let until_free = pinhold_core::Covers::UntilFreeOnLastingStream;
    kernel(&branch, 0, &eager);
    host.record_stream(address(&eager), branch.stream(), until_free)
        .unwrap();
    let graph = capture(&host, &copier, || {
        copier.fork(&branch, || {
            drop(eager);
            copy(&branch, 1, &early);
            on_stream(&branch, || kernel(&branch, 2, &new(&host, SIZE, 3)));
        });
        // The origin's own work did not change between this block's birth and its free.
        let made_on_the_origin = new(&host, SIZE, 4);
        copier.fork(&branch, || {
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

pub fn two_threads_capture_at_once<C: Copier + Sync>() {
    let (host, copiers) = open::<C, 2>();
    let together = Barrier::new(2);
    std::thread::scope(|scope| {
        for (me, copier) in (1u8..).zip(&copiers) {
            let (host, together, id) = (&host, &together, PoolId(me.into(), 0));
            scope.spawn(move || {
                let graph = PooledGraph::capture(host, copier, id, || {
                    together.wait();
                    for slot in 0..8 * me {
                        copy(copier, slot.into(), &new(host, SIZE, 100 * me + slot));
                    }
                    together.wait();
                });
                together.wait();
                let held = pool(host, id).unwrap().stats.graph_held_bytes;
                together.wait();
                copier.replay(&graph.unwrap().graph);
                check_slots(copier, &Vec::from_iter((0..8 * me).map(|n| 100 * me + n)));
                assert_eq!(held, 8 * usize::from(me) * SIZE);
            });
        }
    });
    ends_empty(&host);
}

pub fn a_capture_on_a_per_thread_stream_is_not_ended_by_other_threads<C: Copier + Sync>() {
    let (host, [copier, branch]) = open::<C, 2>();
    let copier = copier.on_per_thread_stream();
    let elsewhere =
        |work: &(dyn Fn() + Sync)| std::thread::scope(|s| s.spawn(work).join().unwrap());
    let graph = capture(&host, &copier, || {
        copier.fork(&branch, || {
            elsewhere(&|| on_stream(&branch, || kernel(&branch, 0, &new(&host, SIZE, 1))));
        });
        kernel(&copier, 0, &new(&host, SIZE, 2));
        elsewhere(&|| drop(new(&host, SIZE, 0xEE)));
        kernel(&copier, 1, &new(&host, SIZE, 3));
    });
    scribble(&host, SIZE);
    copier.replay(&graph.graph);
    check_slots(&copier, &[2, 3]);
    check_slots(&branch, &[1]);
    drop(graph);
    ends_empty(&host);
}

pub fn rising_sizes_do_not_add_up_in_a_shared_pool<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let keeps_the_pool = capture(&host, &copier, || {});
    let largest = 200 * 32 * KIB;
    for size in (32 * KIB..=largest).step_by(32 * KIB) {
        drop(capture(&host, &copier, || {
            copier.send(&new(&host, size, 1))
        }));
        eventually(|| host.stats().active_bytes.current == 0);
        host.trim().unwrap();
    }
    // Exact ranges take 40 times the largest.
    assert!(pool(&host, POOL).unwrap().stats.graph_held_bytes <= 4 * largest);
    drop(keeps_the_pool);
    ends_empty(&host);
}

/// As for a graph that is captured from C++, where nothing says that the capture is about to end.
pub fn a_record_is_enough_for_a_graph_to_be_watched<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let (early, mut shared) = (new(&host, SIZE, 2), None);
    drop(capture(&host, &copier, || {
        shared = Some(new(&host, SIZE, 1))
    }));
    let graph = on_stream(&copier, || {
        host.begin_pool(POOL, Box::new(CurrentStream)).unwrap();
        copier.capture(|| {
            kernel(&copier, 0, shared.as_ref().unwrap());
            copy(&copier, 1, &early);
        })
    });
    copier.stall();
    copier.replay(&graph.unwrap());
    drop(shared);
    assert!(host.end_pool(POOL) && host.release_pool(POOL));
    scribble(&host, SIZE);
    check_slots(&copier, &[1, 2]);
}

pub fn the_innermost_of_a_scope_and_a_capture_wins<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let named = host.create_pool("named", None).unwrap();
    let outer = named.enter().unwrap();
    let graph = capture(&host, &copier, || {
        drop(new(&host, KIB, 0));
        let _inner = named.enter().unwrap();
        kernel(&copier, 0, &new(&host, SIZE, 1));
    });
    assert_eq!(named.stats().graph_held_bytes, SIZE);
    assert_eq!(pool(&host, POOL).unwrap().stats.graph_held_bytes, KIB);
    drop((new(&host, SIZE, 0xEE), outer));
    named.close().unwrap();
    scribble(&host, SIZE);
    copier.replay(&graph.graph);
    check_slots(&copier, &[1]);
    drop(graph);
    ends_empty(&host);
}

pub fn a_resumed_capture_is_released_once<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let graph = capture(&host, &copier, || {
        let before = new(&host, SIZE, 1);
        assert!(host.end_pool(POOL));
        host.begin_pool(POOL, Box::new(CurrentStream)).unwrap();
        kernel(&copier, 0, &before);
        drop(before);
        kernel(&copier, 1, &new(&host, SIZE, 2));
    });
    assert_eq!(pool(&host, POOL).unwrap().use_count, 1);
    scribble(&host, SIZE);
    copier.replay(&graph.graph);
    check_slots(&copier, &[1, 2]);
    drop(graph);
    ends_empty(&host);
}
