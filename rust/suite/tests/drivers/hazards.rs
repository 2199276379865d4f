//! Writes between a captured copy and the end of its capture.

use std::ops::Range;

use pinhold_core::{Allocation, PoolId};
use pinhold_suite::{Copier, KIB, PooledGraph, all_are};

use crate::{address, ends_empty, new, open};

const POOL: PoolId = PoolId(1, 0);

fn write(block: &Allocation, part: Range<usize>, value: u8) {
    assert!(part.end <= block.size());
    // SAFETY: the part is inside the allocation.
    unsafe {
        block
            .as_ptr()
            .add(part.start)
            .write_bytes(value, part.len())
    };
}

fn copy(copier: &impl Copier, slot: usize, block: &Allocation, part: Range<usize>) {
    copier.upload_to(slot, address(block) + part.start, part.len());
    block.record_stream(copier.stream()).unwrap();
}

pub fn a_write_after_a_captured_read_is_named<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    host.check_hazards(|| Some("here".into()));
    let (block, bystander) = (new(&host, 10_000, 1), new(&host, KIB, 1));
    for (byte, copied_again) in [(100, true), (9099, false)] {
        let graph = PooledGraph::capture(&host, &copier, POOL, || {
            copy(&copier, 0, &block, 100..9100);
            copy(&copier, 1, &bystander, 0..KIB);
            write(&block, byte..byte + 1, 2);
            if copied_again {
                copy(&copier, 2, &block, 0..10_000);
            }
        });
        let found: Vec<_> = graph
            .unwrap()
            .hazards
            .iter()
            .map(ToString::to_string)
            .collect();
        let expected = format!(
            "bytes 100 to 9100 of the pinned buffer of 9.77 KiB at {:p}, allocated at here",
            block.as_ptr()
        );
        assert_eq!(found, [expected]);
    }
    drop((block, bystander));
    ends_empty(&host);
}

pub fn writes_that_no_copy_has_read_are_harmless<C: Copier>() {
    let (host, [copier]) = open::<C, 1>();
    host.check_hazards(|| None);
    let block = new(&host, 30, 0);
    let graph = PooledGraph::capture(&host, &copier, POOL, || {
        for (slot, part) in [10..20, 0..10, 20..30].into_iter().enumerate() {
            write(&block, part.clone(), slot as u8 + 1);
            copy(&copier, slot, &block, part);
        }
    });
    let graph = graph.unwrap();
    assert_eq!(graph.hazards, []);
    copier.replay(&graph.graph);
    assert!((0..3).all(|slot| all_are(&copier.slot(slot, 10), slot as u8 + 1)));

    // Refilling between replays is how a graph gets its input.
    write(&block, 0..30, 9);
    let next = PooledGraph::capture(&host, &copier, POOL, || copy(&copier, 0, &block, 0..30));
    assert_eq!(next.unwrap().hazards, []);
}
