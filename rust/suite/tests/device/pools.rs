//! Pools of segments, registrations and checkpoints.

use std::sync::Arc;

use pinhold_core::device::Registration;
use pinhold_core::{Detail, Error, Hold, PoolId};
use pinhold_cpu::{DeviceBuffer, DeviceCall, Place};
use pinhold_suite::{Copier, CpuCopier, MIB, PooledGraph};

use crate::{NoHooks, Rig, queue, touch};

const ID: PoolId = PoolId(0, 7);

#[test]
fn a_registration_keeps_freed_segments_and_may_forbid_new_ones() {
    let rig = Rig::new(1 << 30);
    let (heap, pool) = (rig.heap(), rig.heap().create_pool(ID, "kv", None).unwrap());
    let take = || heap.allocate_in(ID, 7 * MIB, queue(&rig.stream));
    heap.register(ID, Registration::Local);
    let first = take().unwrap();
    heap.register(ID, Registration::Symmetric);
    assert!(
        take()
            .unwrap_err()
            .to_string()
            .contains("cannot grow past its 8.00 MiB")
    );
    heap.deregister(ID, Registration::Symmetric);

    rig.free([first, take().unwrap()]);
    drop(pool);
    rig.free([rig.take(64 * MIB)]);
    assert_eq!(heap.trim().unwrap(), 64 * MIB);
    assert!(rig.gpu.can_access(0, first));
    let blocks = heap.pools(Detail::Blocks).pop().unwrap().blocks;
    assert_eq!(
        blocks
            .iter()
            .filter(|b| b.holds == [Hold::Registration])
            .count(),
        2
    );
    heap.deregister(ID, Registration::Local);
    rig.ends_empty();
    assert!(matches!(take(), Err(Error::PoolClosed(_))));
}

#[test]
fn a_segment_is_one_page_as_nccl_needs() {
    let rig = Rig::new(8 << 30);
    let _pool = rig.heap().create_pool(ID, "kv", None).unwrap();
    rig.heap()
        .allocate_in(ID, 4 << 30, queue(&rig.stream))
        .unwrap();
    assert_eq!(rig.gpu.device_calls(DeviceCall::CreatePage), 1);
}

#[test]
fn a_checkpoint_is_restored_over_later_blocks_once_their_streams_are_done() {
    let rig = Rig::new(1 << 30);
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    let take = |size| heap.allocate(size, copier.client_stream()).unwrap();
    let mut blocks = Vec::new();
    let first = PooledGraph::capture(heap, &copier, ID, || blocks = vec![take(8), take(9 * MIB)]);
    let checkpoint = heap.checkpoint(ID);
    rig.free(blocks.iter().copied());
    let mut later = 0;
    let second = PooledGraph::capture(heap, &copier, ID, || later = take(20 * MIB));
    heap.record_stream(later, queue(&rig.stream)).unwrap();
    touch(&rig.stream, later);

    let restored = heap.restore(&checkpoint).unwrap();
    blocks.sort_unstable();
    assert_eq!(
        (restored.freed, &restored.allocated),
        (vec![later], &blocks)
    );
    assert_eq!(rig.gpu.device_calls(DeviceCall::DeviceSync), 1);
    assert_eq!(
        heap.stats().all.requested_bytes.current as usize,
        8 + 9 * MIB
    );
    rig.free(blocks);
    drop((first, second));
    rig.ends_empty();
    assert!(matches!(
        heap.restore(&checkpoint),
        Err(Error::StaleCheckpoint(ID))
    ));
}

#[test]
fn the_default_pool_takes_the_pages_of_a_graph_that_is_gone() {
    let rig = Rig::new(1 << 30);
    let copier = CpuCopier::on(&rig.gpu);
    let take = || {
        rig.heap()
            .allocate(64 * MIB, copier.client_stream())
            .unwrap()
    };
    let graph = PooledGraph::capture(rig.heap(), &copier, ID, || rig.free([take()]));
    let first = rig.take(64 * MIB);
    drop(graph);
    rig.free([first, rig.take(64 * MIB)]);
    assert_eq!(rig.reserved(), 128 * MIB);
    rig.ends_empty();
    assert_eq!(rig.heap().pools(Detail::Totals).len(), 1);
}

#[test]
fn a_restore_that_cannot_wait_frees_nothing() {
    let rig = Rig::new(1 << 30);
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    let (checkpoint, mut block) = (heap.checkpoint(ID), 0);
    let _graph = PooledGraph::capture(heap, &copier, ID, || {
        block = heap.allocate(MIB, copier.client_stream()).unwrap();
        heap.record_stream(block, queue(&rig.stream)).unwrap();
        assert!(matches!(
            heap.restore(&checkpoint),
            Err(Error::StaleCheckpoint(ID))
        ));
    })
    .unwrap();
    assert_eq!(heap.origin(block).map(|origin| origin.pool), Some(ID));
}

