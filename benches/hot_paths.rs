//! The cost of each hot path on the `cpu` driver, as the number of live blocks grows.

use std::hint::black_box;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use pinhold_core::device::{ClientStream, DeviceAllocator};
use pinhold_core::driver::StreamRef;
use pinhold_core::{Allocation, Covers, HostAllocator};
use pinhold_cpu::CpuDriver;
use pinhold_symm::{Directory, Endpoint, RankTable, Wait};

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

fn time(criterion: &mut Criterion, name: &str, count: usize, mut operation: impl FnMut()) {
    criterion.bench_with_input(BenchmarkId::new(name, count), &(), |b, ()| {
        b.iter(&mut operation)
    });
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
        time(criterion, "hit", count, || {
            drop(black_box(host.allocate(black_box(SMALL))))
        });
        // A size that repeated would come from the thread's cache.
        let mut sizes = [LARGE, LARGE + 4096].into_iter().cycle();
        time(criterion, "miss", count, || {
            drop(black_box(host.allocate(sizes.next().unwrap())))
        });
        time(criterion, "record_and_reclaim", count, || {
            let block = host.allocate(SMALL).unwrap();
            host.record_stream(
                block.as_ptr() as usize,
                stream.as_ref(),
                Covers::UntilFreeOnLastingStream,
            )
            .unwrap();
        });
        // The first shows the algorithm's cost. The second adds the processor's cache misses.
        time(criterion, "lookup_among_1000", count, || {
            black_box(host.find(inside[rng.usize(..1000) * (count / 1000)]));
        });
        time(criterion, "lookup_among_all", count, || {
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

fn device_paths(criterion: &mut Criterion) {
    for count in [1_000, 30_000, 1_000_000] {
        let gpu = CpuDriver::default();
        let all = DeviceAllocator::new(Arc::new(gpu.clone()));
        let (heap, side) = (all.device(0).unwrap(), gpu.stream());
        // SAFETY: it is a default handle.
        let default = unsafe { StreamRef::new(0, None) };
        let [own, other] = [default, side.as_ref()].map(|stream| ClientStream {
            stream,
            lasting: true,
        });
        let take = |size| heap.allocate(black_box(size), own).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let blocks: Vec<_> = (0..2 * count).map(|_| take(rng.usize(1..2048))).collect();
        blocks
            .iter()
            .step_by(2)
            .for_each(|&block| _ = all.free(block));

        time(criterion, "device_hit", count, || _ = all.free(take(SMALL)));
        time(criterion, "device_split_and_merge", count, || {
            all.free(take(SMALL + rng.usize(..LARGE)));
        });
        time(criterion, "device_record_and_reclaim", count, || {
            let block = take(SMALL);
            heap.record_stream(block, other).unwrap();
            all.free(block);
        });
    }
}

/// A cached rendezvous is local, so a team of one shows its whole cost.
fn symmetric_paths(criterion: &mut Criterion) {
    let mutex = Mutex::new(0u64);
    time(criterion, "mutex_round_trip", 1, || {
        *black_box(&mutex).lock().unwrap() += 1;
    });
    for count in [1_000, 30_000] {
        let endpoint = Endpoint::open(Arc::new(CpuDriver::default()), 0).unwrap();
        let mut store = Directory::new(&std::env::temp_dir()).unwrap();
        let mut never = || false;
        let wait = &mut Wait::new(Duration::from_secs(600), &mut never);
        let (_, team) = RankTable::assemble(&endpoint, &mut store, 0, 1, wait).unwrap();
        let live: Vec<_> = (0..count)
            .map(|_| endpoint.allocate(1024).unwrap())
            .collect();
        let addresses: Vec<_> = live.iter().map(|buffer| buffer.place.address).collect();
        for &address in &addresses {
            pinhold_symm::rendezvous(&team, address, 0, wait).unwrap();
        }
        let mut rng = fastrand::Rng::with_seed(3);
        time(criterion, "cached_rendezvous_among_1000", count, || {
            let address = addresses[rng.usize(..1000) * (count / 1000)];
            black_box(pinhold_symm::rendezvous(&team, address, 0, wait).unwrap());
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(600))
        .nresamples(2000);
    targets = hot_paths, device_paths, symmetric_paths
}
criterion_main!(benches);
