//! Splitting, coalescing, packing and caching.

use std::collections::VecDeque;

use pinhold_core::Covers;
use pinhold_cpu::Call;
use pinhold_suite::{Copier, CpuCopier, KIB, MIB};

use crate::{many, open, reserved};

/// The median over `seeds` of peak pinned over peak live, and the most pins of any seed, when 2,000
/// buffers pass through a queue of `alive`. `mib` gets a buffer's index and a draw from 0 to 1.
fn first_in_first_out(seeds: usize, alive: usize, mib: impl Fn(f64, f64) -> f64) -> (f64, u64) {
    let run = |seed| {
        let (mut rng, (_, host)) = (fastrand::Rng::with_seed(seed), open(None));
        // What came before a trim must not matter.
        drop(host.allocate((seed % 2 * 2048) as usize * MIB).unwrap());
        host.trim().unwrap();
        host.reset_peaks();
        let (mut queue, earlier_pins) = (VecDeque::new(), host.stats().driver_allocations);
        for index in 0..2000 {
            queue.truncate(alive - 1);
            queue.push_front(
                host.allocate((mib(index.into(), rng.f64()) * MIB as f64) as usize)
                    .unwrap(),
            );
        }
        let stats = host.stats();
        (
            stats.reserved_bytes.peak as f64 / stats.active_bytes.peak as f64,
            stats.driver_allocations - earlier_pins,
        )
    };
    let (mut ratios, pins): (Vec<f64>, Vec<u64>) = (0..seeds as u64).map(run).unzip();
    ratios.sort_by(f64::total_cmp);
    (
        ratios[seeds / 2 - 1].midpoint(ratios[seeds / 2]),
        pins.into_iter().max().unwrap(),
    )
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

#[test]
fn ragged_buffers_pack_tightly_and_growth_dies_out() {
    let mib = |_, draw| 360f64.powf(draw);
    let (ratio, pins) = first_in_first_out(20, 8, mib);
    assert!(ratio <= 1.25 && pins < 50, "{ratio}, {pins} pins");
    // The median of 20 seeds moves by some hundredths.
    let (ratio, _) = first_in_first_out(200, 8, mib);
    assert!(ratio <= 1.09, "{ratio}");
}

#[test]
fn drifting_sizes_pack_tightly_at_any_depth_scale_and_jitter() {
    for (alive, start) in [
        (1, 32.0),
        (2, 4.0),
        (2, 32.0),
        (4, 32.0),
        (8, 4.0),
        (8, 32.0),
    ] {
        for jitter in [0.0, 0.1, 0.3] {
            let mib = |index: f64, draw: f64| {
                start * (1.0 + index / 640.0) * (1.0 + jitter * (2.0 * draw - 1.0))
            };
            let (ratio, pins) = first_in_first_out(20, alive, mib);
            // Each buffer keeps a segment that fits the largest, so wide jitter sets the waste.
            let bound = f64::max(1.25, 1.0 + jitter);
            assert!(
                ratio <= bound && pins <= 30 * alive as u64,
                "{alive} alive from {start} MiB, jitter {jitter}: {ratio}, {pins} pins"
            );
        }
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
fn a_graph_that_cannot_be_watched_keeps_its_blocks() {
    let (gpu, host) = open(None);
    let copier = CpuCopier::on(&gpu);
    gpu.fail(Call::WatchGraph, 0, 1);
    let _graph = copier.capture(|| copier.send(&host.allocate(MIB).unwrap()));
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
    let (copier, block) = (CpuCopier::on(&gpu), host.allocate(1).unwrap());
    for covers in [Covers::Queued, Covers::UntilFree].repeat(500) {
        host.record_stream(block.as_ptr() as usize, copier.stream(), covers)
            .unwrap();
    }
    assert_eq!(gpu.calls(Call::CreateEvent), 1);
}

#[test]
fn small_blocks_on_a_lasting_stream_share_events() {
    let (gpu, host) = open(None);
    let copier = CpuCopier::on(&gpu);
    for _ in 0..3200 {
        let block = host.allocate(4 * KIB).unwrap();
        host.record_stream(
            block.as_ptr() as usize,
            copier.stream(),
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
