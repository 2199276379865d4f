//! Device memory, checked by the bytes that queued copies deliver.

use std::sync::Arc;

use pinhold_core::device::{Client, DeviceAllocator, Heap, StreamList};
use pinhold_core::driver::Relaxed;
use pinhold_core::driver::{DeviceDriver, GRANULE, StreamRef};
use pinhold_core::{Allocation, Detail, HostAllocator, PoolId};
use pinhold_suite::{Copier, KIB, Listener, MIB, PooledGraph, all_are, on_stream};

use crate::{address, eventually, new};

const SIZE: usize = 8 * MIB;
/// Only the start of a block is written and read.
const SAMPLE: usize = 4 * KIB;
const POOL: PoolId = PoolId(1, 0);

struct Rig {
    driver: Arc<dyn DeviceDriver>,
    all: DeviceAllocator,
    /// Sample `n` is full of the value `n`. The last is for results.
    samples: Vec<Allocation>,
}

fn open<C: Copier, const N: usize>() -> (Rig, [C; N]) {
    let (driver, copiers) = C::open();
    let host = HostAllocator::new(driver.clone());
    let samples = (0..11).map(|value| new(&host, SAMPLE, value)).collect();
    let all = DeviceAllocator::new(driver.clone());
    (
        Rig {
            driver,
            all,
            samples,
        },
        copiers,
    )
}

impl Rig {
    fn heap(&self) -> &Heap {
        self.all.device(0).unwrap()
    }

    fn fill(&self, copier: &impl Copier, block: usize, value: u8) -> usize {
        copier.copy(block, address(&self.samples[value as usize]), SAMPLE);
        block
    }

    fn filled(&self, copier: &impl Copier, size: usize, value: u8) -> usize {
        self.fill(
            copier,
            self.heap().allocate(size, copier.client_stream()).unwrap(),
            value,
        )
    }

    fn free(&self, block: usize) {
        assert!(self.heap().free(block));
    }

    fn free_all(&self, blocks: [usize; 2]) {
        blocks.into_iter().for_each(|block| self.free(block));
    }

    fn record_on_another_thread(&self, block: usize, copier: &impl Copier) {
        let (heap, stream) = (self.heap(), copier.client_stream());
        std::thread::scope(|scope| {
            scope.spawn(|| assert!(heap.record_stream(block, stream).unwrap()));
        });
    }

    /// Queues a read of the block, for `delivers` to check.
    fn read(&self, copier: &impl Copier, block: usize) {
        copier.copy(address(&self.samples[10]), block, SAMPLE);
    }

    fn delivers(&self, copier: &impl Copier, value: u8) -> bool {
        copier.finish(1);
        pinhold_suite::holds(&self.samples[10], value)
    }

    /// Reading figures unmaps nothing, so this first does what a miss would.
    fn unmaps(&self) -> usize {
        self.heap().process_events();
        self.heap().stats().unmaps as usize
    }

    fn reserved(&self) -> usize {
        self.heap().check_invariants();
        self.heap().stats().all.reserved_bytes.current as usize
    }

    /// Two idle blocks with a live one after each, so that twice their size fits nowhere.
    fn fragmented(&self, copier: &impl Copier) -> [usize; 2] {
        let [first, _, second, _] = [1, 2, 3, 4].map(|value| self.filled(copier, SIZE, value));
        copier.finish(1);
        [first, second]
    }
}

pub fn a_page_can_be_mapped_twice_and_a_copy_can_cross_two<C: Copier>() {
    let (rig, [copier]) = open::<C, 1>();
    let driver = &*rig.driver;
    let base = driver.reserve_addresses(3 * GRANULE).unwrap();
    let pages = [(); 2].map(|()| driver.create_page(0, GRANULE).unwrap());
    assert!(driver.map(&pages[0], base, 2 * GRANULE).is_err());
    for (at, page) in [0, 1, 1].into_iter().enumerate() {
        driver
            .map(&pages[page], base + at * GRANULE, GRANULE)
            .unwrap();
        driver.grant(0, base + at * GRANULE, GRANULE).unwrap();
    }
    rig.fill(&copier, base + GRANULE - SAMPLE / 2, 7);
    copier.copy(address(&rig.samples[0]), base + 2 * GRANULE, SAMPLE / 2);
    assert!(copier.upload(address(&rig.samples[0]), SAMPLE / 2));
    assert!(all_are(&copier.finish(SAMPLE / 2), 7));

    for at in 0..3 {
        driver.unmap(base + at * GRANULE, GRANULE).unwrap();
    }
    pages
        .into_iter()
        .for_each(|page| driver.release_page(page).unwrap());
    driver.free_addresses(base, 3 * GRANULE).unwrap();
}

