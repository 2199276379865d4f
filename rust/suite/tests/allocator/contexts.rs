//! Copies on the default stream of a green context.

use pinhold_core::Covers;
use pinhold_cpu::{DeviceBuffer, Place};
use pinhold_suite::{KIB, MIB, all_are, filled};

use crate::open;

#[test]
fn a_block_waits_for_the_green_stream_wherever_it_is_freed() {
    for (size, is_freed_inside) in [4 * KIB, MIB]
        .into_iter()
        .flat_map(|s| [(s, true), (s, false)])
    {
        let (gpu, host) = open(None);
        let (green, out) = (gpu.stream(), DeviceBuffer::new(vec![0; size]));
        let mut block = Some(filled(host.allocate(size).unwrap(), 1));
        let address = block.as_ref().unwrap().as_ptr() as usize;
        let copy = || (green.copy(Place::Device(out.clone()), Place::Host(address), size)).unwrap();
        green.in_green_context(|default| {
            copy();
            (host.record_stream(address, default, Covers::UntilFreeOnLastingStream)).unwrap();
            if is_freed_inside {
                // torch's event covers what is queued up to the free.
                green.synchronize().unwrap();
                copy();
                block = None;
            }
        });
        drop(block);
        assert_eq!(host.stats().stream_held_bytes, size);
        let _others = [(); 2].map(|()| filled(host.allocate(size).unwrap(), 2));
        green.synchronize().unwrap();
        assert!(all_are(&out.bytes(), 1));
        assert_eq!(host.stats().held_bytes(), 0);
    }
}

#[test]
fn a_block_recorded_in_the_primary_context_waits_for_the_green_one_that_frees_it() {
    for size in [4 * KIB, MIB] {
        let (gpu, host) = open(None);
        let (green, out) = (gpu.stream(), DeviceBuffer::new(vec![0; size]));
        let default = green.in_green_context(|default| default);
        let block = filled(host.allocate(size).unwrap(), 1);
        let address = block.as_ptr() as usize;
        (host.record_stream(address, default, Covers::UntilFreeOnLastingStream)).unwrap();
        (green.copy(Place::Device(out.clone()), Place::Host(address), size)).unwrap();
        green.in_green_context(|_| drop(block));
        assert_eq!(host.stats().stream_held_bytes, size);
        let _others = [(); 2].map(|()| filled(host.allocate(size).unwrap(), 2));
        green.synchronize().unwrap();
        assert!(all_are(&out.bytes(), 1));
    }
}
