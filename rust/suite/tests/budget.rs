//! The allocators of one GPU share its memory, and spare each other's captures.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pinhold_core::device::{ClientStream, DeviceAllocator, Heap};
use pinhold_core::driver::DeviceDriver;
use pinhold_core::{Error, PoolId};
use pinhold_cpu::{CpuDriver, DeviceBuffer, DeviceCall, Place, SimulatedStream};
use pinhold_suite::{Copier, CpuCopier, MIB, PooledGraph};
use pinhold_symm::{
    Buffer, Channel, Directory, Endpoint, Operation, RankTable, Team, Wait, rendezvous,
};

const DEVICE: usize = 100 * MIB;
/// Two of these do not fit.
const MOST: usize = 60 * MIB;

struct Rig {
    gpu: CpuDriver,
    stream: SimulatedStream,
    allocators: [DeviceAllocator; 2],
    endpoint: Arc<Endpoint>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Device(usize),
    Symmetric,
}

const KINDS: [Kind; 3] = [Kind::Device(0), Kind::Device(1), Kind::Symmetric];

/// Frees its block when it is dropped.
enum Owner<'a> {
    Device(&'a Heap, usize),
    Symmetric(Buffer),
}

impl Owner<'_> {
    fn address(&self) -> usize {
        match self {
            Self::Device(_, address) => *address,
            Self::Symmetric(buffer) => buffer.place.address,
        }
    }
}

impl Drop for Owner<'_> {
    fn drop(&mut self) {
        if let Self::Device(heap, address) = self {
            assert!(heap.free(*address));
        }
    }
}

impl Rig {
    fn new() -> Self {
        let gpu = CpuDriver::default();
        gpu.set_devices(2, DEVICE);
        let (stream, endpoint) = (gpu.stream(), Endpoint::open(Arc::new(gpu.clone()), 0));
        let endpoint = endpoint.unwrap();
        endpoint.include_streams(&[stream.as_ref()]).unwrap();
        Self {
            allocators: [(); 2].map(|()| DeviceAllocator::new(Arc::new(gpu.clone()))),
            gpu,
            stream,
            endpoint,
        }
    }

    fn heap(&self, which: usize) -> &Heap {
        self.allocators[which].device(0).unwrap()
    }

    /// `None` for lack of memory.
    fn take_on(&self, kind: Kind, size: usize, stream: &SimulatedStream) -> Option<Owner<'_>> {
        let (stream, lasting) = (stream.as_ref(), true);
        let taken = match kind {
            Kind::Device(which) => (self
                .heap(which)
                .allocate(size, ClientStream { stream, lasting }))
            .map(|address| Owner::Device(self.heap(which), address))
            .map_err(Into::into),
            Kind::Symmetric => self.endpoint.allocate(size).map(Owner::Symmetric),
        };
        match taken {
            Err(pinhold_symm::Error::Core(Error::DeviceOutOfMemory(_))) => None,
            other => Some(other.unwrap()),
        }
    }

    fn take(&self, kind: Kind, size: usize) -> Option<Owner<'_>> {
        self.take_on(kind, size, &self.stream)
    }

    fn free_bytes(&self) -> usize {
        self.gpu.memory(0).unwrap().free
    }
}

fn pair(endpoint: &Arc<Endpoint>, folder: &Path, rank: usize, size: usize) -> (Buffer, Team) {
    let (mut never, store) = (|| false, &mut Directory::new(folder).unwrap());
    let wait = &mut Wait::new(Duration::from_secs(30), &mut never);
    let (_, team) = RankTable::assemble(endpoint, store, rank, 2, wait).unwrap();
    let buffer = endpoint.allocate(size).unwrap();
    rendezvous(&team, buffer.place.address, 512, wait).unwrap();
    (buffer, team)
}

fn pairs() -> impl Iterator<Item = (Kind, Kind)> {
    let all = KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b)));
    all.filter(|(a, b)| a != b)
}

#[test]
fn each_kind_gets_what_another_has_freed_once_its_work_is_done() {
    for (first, second) in pairs() {
        let (rig, out) = (Rig::new(), DeviceBuffer::new(vec![0; 8]));
        let block = rig.take(first, MOST).unwrap();
        // SAFETY: simulated device memory is the host's, and the block is live.
        unsafe { (block.address() as *mut u8).write_bytes(7, 8) };
        let (to, from) = (Place::Device(out.clone()), Place::Host(block.address()));
        rig.stream.copy(to, from, 8).unwrap();
        assert!(rig.take(second, MOST).is_none(), "{first:?} is live");
        drop(block);
        assert!(rig.take(second, MOST).is_some(), "{first:?} {second:?}");
        rig.stream.synchronize().unwrap();
        assert_eq!(*out.bytes(), [7; 8], "{first:?} {second:?}");
    }
}

#[test]
fn one_request_takes_from_all_the_others() {
    for asker in KINDS {
        let rig = Rig::new();
        drop(KINDS.map(|kind| rig.take(kind, 30 * MIB).unwrap()));
        assert!(rig.take(asker, DEVICE).is_some(), "{asker:?}");
    }
}

#[test]
fn a_limit_and_another_gpu_take_nothing_from_the_others() {
    let rig = Rig::new();
    drop([Kind::Device(1), Kind::Symmetric].map(|kind| rig.take(kind, 20 * MIB).unwrap()));
    let free = rig.free_bytes();
    rig.heap(0).set_fraction(0.1).unwrap();
    assert!(rig.take(Kind::Device(0), 20 * MIB).is_none());
    let (stream, lasting) = (rig.stream.as_ref(), true);
    let other = rig.allocators[0].device(1).unwrap();
    assert!(
        other
            .allocate(2 * DEVICE, ClientStream { stream, lasting })
            .is_err()
    );
    assert_eq!(rig.free_bytes(), free);
}