pub fn a_device_sync_breaks_a_capture_from_a_thread_that_is_not_relaxed<C: Copier>() {
    let (rig, [copier]) = open::<C, 1>();
    let graph = copier.capture(|| assert!(rig.driver.device_sync(0).is_err()));
    assert!(graph.is_none());
}

pub fn an_event_for_the_context_breaks_a_capture_even_from_a_relaxed_thread<C: Copier>() {
    let (rig, [copier]) = open::<C, 1>();
    let context = rig.driver.resolve(copier.stream()).unwrap().context();
    let event = rig.driver.create_event(context).unwrap();
    let graph = copier.capture(|| {
        let _relaxed = Relaxed::enter(&*rig.driver);
        assert!(rig.driver.record_context_event(0, &event).is_err());
    });
    assert!(graph.is_none());
}

pub fn a_block_is_reused_at_once_on_its_stream_alone<C: Copier>() {
    let (rig, [own, other]) = open::<C, 2>();
    let block = rig.filled(&own, SIZE, 7);
    own.stall();
    rig.read(&own, block);
    rig.free(block);
    rig.filled(&other, SIZE, 9);
    other.finish(1);
    assert_eq!(rig.filled(&own, SIZE, 8), block);
    assert!(rig.delivers(&own, 7));
}

pub fn a_recorded_block_is_reused_only_after_the_other_stream<C: Copier>() {
    let (rig, [own, other]) = open::<C, 2>();
    let block = rig.filled(&own, SIZE, 7);
    own.finish(1);
    assert!(
        rig.heap()
            .record_stream(block, other.client_stream())
            .unwrap()
    );
    other.stall();
    rig.read(&other, block);
    rig.free(block);
    assert!(!rig.heap().free(block));
    rig.filled(&own, SIZE, 9);
    own.finish(1);
    assert!(rig.delivers(&other, 7));
    assert_eq!(rig.filled(&own, SIZE, 9), block);
    own.finish(1);
}

pub fn a_stitched_block_has_the_bytes_of_its_parts_whose_addresses_stay<C: Copier>() {
    let (rig, [own, other]) = open::<C, 2>();
    let (idle, reserved) = (rig.fragmented(&own), rig.reserved());
    // No record, as when the block's own stream is made to wait only before it next writes.
    other.stall();
    rig.read(&other, idle[1]);
    rig.free_all(idle);
    let joined = rig.heap().allocate(2 * SIZE, own.client_stream()).unwrap();
    own.finish(1);
    assert_eq!((rig.reserved(), rig.unmaps()), (reserved, 0));
    assert!(rig.delivers(&other, 3));
    for (offset, part, value) in [(0, idle[0], 5), (SIZE, idle[1], 6)] {
        rig.fill(&own, joined + offset, value);
        rig.read(&own, part);
        assert!(rig.delivers(&own, value));
    }
}

