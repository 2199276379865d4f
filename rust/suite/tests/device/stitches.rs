//! Blocks that lie in several free ranges.

use std::collections::HashMap;

use pinhold_core::device::BlockState;
use pinhold_cpu::DeviceCall;
use pinhold_suite::{KIB, MIB};

use crate::{Rig, queue};

const CARD: usize = 1 << 30;

/// The words of a block that a test writes: each part has some, and both ends are among them.
fn words(address: usize, size: usize) -> impl Iterator<Item = *mut usize> {
    let aligned = (address.next_multiple_of(256 * KIB)..address + size).step_by(256 * KIB);
    aligned
        .chain([address, address + size - 8])
        .map(|at| at as *mut usize)
}

#[test]
fn no_two_blocks_share_a_byte_and_the_segments_have_each_once() {
    let mut stitched = 0;
    for seed in 0..8 {
        let (rig, mut rng) = (Rig::new(CARD), fastrand::Rng::with_seed(seed));
        let mut live = [None; 12];
        for stamp in 0..400 {
            let slot = &mut live[rng.usize(..12)];
            if let Some((address, size, stamp)) = slot.take() {
                // SAFETY: the host can read and write simulated device memory.
                let is_intact = words(address, size).all(|word| unsafe { *word } == stamp);
                assert!(is_intact, "{seed}");
                rig.free([address]);
            }
            let size = 512 * rng.usize(1..40_000);
            let address = rig.take(size);
            // SAFETY: as above.
            words(address, size).for_each(|word| unsafe { *word = stamp });
            *slot = Some((address, size, stamp));
            if stamp % 50 == 49 {
                rig.heap().trim().unwrap();
            }

            let (mut reserved, mut owned) = (0, HashMap::new());
            for segment in rig.heap().segments(None) {
                for (offset, block) in segment.blocks.iter().scan(0, |end, block| {
                    Some((std::mem::replace(end, *end + block.len), block))
                }) {
                    reserved += block.len;
                    owned.extend(
                        (block.state == BlockState::Owned)
                            .then_some((segment.address + offset, block.len)),
                    );
                }
            }
            assert_eq!(reserved, rig.reserved());
            assert_eq!(
                owned,
                live.iter()
                    .flatten()
                    .map(|&(at, size, _)| (at, size))
                    .collect()
            );
        }
        stitched += rig.stitched();
        rig.free(live.iter().flatten().map(|block| block.0));
        rig.ends_empty();
    }
    assert!(stitched > 1000, "{stitched}");
}

#[test]
fn a_stitch_serves_again_and_in_part_with_no_driver_call() {
    let rig = Rig::new(CARD);
    let (block, maps) = (rig.stitched_block(), rig.gpu.device_calls(DeviceCall::Map));
    rig.free([block]);
    for size in [32 * MIB, 17 * MIB] {
        assert_eq!(rig.take(size), block);
        rig.free([block]);
    }
    let take_at = || (rig.heap()).allocate_at(block + MIB, 20 * MIB, queue(&rig.stream));
    assert!(take_at().is_ok() && take_at().is_err());
    assert_eq!(
        (rig.gpu.device_calls(DeviceCall::Map), rig.reserved()),
        (maps, 64 * MIB)
    );
}

#[test]
fn a_trim_takes_idle_pages_out_of_a_stitch_that_has_a_block() {
    let rig = Rig::new(CARD);
    let blocks = [16 * MIB; 6].map(|size| rig.take(size));
    rig.free(blocks.into_iter().step_by(2));
    rig.free([rig.take(48 * MIB)]);
    let block = rig.take(32 * MIB);
    let is_mapped = |at| rig.gpu.can_access(0, at);
    assert!(is_mapped(block + 32 * MIB));
    assert_eq!(rig.heap().trim().unwrap(), 16 * MIB);
    assert!(is_mapped(block + 32 * MIB - 1) && !is_mapped(block + 32 * MIB));
    assert_eq!(rig.heap().memory().unwrap().free, CARD - 80 * MIB);
    rig.free([block]);
    assert!(is_mapped(rig.take(48 * MIB) + 48 * MIB - 1));
}

#[test]
fn a_peer_is_granted_the_stitches_too() {
    let rig = Rig::new(CARD);
    let earlier = rig.stitched_block();
    rig.heap().grant_peer(1).unwrap();
    assert!(rig.gpu.can_access(1, earlier) && rig.gpu.can_access(1, rig.stitched_block()));
}

#[test]
fn with_no_addresses_for_a_stitch_the_pool_grows() {
    let rig = Rig::new(CARD);
    let [first, _, second, _] = [16 * MIB; 4].map(|size| rig.take(size));
    rig.free([first, second]);
    rig.gpu
        .fail_device(DeviceCall::ReserveAddresses, 0, usize::MAX);
    rig.take(32 * MIB);
    assert_eq!(rig.reserved(), 96 * MIB);
}

#[test]
fn a_new_page_that_joins_the_two_ends_of_a_stitch_does_not_spoil_it() {
    let rig = Rig::new(CARD);
    rig.free([rig.take(64 * MIB)]);
    let sizes = [2560 * KIB, 5 * MIB, 2560 * KIB, 50 * MIB, 4 * MIB];
    let [_, hole, _, idle, _] = sizes.map(|size| rig.take(size));
    rig.free([hole]);
    assert_eq!(rig.heap().trim().unwrap(), 2 * MIB);
    rig.free([idle]);
    rig.take(55 * MIB);
    assert!(rig.reserved() <= 66 * MIB);
}
