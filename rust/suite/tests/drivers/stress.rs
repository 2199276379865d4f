//! A short soak, and races with the end of a capture.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pinhold_core::device::{DeviceAllocator, Heap};
use pinhold_core::driver::CaptureStatus;
use pinhold_core::{Collective, HostAllocator, PoolId, before_capture_ends};
use pinhold_suite::{Copier, CudaCopier, KIB, Listener, PooledGraph, Soak, on_stream};

use crate::{ends_empty, eventually, new};

/// Asking for the id of a capture as it ends crashes driver 580 within a few hundred.
const CAPTURES: usize = 3000;

pub fn threads_never_see_each_others_bytes<C: Copier + Sync>() {
    let soak = Soak::<C, 8>::open();
    soak.round(1, 3000, 1);
    soak.round(2, 30_000, 64);
    eventually(|| soak.leftover() == 0);
}

/// Repeats `capture`, while another thread repeats `meanwhile`.
fn race(capture: impl Fn(), meanwhile: impl Fn() + Sync) {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                meanwhile();
            }
        });
        let captures = std::panic::AssertUnwindSafe(|| (0..CAPTURES).for_each(|_| capture()));
        let outcome = std::panic::catch_unwind(captures);
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

pub fn any_thread_may_ask_for_the_status_of_a_capture_as_it_ends<C: Copier + Sync>() {
    let (driver, [copier, branch, eager]) = C::open();
    let [origin, forked, other] =
        [&copier, &branch, &eager].map(|it| driver.resolve(it.stream()).unwrap());
    let capture = || {
        let graph = copier.capture(|| {
            assert!(!driver.share_a_capture(origin, forked));
            copier.fork(&branch, || assert!(driver.share_a_capture(origin, forked)));
            assert_eq!(
                driver.capture_status(forked).unwrap(),
                CaptureStatus::Active
            );
        });
        assert!(graph.is_some() && !driver.share_a_capture(origin, forked));
    };
    race(capture, || {
        let status = driver.capture_status(origin).unwrap();
        assert!(matches!(
            status,
            CaptureStatus::None | CaptureStatus::Active
        ));
        assert!(!driver.share_a_capture(origin, other) && !driver.share_a_capture(forked, other));
    });
}

/// torch announces a capture to both of its allocators.
struct Both<'a>(&'a HostAllocator, &'a Heap);

impl Listener for Both<'_> {
    fn begin(&self, pool: PoolId) {
        self.0.begin(pool);
        self.1.begin(pool);
    }

    fn end(&self, pool: PoolId) -> bool {
        self.0.end(pool) & self.1.end(pool)
    }

    fn release(&self, pool: PoolId) -> bool {
        self.0.release(pool) & self.1.release(pool)
    }
}

pub fn another_thread_may_allocate_and_free_as_a_capture_ends<C: Copier + Sync>() {
    let (driver, [copier, loader]) = C::open();
    let (host, device) = (
        HostAllocator::new(driver.clone()),
        DeviceAllocator::new(driver),
    );
    let (heap, source) = (device.device(0).unwrap(), new(&host, KIB, 1));
    let capture = || {
        let send = || copier.send(&source);
        assert!(PooledGraph::capture(&Both(&host, heap), &copier, PoolId(0, 1), send).is_some());
    };
    race(capture, || {
        drop(new(&host, KIB, 2));
        assert!(heap.free(heap.allocate(KIB, loader.client_stream()).unwrap()));
    });
    drop(source);
    ends_empty(&host);
}

