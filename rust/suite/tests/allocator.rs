//! The host allocator's policy: reuse, growth, floor, limit and failure.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use pinhold_core::{Allocation, Covers, Error, HostAllocator, OutOfMemory, Shortage};
use pinhold_cpu::{Call, CpuDriver};
use pinhold_suite::{CpuLane, KIB, Lane, MIB, all_are, filled, holds};

fn open(limit: Option<usize>) -> (CpuDriver, HostAllocator) {
    let gpu = CpuDriver::default();
    let host = HostAllocator::new(Arc::new(gpu.clone()));
    host.set_limit(limit).unwrap();
    (gpu, host)
}

fn reserved(host: &HostAllocator) -> usize {
    host.stats().reserved_bytes.current as usize
}

fn many(host: &HostAllocator, count: usize, size: usize) -> Vec<Allocation> {
    (0..count).map(|_| host.allocate(size).unwrap()).collect()
}

fn refusal(host: &HostAllocator, size: usize) -> OutOfMemory {
    match host.allocate(size) {
        Err(Error::OutOfMemory(figures)) => *figures,
        other => panic!("expected to be out of memory, got {other:?}"),
    }
}

#[test]
fn freed_memory_splits_and_coalesces_with_no_new_pages() {
    let (_, host) = open(None);
    drop(many(&host, 256, 256 * KIB));
    drop(many(&host, 1, 64 * MIB));
    let pins = host.stats().driver_allocations;
    drop(many(&host, 1024, 64 * KIB));
    drop(many(&host, 1, 64 * MIB));
    assert_eq!(
        (reserved(&host), host.stats().driver_allocations),
        (64 * MIB, pins)
    );
}

/// The peak pinned over the peak live, and the number of pins, with `alive` buffers in a queue.
fn first_in_first_out(sizes: impl Iterator<Item = f64>, alive: usize) -> (f64, u64) {
    let (_, host) = open(None);
    let mut queue = VecDeque::new();
    for size in sizes {
        queue.truncate(alive - 1);
        queue.push_front(host.allocate((size * MIB as f64) as usize).unwrap());
    }
    let stats = host.stats();
    (
        stats.reserved_bytes.peak as f64 / stats.active_bytes.peak as f64,
        stats.driver_allocations,
    )
}

#[test]
fn ragged_buffers_pack_tightly_and_growth_dies_out() {
    let mut ratios: Vec<f64> = (0..9)
        .map(|seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (ratio, pins) = first_in_first_out((0..4000).map(|_| 360f64.powf(rng.f64())), 8);
            assert!(pins < 50, "{pins} pins");
            ratio
        })
        .collect();
    ratios.sort_by(f64::total_cmp);
    assert!(ratios[4] <= 1.25, "{ratios:?}");
}

#[test]
fn drifting_sizes_pack_tightly_at_any_depth() {
    for alive in [1, 2, 4, 8] {
        let (ratio, pins) =
            first_in_first_out((0..2000).map(|i| 32.0 + f64::from(i) / 20.0), alive);
        assert!(
            ratio <= 1.25 && pins <= 30 * alive as u64,
            "{alive} alive: {ratio}, {pins} pins"
        );
    }
}

#[test]
fn any_interior_address_of_a_live_block_is_found() {
    let (_, host) = open(None);
    let block = host.allocate(3 * MIB).unwrap();
    let start = block.as_ptr() as usize;
    for address in [start, start + 1, start + 3 * MIB - 1] {
        assert_eq!(host.find(address), Some(start..start + 3 * MIB));
    }
    let cached = host.allocate(1).unwrap().as_ptr() as usize;
    for address in [0, start - 1, start + 3 * MIB, cached, usize::MAX] {
        assert_eq!(host.find(address), None);
    }
}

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
fn a_floor_set_early_is_pinned_on_first_use() {
    let (gpu, host) = open(None);
    host.set_floor(32 * MIB).unwrap();
    assert_eq!(gpu.calls(Call::Register), 0);
    drop(host.allocate(1).unwrap());
    assert_eq!((gpu.calls(Call::Register), reserved(&host)), (1, 32 * MIB));
}

