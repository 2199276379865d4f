//! The allocator's real code under shuttle, which chooses the thread that runs at each lock, flag
//! and driver call. It assumes sequential consistency, so it checks no fence.
//!
//! A failure prints the schedule that caused it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pinhold_core::device::{ClientStream, DeviceAllocator};
use pinhold_core::{Allocation, Covers, HostAllocator};
use pinhold_cpu::{Call, CpuDriver, DeviceBuffer, Place, SimulatedStream};
use pinhold_os::{Owner, Visitor};
use pinhold_suite::{KIB, MIB, all_are};
use shuttle::scheduler::{PctScheduler, RandomScheduler, Scheduler};
use shuttle::{Config, Runner, thread};

const SEED: u64 = 1;
/// For each scenario and scheduler, unless `PINHOLD_TEST_SCHEDULES` is set.
const SCHEDULES: usize = 500;
/// The part of a block that has its value.
const STAMP: usize = 64;
const CACHED: usize = 4 * KIB;
const UNCACHED: usize = 512 * KIB;

fn run(scheduler: impl Scheduler + 'static, scenario: fn()) {
    // The process's registry has one lock, which two of shuttle's runs cannot share.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    let mut config = Config::new();
    (config.stack_size, config.silence_warnings) = (MIB, true);
    Runner::new(scheduler, config).run(scenario);
}

/// Random schedules switch often, and PCT's let a thread run far ahead.
fn explore(scenario: fn()) {
    let asked = std::env::var("PINHOLD_TEST_SCHEDULES");
    let count = asked.map_or(SCHEDULES, |count| count.parse().expect("a number"));
    run(RandomScheduler::new_from_seed(SEED, count), scenario);
    run(PctScheduler::new_from_seed(SEED, 3, count), scenario);
}

#[derive(Clone)]
struct Rig {
    gpu: CpuDriver,
    host: Arc<HostAllocator>,
}

/// What one thread does.
type Part = Box<dyn FnOnce(&Rig) + Send>;

/// An allocation that checks at its drop that nobody else has written it.
struct Stamped(Allocation, u8);

/// A copy that is queued or captured, and the value that it must deliver.
struct Sent(DeviceBuffer, u8);

impl Drop for Stamped {
    fn drop(&mut self) {
        // SAFETY: the allocation is larger than its stamp.
        let stamp = unsafe { std::slice::from_raw_parts(self.0.as_ptr(), STAMP) };
        assert!(std::thread::panicking() || all_are(stamp, self.1));
    }
}

impl Sent {
    fn queue(stream: &SimulatedStream, address: usize, value: u8) -> Self {
        let out = DeviceBuffer::new(vec![0; STAMP]);
        let (to, from) = (Place::Device(out.clone()), Place::Host(address));
        stream.copy(to, from, STAMP).unwrap();
        Self(out, value)
    }

    fn check(&self) {
        assert!(all_are(&self.0.bytes(), self.1));
    }
}

impl Rig {
    fn new() -> Self {
        let gpu = CpuDriver::default();
        let host = Arc::new(HostAllocator::new(Arc::new(gpu.clone())));
        Self { gpu, host }
    }

    fn take(&self, size: usize, value: u8) -> Stamped {
        let block = self.host.allocate(size).unwrap();
        // SAFETY: the allocation is larger than its stamp.
        unsafe { block.as_ptr().write_bytes(value, STAMP) };
        Stamped(block, value)
    }

    fn send(&self, block: &Stamped, stream: &SimulatedStream, covers: Covers) -> Sent {
        let address = block.0.as_ptr() as usize;
        let sent = Sent::queue(stream, address, block.1);
        let recorded = self.host.record_stream(address, stream.as_ref(), covers);
        assert!(recorded.unwrap());
        sent
    }