pub fn a_barrier_orders_a_page_and_a_recorded_block_behind_a_stalled_stream<C: Copier>() {
    struct Streams(Vec<StreamRef>);

    impl Client for Streams {
        fn streams(&self, _: u32) -> StreamList {
            let (streams, is_final) = (self.0.clone(), true);
            StreamList { streams, is_final }
        }
    }

    for is_recorded in [false, true] {
        let (mut rig, copiers) = open::<C, 3>();
        let streams = Streams(copiers.iter().map(C::stream).collect());
        rig.all = DeviceAllocator::new(rig.driver.clone()).serving(Arc::new(streams));
        let [reader, taker, writer] = &copiers;
        let total = rig.driver.total_memory(0).unwrap();
        (rig.heap().set_fraction(1.5 * SIZE as f64 / total as f64)).unwrap();
        let block = rig.filled(if is_recorded { taker } else { reader }, SIZE, 7);
        copiers.iter().for_each(|each| _ = each.finish(1));
        rig.heap()
            .record_stream(block, reader.client_stream())
            .unwrap();
        reader.stall();
        rig.read(reader, block);
        rig.free(block);
        assert_eq!(
            rig.heap().allocate(SIZE, taker.client_stream()).unwrap(),
            block
        );
        rig.fill(writer, block, 9);
        assert_eq!(rig.heap().stats().syncs, 0);
        writer.run_ahead();
        assert!(rig.delivers(reader, 7));
        rig.read(writer, block);
        assert!(rig.delivers(writer, 9));
    }
}

pub fn a_page_goes_to_another_stream_only_after_a_fence<C: Copier>() {
    let (rig, [own, other]) = open::<C, 2>();
    let block = rig.filled(&own, 3 * SIZE, 7);
    own.stall();
    rig.read(&own, block);
    rig.free(block);
    rig.filled(&other, SIZE, 9);
    other.finish(1);
    assert_eq!(rig.reserved(), 4 * SIZE);
    assert!(rig.delivers(&own, 7));

    // Later work on the first stream cannot touch what was idle at the fence.
    own.stall();
    assert!(own.upload(address(&rig.samples[1]), SAMPLE));
    rig.filled(&other, 3 * SIZE, 9);
    assert_eq!(rig.reserved(), 4 * SIZE);
    other.finish(1);
    own.finish(1);
}

pub fn a_trim_waits_for_work_on_any_stream<C: Copier>() {
    let (rig, [own, unknown]) = open::<C, 2>();
    let block = rig.filled(&own, SIZE, 7);
    own.finish(1);
    rig.read(&unknown, block);
    rig.free(block);
    assert_eq!((rig.heap().trim().unwrap(), rig.reserved()), (SIZE, 0));
    assert!(rig.delivers(&unknown, 7));
}

pub fn a_graph_holds_its_pool_until_its_last_replay<C: Copier>() {
    let (rig, [copier, replayer]) = open::<C, 2>();
    let graph = PooledGraph::capture(rig.heap(), &copier, POOL, || {
        rig.free(rig.filled(&copier, 2 * SIZE, 6));
        let block = rig.filled(&copier, 2 * SIZE, 7);
        rig.read(&copier, block);
        rig.free(block);
    });
    assert_eq!((rig.heap().trim().unwrap(), rig.reserved()), (0, 2 * SIZE));
    replayer.stall();
    replayer.replay(&graph.as_ref().unwrap().graph);
    drop(graph);
    let later = rig.filled(&copier, 2 * SIZE, 9);
    copier.finish(1);
    assert_eq!(rig.reserved(), 4 * SIZE);
    assert!(rig.delivers(&replayer, 7));
    rig.free(later);
    eventually(|| rig.heap().trim().is_ok() && rig.reserved() == 0);
    assert_eq!(rig.heap().use_count(POOL), 0);
}

pub fn a_page_that_a_graph_may_use_is_not_stitched<C: Copier>() {
    let (rig, [copier]) = open::<C, 1>();
    let idle = rig.fragmented(&copier);
    let graph = PooledGraph::capture(rig.heap(), &copier, POOL, || rig.read(&copier, idle[0]));
    rig.free_all(idle);
    rig.filled(&copier, 2 * SIZE, 9);
    copier.finish(1);
    assert_eq!(rig.reserved(), 6 * SIZE);
    copier.replay(&graph.as_ref().unwrap().graph);
    assert!(rig.delivers(&copier, 1));

    drop(graph);
    eventually(|| rig.heap().pools(Detail::Totals).len() == 1);
    rig.filled(&copier, 2 * SIZE, 9);
    copier.finish(1);
    assert_eq!(rig.reserved(), 6 * SIZE);
}

