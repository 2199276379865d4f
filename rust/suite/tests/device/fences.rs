//! Which hand-overs wait for a fence, what it covers, and how much may wait behind it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pinhold_core::device::ClientStream;
use pinhold_core::{Detail, PoolId};
use pinhold_cpu::{DeviceCall, SimulatedStream};
use pinhold_suite::{Copier, CpuCopier, MIB, PooledGraph};

use crate::{Rig, touch};

const CARD: usize = 1 << 30;
const LARGE: usize = 32 * MIB;
/// The mappings that one cache keeps in stitches.
const CACHED: usize = 8192;

/// Whether 16 small blocks take the pages of a large one that `user` has queued work on.
fn small_blocks_take_pages(rig: &Rig, user: impl FnOnce(usize)) -> bool {
    user(rig.take(LARGE));
    let _small = [MIB; 16].map(|size| rig.take(size));
    rig.reserved() < LARGE + 16 * MIB
}

fn on(rig: &Rig, stream: &SimulatedStream) -> bool {
    small_blocks_take_pages(rig, |block| {
        touch(stream, block);
        rig.free([block]);
    })
}

#[test]
fn a_page_changes_size_class_only_once_every_stream_is_done() {
    let rig = Rig::new(CARD);
    assert!(small_blocks_take_pages(&rig, |block| rig.free([block])));
    let rig = Rig::new(CARD);
    assert!(!on(&rig, &rig.stream));
    let rig = Rig::new(CARD);
    let pooled = rig.pooled_stream();
    assert!(!on(&rig, &pooled));
    pooled.synchronize().unwrap();
    let _more = [MIB; 16].map(|size| rig.take(size));
    assert_eq!(rig.reserved(), LARGE + 16 * MIB);
}

#[test]
fn a_page_leaves_a_dead_graphs_pool_only_once_every_stream_is_done() {
    let rig = Rig::new(CARD);
    let (copier, reader) = (CpuCopier::on(&rig.gpu), rig.pooled_stream());
    let take = || rig.heap().allocate(LARGE, copier.client_stream()).unwrap();
    let mut output = 0;
    let graph = PooledGraph::capture(rig.heap(), &copier, PoolId(1, 0), || output = take());
    touch(&reader, output);
    drop(graph);
    rig.free([output]);
    take();
    assert_eq!(rig.reserved(), 2 * LARGE);
    reader.synchronize().unwrap();
    take();
    assert_eq!(rig.reserved(), 2 * LARGE);
}

#[test]
fn no_fence_of_events_passes_once_a_stream_is_known_that_cannot_take_one() {
    let rig = Rig::new(CARD);
    assert!(!on(&rig, &rig.external_stream().0));

    let rig = Rig::new(CARD);
    let green = rig.gpu.stream();
    assert!(!small_blocks_take_pages(&rig, |block| {
        touch(&green, block);
        green.in_green_context(|_| rig.take(8));
        rig.free([block]);
    }));
}

#[test]
fn another_name_for_a_pooled_stream_is_not_external() {
    let rig = Rig::new(CARD);
    let pooled = rig.pooled_stream();
    let (stream, lasting) = (pooled.as_ref(), false);
    rig.heap()
        .include_stream(ClientStream { stream, lasting })
        .unwrap();
    assert!(small_blocks_take_pages(&rig, |block| rig.free([block])));
}

#[test]
fn a_recorded_default_stream_is_that_of_the_freeing_threads_context() {
    let rig = Rig::new(CARD);
    let (block, green) = (rig.take(LARGE), rig.gpu.stream());
    green.in_green_context(|stream| {
        let lasting = true;
        (rig.heap()
            .record_stream(block, ClientStream { stream, lasting }))
        .unwrap();
        touch(&green, block);
        rig.free([block]);
    });
    assert_ne!(rig.take(LARGE), block);
    green.synchronize().unwrap();
    assert_eq!(rig.take(LARGE), block);
}

/// The simulated GPU's mappings are real ones, and Linux allows a process about 65,000.
fn alone_with_many_mappings() -> MutexGuard<'static, ()> {
    static ONE_TEST: Mutex<()> = Mutex::new(());
    ONE_TEST.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes requests that keep needing new stitches, and returns how many mappings there were after
