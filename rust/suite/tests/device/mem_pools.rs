//! A `MemPool` with no allocator of its own, which begins with segments and turns to pages.

use std::sync::Arc;

use pinhold_core::PoolId;
use pinhold_core::device::Registration;
use pinhold_cpu::DeviceCall;
use pinhold_suite::{KIB, MIB};

use crate::{NoHooks, Rig, queue, touch};

const ID: PoolId = PoolId(0, 7);

fn with_a_pool(bytes: usize) -> Rig {
    let rig = Rig::new(bytes);
    rig.heap().open_pool(ID, Arc::new(NoHooks));
    rig
}

fn take(rig: &Rig, size: usize) -> usize {
    (rig.heap().allocate_in(ID, size, queue(&rig.stream))).unwrap()
}

fn is_paged(rig: &Rig) -> bool {
    rig.heap().segments(Some(ID))[0].paged
}

#[test]
fn it_turns_at_the_first_request_after_a_free_whatever_the_sizes_and_the_gpus_progress() {
    for (size, is_held) in [
        (8, false),
        (32 * MIB, false),
        (32 * MIB, true),
        (64 * MIB, false),
    ] {
        let rig = with_a_pool(1 << 30);
        let (other, [block, _]) = (rig.gpu.stream(), [32 * MIB; 2].map(|size| take(&rig, size)));
        if is_held {
            touch(&other, block);
            rig.heap().record_stream(block, queue(&other)).unwrap();
        }
        rig.free([block, rig.take(8)]);
        assert!(!is_paged(&rig));
        take(&rig, size);
        assert!(is_paged(&rig));
    }
}

#[test]
fn it_keeps_its_segments_once_they_have_been_registered() {
    let ways: [fn(&Rig); 4] = [
        |rig| rig.heap().keep_segments(Some(ID)),
        |rig| rig.heap().keep_segments(None),
        |rig| rig.heap().set_no_split(ID),
        |rig| {
            rig.heap().register(ID, Registration::Local);
            rig.heap().deregister(ID, Registration::Local);
        },
    ];
    for keep in ways {
        let rig = with_a_pool(1 << 30);
        keep(&rig);
        (1..=3).for_each(|times| rig.free([take(&rig, times * 32 * MIB)]));
        assert_eq!((is_paged(&rig), rig.reserved()), (false, 192 * MIB));
    }
}

#[test]
fn its_first_segments_are_stitched_and_later_go_back_to_the_driver_alone() {
    let rig = with_a_pool(1 << 30);
    rig.free([128 * MIB; 2].map(|size| take(&rig, size)));
    rig.free([take(&rig, 256 * MIB)]);
    assert_eq!(rig.reserved(), 256 * MIB);
    assert!(rig.heap().release_pool(ID));
    let survivor = rig.take(16 * MIB);
    assert_eq!(rig.heap().trim().unwrap(), 256 * MIB);
    rig.free([survivor]);
    rig.ends_empty();
}

#[test]
fn a_growing_cache_takes_about_as_much_memory_and_as_many_calls_as_in_the_default_pool() {
    let [default, own] = [PoolId::DEFAULT, ID].map(|pool| {
        let rig = with_a_pool(8 << 30);
        let take = |size| (rig.heap().allocate_in(pool, size, queue(&rig.stream))).unwrap();
        let mut cache = [48 * KIB; 24].map(take);
        for token in 2..=1000 {
            for layer in &mut cache {
                rig.free([std::mem::replace(layer, take(token * 48 * KIB))]);
            }
        }
        [rig.reserved(), rig.gpu.device_calls(DeviceCall::Map)]
    });
    assert!(
        own[0] <= default[0] + default[0] / 32,
        "{own:?} {default:?}"
    );
    assert!(own[1] <= default[1] + default[1] / 4, "{own:?} {default:?}");
}

#[test]
fn its_stitches_serve_a_short_request_if_it_is_for_use_on_oom() {
    let rig = with_a_pool(100 * MIB);
    rig.heap().set_use_on_oom(ID, true);
    rig.free([40 * MIB; 2].map(|size| take(&rig, size)));
    let stitched = take(&rig, 80 * MIB);
    rig.free([stitched]);
    assert_eq!(rig.take(80 * MIB), stitched);
}