pub fn a_block_that_is_freed_or_recorded_in_a_capture_is_held<C: Copier>() {
    let (rig, [copier]) = open::<C, 1>();
    let [freed, recorded] = [7, 7].map(|value| rig.filled(&copier, SIZE, value));
    copier.finish(1);
    let graph = PooledGraph::capture(rig.heap(), &copier, POOL, || {
        copier.copy(freed, recorded, SAMPLE / 2);
        rig.read(&copier, freed);
        rig.heap()
            .record_stream(recorded, copier.client_stream())
            .unwrap();
        rig.free(freed);
    });
    rig.free(recorded);
    let later = [9, 9].map(|value| rig.filled(&copier, SIZE, value));
    copier.replay(&graph.as_ref().unwrap().graph);
    assert!(rig.delivers(&copier, 7));
    drop(graph);
    rig.free_all(later);
    eventually(|| rig.heap().trim().is_ok() && rig.reserved() == 0);
}

pub fn a_short_request_gets_a_dropped_block_only_if_no_node_refers_to_it<C: Copier>() {
    for is_in_a_capture in [false, true] {
        let (rig, [copier]) = open::<C, 1>();
        let [used, unused] = [7, 7].map(|value| rig.filled(&copier, SIZE, value));
        let total = rig.driver.total_memory(0).unwrap();
        (rig.heap().set_fraction(2.5 * SIZE as f64 / total as f64)).unwrap();
        copier.finish(1);
        let graph = PooledGraph::capture(rig.heap(), &copier, POOL, || {
            rig.read(&copier, used);
            rig.free_all([used, unused]);
        });
        assert_eq!(rig.heap().trim().unwrap(), 0);
        let take_both = || {
            rig.filled(&copier, SIZE, 9);
            assert!(rig.heap().allocate(SIZE, copier.client_stream()).is_err());
        };
        if is_in_a_capture {
            let later = PooledGraph::capture(rig.heap(), &copier, PoolId(2, 0), take_both);
            copier.replay(&later.as_ref().unwrap().graph);
        } else {
            take_both();
        }
        copier.replay(&graph.as_ref().unwrap().graph);
        assert!(rig.delivers(&copier, 7));
    }
}

pub fn a_graph_holds_what_another_thread_records_unless_no_node_refers_to_it<C: Copier>() {
    let (rig, [copier, branch]) = open::<C, 2>();
    let [used, unused] = [7, 7].map(|value| rig.filled(&copier, SIZE, value));
    let total = rig.driver.total_memory(0).unwrap();
    (rig.heap().set_fraction(2.5 * SIZE as f64 / total as f64)).unwrap();
    copier.finish(1);
    let graph = PooledGraph::capture(rig.heap(), &copier, POOL, || {
        rig.free(rig.filled(&copier, SAMPLE, 1));
        copier.fork(&branch, || {
            rig.read(&branch, used);
            rig.record_on_another_thread(used, &branch);
        });
        rig.record_on_another_thread(unused, &copier);
    });
    rig.free_all([used, unused]);
    assert_eq!(rig.heap().trim().unwrap(), 0);
    let later = rig.filled(&copier, SIZE, 9);
    assert!(rig.heap().allocate(SIZE, copier.client_stream()).is_err());
    copier.replay(&graph.as_ref().unwrap().graph);
    assert!(rig.delivers(&copier, 7));
    drop(graph);
    rig.free(later);
    eventually(|| rig.heap().trim().is_ok() && rig.reserved() == 0);
}