#[test]
fn trims_wait_only_once_for_a_graph_that_stays() {
    let rig = Rig::new(1 << 30);
    let (heap, _pool) = (rig.heap(), rig.heap().create_pool(ID, "kv", None).unwrap());
    let graph = rig.stream.begin_capture().unwrap();
    let blocks = [MIB; 10].map(|size| heap.allocate_in(ID, size, queue(&rig.stream)).unwrap());
    graph.end_capture().unwrap();
    for block in blocks {
        rig.free([block]);
        assert_eq!(heap.trim().unwrap(), 0);
    }
    assert_eq!(rig.gpu.device_calls(DeviceCall::DeviceSync), 1);
}

#[test]
fn a_checkpoint_brings_a_stitched_block_back() {
    let rig = Rig::new(1 << 30);
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    let take = |size| heap.allocate(size, copier.client_stream()).unwrap();
    let mut blocks = Vec::new();
    let graph = PooledGraph::capture(heap, &copier, ID, || {
        let [first, kept, second, last] = [16 * MIB; 4].map(take);
        rig.free([first, second]);
        blocks = vec![kept, last, take(32 * MIB)];
    });
    assert_eq!(rig.reserved(), 64 * MIB);
    let checkpoint = heap.checkpoint(ID);
    rig.free(blocks.iter().copied());
    blocks.sort_unstable();
    assert_eq!(heap.restore(&checkpoint).unwrap().allocated, blocks);
    assert_eq!(
        heap.stats().all.active_bytes.current as usize,
        rig.reserved()
    );
    rig.free(blocks);
    drop(graph);
    rig.ends_empty();
}

#[test]
fn a_pool_in_use_gives_up_idle_memory_rather_than_a_request_fail() {
    let rig = Rig::new(100 * MIB);
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    heap.open_pool(ID, Arc::new(NoHooks));
    let take = || heap.allocate_in(ID, 60 * MIB, queue(&rig.stream)).unwrap();
    let fits = || {
        rig.try_take(60 * MIB)
            .map(|block| rig.free([block]))
            .is_ok()
    };
    rig.free([take()]);
    assert_eq!(heap.trim().unwrap(), 0);
    assert!(fits());

    let input = take();
    let graph = PooledGraph::capture(heap, &copier, PoolId(1, 0), || ());
    rig.free([input]);
    assert!(!fits());
    drop(graph);
    heap.register(ID, Registration::Local);
    assert!(!fits());
    heap.deregister(ID, Registration::Local);
    assert!(fits());
}

#[test]
fn a_pool_whose_own_graph_is_gone_keeps_the_input_of_another() {
    let rig = Rig::new(100 * MIB);
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    heap.open_pool(ID, Arc::new(NoHooks));
    let own = PooledGraph::capture(heap, &copier, ID, || ());
    let input = heap.allocate_in(ID, 60 * MIB, queue(&rig.stream)).unwrap();
    let _other = PooledGraph::capture(heap, &copier, PoolId(1, 0), || ());
    rig.free([input]);
    drop(own);
    assert!(rig.try_take(60 * MIB).is_err() && rig.gpu.can_access(0, input));
}

#[test]
fn a_capture_takes_idle_pages_only_for_a_request_that_then_fits() {
    for (size, fits) in [(150 * MIB, true), (190 * MIB, false), (1 << 40, false)] {
        let rig = Rig::new(200 * MIB);
        let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
        let [idle, _] = [120 * MIB, 20 * MIB].map(|size| rig.take(size));
        touch(&rig.stream, idle);
        rig.free([idle]);
        let _graph = PooledGraph::capture(heap, &copier, ID, || {
            let taken = heap.allocate(size, copier.client_stream());
            assert_eq!(taken.is_ok(), fits);
        });
        assert_eq!(heap.trim().unwrap() == 120 * MIB, !fits);
    }
}

#[test]
fn the_pages_of_a_graph_that_is_gone_stay_for_another_that_may_use_them() {
    let rig = Rig::new(1 << 30);
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    let mut output = 0;
    let first = PooledGraph::capture(heap, &copier, ID, || {
        output = heap.allocate(64 * MIB, copier.client_stream()).unwrap();
    });
    let second = PooledGraph::capture(heap, &copier, PoolId(1, 0), || ());
    drop(first);
    rig.free([output]);
    assert_ne!(rig.take(64 * MIB), output);
    drop(second);
    assert_eq!(rig.take(64 * MIB), output);
}

