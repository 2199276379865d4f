//! A driver that takes only so much in one registration.

use pinhold_core::HostAllocator;
use pinhold_cpu::{Call, CpuDriver};
use pinhold_suite::MIB;

use crate::{many, open, reserved};

const MOST: usize = 128 * MIB;

fn limited() -> (CpuDriver, HostAllocator) {
    let (gpu, host) = open(None);
    gpu.limit_registrations(MOST);
    (gpu, host)
}

#[test]
fn a_large_reserve_is_pinned_in_several_segments() {
    let (gpu, host) = limited();
    host.reserve(300 * MIB).unwrap();
    assert_eq!((reserved(&host), gpu.calls(Call::Register)), (300 * MIB, 3));
    let _whole_segments = many(&host, 2, MOST);
    assert_eq!((reserved(&host), gpu.calls(Call::Register)), (300 * MIB, 3));
}

#[test]
fn a_large_floor_is_pinned_whole_on_first_use() {
    let (gpu, host) = limited();
    host.set_floor(300 * MIB).unwrap();
    drop(host.allocate(1).unwrap());
    assert_eq!((reserved(&host), gpu.calls(Call::Register)), (300 * MIB, 3));
}

#[test]
fn a_reserve_that_the_machine_cannot_hold_pins_no_segment() {
    let (gpu, host) = limited();
    assert!(host.reserve(pinhold_os::Memory::read().total).is_err());
    assert_eq!(gpu.calls(Call::Register), 0);
}

#[test]
fn a_block_that_is_too_large_is_refused_and_the_rest_goes_on() {
    let (_, host) = limited();
    let error = host.allocate(MOST + 1).err().unwrap();
    assert!(error.to_string().contains("too large"), "{error}");
    assert_eq!(host.allocate(MOST).unwrap().size(), MOST);
}

#[test]
fn no_join_is_too_large() {
    for seed in 0..10 {
        let (mut rng, (gpu, host)) = (fastrand::Rng::with_seed(seed), limited());
        let mut live = Vec::new();
        for _ in 0..300 {
            live.push(host.allocate(rng.usize(MIB..=MOST)).unwrap());
            while live.len() > rng.usize(..8) {
                live.swap_remove(rng.usize(..live.len()));
            }
            match rng.u8(..20) {
                0 => drop(host.trim().unwrap()),
                1 => host.reserve(rng.usize(..8 * MOST)).unwrap(),
                _ => {}
            }
            host.check_invariants();
        }
        // A refused registration would have fallen back to this.
        assert_eq!(gpu.calls(Call::AllocatePinned), 0);
    }
}
