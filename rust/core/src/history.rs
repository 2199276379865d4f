//! The latest allocations and frees of every allocator, kept only on request. Not stable API.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use pinhold_os::PerProcess;
use pinhold_os::sync::{Mutex, MutexGuard, lock};
use rustc_hash::FxHashSet;

use crate::info::AllocatorInfo;
use crate::types::PoolId;

/// How many events of other threads may come between an allocation and its stack.
const STACK_LAG: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Action {
    Allocate,
    /// The owner has let go.
    Free,
    /// Nothing holds the block any more.
    Reuse,
    MapPage,
    UnmapPage,
    AddSegment,
    RemoveSegment,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub allocator: u64,
    pub kind: &'static str,
    pub device: Option<u32>,
    pub action: Action,
    pub place: Place,
    /// Since 1970.
    pub micros: u64,
    pub stack: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Place {
    pub address: usize,
    pub size: usize,
    pub pool: PoolId,
    pub stream: usize,
}

#[derive(Default)]
struct Log {
    events: VecDeque<Event>,
    /// Each text once, since a loop has few.
    stacks: FxHashSet<Arc<str>>,
    stacks_after_pruning: usize,
}

static MOST_EVENTS: AtomicUsize = AtomicUsize::new(0);
static LOCATE: OnceLock<fn() -> Option<String>> = OnceLock::new();

/// No other lock is taken under this one.
fn log() -> MutexGuard<'static, Log> {
    static LOG: PerProcess<Mutex<Log>> = PerProcess::new();
    lock(LOG.get_or_init(Mutex::default))
}

/// Keeps the last `most_events` from now on. With 0 it stops, and forgets. `locate` gives the
/// calling thread's stack, and is asked with no lock held.
pub fn keep(most_events: usize, locate: fn() -> Option<String>) {
    LOCATE.get_or_init(|| locate);
    let mut log = log();
    MOST_EVENTS.store(most_events, Relaxed);
    let excess = log.events.len().saturating_sub(most_events);
    log.events.drain(..excess);
    log.events.shrink_to_fit();
    log.prune_stacks();
}

/// Oldest first.
pub fn events() -> Vec<Event> {
    log().events.iter().cloned().collect()
}

#[inline(always)]
pub fn is_on() -> bool {
    MOST_EVENTS.load(Relaxed) > 0
}

#[cold]
pub fn note(allocator: &AllocatorInfo, action: Action, place: Place) {
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    let mut log = log();
    log.events.push_back(Event {
        allocator: allocator.serial,
        kind: allocator.kind,
        device: allocator.device,
        action,
        place,
        micros: since.map_or(0, |since| since.as_micros() as u64),
        stack: None,
    });
    if log.events.len() > MOST_EVENTS.load(Relaxed) {
        log.events.pop_front();
    }
}

/// Notes a block that has no stream of its own, if a history is kept.
#[inline]
pub fn note_block(
    allocator: &AllocatorInfo,
    action: Action,
    pool: PoolId,
    address: usize,
    size: usize,
) {
    if is_on() {
        let stream = 0;
        note(
            allocator,
            action,
            Place {
                address,
                size,
                pool,
                stream,
            },
        );
    }
}

/// Notes a block's allocation and the calling thread's stack. No lock may be held.
#[inline]
pub fn note_allocated(allocator: &AllocatorInfo, pool: PoolId, address: usize, size: usize) {
    if is_on() {
        note_block(allocator, Action::Allocate, pool, address, size);
        add_stack(address);
    }
}

/// Gives the allocation that has just been noted its stack. No lock may be held.
#[cold]
pub fn add_stack(address: usize) {
    let locate = LOCATE.get().filter(|_| is_on());
    let Some(text) = locate.and_then(|locate| locate()) else {
        return;
    };
    let log = &mut *log();
    let stack = log.stacks.get(&*text).cloned();
    let stack = stack.unwrap_or_else(|| Arc::from(text));
    log.stacks.insert(stack.clone());
    let mut latest = log.events.iter_mut().rev().take(STACK_LAG);
    if let Some(event) = latest.find(|e| (e.action, e.place.address) == (Action::Allocate, address))
    {
        event.stack = Some(stack);
    }
    if log.stacks.len() > 2 * log.stacks_after_pruning + STACK_LAG {
        log.prune_stacks();
    }
}

impl Log {
    fn prune_stacks(&mut self) {
        self.stacks.retain(|stack| Arc::strong_count(stack) > 1);
        self.stacks_after_pruning = self.stacks.len();
    }
}
