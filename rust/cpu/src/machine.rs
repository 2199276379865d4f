//! The state of the simulated GPU, and the rules that it enforces.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use pinhold_core::driver::{CaptureMode, Context, DriverError, DriverResult, Step};
use pinhold_os::sync::{lock_anyway, thread_local};
use pinhold_os::{Mapping, PerProcess};
use slotmap::{DefaultKey, SlotMap};

use crate::copies::{Copy, Place};
use crate::devices::Devices;
use crate::faults::Faults;

/// The driver calls that can be counted and made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Call {
    Register,
    Unregister,
    AllocatePinned,
    FreePinned,
    /// Also looking into a graph.
    WatchGraph,
    CreateEvent,
    RecordEvent,
    QueryEvent,
}

/// Something that a real GPU would refuse, or get wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SimulationError {
    /// A copy's memory is not pinned in one piece, or is too small.
    #[error("{0}")]
    Copy(&'static str),
    /// A capture or a graph was misused.
    #[error("{0}")]
    Capture(&'static str),
}

/// What a stream runs.
#[derive(Clone)]
pub(crate) enum Work {
    Copy(Copy),
    Step(Step),
    /// Waits until this much of another stream's work is done. Never in a graph.
    After {
        stream: usize,
        copies: usize,
    },
}

#[derive(Default)]
pub(crate) struct StreamState {
    /// A replay's work keeps its graph alive.
    pub queue: VecDeque<(Work, Option<Arc<Watchers>>)>,
    /// How much work has run.
    pub done: usize,
    pub capture: Option<u64>,
    /// A copy's failure, kept for the next synchronize.
    pub failure: Option<SimulationError>,
}

#[derive(Clone)]
pub(crate) enum EventState {
    /// Done once this many of the stream's copies are.
    After { stream: usize, copies: usize },
    /// With the nodes that come before it.
    Captured(u64, BTreeSet<usize>),
    /// Done once that much of each stream's work is.
    AfterAll(Vec<(usize, usize)>),
}

/// Tells a graph's watchers when the graph and its replays are over.
#[derive(Default)]
pub(crate) struct Watchers(Mutex<Vec<Box<dyn FnOnce() + Send>>>);

impl Watchers {
    pub fn watch(&self, done: Box<dyn FnOnce() + Send>) {
        lock_anyway(&self.0).push(done);
    }
}

impl Drop for Watchers {
    fn drop(&mut self) {
        let watchers = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        watchers.drain(..).for_each(|done| done());
    }
}

#[derive(Default)]
pub(crate) struct GraphState {
    pub work: Vec<Work>,
    pub watchers: Arc<Watchers>,
    /// The streams that have forked from the capture and not joined it again.
    pub branches: Vec<usize>,
    /// For each stream, the nodes that come before its next.
    ancestors: HashMap<usize, BTreeSet<usize>>,
    pub capturing: bool,
    pub broken: bool,
}

impl GraphState {
    pub fn ancestors_of(&mut self, stream: usize) -> &mut BTreeSet<usize> {
        self.ancestors.entry(stream).or_default()
    }

    pub fn wait_stream(&mut self, waiter: usize, awaited: usize) {
        let nodes = self.ancestors_of(awaited).clone();
        self.ancestors_of(waiter).extend(nodes);
    }
}

pub(crate) struct Pinned {
    pub len: usize,
    /// Keeps the bytes mapped. For those that were registered in place, their owner does.
    pub mapping: Option<Mapping>,
    pub read_only: bool,
}

impl Pinned {
    fn holds_atomics(&self) -> bool {
        self.mapping.as_ref().is_some_and(Mapping::holds_atomics)
    }
}

pub(crate) const PRIMARY: Context = Context(0);

thread_local! {
    pub(crate) static MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode(0)) };
    /// The stream that the per-thread handle means. It starts as one with no work.
    pub(crate) static OWN_STREAM: Cell<usize> = const { Cell::new(0) };
    /// The thread's context. A green one is named by its default stream.
    pub(crate) static CONTEXT: Cell<Context> = const { Cell::new(PRIMARY) };
}

#[derive(Default)]
pub(crate) struct Machine {
    /// By their addresses.
    pub pinned: BTreeMap<usize, Pinned>,
    pub streams: HashMap<usize, StreamState>,
    /// A handle has a generation, so that a destroyed one is caught.
    pub events: SlotMap<DefaultKey, EventState>,
    pub graphs: HashMap<u64, GraphState>,
    pub last_graph: u64,
    pub lies_about_graphs: bool,
    /// `None` for CUDA's.
    pub largest_registration: Option<usize>,
    /// Whether the calls that can block on a GPU do so now.
    pub is_blocked: bool,
    pub devices: Devices,
    faults: [Faults; Call::QueryEvent as usize + 1],
}

impl Machine {
    pub fn calls(&self, call: Call) -> usize {
        self.faults[call as usize].calls
    }

    pub fn fail(&mut self, call: Call, after: usize, times: usize) {
        self.faults[call as usize].arm(after, times);
    }

    /// Counts a call, and fails it if CUDA would or a fault is due.
    pub fn enter(&mut self, call: Call) -> DriverResult<()> {
        if ![Call::WatchGraph, Call::CreateEvent, Call::RecordEvent].contains(&call) {
            self.forbid_unless_relaxed(format_args!("{call:?}"))?;
        }
        let out_of_memory = matches!(call, Call::Register | Call::AllocatePinned);
        self.faults[call as usize].count(call, out_of_memory)
    }

    pub fn forbid_unless_relaxed(&mut self, call: impl fmt::Display) -> DriverResult<()> {
        match MODE.with(Cell::get) {
            CaptureMode::RELAXED => Ok(()),
            _ => self.forbid_in_a_capture(call),
        }
    }

