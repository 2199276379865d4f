//! Random programs with graphs, against an oracle that runs every copy eagerly and reuses nothing.

use std::collections::HashSet;
use std::sync::Arc;

use pinhold_core::{Allocation, HostAllocator, Pool, PoolId, before_capture_ends};
use pinhold_cpu::CpuDriver;
use pinhold_suite::{Copier, CpuCopier, KIB, PooledGraph, SLOTS, all_are, filled};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestError, TestRunner};

use crate::{address, ends_empty, new};

/// Few, so that a block which is free too early is soon taken. The last is too large for caches.
const SIZES: [usize; 3] = [300, 4 * KIB, 160 * KIB];

#[derive(Clone, Debug)]
enum Step {
    /// A size, and whether the named pool is in use.
    Allocate(usize, bool),
    Write(Index),
    Copy(Index),
    /// A read that is not recorded, wherever pinhold promises that this is safe.
    Kernel(Index),
    Free(Index),
    Trim,
    /// A pool to announce, the body, and whether the capture fails.
    Capture(Option<u64>, Vec<Step>, bool),
    Replay(Index),
    Destroy(Index),
    Synchronize,
}

fn simple_step() -> impl Strategy<Value = Step> {
    let pick = any::<Index>;
    let size = prop::sample::select(&SIZES[..]);
    prop_oneof![
        8 => (size, prop::bool::weighted(0.2)).prop_map(|(size, named)| Step::Allocate(size, named)),
        2 => pick().prop_map(Step::Write),
        4 => pick().prop_map(Step::Copy),
        4 => pick().prop_map(Step::Kernel),
        7 => pick().prop_map(Step::Free),
        1 => Just(Step::Trim),
    ]
}

fn program() -> impl Strategy<Value = (Vec<Step>, bool)> {
    let capture = (
        prop::option::weighted(0.8, 1..3u64),
        prop::collection::vec(simple_step(), 0..12),
        prop::bool::weighted(0.15),
    );
    let step = prop_oneof![
        8 => simple_step(),
        4 => capture.prop_map(|(pool, body, fails)| Step::Capture(pool, body, fails)),
        5 => any::<Index>().prop_map(Step::Replay),
        2 => any::<Index>().prop_map(Step::Destroy),
        1 => Just(Step::Synchronize),
    ];
    (prop::collection::vec(step, 1..60), any::<bool>())
}

/// A buffer as the oracle has it: with bytes of its own for ever.
struct Buffer {
    size: usize,
    value: u8,
    /// The private pool that it is from.
    pool: Option<u64>,
    /// The number of the announced capture that it was made in.
    born_in: Option<usize>,
    /// Queued work reads it, so a correct program does not write it.
    busy: bool,
}

/// A copy of a buffer to a slot.
type Read = (usize, usize);

struct OpenCapture {
    number: usize,
    pool: Option<u64>,
    reads: Vec<Read>,
    /// The buffers that recorded copies have read, and their values then.
    copied: Vec<(usize, u8)>,
    has_kernels: bool,
}

enum Graph<'a, C: Copier> {
    Announced(PooledGraph<'a, C>),
    Foreign(C::Graph),
}

struct World<'a, C: Copier> {
    host: &'a HostAllocator,
    copier: &'a C,
    named: Pool,
    checks_hazards: bool,
    buffers: Vec<Buffer>,
    live: Vec<(Allocation, usize)>,
    graphs: Vec<(Graph<'a, C>, Vec<Read>)>,
    open: Option<OpenCapture>,
    /// The size and the value that each slot must have once the queued work has run.
    slots: [Option<(usize, u8)>; SLOTS],
    counter: usize,
}