#[test]
fn none_synchronizes_during_a_capture_that_only_another_knows_of() {
    for asker in [Kind::Device(1), Kind::Symmetric] {
        let rig = Rig::new();
        drop([0, 1].map(|which| rig.take(Kind::Device(which), 30 * MIB).unwrap()));
        let copier = CpuCopier::on(&rig.gpu);
        let graph = PooledGraph::capture(rig.heap(0), &copier, PoolId(1, 0), || {
            assert!(rig.take(asker, 90 * MIB).is_none());
            assert_eq!(rig.heap(1).trim().unwrap(), 0);
        });
        assert!(graph.is_some(), "{asker:?} broke the capture");
        assert_eq!(rig.gpu.device_calls(DeviceCall::DeviceSync), 0);
        assert!(rig.take(asker, 90 * MIB).is_some());
    }
}

#[test]
fn a_captured_request_gets_idle_symmetric_memory() {
    let (rig, mut block) = (Rig::new(), None);
    drop(rig.take(Kind::Symmetric, MOST));
    let copier = CpuCopier::on(&rig.gpu);
    let graph = PooledGraph::capture(rig.heap(0), &copier, PoolId(1, 0), || {
        block = rig.heap(0).allocate(MOST, copier.client_stream()).ok();
    });
    assert!(graph.is_some() && block.is_some());
}

/// The simulated ranks share one device, which counts a page once for each that has it.
#[test]
fn a_request_waits_for_the_peers_to_let_go_and_to_unmap() {
    let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
    let other = Endpoint::open(Arc::new(rig.gpu.clone()), 0).unwrap();
    let run = |endpoint, rank| pair(endpoint, folder.path(), rank, 20 * MIB);
    let (ours, theirs) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| run(&other, 1));
        (run(&rig.endpoint, 0), theirs.join().unwrap())
    });
    drop((ours.0, theirs.0));
    assert!(rig.take(Kind::Device(0), DEVICE).is_some());
}

#[test]
fn an_allocator_outside_the_budget_gets_idle_symmetric_memory() {
    let rig = Rig::new();
    let (kept, block) = (
        rig.take(Kind::Symmetric, 10 * MIB),
        rig.take(Kind::Symmetric, MOST),
    );
    let [to, from] = [&block, &kept].map(|it| Place::Host(it.as_ref().unwrap().address()));
    rig.stream.copy(to, from, 8).unwrap();
    drop(block);
    rig.endpoint.release_for_other_allocator().unwrap();
    assert_eq!(rig.free_bytes(), DEVICE - 10 * MIB);
    rig.stream.synchronize().unwrap();
}

/// Each rank has a device of its own, and a paired buffer of 30 MiB.
fn two_ranks() -> [(Rig, Buffer, Team); 2] {
    let folder = tempfile::tempdir().unwrap();
    let run = |rank| {
        let rig = Rig::new();
        let (buffer, team) = pair(&rig.endpoint, folder.path(), rank, 30 * MIB);
        (rig, buffer, team)
    };
    std::thread::scope(|scope| {
        let theirs = scope.spawn(|| run(1));
        [run(0), theirs.join().unwrap()]
    })
}

#[test]
fn a_request_waits_for_a_peer_however_long_ago_the_free_was() {
    let ranks = two_ranks().map(|(rig, buffer, team)| {
        let (to, from) = (DeviceBuffer::new(vec![0; 8]), buffer.place.address);
        rig.stream
            .copy(Place::Device(to), Place::Host(from), 8)
            .unwrap();
        (rig, team)
    });
    std::thread::sleep(Duration::from_millis(300));
    ranks
        .iter()
        .for_each(|(rig, _)| rig.stream.synchronize().unwrap());
    assert!(ranks[0].0.take(Kind::Symmetric, 30 * MIB).is_some());
}

#[test]
fn an_allocator_outside_the_budget_is_not_kept_behind_a_signal() {
    let [(ours, buffer, team), (_theirs, _, their_team)] = two_ranks();
    let (mut never, channel) = (|| false, Channel::Team(0));
    let wait = &mut Wait::new(Duration::from_secs(30), &mut never);
    (Operation::Take(1).enqueue(&team, channel, ours.stream.as_ref(), wait)).unwrap();
    drop(buffer);
    ours.endpoint.release_for_other_allocator().unwrap();
    Operation::Put(0)
        .perform(&their_team, channel, wait)
        .unwrap();
    ours.stream.synchronize().unwrap();
    team.check().unwrap();
}

#[test]
fn an_allocator_outside_the_budget_leaves_a_small_cache_alone() {
    let rig = Rig::new();
    drop(rig.take(Kind::Symmetric, MIB));
    let free = rig.free_bytes();
    rig.endpoint.release_for_other_allocator().unwrap();
    assert!(rig.free_bytes() == free && free < DEVICE);
}

#[test]
fn an_allocator_outside_the_budget_gets_a_large_cache_however_much_is_free() {
    let gpu = CpuDriver::default();
    gpu.set_devices(1, 4096 * MIB);
    let endpoint = Endpoint::open(Arc::new(gpu.clone()), 0).unwrap();
    drop(endpoint.allocate(128 * MIB).unwrap());
    while endpoint.stats().unwrap().held_bytes() > 0 {
        std::thread::yield_now();
    }
    assert_eq!(gpu.memory(0).unwrap().free, (4096 - 128) * MIB);
    endpoint.release_for_other_allocator().unwrap();
    assert_eq!(gpu.memory(0).unwrap().free, 4096 * MIB);
}
