//! Random programs against a model that knows only the rule.
//!
//! The model tracks values, not addresses, because one page can have several addresses.

use std::sync::Arc;

use pinhold_core::{Allocation, Covers, Error, HostAllocator};
use pinhold_cpu::{Call, CpuDriver, DeviceBuffer, Graph, Place, SimulatedStream};
use pinhold_suite::{KIB, MIB, all_are, filled, holds};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
enum Step {
    Allocate(usize),
    Free(Index),
    Copy(Index, usize, Covers),
    Synchronize(usize),
    Capture(Index),
    Replay(Index),
    Destroy(Index),
    Trim,
    /// Also hands the thread's batches to the block table, so it is not done after every step.
    Stats,
    Fault(Call),
}

fn step() -> impl Strategy<Value = Step> {
    let size = prop_oneof![
        0..2 * KIB,
        Just(128 * KIB),
        Just(128 * KIB),
        0..200 * KIB,
        0..3 * MIB,
        Just(MIB),
        Just(MIB)
    ];
    let covers = prop_oneof![
        Just(Covers::Queued),
        Just(Covers::UntilFree),
        Just(Covers::UntilFreeOnLastingStream)
    ];
    let call = prop::sample::select(vec![
        Call::Register,
        Call::CreateEvent,
        Call::RecordEvent,
        Call::QueryEvent,
    ]);
    prop_oneof![
        10 => size.prop_map(Step::Allocate),
        8 => any::<Index>().prop_map(Step::Free),
        5 => (any::<Index>(), 0..2usize, covers).prop_map(|(i, s, c)| Step::Copy(i, s, c)),
        2 => (0..2usize).prop_map(Step::Synchronize),
        1 => any::<Index>().prop_map(Step::Capture),
        1 => any::<Index>().prop_map(Step::Replay),
        1 => any::<Index>().prop_map(Step::Destroy),
        1 => Just(Step::Trim),
        1 => Just(Step::Stats),
        1 => call.prop_map(Step::Fault),
    ]
}

/// A copy that is queued or captured, and the value that it must deliver.
struct Expected {
    out: DeviceBuffer,
    value: u8,
}

impl Expected {
    fn queue(stream: &SimulatedStream, block: &Allocation, value: u8) -> Self {
        let out = DeviceBuffer::new(vec![0; block.size()]);
        stream
            .copy(
                Place::Device(out.clone()),
                Place::Host(block.as_ptr() as usize),
                block.size(),
            )
            .unwrap();
        Self { out, value }
    }

    fn check(&self) {
        assert!(
            all_are(&self.out.bytes(), self.value),
            "a copy read another owner's bytes"
        );
    }
}

struct World {
    gpu: CpuDriver,
    host: HostAllocator,
    streams: [(SimulatedStream, Vec<Expected>); 2],
    live: Vec<(Allocation, u8)>,
    graphs: Vec<(Graph, Expected)>,
    last_value: u8,
}

impl World {
    fn apply(&mut self, step: Step) {
        match step {
            Step::Allocate(size) => self.allocate(size),
            Step::Free(pick) if !self.live.is_empty() => {
                let (block, value) = self.live.swap_remove(pick.index(self.live.len()));
                assert!(holds(&block, value), "a live block was overwritten");
            }
            Step::Copy(pick, stream, covers) if !self.live.is_empty() => {
                let ((block, value), (stream, queued)) =
                    (pick.get(&self.live), &mut self.streams[stream]);
                queued.push(Expected::queue(stream, block, *value));
                let inside = block.as_ptr() as usize + block.size() / 2;
                assert!(
                    self.host
                        .record_stream(inside, stream.as_ref(), covers)
                        .unwrap()
                );
            }
            Step::Synchronize(stream) => {
                let (stream, queued) = &mut self.streams[stream];
                stream.synchronize().unwrap();
                queued.drain(..).for_each(|copy| copy.check());
            }
            Step::Capture(pick) if !self.live.is_empty() => {
                let ((block, value), stream) = (pick.get(&self.live), &self.streams[0].0);
                let graph = stream.begin_capture().unwrap();
                let expected = Expected::queue(stream, block, *value);
                block.record_stream(stream.as_ref()).unwrap();
                self.apply(Step::Free(pick));
                self.allocate(MIB);
                graph.end_capture().unwrap();
                self.graphs.push((graph, expected));
            }
            Step::Replay(pick) if !self.graphs.is_empty() => {
                let (graph, expected) = pick.get(&self.graphs);
                graph.replay().unwrap();
                expected.check();
            }
            Step::Destroy(pick) if !self.graphs.is_empty() => {
                self.graphs.swap_remove(pick.index(self.graphs.len()));
            }
            Step::Trim => drop(self.host.trim().unwrap()),
            Step::Stats => {
                let stats = self.host.stats();
                assert_eq!(
                    stats.requested_bytes,
                    self.live.iter().map(|(block, _)| block.size()).sum()
                );
                assert!(
                    stats.reserved_bytes.peak as usize <= self.host.limit().unwrap_or(usize::MAX)
                );
            }
            Step::Fault(call) => self.gpu.fail(call, 0, 1),
            _ => {}
        }
    }

    fn allocate(&mut self, size: usize) {
        match self.host.allocate(size) {
            Ok(block) => {
                let align = if size < 4 * KIB { 256 } else { 4 * KIB };
                assert_eq!(block.as_ptr() as usize % align, 0);
                self.last_value += 1;
                self.live
                    .push((filled(block, self.last_value), self.last_value));
            }
            Err(Error::OutOfMemory(_) | Error::Driver(_)) if self.host.limit().is_some() => {}
            Err(error) => panic!("{error}"),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_program_breaks_the_rule(steps in prop::collection::vec(step(), 1..120), limit in prop::option::of(MIB..12 * MIB)) {
        let gpu = CpuDriver::default();
        let host = HostAllocator::new(Arc::new(gpu.clone()));
        host.set_limit(limit).unwrap();
        let streams = [(); 2].map(|()| (gpu.stream(), Vec::new()));
        let mut world = World { gpu, host, streams, live: Vec::new(), graphs: Vec::new(), last_value: 0 };
        for step in steps {
            world.apply(step);
            world.host.check_invariants();
        }
        world.apply(Step::Stats);

        // Once nothing holds anything, everything goes back.
        prop_assert!(world.live.drain(..).all(|(block, value)| holds(&block, value)));
        (0..2).for_each(|stream| world.apply(Step::Synchronize(stream)));
        world.graphs.clear();
        for call in [Call::CreateEvent, Call::RecordEvent, Call::QueryEvent] {
            world.gpu.fail(call, 0, 0);
        }
        world.host.trim().unwrap();
        prop_assert_eq!(world.host.stats().reserved_bytes.current, 0);
        prop_assert_eq!(world.gpu.live_objects(), (0, 0));
    }
}