    /// Breaks every capture, and fails if there is one.
    pub fn forbid_in_a_capture(&mut self, call: impl fmt::Display) -> DriverResult<()> {
        let capturing = self.graphs.values_mut().filter(|graph| graph.capturing);
        if capturing.map(|graph| graph.broken = true).count() > 0 {
            return Err(DriverError::new(format!(
                "{call} is not permitted during a capture"
            )));
        }
        Ok(())
    }

    pub fn check(&self, copy: &Copy) -> Result<(), SimulationError> {
        for place in [&copy.to, &copy.from] {
            match place {
                Place::Device(buffer) if buffer.size() < copy.len => {
                    return Err(SimulationError::Copy(
                        "the copy is larger than its device buffer",
                    ));
                }
                Place::Host(address) if !self.is_usable(*address, copy.len) => {
                    return Err(SimulationError::Copy(
                        "the copy's host memory is not pinned in one piece on this simulated GPU",
                    ));
                }
                _ => {}
            }
        }
        if let Place::Host(to) = copy.to
            && self.pinned_at(to, 1).is_some_and(|pinned| pinned.read_only)
        {
            return Err(SimulationError::Copy("the copy's destination is read-only"));
        }
        Ok(())
    }

    pub fn has_pinned(&self, bytes: Range<usize>) -> bool {
        let nearest = self.pinned.range(..bytes.end).next_back();
        nearest.is_some_and(|(start, pinned)| start + pinned.len > bytes.start)
    }

    fn pinned_at(&self, address: usize, len: usize) -> Option<&Pinned> {
        let (start, pinned) = self.pinned.range(..=address).next_back()?;
        (address.checked_add(len)? <= start + pinned.len).then_some(pinned)
    }

    fn is_usable(&self, address: usize, len: usize) -> bool {
        (self.pinned_at(address, len)).is_some_and(|pinned| !pinned.holds_atomics())
            || len > 0 && self.devices.covers(address, len)
    }

    /// Adds to the stream's queue, or to the graph that it is capturing.
    pub fn submit(&mut self, handle: usize, work: Work) {
        let stream = self.streams.entry(handle).or_default();
        match stream.capture.and_then(|id| self.graphs.get_mut(&id)) {
            Some(graph) => {
                let node = graph.work.len();
                graph.ancestors_of(handle).insert(node);
                graph.work.push(work);
            }
            None => stream.queue.push_back((work, None)),
        }
    }

    /// `None` if the work has to wait.
    pub fn run(&self, work: &Work) -> Option<Result<(), SimulationError>> {
        match work {
            Work::Copy(copy) => Some(self.copy(copy)),
            Work::Step(step) => self.step(*step),
            Work::After { .. } => Some(Ok(())),
        }
    }

    /// `None` if the step has to wait.
    pub fn step(&self, step: Step) -> Option<Result<(), SimulationError>> {
        let (Step::Write { address, .. } | Step::Await { address, .. }) = step;
        let pinned = self.pinned_at(address & !7, 8);
        if !address.is_multiple_of(4) || !pinned.is_some_and(Pinned::holds_atomics) {
            return Some(Err(SimulationError::Copy("a flag is not in pinned memory")));
        }
        // SAFETY: the word is aligned, mapped and only used as an atomic, and the machine's lock keeps it so.
        let word = |address: usize| unsafe { AtomicU32::from_ptr(address as *mut u32) };
        match step {
            Step::Write { value, .. } => word(address).store(value, Ordering::Release),
            Step::Await { any_of, .. } => {
                let half = |at| u64::from(word(address & !7 | at).load(Ordering::Acquire));
                if (half(4) << 32 | half(0)) & any_of == 0 {
                    return None;
                }
            }
        }
        Some(Ok(()))
    }

    fn copy(&self, copy: &Copy) -> Result<(), SimulationError> {
        self.check(copy)?;
        // Two simulated GPUs may have registered one mapping.
        static COPYING: PerProcess<Mutex<()>> = PerProcess::new();
        let _alone = lock_anyway(COPYING.get_or_init(Mutex::default));
        let mut bytes = vec![0; copy.len];
        match &copy.from {
            Place::Device(buffer) => bytes.copy_from_slice(&buffer.bytes()[..copy.len]),
            // SAFETY: the range is usable, so it is mapped, and the machine's lock keeps it so.
            Place::Host(from) => unsafe {
                bytes.as_mut_ptr().copy_from(*from as *const u8, copy.len)
            },
        }
        match &copy.to {
            Place::Device(buffer) => buffer.bytes()[..copy.len].copy_from_slice(&bytes),
            // SAFETY: as above.
            Place::Host(to) => unsafe { bytes.as_ptr().copy_to(*to as *mut u8, copy.len) },
        }
        Ok(())
    }

    /// Runs a stream until `copies` of its work is done, or all is. False if it stops at a wait.
    pub fn advance(&mut self, stream: usize, copies: usize) -> bool {
        while let Some(state) = self.streams.get(&stream)
            && state.done < copies
            && let Some((work, _)) = state.queue.front()
        {
            let work = work.clone();
            if let Work::After { stream, copies } = work
                && !self.advance(stream, copies)
            {
                return false;
            }
            let Some(result) = self.run(&work) else {
                return false;
            };
            let state = self.streams.entry(stream).or_default();
            state.queue.pop_front();
            state.done += 1;
            state.failure = result.err().or(state.failure.take());
        }
        true
    }

    pub fn has_done(&self, stream: usize, copies: usize) -> bool {
        (self.streams.get(&stream)).is_none_or(|stream| stream.done >= copies)
    }

    pub fn break_capture(&mut self, capture: u64) {
        if let Some(graph) = self.graphs.get_mut(&capture) {
            graph.broken |= graph.capturing;
        }
    }
}
