//! The cost of each hot path on the `cpu` driver, as the number of live blocks grows.

use std::hint::black_box;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use pinhold_core::{Allocation, Covers, HostAllocator};
use pinhold_cpu::CpuDriver;

const SMALL: usize = 4 << 10;
/// Too large for a thread's cache.
const LARGE: usize = 256 << 10;
const BATCH: u64 = 1000;

/// `count` live blocks of mixed sizes, with a free gap for each.
fn fragment(host: &HostAllocator, count: usize) -> Vec<Allocation> {
    let mut rng = fastrand::Rng::with_seed(1);
    let all: Vec<_> = (0..2 * count)
        .map(|_| host.allocate(rng.usize(1..2048)).unwrap())
        .collect();
    all.into_iter().step_by(2).collect()
}

/// One thread allocates batches, and another frees them.
fn cross_thread(host: &HostAllocator, iterations: u64) -> Duration {
    let (send, receive) = mpsc::sync_channel::<Vec<Allocation>>(2);
    let started = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(move || receive.into_iter().for_each(drop));
        for first in (0..iterations).step_by(BATCH as usize) {
            let batch =
                (first..iterations.min(first + BATCH)).map(|_| host.allocate(SMALL).unwrap());
            send.send(batch.collect()).unwrap();
        }
        drop(send);
    });
    started.elapsed()
}

fn hot_paths(criterion: &mut Criterion) {
    for count in [1_000, 30_000, 1_000_000] {
        let gpu = CpuDriver::default();
        let (host, stream) = (HostAllocator::new(Arc::new(gpu.clone())), gpu.stream());
        let live = fragment(&host, count);
        let inside: Vec<usize> = live
            .iter()
            .map(|b| b.as_ptr() as usize + b.size() - 1)
            .collect();
        let mut rng = fastrand::Rng::with_seed(2);
        let mut time = |name: &str, operation: &mut dyn FnMut()| {
            criterion.bench_with_input(BenchmarkId::new(name, count), &(), |b, ()| {
                b.iter(&mut *operation)
            });
        };
        time("hit", &mut || {
            drop(black_box(host.allocate(black_box(SMALL))))
        });
        time("miss", &mut || {
            drop(black_box(host.allocate(black_box(LARGE))))
        });
        time("record_and_reclaim", &mut || {
            let block = host.allocate(SMALL).unwrap();
            host.record_stream(
                block.as_ptr() as usize,
                stream.as_ref(),
                Covers::UntilFreeOnLastingStream,
            )
            .unwrap();
        });
        // The first shows the algorithm's cost. The second adds the processor's cache misses.
        time("lookup_among_1000", &mut || {
            black_box(host.find(inside[rng.usize(..1000) * (count / 1000)]));
        });
        time("lookup_among_all", &mut || {
            black_box(host.find(inside[rng.usize(..count)]));
        });
        criterion.bench_with_input(
            BenchmarkId::new("cross_thread_free", count),
            &(),
            |b, ()| {
                b.iter_custom(|iterations| cross_thread(&host, iterations));
            },
        );
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(600))
        .nresamples(2000);
    targets = hot_paths
}
criterion_main!(benches);
