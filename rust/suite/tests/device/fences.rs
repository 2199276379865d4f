//! Which hand-overs wait for a fence, what it covers, and how much may wait behind it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pinhold_core::device::ClientStream;
use pinhold_core::{Detail, PoolId};
use pinhold_cpu::{DeviceCall, SimulatedStream};
use pinhold_suite::{Copier, CpuCopier, MIB, PooledGraph};

use crate::{Rig, touch};

const CARD: usize = 1 << 30;
const LARGE: usize = 32 * MIB;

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
    let (stream, lasting) = (copier.stream(), true);
    let take = || {
        rig.heap()
            .allocate(LARGE, ClientStream { stream, lasting })
            .unwrap()
    };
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

/// Makes requests that keep moving pages, and returns how many mappings there were after each.
///
/// How many pages a request moves depends on where the system puts address ranges. So this goes on
/// until `moves` pages have moved in all, and then for `more` requests.
fn keep_moving(rig: &Rig, moves: usize, more: usize) -> Vec<usize> {
    let (mut rng, mut live) = (fastrand::Rng::with_seed(1), [None; 6]);
    let until_moved = (0..10 * moves).take_while(|_| rig.moves() < moves);
    let request = |_| {
        let slot = &mut live[rng.usize(..6)];
        rig.free(slot.take());
        *slot = Some(rig.take(rng.usize(2 * MIB..50 * MIB)));
        rig.gpu.live_device_objects()[2]
    };
    let mappings = until_moved.chain(0..more).map(request).collect();
    rig.free(live.into_iter().flatten());
    assert!(rig.moves() >= moves);
    mappings
}

#[test]
fn a_stream_that_is_stuck_bounds_events_and_old_addresses() {
    let _alone = alone_with_many_mappings();
    let rig = Rig::new(CARD);
    let (stuck, block) = (rig.pooled_stream(), rig.take(8));
    touch(&stuck, block);
    let most = keep_moving(&rig, 32_000, 15_000).into_iter().max().unwrap();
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
    let ((external, _), block) = (rig.external_stream(), rig.take(LARGE));
    touch(&external, block);
    rig.free([block]);
    keep_moving(&rig, 19_000, 0);
    assert!(rig.gpu.can_access(0, block));
    external.synchronize().unwrap();
    let fewest = keep_moving(&rig, 0, 2000).into_iter().min().unwrap();
    assert!(fewest < 16_000, "{fewest}");
    assert_eq!(rig.gpu.device_calls(DeviceCall::DeviceSync), 0);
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