#[test]
fn a_failed_reserve_keeps_the_old_floor() {
    let (_, host) = open(None);
    host.reserve(2 * MIB).unwrap();
    assert!(matches!(
        host.reserve(usize::MAX),
        Err(Error::OutOfMemory(_))
    ));
    assert!(matches!(
        host.set_limit(Some(MIB)),
        Err(Error::ReserveOverLimit { .. })
    ));
    assert_eq!(
        (host.floor(), host.limit(), reserved(&host)),
        (2 * MIB, None, 2 * MIB)
    );
}

#[test]
fn the_whole_of_any_limit_can_be_used() {
    for limit in [64 * KIB, 3 * MIB, 10_000_000] {
        let (_, host) = open(Some(limit));
        let pages = limit / (4 * KIB);
        drop(many(&host, pages, 4 * KIB));
        host.reserve(limit).unwrap();
        let _all = host.allocate(pages * 4 * KIB).unwrap();
        assert!(matches!(refusal(&host, 1).cause, Shortage::Limit));
    }
}

#[test]
fn at_the_limit_a_request_waits_for_pending_copies() {
    let (gpu, host) = open(Some(8 * MIB));
    let lane = CpuLane::on(&gpu);
    lane.send(&filled(host.allocate(6 * MIB).unwrap(), 1));
    let _next = filled(host.allocate(8 * MIB).unwrap(), 2);
    assert!(all_are(&lane.finish(6 * MIB), 1));
}

#[test]
fn the_limit_drains_a_sleeping_threads_cache() {
    let (_, host) = open(Some(2 * MIB));
    let (cached, finish) = (mpsc::channel(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let host = &host;
        scope.spawn(move || {
            drop(many(host, 8, 64 * KIB));
            cached.0.send(()).unwrap();
            let _ = finish.1.recv();
        });
        cached.1.recv().unwrap();
        let _finish = finish.0;
        host.allocate(2 * MIB).unwrap();
    });
}

#[test]
fn a_refusal_gives_the_figures_and_loses_nothing() {
    let (gpu, host) = open(Some(8 * MIB));
    let lane = CpuLane::on(&gpu);
    let owned = filled(host.allocate(3 * MIB).unwrap(), 1);
    let graph = lane.capture(|| lane.send(&host.allocate(2 * MIB).unwrap()));
    let text = refusal(&host, 4 * MIB).to_string();
    for part in [
        "host",
        "requested 4.00 MiB",
        "owned 3.00 MiB",
        "held 2.00 MiB",
        "limit 8.00 MiB",
    ] {
        assert!(text.contains(part), "{text}");
    }
    drop(graph);
    let _next = filled(host.allocate(4 * MIB).unwrap(), 2);
    assert!(holds(&owned, 1));
}

#[test]
fn a_request_past_the_machines_memory_reaches_no_driver() {
    let (gpu, host) = open(None);
    drop(host.allocate(MIB).unwrap());
    for size in [pinhold_os::Memory::read().total + MIB, 1 << 63, usize::MAX] {
        assert!(matches!(
            refusal(&host, size).cause,
            Shortage::Machine { .. }
        ));
    }
    assert_eq!(
        (gpu.calls(Call::Register), gpu.calls(Call::Unregister)),
        (1, 0)
    );
}

#[test]
fn lowering_the_limit_releases_idle_memory_and_binds_at_once() {
    let (_, host) = open(None);
    drop(many(&host, 2, 16 * MIB));
    let _kept = host.allocate(MIB).unwrap();
    host.set_limit(Some(4 * MIB)).unwrap();
    assert_eq!(reserved(&host), 16 * MIB);
    assert!(matches!(refusal(&host, 4 * MIB).cause, Shortage::Limit));
}

