//! One mixed workload, with each of its driver calls failing in turn.

use pinhold_core::{Allocation, Covers, Error, HostAllocator, Result, SharedBlock};
use pinhold_cpu::{Call, CpuDriver};
use pinhold_suite::{Copier, CpuCopier, KIB, MIB, Ordinary, all_are, filled};

use crate::{open, reserved};

const CALLS: [Call; 8] = [
    Call::AllocatePinned,
    Call::FreePinned,
    Call::Register,
    Call::Unregister,
    Call::WatchGraph,
    Call::CreateEvent,
    Call::RecordEvent,
    Call::QueryEvent,
];

fn tolerated<T>(result: Result<T>) -> Option<T> {
    let is_typed = |error: &Error| matches!(error, Error::Driver(_) | Error::OutOfMemory(_));
    (result.inspect_err(|error| assert!(is_typed(error), "{error}"))).ok()
}

/// Checks the bytes of every copy, after all that is free has been overwritten.
fn workload(gpu: &CpuDriver, host: &HostAllocator, memory: &Ordinary) {
    let copier = CpuCopier::on(gpu);
    let mut expected = Vec::new();
    let mut send = |block: Option<Allocation>, value: u8, covers| {
        let Some(block) = block else { return };
        let (address, len) = (block.as_ptr() as usize, block.size().min(KIB));
        copier.upload_to(expected.len(), address, len);
        expected.push((len, value));
        assert!(
            host.record_stream(address, copier.stream(), covers)
                .unwrap()
        );
    };
    let new = |size, value| tolerated(host.allocate(size)).map(|block| filled(block, value));
    let scribble = || [300, 3 * MIB, 300, 5 * MIB].map(|size| new(size, 0xEE));

    let graph = copier.capture(|| send(new(KIB, 1), 1, Covers::Queued));
    send(new(300, 2), 2, Covers::UntilFreeOnLastingStream);
    send(new(3 * MIB, 3), 3, Covers::UntilFree);
    send(tolerated(memory.register(host, 5..KIB)), 4, Covers::Queued);
    let shared = tolerated(host.allocate_shared(MIB, &mut || false)).map(|b| filled(b, 5));
    let handle = shared
        .as_ref()
        .and_then(|b| b.ipc_handle(&mut || false).unwrap());
    let opened = handle.map(|handle| SharedBlock::open(&handle).unwrap());
    send(shared, 5, Covers::Queued);
    for _ in 0..2 {
        drop(scribble());
        tolerated(host.trim());
        host.check_invariants();
    }
    copier.replay(&graph.expect("no fault breaks a capture"));
    for (slot, (len, value)) in expected.into_iter().enumerate() {
        assert!(all_are(&copier.slot(slot, len), value));
    }
    drop((scribble(), opened));
}

/// Fails each call in turn, and returns how many of each kind the workload makes.
fn sweep(can_register: bool) -> [usize; CALLS.len()] {
    let attempt = |fault: Option<(Call, usize)>| {
        let ((gpu, host), memory) = (open(Some(24 * MIB)), Ordinary::new(KIB, 4));
        host.end_period_by_hand();
        fault.inspect(|&(call, after)| gpu.fail(call, after, 1));
        if !can_register {
            gpu.fail(Call::Register, 0, usize::MAX);
        }
        workload(&gpu, &host, &memory);
        let counts = CALLS.map(|call| gpu.calls(call));
        fault.inspect(|&(call, _)| gpu.fail(call, 0, 0));
        host.trim().unwrap();
        // A graph that cannot be watched holds for ever, and what cannot be unpinned stays mapped.
        let failed = fault.map(|(call, _)| call);
        if failed != Some(Call::WatchGraph) {
            let stuck = usize::from(matches!(failed, Some(Call::Unregister | Call::FreePinned)));
            assert_eq!(reserved(&host), 0, "{fault:?}");
            assert_eq!(gpu.live_objects(), (stuck, 0), "{fault:?}");
            assert!(stuck == 1 || !memory.is_kept_alive());
        }
        counts
    };
    let counts = attempt(None);
    for (call, count) in CALLS.into_iter().zip(counts) {
        (0..count).for_each(|after| _ = attempt(Some((call, after))));
    }
    counts
}

#[test]
fn each_failure_is_a_typed_error_or_is_recovered_from() {
    let [usual, fallback] = [true, false].map(sweep);
    for (index, call) in CALLS.into_iter().enumerate() {
        assert!(
            usual[index] + fallback[index] > 0,
            "no workload makes {call:?}"
        );
    }
}