    /// Runs each part on a thread, and then checks that all memory can be given back.
    fn race(self, parts: Vec<Part>) {
        let spawn = |part: Part| {
            let rig = self.clone();
            thread::spawn(move || part(&rig))
        };
        let threads: Vec<_> = parts.into_iter().map(spawn).collect();
        threads.into_iter().for_each(|each| each.join().unwrap());
        self.host.trim().unwrap();
        self.host.check_invariants();
        let stats = self.host.stats();
        assert_eq!(stats.requested_bytes, 0);
        assert_eq!(stats.active_bytes.current, 0);
        assert_eq!(stats.reserved_bytes.current, 0);
        assert_eq!(self.gpu.live_objects(), (0, 0));
    }
}

/// Overwrites what is free, two blocks at a time.
fn churn(size: usize, value: u8) -> Part {
    Box::new(move |rig| {
        for _ in 0..3 {
            drop((rig.take(size, value), rig.take(size, !value)));
        }
    })
}

fn trim_and_count() -> Part {
    Box::new(|rig| {
        rig.host.trim().unwrap();
        rig.host.stats();
        rig.host.trim().unwrap();
    })
}

#[test]
fn the_biased_lock_admits_one_thread_at_a_time() {
    fn bump(count: &mut usize) {
        let seen = *count;
        thread::yield_now();
        *count = seen + 1;
    }
    explore(|| {
        let mut owner = Owner::new(0);
        let visitors = [owner.visitor(), owner.visitor()]
            .map(|visitor| thread::spawn(move || Visitor::visit_all(&[visitor], bump)));
        (0..2).for_each(|_| owner.with(bump));
        visitors.into_iter().for_each(|each| each.join().unwrap());
        assert_eq!(owner.with(|count| *count), 4);
    });
}

#[test]
fn caches_are_flushed_while_their_threads_use_them_and_exit() {
    explore(|| Rig::new().race(vec![churn(CACHED, 1), churn(CACHED, 2), trim_and_count()]));
}

#[test]
fn another_thread_frees_a_block_that_is_in_a_copy() {
    explore(|| {
        let (rig, (post, mail)) = (Rig::new(), shuttle::sync::mpsc::channel());
        let produce = move |rig: &Rig| {
            let stream = rig.gpu.stream();
            let sent = [(CACHED, 1), (CACHED, 2), (UNCACHED, 3)].map(|(size, value)| {
                let block = rig.take(size, value);
                let sent = rig.send(&block, &stream, Covers::UntilFreeOnLastingStream);
                post.send(block).unwrap();
                sent
            });
            churn(CACHED, 4)(rig);
            stream.synchronize().unwrap();
            sent.iter().for_each(Sent::check);
        };
        let consume = move |rig: &Rig| {
            for block in mail {
                let size = block.0.size();
                drop(block);
                rig.take(size, 5);
            }
        };
        rig.race(vec![Box::new(produce), Box::new(consume), trim_and_count()]);
    });
}

#[test]
fn a_batch_gets_its_event_and_is_reused_while_it_is_flushed() {
    // Two of these fill a batch.
    const SIZE: usize = 128 * KIB;
    explore(|| {
        let stage = |rig: &Rig| {
            let (stream, covers) = (rig.gpu.stream(), Covers::UntilFreeOnLastingStream);
            for values in [1..4, 4..8] {
                let send = |value| rig.send(&rig.take(SIZE, value), &stream, covers);
                let sent: Vec<_> = values.map(send).collect();
                rig.take(SIZE, 8);
                stream.synchronize().unwrap();
                sent.iter().for_each(Sent::check);
            }
        };
        Rig::new().race(vec![Box::new(stage), churn(SIZE, 9), trim_and_count()]);
    });
}

#[test]
fn a_large_block_is_kept_and_reused_while_others_flush_it() {
    explore(|| {
        let stage = |rig: &Rig| {
            let (stream, covers) = (rig.gpu.stream(), Covers::UntilFreeOnLastingStream);
            for values in [1..2, 2..3, 3..4, 4..6] {
                let send = |value| rig.send(&rig.take(UNCACHED, value), &stream, covers);
                let sent: Vec<_> = values.map(send).collect();
                stream.synchronize().unwrap();
                sent.iter().for_each(Sent::check);
            }
        };
        Rig::new().race(vec![Box::new(stage), churn(UNCACHED, 9), trim_and_count()]);
    });
}

