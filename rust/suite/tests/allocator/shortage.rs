//! The limit, the machine's memory, and a driver that refuses.

use std::sync::mpsc;

use pinhold_core::{Covers, Error, HostAllocator, OutOfMemory, Shortage};
use pinhold_cpu::Call;
use pinhold_suite::{Copier, CpuCopier, KIB, MIB, all_are, filled, holds};

use crate::{many, open, reserved};

fn refusal(host: &HostAllocator, size: usize) -> OutOfMemory {
    match host.allocate(size) {
        Err(Error::OutOfMemory(figures)) => *figures,
        other => panic!("expected to be out of memory, got {other:?}"),
    }
}

#[test]
fn a_small_block_does_not_split_the_room_under_a_limit() {
    let (_, host) = open(Some(100 * MIB));
    drop(host.allocate(100 * MIB).unwrap());
    let (half, _small) = (host.allocate(50 * MIB).unwrap(), host.allocate(8).unwrap());
    drop(half);
    host.allocate(99 * MIB).unwrap();
}

#[test]
fn threads_that_fit_the_limit_exactly_are_never_refused() {
    for (threads, size) in [(4, 64 * KIB), (2, 2 * MIB)] {
        let (gpu, host) = open(Some(threads * size));
        let work = || {
            let copier = CpuCopier::on(&gpu);
            for _ in 0..10_000 {
                let block = host.allocate(size).unwrap();
                let address = block.as_ptr() as usize;
                assert!(copier.upload(address, 1));
                host.record_stream(address, copier.stream(), Covers::UntilFreeOnLastingStream)
                    .unwrap();
            }
        };
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    }
}

#[test]
fn a_driver_that_refuses_the_floor_is_asked_for_less() {
    let (gpu, host) = open(None);
    host.set_floor(128 * MIB).unwrap();
    gpu.fail(Call::Register, 0, 1);
    gpu.fail(Call::AllocatePinned, 0, 1);
    let _block = host.allocate(KIB).unwrap();
    assert_eq!(reserved(&host), 4 * KIB);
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
    let copier = CpuCopier::on(&gpu);
    copier.send(&filled(host.allocate(6 * MIB).unwrap(), 1));
    let _next = filled(host.allocate(8 * MIB).unwrap(), 2);
    assert!(all_are(&copier.finish(6 * MIB), 1));
}

#[test]
fn the_limit_flushes_a_sleeping_threads_cache() {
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
    let copier = CpuCopier::on(&gpu);
    let owned = filled(host.allocate(3 * MIB).unwrap(), 1);
    let graph = copier.capture(|| copier.send(&host.allocate(2 * MIB).unwrap()));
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
    let (copier, block) = (
        CpuCopier::on(&gpu),
        filled(host.allocate(8 * MIB).unwrap(), 1),
    );
    copier.send(&block);
    assert!(all_are(&copier.finish(8 * MIB), 1));
    assert_eq!(gpu.calls(Call::FreePinned), 4);
}

#[test]
fn a_driver_that_refuses_is_retried_after_releasing() {
    let (gpu, host) = open(None);
    drop(host.allocate(2 * MIB).unwrap());
    for call in [Call::Register, Call::AllocatePinned] {
        gpu.fail(call, 0, 2);
    }
    let _block = host.allocate(4 * MIB).unwrap();
    assert_eq!(gpu.calls(Call::Unregister), 1);
    for call in [Call::Register, Call::AllocatePinned] {
        gpu.fail(call, 0, usize::MAX);
    }
    assert!(matches!(refusal(&host, 4 * MIB).cause, Shortage::Driver(_)));
    host.check_invariants();
}
