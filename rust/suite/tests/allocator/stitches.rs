//! Segments that share pages: how much is mapped, what a survivor keeps, and how tightly weights pack.

use std::collections::VecDeque;

use fastrand::Rng;
use pinhold_core::{Allocation, HostAllocator};
use pinhold_cpu::{Call, CpuDriver};
use pinhold_suite::{Before, Copier, CpuCopier, Interrupted, KIB, MIB, all_are, filled, holds};

use crate::{many, open, reserved};

const MAPPED_PER_PINNED: usize = 10;

fn assert_few_mappings(gpu: &CpuDriver, host: &HostAllocator) {
    let (mapped, pinned) = (gpu.registered_bytes(), reserved(host));
    assert!(
        mapped <= MAPPED_PER_PINNED * pinned,
        "{mapped} for {pinned}"
    );
}

#[test]
fn a_growing_buffer_joins_idle_segments_a_few_times() {
    let (gpu, host) = open(None);
    drop(many(&host, 512, 2 * MIB));
    for mib in (2..1024).step_by(2) {
        host.allocate(mib * MIB).unwrap();
    }
    assert!(reserved(&host) <= 1032 * MIB && gpu.registered_bytes() <= 8 * 1024 * MIB);
    assert_eq!(gpu.calls(Call::Unregister), 0);
}

#[test]
fn mappings_stay_within_their_bound_in_any_order_with_no_unpinning() {
    for seed in 0..40 {
        let (mut rng, (gpu, host)) = (Rng::with_seed(seed), open(None));
        let (depth, step, jitter) = (rng.usize(1..12), rng.usize(KIB..MIB), rng.f64().powi(2));
        let mut alive = VecDeque::new();
        for index in 1..500 {
            let size = (index * step) as f64 * (1.0 - jitter * rng.f64());
            alive.truncate(depth - 1);
            alive.push_front(host.allocate(size as usize).unwrap());
            alive.swap(0, rng.usize(..alive.len()) * (seed % 2) as usize);
            assert_few_mappings(&gpu, &host);
        }
        host.check_invariants();
        assert_eq!(gpu.calls(Call::Unregister), 0);
    }
}

#[test]
fn a_reserve_that_rises_in_steps_stays_within_the_bound() {
    let (gpu, host) = open(None);
    for mib in (2..400).step_by(2) {
        host.reserve(mib * MIB).unwrap();
        assert_few_mappings(&gpu, &host);
    }
}

#[test]
fn under_a_limit_old_segments_go_to_keep_the_bound() {
    let (gpu, host) = open(None);
    for mib in (2..400).step_by(2) {
        host.set_limit(Some(mib * MIB)).unwrap();
        host.allocate(mib * MIB).unwrap();
        assert_few_mappings(&gpu, &host);
    }
}

#[test]
fn a_survivor_keeps_little_of_the_wide_segment_that_it_came_from() {
    for (size, kept) in [
        (200 * KIB, 16),
        (3 * MIB, 16),
        (40 * MIB, 40),
        (100 * MIB, 100),
    ] {
        let (gpu, host) = open(None);
        drop(host.allocate(1024 * MIB).unwrap());
        let survivor = filled(host.allocate(size).unwrap(), 7);
        assert_eq!(reserved(&host), 1024 * MIB);
        host.trim().unwrap();
        host.check_invariants();
        assert_eq!([reserved(&host), gpu.registered_bytes()], [kept * MIB; 2]);
        assert!(holds(&survivor, 7));
        drop(survivor);
        assert_eq!(host.trim().unwrap(), kept * MIB);
        assert_eq!(host.stats().reserved_extents.current, 0);
    }
}