/// each. It goes on until `pages` have been stitched in all, and then for `more` requests.
fn keep_stitching(rig: &Rig, pages: usize, more: usize) -> Vec<usize> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut live = Vec::from_iter((0..100).map(|_| rig.take(2 * MIB)));
    let until_stitched = (0..pages).take_while(|_| rig.stitched() < pages);
    let request = |_| {
        rng.shuffle(&mut live);
        rig.free(live.drain(..20));
        rig.free([rig.take(40 * MIB)]);
        live.extend((0..20).map(|_| rig.take(2 * MIB)));
        rig.gpu.live_device_objects()[2]
    };
    let mappings = until_stitched.chain(0..more).map(request).collect();
    rig.free(live);
    assert!(rig.stitched() >= pages);
    mappings
}

#[test]
fn stitches_are_bounded() {
    let _alone = alone_with_many_mappings();
    let rig = Rig::new(CARD);
    let most = keep_stitching(&rig, 2 * CACHED, 0)
        .into_iter()
        .max()
        .unwrap();
    assert!((CACHED..CACHED + 200).contains(&most), "{most}");
    rig.ends_empty();
}

#[test]
fn a_stitch_that_a_block_or_a_graph_has_is_not_evicted() {
    let _alone = alone_with_many_mappings();
    let rig = Rig::new(CARD);
    let [live, input] = [(); 2].map(|()| rig.stitched_block());
    let copier = CpuCopier::on(&rig.gpu);
    let _graph = PooledGraph::capture(rig.heap(), &copier, PoolId(1, 0), || ());
    for block in [live, input] {
        // SAFETY: the host can write simulated device memory.
        unsafe { (block as *mut u8).write(7) };
    }
    rig.free([input]);
    keep_stitching(&rig, CACHED + 500, 0);
    for block in [live, input] {
        // SAFETY: it is mapped, though perhaps for a later stitch.
        assert!(rig.gpu.can_access(0, block) && unsafe { (block as *const u8).read() } == 7);
    }
    assert!(rig.gpu.device_calls(DeviceCall::Unmap) > 0);
}

#[test]
fn a_stream_that_is_stuck_bounds_events_and_old_addresses() {
    let _alone = alone_with_many_mappings();
    let rig = Rig::new(CARD);
    let (stuck, block) = (rig.pooled_stream(), rig.take(8));
    touch(&stuck, block);
    let most = keep_stitching(&rig, CACHED + 32_000, 500)
        .into_iter()
        .max()
        .unwrap()
        - CACHED;
    assert!((32_000..34_000).contains(&most), "{most}");
    assert!(rig.gpu.live_objects().1 < 100);
    stuck.synchronize().unwrap();
    rig.free([block]);
    rig.ends_empty();
}

#[test]
fn an_event_for_the_context_ends_old_addresses_that_an_external_stream_may_use() {
    let _alone = alone_with_many_mappings();
    let rig = Rig::new(CARD);
    let ((external, _), (block, between)) = (rig.external_stream(), rig.stitched_between());
    touch(&external, block);
    rig.free([block]);
    keep_stitching(&rig, CACHED + 19_000, 0);
    assert!(rig.gpu.can_access(0, block));
    external.synchronize().unwrap();
    let fewest = keep_stitching(&rig, 0, 100).into_iter().min().unwrap() - CACHED;
    assert!(fewest < 16_000, "{fewest}");
    assert_eq!(rig.gpu.device_calls(DeviceCall::DeviceSync), 0);
    rig.free(between);
    rig.ends_empty();
}

#[test]
fn figures_are_read_while_the_driver_blocks() {
    let rig = Rig::new(CARD);
    let [first, _, second, _] = [LARGE; 4].map(|size| rig.take(size));
    rig.free([first, second]);
    rig.take(2 * LARGE);
    rig.gpu.while_blocked(|| {
        assert_eq!(rig.reserved(), 4 * LARGE);
        assert!(!rig.heap().segments(None).is_empty());
        assert_eq!(rig.heap().pools(Detail::Blocks).len(), 1);
    });
}
