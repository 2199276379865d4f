//! Memory that is pinned where it lies.

use pinhold_core::Error;
use pinhold_suite::{Copier, KIB, MIB, Ordinary, all_are};

use crate::{address, ends_empty, eventually, open};

pub fn neighbours_in_one_page_are_pinned_and_unpinned_apart<C: Copier>() {
    let ((host, [copier]), memory) = (open::<C, 1>(), Ordinary::new(16 * KIB, 3));
    let [a, b, c] = [1..8, 8..5000, 5000..9000].map(|part| memory.register(&host, part).unwrap());
    assert_eq!((address(&b), b.size()), (memory.address(8), 4992));
    assert_eq!(host.find(memory.address(7)), Some(address(&a)..address(&b)));
    assert_eq!(host.stats().reserved_bytes.current, 8999);
    host.check_invariants();
    drop((a, c));
    assert_eq!(host.find(memory.address(7)), None);
    copier.send(&b);
    assert!(all_are(&copier.finish(b.size()), 3));
    drop(b);
    assert!(!memory.is_kept_alive());
    ends_empty(&host);
}

pub fn an_overlap_is_refused_and_a_part_shares_its_whole<C: Copier>() {
    let ((driver, [copier]), memory) = (C::open(), Ordinary::new(MIB, 4));
    let [host, other] = [(); 2].map(|()| pinhold_core::HostAllocator::new(driver.clone()));
    let whole = memory.register(&host, KIB..512 * KIB).unwrap();
    for (host, part, cause) in [
        (&host, 0..2 * KIB, "cannot cross two"),
        (&host, 511 * KIB..MIB, "cannot cross two"),
        (&host, 0..MIB, "cannot cross two"),
        (&other, 2 * KIB..3 * KIB, "pinned already"),
        (&other, 0..MIB, "pinned already"),
    ] {
        let refusal = memory.register(host, part).unwrap_err();
        assert!(matches!(&refusal, Error::CannotRegister(why) if why.contains(cause)));
    }
    let part = memory.register(&host, 2 * KIB..3 * KIB).unwrap();
    drop(whole);
    assert_eq!(host.stats().driver_allocations, 1);
    copier.send(&part);
    assert!(all_are(&copier.finish(KIB), 4));
    drop(part);
    assert!(!memory.is_kept_alive());
    ends_empty(&host);
    ends_empty(&other);
}

pub fn a_stream_keeps_the_bytes_pinned_and_alive<C: Copier>() {
    let ((host, [copier]), memory) = (open::<C, 1>(), Ordinary::new(MIB, 5));
    let block = memory.register(&host, 0..MIB).unwrap();
    copier.stall();
    copier.send(&block);
    drop(block);
    assert_eq!(host.stats().stream_held_bytes, MIB);
    assert!(memory.is_kept_alive());
    drop(host);
    assert!(memory.is_kept_alive());
    assert!(all_are(&copier.finish(MIB), 5));
    // Nothing calls the allocator, which is gone.
    eventually(|| !memory.is_kept_alive());
}

pub fn a_graph_keeps_the_bytes_pinned_and_alive<C: Copier>() {
    let ((host, [copier]), memory) = (open::<C, 1>(), Ordinary::new(MIB, 6));
    let capture = || copier.send(&memory.register(&host, 0..MIB).unwrap());
    let graph = copier.capture(capture).unwrap();
    host.trim().unwrap();
    assert_eq!(host.stats().graph_held_bytes, MIB);
    copier.replay(&graph);
    assert!(all_are(&copier.finish(MIB), 6) && memory.is_kept_alive());
    drop(graph);
    eventually(|| !memory.is_kept_alive());
    ends_empty(&host);
}

pub fn a_held_registration_can_be_taken_up_again<C: Copier>() {
    let ((host, [copier]), memory) = (open::<C, 1>(), Ordinary::new(MIB, 7));
    let first = memory.register(&host, 0..MIB).unwrap();
    copier.stall();
    copier.send(&first);
    drop(first);
    let second = memory.register(&host, 0..MIB).unwrap();
    assert!(!second.is_idle().unwrap());
    copier.finish(0);
    let stats = host.stats();
    assert_eq!((stats.requested_bytes, stats.driver_allocations), (MIB, 1));
    copier.send(&second);
    assert!(all_are(&copier.finish(MIB), 7));
    drop(second);
    ends_empty(&host);
}