#[test]
fn so_does_the_last_of_many_batches_and_a_loop_stops_pinning() {
    let (gpu, host) = open(None);
    drop(host.allocate(1024 * MIB).unwrap());
    let mut alive = VecDeque::new();
    for _ in 0..100 {
        alive.truncate(7);
        alive.push_front(host.allocate(40 * MIB).unwrap());
    }
    assert_eq!(gpu.calls(Call::Register), 1 + 8);
    alive.truncate(1);
    host.trim().unwrap();
    assert_eq!(reserved(&host), 40 * MIB);
}

#[test]
fn so_does_one_beside_a_wide_segment_that_is_full_of_holes() {
    let (_, host) = open(None);
    let other = host.allocate(100 * MIB).unwrap();
    let staging = host.allocate(1024 * MIB).unwrap();
    drop(other);
    let _large = host.allocate(20 * MIB).unwrap();
    let _scattered = Vec::from_iter(many(&host, 160, 512 * KIB).into_iter().step_by(2));
    drop(staging);
    let _survivor = host.allocate(40 * MIB).unwrap();
    host.trim().unwrap();
    assert_eq!(reserved(&host), 140 * MIB);
}

#[test]
fn a_wide_segment_serves_whole_again_once_its_stitches_are_idle() {
    let (gpu, host) = open(None);
    for _ in 0..10 {
        drop(host.allocate(1024 * MIB).unwrap());
        drop(many(&host, 2, 40 * MIB));
    }
    assert_eq!(
        (reserved(&host), gpu.calls(Call::Register)),
        (1024 * MIB, 3)
    );
}

#[test]
fn a_copy_that_is_pending_keeps_its_stitch_through_a_trim() {
    let (gpu, host) = open(None);
    let copier = CpuCopier::on(&gpu);
    drop(host.allocate(512 * MIB).unwrap());
    copier.stall();
    copier.send(&filled(host.allocate(8 * MIB).unwrap(), 1));
    let _next = filled(host.allocate(8 * MIB).unwrap(), 2);
    assert_eq!(host.trim().unwrap(), 496 * MIB);
    assert!(all_are(&copier.finish(8 * MIB), 1));
}

#[test]
fn a_stitch_that_the_driver_refuses_leaves_the_block_in_the_wide_segment() {
    let (gpu, host) = open(None);
    drop(host.allocate(512 * MIB).unwrap());
    gpu.fail(Call::Register, 0, 1);
    let _block = host.allocate(8 * MIB).unwrap();
    host.check_invariants();
    assert_eq!([reserved(&host), gpu.registered_bytes()], [512 * MIB; 2]);
}

#[test]
fn a_trim_leaves_the_pages_that_a_growth_is_mapping() {
    for (old, new) in [(512 * MIB, 8 * MIB), (8 * MIB, 12 * MIB)] {
        let gpu = CpuDriver::default();
        let rig = Interrupted::before(Before::Register, &gpu);
        drop(rig.host.allocate(old).unwrap());
        let trim = |host: &HostAllocator| assert_eq!(host.trim().unwrap(), 0);
        let _block = rig.during(|| rig.host.allocate(new).unwrap(), trim);
        rig.host.check_invariants();
    }
}

#[test]
fn a_segment_that_many_blocks_use_or_whose_stitches_are_refused_serves_them_itself() {
    for (refusals, alive) in [(0, 4000), (usize::MAX, 1)] {
        let (gpu, host) = open(None);
        drop(host.allocate(2048 * MIB).unwrap());
        gpu.fail(Call::Register, 0, refusals);
        (0..4000 / alive).for_each(|n| drop(many(&host, alive, (400 + n % 2 * 4) * KIB)));
        assert_eq!(
            (reserved(&host), gpu.calls(Call::Register)),
            (2048 * MIB, 33)
        );
    }
}

#[test]
fn weights_that_are_loaded_again_fit_where_they_were() {
    for size in [700 * KIB, 2 * MIB + 12 * KIB, 8 * MIB + 300 * KIB] {
        let (gpu, host) = open(None);
        drop(many(&host, 500, size));
        let pins = gpu.calls(Call::Register);
        drop(many(&host, 500, size));
        assert_eq!(gpu.calls(Call::Register), pins);
        let (pinned, _all_in_one) = (reserved(&host), host.allocate(500 * size).unwrap());
        assert_eq!(reserved(&host), pinned);
        host.check_invariants();
    }
}

