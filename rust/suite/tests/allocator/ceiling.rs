//! The idle ceiling, with its periods ended by hand.

use std::collections::VecDeque;

use pinhold_core::HostAllocator;
use pinhold_cpu::CpuDriver;
use pinhold_suite::{Copier, CpuCopier, KIB, MIB, all_are, filled};

use crate::{many, open, reserved};

fn with_ceiling(max_idle: usize) -> (CpuDriver, HostAllocator) {
    let (gpu, host) = open(None);
    host.end_period_by_hand();
    host.set_max_idle(Some(max_idle));
    (gpu, host)
}

/// Runs `step` in each of `count` periods, and returns what is then reserved.
fn after_periods(host: &HostAllocator, count: usize, mut step: impl FnMut()) -> usize {
    for _ in 0..count {
        step();
        host.end_period_by_hand();
        host.check_invariants();
    }
    reserved(host)
}

#[test]
fn what_a_whole_period_did_not_need_goes_back_down_to_the_ceiling() {
    let (_, host) = with_ceiling(40 * MIB);
    let mut blocks = many(&host, 10, 16 * MIB);
    blocks.truncate(2);
    assert_eq!(after_periods(&host, 1, || {}), 160 * MIB);
    assert_eq!(after_periods(&host, 1, || {}), 64 * MIB);
    assert_eq!(after_periods(&host, 3, || {}), 64 * MIB);
}

#[test]
fn the_reserve_and_held_blocks_stay() {
    let (gpu, host) = with_ceiling(0);
    host.set_floor(32 * MIB).unwrap();
    let copier = CpuCopier::on(&gpu);
    drop(host.allocate(256 * MIB).unwrap());
    assert_eq!(after_periods(&host, 3, || {}), 32 * MIB);
    host.set_floor(0).unwrap();
    copier.send(&filled(host.allocate(16 * MIB).unwrap(), 7));
    assert!(after_periods(&host, 3, || {}) >= 16 * MIB);
    assert!(all_are(&copier.finish(16 * MIB), 7));
    assert_eq!(after_periods(&host, 2, || {}), 0);
}

#[test]
fn cached_blocks_and_named_pools_give_theirs_up() {
    let (_, host) = with_ceiling(0);
    let pool = host.create_pool("a", None).unwrap();
    drop(many(&host, 4, KIB));
    let scope = pool.enter().unwrap();
    drop(many(&host, 4, 8 * MIB));
    drop(scope);
    assert_eq!(after_periods(&host, 3, || {}), 0);
}

#[test]
fn a_steady_loop_stops_pinning_however_ragged_it_is() {
    for seed in 0..8 {
        let (_, host) = with_ceiling(0);
        let step = || {
            let (mut random, mut alive) = (fastrand::Rng::with_seed(seed), VecDeque::new());
            for _ in 0..60 {
                alive.push_back(host.allocate(KIB << random.usize(0..16)).unwrap());
                alive.drain(..alive.len().saturating_sub(6));
            }
        };
        after_periods(&host, 8, step);
        let pins = host.stats().driver_allocations;
        after_periods(&host, 12, step);
        assert_eq!(host.stats().driver_allocations, pins, "seed {seed}");
    }
}

#[test]
fn a_smaller_loop_that_never_pauses_does_not_keep_a_large_segment() {
    for size in [8 * MIB, 48 * MIB] {
        let (_, host) = with_ceiling(0);
        drop(host.allocate(512 * MIB).unwrap());
        let mut alive = VecDeque::from(many(&host, 2, size));
        let step = || {
            for _ in 0..5 {
                alive.push_back(host.allocate(size).unwrap());
                alive.pop_front();
            }
        };
        assert!(after_periods(&host, 4, step) <= 4 * size);
    }
}

#[test]
fn small_blocks_that_pass_through_a_threads_cache_do_not_keep_a_large_segment() {
    let (_, host) = with_ceiling(0);
    host.set_limit(Some(512 * MIB)).unwrap();
    drop(host.allocate(512 * MIB).unwrap());
    let mut alive = host.allocate(8 * KIB).ok();
    host.set_limit(None).unwrap();
    let step = || {
        alive = None;
        alive = host.allocate(8 * KIB).ok();
    };
    assert_eq!(after_periods(&host, 6, step), 2 * MIB);
}

#[test]
fn a_modest_block_that_lives_on_stays_out_of_a_large_segment() {
    let (_, host) = with_ceiling(0);
    drop(host.allocate(512 * MIB).unwrap());
    let _blocks = [2 * MIB, 30 * MIB].map(|size| host.allocate(size).unwrap());
    assert_eq!(after_periods(&host, 2, || {}), 32 * MIB);
}

#[test]
fn a_segment_that_a_lasting_block_keeps_is_used_and_not_replaced() {
    let (_, host) = with_ceiling(0);
    drop(host.allocate(512 * MIB).unwrap());
    after_periods(&host, 1, || {});
    let _keeper = host.allocate(80 * MIB).unwrap();
    let step = || drop(host.allocate(100 * MIB).unwrap());
    assert_eq!(after_periods(&host, 6, step), 512 * MIB);
}

#[test]
fn a_closed_segment_still_serves_large_requests_and_those_at_the_limit() {
    for (limit, size) in [(None, 400 * MIB), (Some(512 * MIB), 80 * MIB)] {
        let (_, host) = with_ceiling(0);
        drop(host.allocate(512 * MIB).unwrap());
        let mut alive = None;
        after_periods(&host, 3, || alive = host.allocate(80 * MIB).ok());
        host.set_limit(limit).unwrap();
        drop(host.allocate(size).unwrap());
        assert_eq!(host.stats().driver_allocations, 1);
    }
}
