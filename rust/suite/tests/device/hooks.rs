//! Pools whose segments are another allocator's, or are announced to someone.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Barrier, OnceLock, Weak};
use std::time::Duration;

use pinhold_core::driver::{DriverError, DriverResult, StreamRef};
use pinhold_core::{Filter, PoolId, device::SegmentHooks};
use pinhold_suite::{Copier, CpuCopier, MIB, PooledGraph};

use crate::Rig;

const ID: PoolId = PoolId(0, 7);

struct Always;

impl Filter for Always {
    fn announces_capture(&self) -> bool {
        false
    }

    fn current_stream(&self) -> Option<StreamRef> {
        None
    }

    fn accepts(&self) -> bool {
        true
    }
}

/// Supplies made-up addresses, each `offset` past a round one.
#[derive(Default)]
struct Supplier {
    offset: usize,
    supplied: AtomicUsize,
    refuses_to_add: AtomicBool,
    removed: AtomicUsize,
    /// A removal meets another thread here, and then takes its time.
    meeting: Option<Barrier>,
    /// It then empties this allocator's cache.
    caller: OnceLock<Weak<Rig>>,
}

impl SegmentHooks for Supplier {
    fn supplies(&self) -> bool {
        true
    }

    fn supply(&self, _: usize) -> DriverResult<Option<usize>> {
        Ok(Some(
            ((self.supplied.fetch_add(1, SeqCst) + 1) << 32) + self.offset,
        ))
    }

    fn added(&self, _: usize, _: usize, _: usize) -> DriverResult<()> {
        match self.refuses_to_add.swap(false, SeqCst) {
            true => Err(DriverError::new("refused")),
            false => Ok(()),
        }
    }

    fn removing(&self, _: usize, _: usize, _: usize) {
        if let Some(meeting) = &self.meeting {
            meeting.wait();
            std::thread::sleep(Duration::from_millis(50));
        }
        if let Some(rig) = self.caller.get().and_then(Weak::upgrade) {
            rig.heap().trim().unwrap();
        }
        self.removed.fetch_add(1, SeqCst);
    }
}

fn routed_to(supplier: Supplier) -> (Rig, Arc<Supplier>) {
    let (rig, supplier) = (Rig::new(1 << 30), Arc::new(supplier));
    rig.heap().open_pool(ID, supplier.clone());
    rig.heap().begin_pool(ID, Box::new(Always)).unwrap();
    (rig, supplier)
}

#[test]
fn segments_are_reused_at_any_alignment_that_is_accepted() {
    let (offset, blank) = (256, Supplier::default);
    let (rig, supplier) = routed_to(Supplier { offset, ..blank() });
    for _ in 0..5 {
        rig.free([16 * MIB; 2].map(|size| rig.take(size)));
    }
    assert_eq!(
        (supplier.supplied.load(SeqCst), rig.reserved()),
        (2, 32 * MIB)
    );

    let (rig, supplier) = routed_to(Supplier {
        offset: 16,
        ..blank()
    });
    assert!(
        rig.try_take(8)
            .unwrap_err()
            .to_string()
            .contains("not aligned")
    );
    assert_eq!((supplier.removed.load(SeqCst), rig.reserved()), (1, 0));
}

#[test]
fn a_segment_that_could_not_be_announced_is_never_used() {
    let (rig, supplier) = routed_to(Supplier::default());
    supplier.refuses_to_add.store(true, SeqCst);
    assert!(rig.try_take(8).is_err());
    assert_eq!(rig.take(8), 2 << 32);
    assert_eq!(
        (rig.heap().trim().unwrap(), supplier.removed.load(SeqCst)),
        (2 * MIB, 1)
    );
}

#[test]
fn no_capture_starts_while_another_allocator_frees_and_calls_back() {
    let meeting = Some(Barrier::new(2));
    let (rig, supplier) = routed_to(Supplier {
        meeting,
        ..Supplier::default()
    });
    let rig = Arc::new(rig);
    supplier.caller.get_or_init(|| Arc::downgrade(&rig));
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    rig.free([rig.take(8)]);
    assert!(heap.end_pool(ID) && heap.release_pool(ID) && heap.release_pool(ID));
    std::thread::scope(|scope| {
        scope.spawn(|| heap.trim().unwrap());
        supplier.meeting.as_ref().unwrap().wait();
        let removed = || assert_eq!(supplier.removed.load(SeqCst), 1);
        PooledGraph::capture(heap, &copier, PoolId(1, 0), removed).unwrap();
    });
}

#[test]
fn a_graph_holds_a_pool_that_is_used_inside_its_capture() {
    let (rig, supplier) = (Rig::new(1 << 30), Arc::new(Supplier::default()));
    let (heap, copier) = (rig.heap(), CpuCopier::on(&rig.gpu));
    heap.open_pool(ID, supplier.clone());
    let graph = PooledGraph::capture(heap, &copier, PoolId(1, 0), || {
        heap.begin_pool(ID, Box::new(Always)).unwrap();
        for _ in 0..2 {
            rig.free(heap.allocate(16 * MIB, copier.client_stream()));
        }
        assert!(heap.end_pool(ID) && heap.release_pool(ID));
    });
    assert!(heap.release_pool(ID));
    assert_eq!((heap.trim().unwrap(), rig.reserved()), (0, 16 * MIB));
    drop(graph);
    assert_eq!(heap.trim().unwrap(), 16 * MIB);
}