#[test]
fn scattered_free_pages_serve_a_request_at_the_limit() {
    let (gpu, host) = open(Some(32 * MIB));
    drop(host.allocate(32 * MIB).unwrap());
    let all = many(&host, 8, 4 * MIB).into_iter().skip(1).step_by(2);
    let kept = Vec::from_iter(all.map(|block| filled(block, 1)));
    let (copier, block) = (CpuCopier::on(&gpu), host.allocate(16 * MIB).unwrap());
    copier.send(&filled(block, 2));
    assert!(all_are(&copier.finish(16 * MIB), 2));
    assert!(kept.iter().all(|block| holds(block, 1)));
}

#[test]
fn weights_pin_within_a_hundredth_in_any_order() {
    // Layers, the hidden, key and MLP widths, and the rows of the embeddings.
    for (layers, h, kv, m, rows) in [
        (24, 896, 128, 4864, 151_936),
        (24, 1280, 1280, 3456, 32_000),
        (48, 960, 320, 2560, 49_152),
        (16, 2048, 512, 8192, 128_256),
        (250, 512, 512, 704, 8000),
    ] {
        let layer = [h * h, kv * h, kv * h, h * h, h * m, h * m, h * m, h, h, kv];
        let mut counts = [layer.repeat(layers), vec![rows * h]].concat();
        for order in 0..8 {
            match order {
                0 => {}
                1 => counts.sort(),
                2 => counts.reverse(),
                seed => Rng::with_seed(seed).shuffle(&mut counts),
            }
            let (_, host) = open(None);
            let _all = Vec::from_iter(counts.iter().map(|n| host.allocate(2 * n).unwrap()));
            let ratio = reserved(&host) as f64 / host.stats().requested_bytes as f64;
            assert!(ratio <= 1.01, "{layers} of {h}, order {order}: {ratio}");
        }
    }
}

/// A byte in every quarter of a mebibyte, and the last.
fn probes(block: &Allocation) -> impl Iterator<Item = *mut u8> {
    let offsets = (0..block.size())
        .step_by(256 * KIB)
        .chain([block.size() - 1]);
    offsets.map(|offset| block.as_ptr().wrapping_add(offset))
}

#[test]
fn threads_that_join_stitch_and_trim_never_share_a_byte() {
    for seed in 0..4 {
        let (gpu, host) = open(None);
        let pool = host.create_pool("some", None).unwrap();
        let work = |thread: u8| {
            let (mut rng, mut live) = (Rng::with_seed(4 * seed + u64::from(thread)), Vec::new());
            for turn in 0..400 {
                let _scope = (rng.u8(..8) == 0).then(|| pool.enter().unwrap());
                let size = 2f64.powf(10.0 + rng.f64() * 17.5) as usize;
                let (block, value) = (host.allocate(size).unwrap(), (4 * turn) as u8 + thread);
                // SAFETY: the probes are inside the allocation.
                probes(&block).for_each(|at| unsafe { at.write(value) });
                live.push((block, value));
                while live.len() > rng.usize(..12) {
                    let (block, value) = live.swap_remove(rng.usize(..live.len()));
                    // SAFETY: as above.
                    assert!(probes(&block).all(|at| unsafe { at.read() } == value));
                }
                match rng.u8(..60) {
                    0 => drop(host.trim().unwrap()),
                    1 => gpu.fail(Call::Register, 0, 1),
                    _ => {}
                }
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|n| drop(scope.spawn(move || work(n)))));
        host.check_invariants();
        host.trim().unwrap();
        assert_eq!((reserved(&host), gpu.registered_bytes()), (0, 0));
    }
}