#[test]
fn one_event_answers_only_the_frees_that_began_before_it() {
    static HAS_SHARED: AtomicBool = AtomicBool::new(false);
    explore(|| {
        let (rig, ready) = (Rig::new(), Arc::new(shuttle::sync::Barrier::new(3)));
        let (gpu, stream) = (rig.gpu.clone(), Arc::new(rig.gpu.stream()));
        let stage = |value: u8, copies_again: bool| -> Part {
            let (stream, ready) = (stream.clone(), ready.clone());
            Box::new(move |rig| {
                (0..3).for_each(|_| drop(rig.take(UNCACHED, 0)));
                let block = rig.take(UNCACHED, value);
                let send = || rig.send(&block, &stream, Covers::UntilFreeOnLastingStream);
                send();
                stream.synchronize().unwrap();
                ready.wait();
                let sent = copies_again.then(send);
                drop(block);
                drop(rig.take(UNCACHED, !value));
                stream.synchronize().unwrap();
                sent.iter().for_each(Sent::check);
            })
        };
        rig.race(vec![stage(1, false), stage(2, false), stage(3, true)]);
        HAS_SHARED.fetch_or(gpu.calls(Call::RecordEvent) < 3, Relaxed);
    });
    assert!(HAS_SHARED.load(Relaxed));
}

#[test]
fn blocks_go_round_between_two_threads_while_a_third_flushes_them() {
    fn go_round(size: usize) {
        let (rig, (post, mail)) = (Rig::new(), shuttle::sync::mpsc::sync_channel(0));
        let produce = move |rig: &Rig| (1..8).for_each(|it| post.send(rig.take(size, it)).unwrap());
        let consume = move |rig: &Rig| {
            let (stream, mut sent) = (rig.gpu.stream(), Vec::new());
            for block in mail {
                stream.synchronize().unwrap();
                sent.push(rig.send(&block, &stream, Covers::UntilFreeOnLastingStream));
            }
            stream.synchronize().unwrap();
            sent.iter().for_each(Sent::check);
        };
        rig.race(vec![Box::new(produce), Box::new(consume), trim_and_count()]);
    }
    explore(|| go_round(128 * KIB));
    explore(|| go_round(UNCACHED));
}

#[test]
fn two_threads_record_one_block_at_once_and_one_takes_no_lock() {
    explore(|| {
        let (rig, covers) = (Rig::new(), Covers::UntilFreeOnLastingStream);
        let streams = Arc::new([rig.gpu.stream(), rig.gpu.stream()]);
        for value in 1..5 {
            rig.send(&rig.take(UNCACHED, value), &streams[0], covers);
            streams[0].synchronize().unwrap();
        }
        let block = Arc::new(rig.take(UNCACHED, 5));
        let shared = (rig.clone(), block.clone(), streams.clone());
        let other = thread::spawn(move || shared.0.send(&shared.1, &shared.2[1], covers));
        let sent = [rig.send(&block, &streams[0], covers), other.join().unwrap()];
        drop(block);
        let first = usize::from(shuttle::rand::Rng::r#gen::<bool>(
            &mut shuttle::rand::thread_rng(),
        ));
        for index in [first, 1 - first] {
            churn(UNCACHED, 6)(&rig);
            streams[index].synchronize().unwrap();
            sent[index].check();
        }
        rig.race(Vec::new());
    });
}

