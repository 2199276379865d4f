//! Recordings by a filter alone, and those whose graph cannot be looked at.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use pinhold_core::driver::StreamRef;
use pinhold_core::{Allocation, Detail, Error, Filter, HostAllocator, PoolId};
use pinhold_cpu::Call;
use pinhold_suite::{Copier, CpuCopier, CurrentStream, KIB, MIB, all_are, filled, on_stream};

use crate::open;

const POOL: PoolId = PoolId(0, 1);

struct ByThread(ThreadId, #[allow(dead_code)] Arc<()>);

impl Filter for ByThread {
    fn announces_capture(&self) -> bool {
        false
    }

    fn current_stream(&self) -> Option<StreamRef> {
        CurrentStream.current_stream()
    }

    fn accepts(&self) -> bool {
        thread::current().id() == self.0
    }
}

fn begin(host: &HostAllocator, id: PoolId, alive: &Arc<()>) -> Result<(), Error> {
    host.begin_pool(
        id,
        Box::new(ByThread(thread::current().id(), alive.clone())),
    )
}

fn requested(host: &HostAllocator) -> Vec<usize> {
    let pools = host.pools(Detail::Totals);
    pools.iter().map(|p| p.stats.requested_bytes).collect()
}

#[test]
fn outside_a_capture_the_filter_decides_and_the_last_begun_wins() {
    let ((_, host), alive) = (open(None), Arc::default());
    begin(&host, POOL, &alive).unwrap();
    let _outer = host.allocate(1).unwrap();
    begin(&host, PoolId(0, 2), &alive).unwrap();
    let _inner = host.allocate(10).unwrap();
    let _other = thread::scope(|s| s.spawn(|| host.allocate(100)).join().unwrap());
    assert!(matches!(
        begin(&host, POOL, &alive),
        Err(Error::AlreadyRecording(POOL))
    ));
    begin(&host, PoolId::DEFAULT, &alive).unwrap_err();
    assert!(host.end_pool(POOL) && host.end_pool(PoolId(0, 2)));
    let _after = host.allocate(1000).unwrap();
    assert_eq!(requested(&host), [1100, 1, 10]);
    assert_eq!(Arc::strong_count(&alive), 1, "a filter was kept");
}

#[test]
fn a_plain_filter_outlasts_captures_and_their_graphs_hold_its_blocks() {
    let ((gpu, host), alive) = (open(None), Arc::default());
    let copier = CpuCopier::on(&gpu);
    let upload = |block: Allocation| assert!(copier.upload(block.as_ptr() as usize, KIB));
    on_stream(&copier, || {
        begin(&host, POOL, &alive).unwrap();
        begin(&host, POOL, &alive).unwrap_err();
        let graph = copier.capture(|| upload(filled(host.allocate(KIB).unwrap(), 1)));
        let _next = filled(host.allocate(KIB).unwrap(), 2);
        assert_eq!(requested(&host), [0, KIB]);
        copier.replay(&graph.unwrap());
    });
    assert!(all_are(&copier.finish(KIB), 1));
}

#[test]
fn a_large_graph_is_counted_only_for_blocks_that_are_worth_it() {
    let (gpu, host) = open(None);
    let copier = CpuCopier::on(&gpu);
    let source = host.allocate(1).unwrap();
    let reuses = |size| {
        let [first, second] = [(); 2].map(|()| host.allocate(size).unwrap().as_ptr());
        first == second
    };
    let body = || {
        let mut kept = Vec::new();
        for _ in 0..2000 {
            kept.push(host.allocate(KIB).unwrap());
            assert!(copier.upload(source.as_ptr() as usize, 1));
        }
        drop(kept);
        assert!(gpu.calls(Call::WatchGraph) < 140);
        assert_eq!((reuses(KIB), reuses(MIB)), (false, true));
    };
    on_stream(&copier, || {
        host.begin_pool(POOL, Box::new(CurrentStream)).unwrap();
        copier.capture(body).unwrap();
    });
}

#[test]
fn a_private_pool_keeps_its_memory_even_at_the_limit() {
    let ((gpu, host), alive) = (open(Some(2 * MIB)), Arc::default());
    for _ in 0..2 {
        begin(&host, POOL, &alive).unwrap();
        drop(host.allocate(2 * MIB).unwrap());
        assert!(host.end_pool(POOL));
    }
    assert!(host.release_pool(POOL));
    assert!(matches!(host.allocate(1), Err(Error::OutOfMemory(e)) if e.held == 2 * MIB));
    assert!(host.release_pool(POOL) && !host.release_pool(POOL));
    drop(host.allocate(1).unwrap());

    // A pool that is never released goes with its allocator.
    begin(&host, POOL, &alive).unwrap();
    drop((host.allocate(MIB).unwrap(), host));
    assert_eq!(gpu.live_objects(), (0, 0));
}

#[test]
fn a_release_never_takes_a_named_pools_own_use() {
    let ((_, host), alive) = (open(None), Arc::default());
    let named = host.create_pool("named", None).unwrap();
    begin(&host, named.id(), &alive).unwrap();
    drop(host.allocate(KIB));
    assert!(host.end_pool(named.id()) && host.release_pool(named.id()));
    assert!(!host.release_pool(named.id()));
    assert_eq!(named.stats().reserved_bytes.current as usize, KIB);
}

#[test]
fn a_graph_that_was_never_seen_holds_until_its_pool_is_released() {
    let (gpu, host) = open(None);
    let copier = CpuCopier::on(&gpu);
    let capture = |body: &mut dyn FnMut()| {
        on_stream(&copier, || {
            host.begin_pool(POOL, Box::new(CurrentStream)).unwrap();
            let graph = copier.capture(body).unwrap();
            assert!(host.end_pool(POOL));
            graph
        })
    };
    let mut block = None;
    drop(capture(&mut || {
        block = Some(filled(host.allocate(KIB).unwrap(), 1))
    }));
    let unseen =
        capture(&mut || assert!(copier.upload(block.as_ref().unwrap().as_ptr() as _, KIB)));
    assert!(host.release_pool(POOL));
    drop(block);
    drop(capture(&mut || {
        drop(filled(host.allocate(KIB).unwrap(), 2))
    }));
    copier.replay(&unseen);
    assert!(all_are(&copier.finish(KIB), 1));
    assert!(host.release_pool(POOL) && host.release_pool(POOL));
    assert_eq!((host.stats().held_bytes(), requested(&host)), (0, vec![0]));
}

#[test]
fn where_the_driver_cannot_say_a_hold_stays() {
    // The calls are the watch, and the count of nodes at the allocation and at the free.
    for (failing_call, held_afterwards) in [(0, KIB), (1, 0), (2, 0)] {
        let (gpu, host) = open(None);
        let copier = CpuCopier::on(&gpu);
        gpu.fail(Call::WatchGraph, failing_call, 1);
        let graph = on_stream(&copier, || {
            host.begin_pool(POOL, Box::new(CurrentStream)).unwrap();
            copier.capture(|| drop(host.allocate(KIB)))
        });
        let is_held = host.stats().active_bytes.current > 0;
        assert_eq!(is_held, failing_call > 0);
        assert!(host.end_pool(POOL) && host.release_pool(POOL));
        drop(graph);
        assert_eq!(host.stats().held_bytes(), held_afterwards);
    }
}