impl<C: Copier> World<'_, C> {
    fn next(&mut self) -> usize {
        self.counter += 1;
        self.counter
    }

    /// Never 0xEE, which is what scribbling writes.
    fn next_value(&mut self) -> u8 {
        (self.next() % 200) as u8
    }

    fn apply(&mut self, step: Step) -> Result<(), TestCaseError> {
        let (blocks, graphs) = (self.live.len(), self.graphs.len());
        match step {
            Step::Allocate(size, named) => self.allocate(size, named),
            Step::Write(pick) if blocks > 0 => self.write(pick.index(blocks)),
            Step::Copy(pick) if blocks > 0 => self.read(pick.index(blocks), true),
            Step::Kernel(pick) if blocks > 0 => self.read(pick.index(blocks), false),
            Step::Free(pick) if blocks > 0 => drop(self.live.swap_remove(pick.index(blocks))),
            Step::Trim => drop(self.host.trim().unwrap()),
            Step::Capture(pool, body, fails) => self.capture(pool, body, fails)?,
            Step::Replay(pick) if graphs > 0 => self.replay(pick.index(graphs))?,
            Step::Destroy(pick) if graphs > 0 => drop(self.graphs.swap_remove(pick.index(graphs))),
            Step::Synchronize => self.synchronize()?,
            _ => {}
        }
        self.host.check_invariants();
        Ok(())
    }

    fn allocate(&mut self, size: usize, named: bool) {
        let (value, _scope) = (self.next_value(), named.then(|| self.named.enter()));
        self.live
            .push((new(self.host, size, value), self.buffers.len()));
        let announced = self.open.as_ref().filter(|open| open.pool.is_some());
        self.buffers.push(Buffer {
            size,
            value,
            pool: announced.filter(|_| !named).and_then(|open| open.pool),
            born_in: announced.map(|open| open.number),
            busy: false,
        });
    }

    fn write(&mut self, at: usize) {
        let (value, buffer) = (self.next_value(), self.live[at].1);
        if !self.buffers[buffer].busy {
            self.buffers[buffer].value = value;
            let (block, _) = self.live.swap_remove(at);
            self.live.push((filled(block, value), buffer));
        }
    }

    fn read(&mut self, at: usize, recorded: bool) {
        let slot = self.next() % SLOTS;
        let (block, index) = &self.live[at];
        let buffer = &self.buffers[*index];
        let is_covered = |open: &OpenCapture| {
            buffer.born_in == Some(open.number) || buffer.pool.is_some() && buffer.pool == open.pool
        };
        if !recorded && !self.open.as_ref().is_some_and(is_covered) {
            return;
        }
        self.copier.upload_to(slot, address(block), buffer.size);
        if recorded {
            block.record_stream(self.copier.stream()).unwrap();
        }
        let Some(open) = &mut self.open else {
            return self.run_eagerly((*index, slot));
        };
        open.reads.push((*index, slot));
        open.copied
            .extend(recorded.then_some((*index, buffer.value)));
        open.has_kernels |= !recorded;
    }

    fn run_eagerly(&mut self, (buffer, slot): Read) {
        let buffer = &mut self.buffers[buffer];
        self.slots[slot] = Some((buffer.size, buffer.value));
        buffer.busy = true;
    }

    fn capture(
        &mut self,
        pool: Option<u64>,
        body: Vec<Step>,
        fails: bool,
    ) -> Result<(), TestCaseError> {
        let (host, copier) = (self.host, self.copier);
        self.open = Some(OpenCapture {
            number: self.next(),
            pool,
            reads: Vec::new(),
            copied: Vec::new(),
            has_kernels: false,
        });
        let mut hazards = 0;
        let run = || {
            body.into_iter().for_each(|step| self.apply(step).unwrap());
            hazards = before_capture_ends(copier.stream()).len();
            if fails {
                copier.spoil();
            }
        };
        let graph = match pool {
            Some(id) => {
                PooledGraph::capture(host, copier, PoolId(id, 0), run).map(Graph::Announced)
            }
            None => copier.capture(run).map(Graph::Foreign),
        };
        prop_assert_eq!(graph.is_none(), fails);

        let open = self.open.take().expect("set above");
        let copied = open.copied.iter();
        let changed = copied.filter(|&&(buffer, value)| self.buffers[buffer].value != value);
        let changed: HashSet<_> = changed.map(|&(buffer, _)| buffer).collect();
        // The copies that stand for kernels may be seen too.
        if self.checks_hazards && !open.has_kernels {
            prop_assert_eq!(hazards, changed.len());
        }
        self.graphs.extend(graph.map(|graph| (graph, open.reads)));
        Ok(())
    }

    /// Leaves the replay queued, so that it can outlive its graph.
    fn replay(&mut self, at: usize) -> Result<(), TestCaseError> {
        self.synchronize()?;
        let (graph, reads) = &self.graphs[at];
        self.copier.replay(match graph {
            Graph::Announced(pooled) => &pooled.graph,
            Graph::Foreign(graph) => graph,
        });
        for read in reads.clone() {
            self.run_eagerly(read);
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<(), TestCaseError> {
        drop([SIZES; 3].map(|sizes| sizes.map(|size| new(self.host, size, 0xEE))));
        self.copier.finish(1);
        for slot in 0..SLOTS {
            if let Some((size, value)) = self.slots[slot].take() {
                let same = all_are(&self.copier.slot(slot, size), value);
                prop_assert!(same, "a copy differs from the eager oracle's");
            }
        }
        self.buffers.iter_mut().for_each(|b| b.busy = false);
        Ok(())
    }
}

fn explore<C: Copier>(
    driver: &Arc<dyn pinhold_core::Driver>,
    copier: &C,
) -> Result<(), TestError<(Vec<Step>, bool)>> {
    let config = ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Default::default()
    };
    TestRunner::new(config).run(&program(), |(steps, checks_hazards)| {
        let host = HostAllocator::new(driver.clone());
        // So that a block which is free too early is overwritten, and not unmapped.
        host.reserve(16 << 20).unwrap();
        if checks_hazards {
            host.check_hazards(|| None);
        }
        let mut world = World {
            host: &host,
            copier,
            named: host.create_pool("named", None).unwrap(),
            checks_hazards,
            buffers: Vec::new(),
            live: Vec::new(),
            graphs: Vec::new(),
            open: None,
            slots: [None; SLOTS],
            counter: 0,
        };
        let outcome = steps.into_iter().try_for_each(|step| world.apply(step));
        world.synchronize().and(outcome)?;
        world.live.clear();
        (0..world.graphs.len()).try_for_each(|at| world.replay(at))?;
        world.graphs.clear();
        world.synchronize()?;
        drop(world);
        host.reserve(0).unwrap();
        ends_empty(&host);
        Ok(())
    })
}

pub fn replays_read_what_eager_code_would<C: Copier>() {
    let (driver, [copier]) = C::open();
    explore(&(driver as _), &copier).unwrap();
}

#[test]
fn without_the_graph_hold_the_oracle_objects() {
    let gpu = CpuDriver::default();
    gpu.lie_about_graphs();
    let copier = CpuCopier::on(&gpu);
    let failure = explore(&(Arc::new(gpu) as _), &copier).unwrap_err();
    assert!(
        failure
            .to_string()
            .contains("differs from the eager oracle")
    );
}