pub fn what_another_thread_records_is_held_for_the_graph_and_not_its_pool<C: Copier>() {
    for (allocates, has_failed) in [(false, false), (true, false), (false, true), (true, true)] {
        let (rig, [copier]) = open::<C, 1>();
        let block = rig.filled(&copier, SIZE, 7);
        copier.finish(1);
        let start = || allocates.then(|| rig.free(rig.filled(&copier, SAMPLE, 1)));
        let body = || {
            rig.read(&copier, block);
            rig.record_on_another_thread(block, &copier);
        };
        let (gone, is_gone) = std::sync::mpsc::channel();
        let fail = || {
            let stream = rig.driver.resolve(copier.stream()).unwrap();
            let done = Box::new(move || gone.send(()).unwrap());
            rig.driver.on_graph_gone(stream, done).unwrap();
            copier.spoil();
        };
        let graph = on_stream(&copier, || {
            rig.heap().begin(POOL);
            let graph = copier.capture(|| {
                start();
                if has_failed { fail() } else { body() }
            });
            // Nobody announces the second capture, and the first has had no `end`.
            graph.or_else(|| {
                eventually(|| is_gone.try_recv().is_ok());
                copier.capture(body)
            })
        });
        assert!(rig.heap().end(POOL) && rig.heap().release(POOL));
        rig.free(block);
        copier.finish(1);
        rig.heap().process_events();
        let later = rig.filled(&copier, SIZE, 9);
        copier.replay(graph.as_ref().unwrap());
        assert!(rig.delivers(&copier, 7));
        drop(graph);
        rig.free(later);
        eventually(|| rig.heap().trim().is_ok() && rig.reserved() == 0);
    }
}

pub fn a_capture_reuses_a_recorded_block_once_it_has_joined_the_branch<C: Copier>() {
    for is_on in [false, true] {
        let (rig, [copier, branch]) = open::<C, 2>();
        rig.heap().set_reuse_in_capture(is_on);
        let graph = PooledGraph::capture(rig.heap(), &copier, POOL, || {
            let block = rig.filled(&copier, SIZE, 7);
            copier.fork(&branch, || {
                rig.read(&branch, block);
                rig.heap()
                    .record_stream(block, branch.client_stream())
                    .unwrap();
                rig.free(block);
                assert_ne!(rig.filled(&copier, SIZE, 8), block);
            });
            assert_eq!(rig.filled(&copier, SIZE, 9) == block, is_on);
        });
        copier.replay(&graph.as_ref().unwrap().graph);
        assert!(rig.delivers(&copier, 7));
    }
}

pub fn a_capture_that_nobody_announced_holds_its_blocks<C: Copier>() {
    let (rig, [copier]) = open::<C, 1>();
    let graph = copier.capture(|| rig.free(rig.filled(&copier, SIZE, 7)));
    let later = rig.filled(&copier, SIZE, 9);
    copier.replay(graph.as_ref().unwrap());
    rig.read(&copier, later);
    assert!(rig.delivers(&copier, 9));
    drop(graph);
    rig.free(later);
    eventually(|| rig.heap().trim().is_ok() && rig.reserved() == 0);
}

pub fn another_thread_may_grow_stitch_and_trim_during_a_capture<C: Copier + Sync>() {
    let (rig, [copier, other]) = open::<C, 2>();
    let source = rig.filled(&copier, SAMPLE, 7);
    copier.finish(1);
    let busy = || {
        // A thread that has never had a context.
        let take = |size| rig.heap().allocate(size, other.client_stream()).unwrap();
        let [first, _, second, _] = [SIZE; 4].map(take);
        rig.free_all([first, second]);
        rig.free(take(2 * SIZE));
        assert_eq!(rig.heap().trim().unwrap(), 0);
        assert!(rig.heap().allocate(1 << 50, other.client_stream()).is_err());
        assert_eq!((rig.reserved(), rig.unmaps()), (4 * SIZE + GRANULE, 0));
    };
    let graph = PooledGraph::capture(rig.heap(), &copier, POOL, || {
        rig.read(&copier, source);
        std::thread::scope(|scope| drop(scope.spawn(busy)));
    });
    copier.replay(&graph.as_ref().unwrap().graph);
    assert!(rig.delivers(&copier, 7));
    assert_eq!(rig.heap().trim().unwrap(), 2 * SIZE);
}

pub fn a_failed_capture_gives_its_pool_back<C: Copier>() {
    let (rig, [copier]) = open::<C, 1>();
    let graph = PooledGraph::capture(rig.heap(), &copier, POOL, || {
        rig.free(rig.filled(&copier, SIZE, 7));
        copier.spoil();
    });
    assert!(graph.is_none());
    eventually(|| rig.heap().trim().is_ok() && rig.reserved() == 0);
    assert!(PooledGraph::capture(rig.heap(), &copier, POOL, || ()).is_some());
}