/// Captures with a branch, while another thread repeats `meanwhile` on the origin and then on the
/// branch. With `spoils`, a third of the captures are invalidated.
fn race_with_announced_ends(
    streams @ [origin, branch]: &[CudaCopier; 2],
    spoils: bool,
    meanwhile: impl Fn(&CudaCopier) + Sync,
) {
    let count = Cell::new(0);
    let capture = || {
        let is_spoiled = spoils && count.replace(count.get() + 1) % 3 == 0;
        let mut _ending = None;
        let graph = origin.capture(|| {
            origin.fork(branch, || {});
            if is_spoiled {
                origin.spoil();
            }
            _ending = origin.announce_end();
            before_capture_ends(origin.stream());
        });
        assert_eq!(graph.is_none(), is_spoiled);
    };
    for stream in streams {
        race(capture, || meanwhile(stream));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn another_thread_may_record_the_streams_of_a_capture_whose_end_is_announced() {
    let (driver, [origin, branch, loader]) = CudaCopier::open();
    let device = DeviceAllocator::new(driver);
    let heap = device.device(0).unwrap();
    let block = heap.allocate(KIB, loader.client_stream()).unwrap();
    race_with_announced_ends(&[origin, branch], true, |stream| {
        assert!(heap.record_stream(block, stream.client_stream()).unwrap());
        // The capturing thread needs the table's lock too.
        std::thread::yield_now();
    });
    assert!(heap.free(block));
    eventually(|| heap.trim().is_ok() && heap.reserved() == 0);
}

#[test]
#[ignore = "needs a GPU"]
fn another_thread_may_record_the_streams_of_a_capture_whose_start_alone_is_announced() {
    let (driver, [origin, branch, loader]) = CudaCopier::open();
    let device = DeviceAllocator::new(driver);
    let heap = device.device(0).unwrap();
    let block = heap.allocate(KIB, loader.client_stream()).unwrap();
    let capture = || {
        let graph = on_stream(&origin, || {
            heap.begin(PoolId(0, 1));
            origin.capture(|| {
                assert!(heap.free(heap.allocate(KIB, origin.client_stream()).unwrap()));
                origin.fork(&branch, || {});
            })
        });
        assert!(graph.is_some());
        assert!(heap.end(PoolId(0, 1)) && heap.release(PoolId(0, 1)));
    };
    for (stream, allocates) in [(&origin, false), (&branch, false), (&branch, true)] {
        race(capture, || {
            // A request drops the recording once it finds that the origin has left the capture.
            if allocates {
                assert!(heap.free(heap.allocate(KIB, loader.client_stream()).unwrap()));
            }
            assert!(heap.record_stream(block, stream.client_stream()).unwrap());
            std::thread::yield_now();
        });
    }
    assert!(heap.free(block));
    eventually(|| heap.trim().is_ok() && heap.reserved() == 0);
}

/// The allocator first asks whether the stream is capturing, but a capture can begin after that.
#[test]
#[ignore = "needs a GPU"]
fn another_thread_may_record_events_on_the_streams_of_a_capture_whose_end_is_announced() {
    let (driver, streams) = CudaCopier::open();
    let host = HostAllocator::new(driver);
    let block = new(&host, KIB, 1);
    race_with_announced_ends(&streams, false, |stream| {
        block.record_stream(stream.stream()).unwrap();
        // This also gives the capturing thread time to take the table's lock.
        let _ = block.is_idle().unwrap();
    });
    drop(block);
    ends_empty(&host);
}

#[test]
#[ignore = "needs a GPU"]
fn another_thread_may_drop_the_collectives_of_a_capture_whose_end_is_announced() {
    let (driver, [origin, branch]) = CudaCopier::open();
    let finished = Mutex::new(Vec::new());
    let capture = || {
        let mut _ending = None;
        let graph = origin.capture(|| {
            let mut collectives = [(); 4].map(|()| Collective::default());
            origin.fork(&branch, || {
                for each in &mut collectives {
                    each.run_on(driver.clone(), branch.stream()).unwrap();
                    each.wait_on(origin.stream()).unwrap();
                }
            });
            finished.lock().unwrap().extend(collectives);
            _ending = origin.announce_end();
        });
        assert!(graph.is_some());
    };
    race(capture, || {
        let last = finished.lock().unwrap().pop();
        drop(last);
    });
}