#[test]
fn the_drivers_own_allocator_is_the_fall_back() {
    let (gpu, host) = open(Some(8 * MIB));
    gpu.fail(Call::Register, 0, usize::MAX);
    drop(many(&host, 4, 2 * MIB));
    // Such memory cannot be joined, so it has to be released.
    let (lane, block) = (
        CpuLane::on(&gpu),
        filled(host.allocate(8 * MIB).unwrap(), 1),
    );
    lane.send(&block);
    assert!(all_are(&lane.finish(8 * MIB), 1));
    assert_eq!(gpu.calls(Call::FreePinned), 4);
}

#[test]
fn a_driver_that_refuses_is_retried_after_releasing() {
    let (gpu, host) = open(None);
    drop(host.allocate(2 * MIB).unwrap());
    for call in [Call::Register, Call::AllocatePinned] {
        gpu.fail(call, 0, 1);
    }
    let _block = host.allocate(4 * MIB).unwrap();
    assert_eq!(gpu.calls(Call::Unregister), 1);
    for call in [Call::Register, Call::AllocatePinned] {
        gpu.fail(call, 0, usize::MAX);
    }
    assert!(matches!(refusal(&host, 4 * MIB).cause, Shortage::Driver(_)));
    host.check_invariants();
}

#[test]
fn a_graph_that_cannot_be_watched_keeps_its_blocks() {
    let (gpu, host) = open(None);
    let lane = CpuLane::on(&gpu);
    gpu.fail(Call::WatchGraph, 0, 1);
    let _graph = lane.capture(|| lane.send(&host.allocate(MIB).unwrap()));
    assert_eq!(host.stats().graph_held_bytes, MIB);
}

#[test]
fn hits_call_no_driver_and_keep_exact_peaks() {
    let (gpu, host) = open(None);
    drop(many(&host, 3, 1000));
    host.reset_peaks();
    host.reset_totals();
    for _ in 0..10 {
        drop(many(&host, 2, 1000));
    }
    let active = host.stats().active_bytes;
    assert_eq!(
        (active.current, active.peak, active.added, active.removed),
        (0, 2048, 20480, 20480)
    );
    assert_eq!(
        (gpu.calls(Call::Register), gpu.calls(Call::QueryEvent)),
        (1, 0)
    );
}

#[test]
fn a_buffer_used_for_ever_needs_few_events() {
    let (gpu, host) = open(None);
    let (lane, block) = (CpuLane::on(&gpu), host.allocate(1).unwrap());
    for covers in [Covers::Queued, Covers::UntilFree].repeat(500) {
        host.record_stream(block.as_ptr() as usize, lane.stream(), covers)
            .unwrap();
    }
    assert_eq!(gpu.calls(Call::CreateEvent), 1);
}

#[test]
fn small_blocks_on_a_lasting_stream_share_events() {
    let (gpu, host) = open(None);
    let lane = CpuLane::on(&gpu);
    for _ in 0..3200 {
        let block = host.allocate(4 * KIB).unwrap();
        host.record_stream(
            block.as_ptr() as usize,
            lane.stream(),
            Covers::UntilFreeOnLastingStream,
        )
        .unwrap();
    }
    let stats = host.stats();
    assert_eq!(
        (
            gpu.calls(Call::RecordEvent),
            stats.active_blocks.peak,
            stats.active_blocks.current
        ),
        (100, 32, 0)
    );
}

#[test]
fn everything_goes_back_in_any_drop_order() {
    let (gpu, host) = open(None);
    let lane = CpuLane::on(&gpu);
    let (small, sent) = (many(&host, 2, KIB), host.allocate(4 * MIB).unwrap());
    drop(host.allocate(KIB));
    lane.send(&sent);
    drop((host, small, sent));
    assert_ne!(gpu.live_objects(), (0, 0));
    lane.finish(1);
    // Another test's sweep may have this heap in hand.
    assert!((0..100_000).any(|_| {
        open(None).1.trim().unwrap();
        std::thread::yield_now();
        gpu.live_objects() == (0, 0)
    }));
}