#[test]
fn requests_at_the_limit_wait_for_copies_and_are_not_refused() {
    explore(|| {
        let rig = Rig::new();
        rig.host.set_limit(Some(2 * MIB)).unwrap();
        let stage = |first: u8, covers| {
            Box::new(move |rig: &Rig| {
                let stream = rig.gpu.stream();
                let send = |value| rig.send(&rig.take(MIB, value), &stream, covers);
                let sent = [first, first + 1, first + 2].map(send);
                stream.synchronize().unwrap();
                sent.iter().for_each(Sent::check);
            })
        };
        let host = rig.host.clone();
        rig.race(vec![
            stage(1, Covers::Queued),
            stage(4, Covers::UntilFree),
            trim_and_count(),
        ]);
        assert!(host.stats().reserved_bytes.peak as usize <= 2 * MIB);
    });
}

#[test]
fn segments_are_joined_while_others_grow_and_trim() {
    explore(|| {
        let grow = |value: u8| {
            Box::new(move |rig: &Rig| {
                let kept = rig.take(CACHED, value);
                for size in [2, 3, 5] {
                    rig.take(size * MIB, !value);
                }
                drop(kept);
            })
        };
        Rig::new().race(vec![grow(1), grow(2), trim_and_count()]);
    });
}

#[test]
fn a_graph_is_released_while_others_allocate_and_trim() {
    explore(|| {
        let capture = |rig: &Rig| {
            let stream = rig.gpu.stream();
            let graph = stream.begin_capture().unwrap();
            let sent = [(CACHED, 1), (UNCACHED, 2)]
                .map(|(size, value)| rig.send(&rig.take(size, value), &stream, Covers::Queued));
            graph.end_capture().unwrap();
            stream.launch(&graph).unwrap();
            drop(graph);
            stream.synchronize().unwrap();
            sent.iter().for_each(Sent::check);
        };
        let others = [churn(CACHED, 3), churn(UNCACHED, 4), trim_and_count()];
        Rig::new().race(others.into_iter().chain([Box::new(capture) as _]).collect());
    });
}

#[test]
fn the_last_user_goes_while_threads_have_caches_and_blocks() {
    explore(|| {
        let rig = Rig::new();
        let threads = [1, 2].map(|value| {
            let rig = rig.clone();
            thread::spawn(move || {
                let blocks = [rig.take(CACHED, value), rig.take(CACHED, !value)];
                rig.take(CACHED, 3);
                drop((rig, blocks));
            })
        });
        drop(rig.host);
        threads.into_iter().for_each(|each| each.join().unwrap());
        assert_eq!(rig.gpu.live_objects(), (0, 0));
    });
}

#[test]
fn device_blocks_are_reclaimed_and_moved_while_another_thread_trims() {
    explore(|| {
        let gpu = CpuDriver::default();
        let all = Arc::new(DeviceAllocator::new(Arc::new(gpu.clone())));
        let heap = all.device(0).unwrap();
        let threads = [1, 4].map(|first| {
            let (all, own, other) = (all.clone(), gpu.stream(), gpu.stream());
            thread::spawn(move || {
                let heap = all.device(0).unwrap();
                let [on_own, on_other] = [&own, &other].map(|stream| ClientStream {
                    stream: stream.as_ref(),
                    lasting: true,
                });
                let sent = [2, 2, 4].map(|size| size * MIB).into_iter().zip(first..);
                let sent = sent.map(|(size, value)| {
                    let address = heap.allocate(size, on_own).unwrap();
                    // SAFETY: the host can write simulated device memory.
                    unsafe { (address as *mut u8).write_bytes(value, STAMP) };
                    let sent = Sent::queue(&other, address, value);
                    assert!(heap.record_stream(address, on_other).unwrap() && heap.free(address));
                    sent
                });
                let sent: Vec<_> = sent.collect();
                other.synchronize().unwrap();
                sent.iter().for_each(Sent::check);
                (own, other)
            })
        });
        heap.trim().unwrap();
        let _streams = threads.map(|each| each.join().unwrap());
        heap.trim().unwrap();
        heap.check_invariants();
        assert_eq!(gpu.live_device_objects(), [0; 3]);
    });
}
