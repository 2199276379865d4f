//! Pinning in place, beside the limit, the floor and a failing driver.

use std::thread;

use pinhold_core::{Error, Hold};
use pinhold_cpu::Call;
use pinhold_suite::{Copier, CpuCopier, KIB, MIB, Ordinary, all_are};

use crate::{open, reserved};

#[test]
fn it_counts_against_the_limit_and_makes_room_as_a_request_does() {
    let ((gpu, host), memory) = (open(Some(8 * MIB)), Ordinary::new(12 * MIB, 1));
    drop(host.allocate(6 * MIB).unwrap());
    let first = memory.register(&host, 0..6 * MIB).unwrap();
    assert_eq!(reserved(&host), 6 * MIB);
    let rest = 6 * MIB..12 * MIB;
    for refusal in [memory.register(&host, rest.clone()), host.allocate(4 * MIB)] {
        assert!(matches!(refusal, Err(Error::OutOfMemory(_))));
    }

    let copier = CpuCopier::on(&gpu);
    copier.send(&first);
    drop(first);
    let second = memory.register(&host, rest).unwrap();
    copier.send(&second);
    drop(second);
    drop(host.allocate(8 * MIB).unwrap());
    assert!(all_are(&copier.finish(6 * MIB), 1));
    assert_eq!(host.stats().reserved_bytes.peak as usize, 8 * MIB);
}

#[test]
fn it_is_no_part_of_the_reserve() {
    let ((_, host), memory) = (open(None), Ordinary::new(16 * MIB, 1));
    let _block = memory.register(&host, 0..16 * MIB).unwrap();
    host.reserve(8 * MIB).unwrap();
    assert_eq!((host.trim().unwrap(), reserved(&host)), (0, 24 * MIB));
    host.reserve(0).unwrap();
    assert_eq!((host.trim().unwrap(), reserved(&host)), (8 * MIB, 16 * MIB));
}

#[test]
fn a_failed_pin_keeps_nothing_and_a_failed_unpin_keeps_the_memory() {
    let ((gpu, host), memory) = (open(None), Ordinary::new(MIB, 1));
    gpu.fail(Call::Register, 0, usize::MAX);
    let refusal = memory.register(&host, 0..MIB);
    assert!(matches!(refusal, Err(Error::OutOfMemory(_))) && !memory.is_kept_alive());
    gpu.fail(Call::Register, 0, 0);
    gpu.fail(Call::Unregister, 0, 1);
    drop(memory.register(&host, 0..MIB).unwrap());
    assert!(memory.is_kept_alive());
    host.check_invariants();
}

#[test]
fn addresses_that_are_not_mapped_are_refused() {
    let (_, host) = open(None);
    for (address, size) in [(0, KIB), (usize::MAX - KIB, 2 * KIB), (KIB, usize::MAX)] {
        // SAFETY: no such bytes can be pinned.
        let refusal = unsafe { host.register(address, size, (), &mut || false) };
        assert!(matches!(refusal, Err(Error::CannotRegister(_))));
    }
}

#[test]
fn a_snapshot_says_what_keeps_it() {
    let ((gpu, host), memory) = (open(None), Ordinary::new(KIB, 1));
    let copier = CpuCopier::on(&gpu);
    copier.send(&memory.register(&host, 3..KIB).unwrap());
    let pools = host.pools(pinhold_core::Detail::Blocks);
    let [block] = &pools[0].blocks[..] else {
        panic!("{pools:?}")
    };
    assert_eq!((block.address, block.len), (memory.address(3), KIB - 3));
    assert_eq!(block.holds, [Hold::Stream]);
    copier.finish(0);
}

#[test]
fn threads_may_pin_and_drop_the_same_bytes_at_once() {
    let ((gpu, host), memory) = (open(None), Ordinary::new(64 * KIB, 9));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let copier = CpuCopier::on(&gpu);
                for _ in 0..100 {
                    copier.send(&memory.register(&host, 0..64 * KIB).unwrap());
                    assert!(all_are(&copier.finish(64 * KIB), 9));
                }
            });
        }
    });
    assert_eq!((reserved(&host), memory.is_kept_alive()), (0, false));
}

#[test]
fn it_may_fill_the_limit_to_the_byte() {
    let ((_, host), memory) = (open(Some(4 * MIB)), Ordinary::new(4 * MIB, 1));
    let _first = memory.register(&host, 0..1000).unwrap();
    drop(host.allocate(MIB).unwrap());
    let _second = memory.register(&host, 1000..4 * MIB).unwrap();
    assert_eq!(reserved(&host), 4 * MIB);
}