#[test]
fn a_capture_takes_the_pages_that_were_kept_for_it_though_a_stream_is_busy() {
    let rig = Rig::new(8 << 30);
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    // No fence or barrier covers it.
    let (external, _) = rig.external_stream();
    let (small, mut graphs) = (rig.take(8), Vec::new());
    for size in [8, 8, 8, 200 * MIB] {
        let warm_up = rig.take(200 * MIB);
        let read = DeviceBuffer::new(vec![1; 8]);
        // SAFETY: the host can write simulated device memory.
        unsafe { (warm_up as *mut u64).write(0) };
        (external.copy(Place::Device(read.clone()), Place::Host(warm_up), 8)).unwrap();
        rig.free([warm_up]);
        let is_kept = heap.trim_for_capture(ID).unwrap() == 0;
        assert!((is_kept || size == 8) && *read.bytes() == [0; 8]);
        touch(&rig.stream, small);
        graphs.push(PooledGraph::capture(heap, &copier, ID, || {
            rig.free([heap.allocate(size, copier.client_stream()).unwrap()]);
        }));
    }
    let peak = heap.stats().all.reserved_bytes.peak as usize;
    assert!(peak <= 232 * MIB, "{peak}");
}

#[test]
fn making_room_for_a_capture_waits_only_for_pages_that_have_come_free() {
    let rig = Rig::new(8 << 30);
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    let [weights, spare] = [256 * MIB, 16 * MIB].map(|size| rig.take(size));
    heap.trim_for_capture(ID).unwrap();
    let _graph = PooledGraph::capture(heap, &copier, ID, || ());
    let syncs = || {
        touch(&rig.stream, weights);
        let before = rig.gpu.device_calls(DeviceCall::DeviceSync);
        assert_eq!(heap.trim_for_capture(ID).unwrap(), 0);
        rig.gpu.device_calls(DeviceCall::DeviceSync) - before
    };
    assert_eq!(syncs(), 0);
    rig.free([spare]);
    assert_eq!([syncs(), syncs()], [1, 0]);
}

/// Captures until the idle pages of a warm-up of `size` are kept for the next capture.
fn keep_pages_of_a_warm_up(rig: &Rig, copier: &CpuCopier, size: usize) -> impl Sized {
    let mut graphs = Vec::new();
    loop {
        rig.free([rig.take(size)]);
        if rig.heap().trim_for_capture(ID).unwrap() == 0 {
            return graphs;
        }
        assert!(graphs.len() < 4);
        graphs.push(PooledGraph::capture(rig.heap(), copier, ID, || ()));
    }
}

#[test]
fn a_small_graph_takes_little_more_than_it_needs_from_kept_pages() {
    for size in [12 * MIB, 22 * MIB] {
        let rig = Rig::new(16 << 30);
        let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
        rig.take(4 << 30);
        let weights = rig.reserved();
        let _earlier = keep_pages_of_a_warm_up(&rig, &copier, 512 * MIB);
        let _graph = PooledGraph::capture(heap, &copier, ID, || {
            heap.allocate(size, copier.client_stream()).unwrap();
        });
        heap.trim().unwrap();
        let taken = rig.reserved() - weights;
        assert!(taken <= size + 4 * MIB, "{taken}");
    }
}

#[test]
fn a_graph_of_many_blocks_packs_them_end_to_end_in_kept_pages() {
    let rig = Rig::new(16 << 30);
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    let _earlier = keep_pages_of_a_warm_up(&rig, &copier, 1024 * MIB);
    let sizes = [18 * MIB, 13 * MIB, 11 * MIB].repeat(20);
    let _graph = PooledGraph::capture(heap, &copier, ID, || {
        for &size in &sizes {
            heap.allocate(size, copier.client_stream()).unwrap();
        }
    });
    heap.trim().unwrap();
    let spare = rig.reserved() - sizes.iter().sum::<usize>();
    assert!(spare < 20 * MIB, "{}", spare / MIB);
}

#[test]
fn a_short_request_releases_the_kept_pages_that_were_not_used_again() {
    for is_captured in [false, true] {
        let rig = Rig::new(2 << 30);
        let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
        let segments = PoolId(0, 8);
        let _pool = heap.create_pool(segments, "kv", None).unwrap();
        let _earlier = keep_pages_of_a_warm_up(&rig, &copier, 200 * MIB);
        let used_again = rig.take(20 * MIB);
        let read = DeviceBuffer::new(vec![1; 8]);
        // SAFETY: the host can write simulated device memory.
        unsafe { (used_again as *mut u64).write(0) };
        (rig.stream)
            .copy(Place::Device(read.clone()), Place::Host(used_again), 8)
            .unwrap();
        rig.free([used_again]);
        let take = || _ = (heap.allocate_in(segments, 2000 * MIB, copier.client_stream())).unwrap();
        let graph = is_captured.then(|| PooledGraph::capture(heap, &copier, ID, take));
        if graph.is_none() {
            take();
        }
        assert_eq!(rig.reserved(), 2020 * MIB);
        heap.trim().unwrap();
        rig.stream.synchronize().unwrap();
        assert_eq!(*read.bytes(), [0; 8]);
    }
}
