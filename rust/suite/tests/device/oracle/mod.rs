//! Random programs that are correct on stock torch must read the right bytes here too.

mod program;
mod stock;

use pinhold_suite::MIB;

use self::program::{Program, STREAMS};
use crate::{Rig, queue};

/// The seeds that read wrong bytes.
fn failing_seeds(is_correct: bool) -> Vec<u64> {
    let (mut stitched, mut paged_pools) = (0, 0);
    let fails = |&seed: &u64| {
        // Every third device is so small that requests run short.
        let rig = Rig::new(if seed % 3 == 0 { 96 } else { 1024 } * MIB);
        let streams = std::array::from_fn(|index| {
            if seed % 4 == 0 && index == STREAMS - 1 {
                return rig.external_stream();
            }
            let stream = rig.pooled_stream();
            let queue = queue(&stream);
            (stream, queue)
        });
        if seed % 5 != 0 {
            rig.finish_stream_pool();
        }
        let mut program = Program::new(&rig, &streams, seed, is_correct);
        let (wrong, reads) = program.run(600);
        paged_pools += program.paged_pools;
        assert!(reads > 1000);
        rig.heap().check_invariants();
        stitched += rig.stitched();
        wrong > 0
    };
    let failing = (0..60).filter(fails).collect();
    assert!(stitched > 1000, "the programs hardly stitch: {stitched}");
    assert!(paged_pools > 100, "{paged_pools}");
    failing
}

#[test]
fn programs_that_are_correct_on_stock_torch_read_the_right_bytes() {
    assert_eq!(failing_seeds(true), []);
}

#[test]
fn programs_that_leave_out_the_waits_do_not() {
    assert!(failing_seeds(false).len() > 50);
}
