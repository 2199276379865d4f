//! Captures that fail, and calls that come out of order.

use pinhold_core::{Error, HostAllocator, PoolId, after_capture_fails};
use pinhold_suite::{Copier, CurrentStream, KIB, PooledGraph, all_are, on_stream};

use crate::{ends_empty, eventually, new, open, pool};

const POOL: PoolId = PoolId(0, 1);

fn fail(host: &HostAllocator, copier: &impl Copier, body: impl FnOnce()) {
    let graph = PooledGraph::capture(host, copier, POOL, || {
        body();
        copier.spoil();
    });
    assert!(graph.is_none());
}

fn works<'a, C: Copier>(host: &'a HostAllocator, copier: &C, value: u8) -> PooledGraph<'a, C> {
    let graph = PooledGraph::capture(host, copier, POOL, || copier.send(&new(host, KIB, value)));
    let graph = graph.expect("the capture broke");
    copier.replay(&graph.graph);
    assert!(all_are(&copier.finish(KIB), value));
    graph
}

pub fn a_second_begin_is_refused<C: Copier>() {
    let (host, [copier, other]) = open::<C, 2>();
    let graph = PooledGraph::capture(&host, &copier, POOL, || {
        for stream in [&copier, &other] {
            let again = on_stream(stream, || host.begin_pool(POOL, Box::new(CurrentStream)));
            assert!(matches!(again, Err(Error::AlreadyRecording(POOL))));
        }
        copier.send(&new(&host, KIB, 1));
    });
    let report = pool(&host, POOL).unwrap();
    assert_eq!((report.use_count, report.stats.graph_held_bytes), (1, KIB));
    drop(graph.unwrap());
    assert!(!host.release_pool(POOL) && !host.end_pool(POOL));
    ends_empty(&host);
}

pub fn a_begin_inside_another_capture_takes_no_graphs_use<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let good = works(&host, &copier, 1);
    let other = PooledGraph::capture(&host, &copier, PoolId(0, 2), || {
        host.begin_pool(POOL, Box::new(CurrentStream)).unwrap();
    });
    let report = pool(&host, POOL).unwrap();
    assert_eq!((report.use_count, report.recording), (1, false));
    drop((good, other));
    ends_empty(&host);
}

pub fn a_failed_capture_needs_no_end<C: Copier + Sync>() {
    let (host, [copier]) = open::<C, 1>();
    let early = new(&host, KIB, 1);
    let bodies: [&dyn Fn(); 3] = [&|| {}, &|| copier.send(&early), &|| {
        copier.send(&new(&host, KIB, 2))
    }];
    for body in bodies {
        // The next capture finds out, whichever thread makes it.
        fail(&host, &copier, body);
        drop(works(&host, &copier, 3));
        fail(&host, &copier, body);
        std::thread::scope(|scope| {
            scope
                .spawn(|| drop(works(&host, &copier, 4)))
                .join()
                .unwrap()
        });

        // So does the next request, which goes to the default pool.
        fail(&host, &copier, body);
        let next = on_stream(&copier, || new(&host, 1, 5));
        eventually(|| pool(&host, POOL).is_none());
        assert_eq!(host.stats().requested_bytes, KIB + next.size());

        // And a thread that says so has settled it for all others.
        fail(&host, &copier, body);
        after_capture_fails();
        std::thread::scope(|scope| {
            scope.spawn(|| eventually(|| pool(&host, POOL).is_none()));
        });
    }
    drop(early);
    ends_empty(&host);
}

pub fn a_failure_leaves_a_shared_pool_as_it_was<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let mut shared = None;
    let maker = PooledGraph::capture(&host, &copier, POOL, || shared = Some(new(&host, KIB, 0)));
    fail(&host, &copier, || {});
    fail(&host, &copier, || copier.send(&new(&host, KIB, 2)));
    drop((maker, shared));
    let good = works(&host, &copier, 1);
    fail(&host, &copier, || copier.send(&new(&host, KIB, 3)));

    eventually(|| host.stats().active_bytes.current as usize == KIB);
    let report = pool(&host, POOL).unwrap();
    assert_eq!((report.use_count, report.recording), (1, false));
    copier.replay(&good.graph);
    assert!(all_are(&copier.finish(KIB), 1));
    drop(good);
    ends_empty(&host);
}

/// Newer releases of torch do end and release a failed capture.
pub fn an_end_may_still_come_after_a_failure<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    let good = works(&host, &copier, 1);
    for noticed in [false, true] {
        fail(&host, &copier, || copier.send(&new(&host, KIB, 2)));
        if noticed {
            after_capture_fails();
        }
        assert!(host.end_pool(POOL));
        assert_eq!(pool(&host, POOL).unwrap().use_count, 2);
        assert!(host.release_pool(POOL));
    }
    drop(good);
    ends_empty(&host);
}
