//! The floor, and giving memory back.

use pinhold_core::Allocation;
use pinhold_cpu::Call;
use pinhold_suite::{Copier, CpuCopier, KIB, MIB};

use crate::{many, open, reserved};

#[test]
fn trim_stops_at_the_floor() {
    let (_, host) = open(None);
    host.reserve(32 * MIB).unwrap();
    drop(many(&host, 32, MIB));
    assert_eq!(host.stats().driver_allocations, 1);
    drop(many(&host, 1, 100 * MIB));
    assert_eq!(
        (host.trim().unwrap(), reserved(&host)),
        (68 * MIB, 32 * MIB)
    );
    host.reserve(0).unwrap();
    assert_eq!((host.trim().unwrap(), reserved(&host)), (32 * MIB, 0));
}

#[test]
fn trim_reaches_a_floor_that_lies_inside_a_segment() {
    let (_, host) = open(None);
    host.reserve(64 * MIB).unwrap();
    let large = host.allocate(1024 * MIB).unwrap();
    host.trim().unwrap();
    drop(large);
    assert_eq!(
        (host.trim().unwrap(), reserved(&host)),
        (960 * MIB, 64 * MIB)
    );
    host.reserve(8 * MIB).unwrap();
    assert_eq!((host.trim().unwrap(), reserved(&host)), (56 * MIB, 8 * MIB));
}

#[test]
fn a_trim_near_the_floor_leaves_a_join_as_it_is() {
    for floor in [31 * MIB, 32 * MIB] {
        let (gpu, host) = open(None);
        drop(many(&host, 2, 16 * MIB));
        host.set_floor(floor).unwrap();
        for _ in 0..3 {
            drop(host.allocate(32 * MIB).unwrap());
            assert_eq!(host.trim().unwrap(), 0);
        }
        assert_eq!(gpu.calls(Call::Register), 3);
    }
}

#[test]
fn a_small_block_does_not_keep_a_wide_segment_pinned() {
    let (_, host) = open(None);
    drop(host.allocate(1024 * MIB).unwrap());
    let _small = many(&host, 100, 8);
    assert_eq!(
        (host.trim().unwrap(), reserved(&host)),
        (1024 * MIB, 2 * MIB)
    );
}

#[test]
fn many_small_blocks_do_reuse_a_wide_segment() {
    let (_, host) = open(None);
    drop(host.allocate(256 * MIB).unwrap());
    let _small = many(&host, 4096, 64 * KIB);
    assert_eq!(reserved(&host), 264 * MIB);
}

#[test]
fn a_floor_set_early_is_pinned_on_first_use() {
    let (gpu, host) = open(None);
    host.set_floor(32 * MIB).unwrap();
    assert_eq!(gpu.calls(Call::Register), 0);
    drop(host.allocate(1).unwrap());
    assert_eq!((gpu.calls(Call::Register), reserved(&host)), (1, 32 * MIB));
}

#[test]
fn everything_goes_back_in_any_drop_order() {
    let (gpu, host) = open(None);
    let copier = CpuCopier::on(&gpu);
    let (small, sent) = (many(&host, 2, KIB), host.allocate(4 * MIB).unwrap());
    drop(host.allocate(KIB));
    copier.send(&sent);
    drop((host, small, sent));
    assert_ne!(gpu.live_objects(), (0, 0));
    copier.finish(1);
    // Another test's sweep may have this heap in hand.
    assert!((0..100_000).any(|_| {
        open(None).1.trim().unwrap();
        std::thread::yield_now();
        gpu.live_objects() == (0, 0)
    }));
}

/// Sizes up to hundreds of mebibytes, of which only the ends are touched.
#[test]
fn wide_segments_join_and_part_without_losing_a_byte() {
    let ends = |block: &Allocation| [0, block.size() - 1].map(|at| block.as_ptr().wrapping_add(at));
    for seed in 0..10 {
        let (mut rng, (gpu, host)) = (fastrand::Rng::with_seed(seed), open(None));
        let mut live = Vec::new();
        for value in (0..=255).cycle().take(600) {
            let block = host.allocate(2f64.powf(rng.f64() * 28.0) as usize).unwrap();
            // SAFETY: both ends are inside the allocation.
            ends(&block)
                .into_iter()
                .for_each(|end| unsafe { end.write(value) });
            live.push((block, value));
            while live.len() > rng.usize(4..30) {
                let (block, value) = live.swap_remove(rng.usize(..live.len()));
                // SAFETY: as above.
                assert_eq!(ends(&block).map(|end| unsafe { end.read() }), [value; 2]);
            }
            match rng.u8(..40) {
                0 => drop(host.trim().unwrap()),
                1 => host.reserve(rng.usize(..300 * MIB)).unwrap(),
                _ => {}
            }
            host.check_invariants();
        }
        drop((live, host));
        assert_eq!(gpu.live_objects(), (0, 0));
    }
}
