//! Captures that fail, and calls that come out of order.

use pinhold_core::{Error, HostAllocator, PoolId, after_capture_fails};
use pinhold_suite::{CurrentStream, KIB, Lane, PooledGraph, all_are, on_stream};

use crate::{ends_empty, eventually, new, open, pool};

const POOL: PoolId = PoolId(0, 1);

fn fail(host: &HostAllocator, lane: &impl Lane, body: impl FnOnce()) {
    let graph = PooledGraph::capture(host, lane, POOL, || {
        body();
        lane.spoil();
    });
    assert!(graph.is_none());
}

fn works<'a, L: Lane>(host: &'a HostAllocator, lane: &L, value: u8) -> PooledGraph<'a, L> {
    let graph = PooledGraph::capture(host, lane, POOL, || lane.send(&new(host, KIB, value)));
    let graph = graph.expect("the capture broke");
    lane.replay(&graph.graph);
    assert!(all_are(&lane.finish(KIB), value));
    graph
}

pub fn a_second_begin_is_refused<L: Lane>() {
    let (host, [lane, other]) = open::<L, 2>();
    let graph = PooledGraph::capture(&host, &lane, POOL, || {
        for stream in [&lane, &other] {
            let again = on_stream(stream, || host.begin_pool(POOL, Box::new(CurrentStream)));
            assert!(matches!(again, Err(Error::AlreadyRecording(POOL))));
        }
        lane.send(&new(&host, KIB, 1));
    });
    let report = pool(&host, POOL).unwrap();
    assert_eq!((report.use_count, report.stats.graph_held_bytes), (1, KIB));
    drop(graph.unwrap());
    assert!(!host.release_pool(POOL) && !host.end_pool(POOL));
    ends_empty(&host);
}

pub fn a_begin_inside_another_capture_takes_no_graphs_use<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let good = works(&host, &lane, 1);
    let other = PooledGraph::capture(&host, &lane, PoolId(0, 2), || {
        host.begin_pool(POOL, Box::new(CurrentStream)).unwrap();
    });
    let report = pool(&host, POOL).unwrap();
    assert_eq!((report.use_count, report.recording), (1, false));
    drop((good, other));
    ends_empty(&host);
}

pub fn a_failed_capture_needs_no_end<L: Lane + Sync>() {
    let (host, [lane]) = open::<L, 1>();
    let early = new(&host, KIB, 1);
    let bodies: [&dyn Fn(); 3] = [&|| {}, &|| lane.send(&early), &|| {
        lane.send(&new(&host, KIB, 2))
    }];
    for body in bodies {
        // The next capture finds out, whichever thread makes it.
        fail(&host, &lane, body);
        drop(works(&host, &lane, 3));
        fail(&host, &lane, body);
        std::thread::scope(|scope| scope.spawn(|| drop(works(&host, &lane, 4))).join().unwrap());

        // So does the next request, which goes to the default pool.
        fail(&host, &lane, body);
        let next = on_stream(&lane, || new(&host, 1, 5));
        eventually(|| pool(&host, POOL).is_none());
        assert_eq!(host.stats().requested_bytes, KIB + next.size());

        // And a thread that says so has settled it for all others.
        fail(&host, &lane, body);
        after_capture_fails();
        std::thread::scope(|scope| {
            scope.spawn(|| eventually(|| pool(&host, POOL).is_none()));
        });
    }
    drop(early);
    ends_empty(&host);
}

pub fn a_failure_leaves_a_shared_pool_as_it_was<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let mut shared = None;
    let maker = PooledGraph::capture(&host, &lane, POOL, || shared = Some(new(&host, KIB, 0)));
    fail(&host, &lane, || {});
    fail(&host, &lane, || lane.send(&new(&host, KIB, 2)));
    drop((maker, shared));
    let good = works(&host, &lane, 1);
    fail(&host, &lane, || lane.send(&new(&host, KIB, 3)));

    eventually(|| host.stats().active_bytes.current as usize == KIB);
    let report = pool(&host, POOL).unwrap();
    assert_eq!((report.use_count, report.recording), (1, false));
    lane.replay(&good.graph);
    assert!(all_are(&lane.finish(KIB), 1));
    drop(good);
    ends_empty(&host);
}

/// Newer releases of torch do end and release a failed capture.
pub fn an_end_may_still_come_after_a_failure<L: Lane>() {
    let (host, [lane]) = open::<L, 1>();
    let good = works(&host, &lane, 1);
    for noticed in [false, true] {
        fail(&host, &lane, || lane.send(&new(&host, KIB, 2)));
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
