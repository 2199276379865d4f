//! Starting and ending the holds of streams, graphs and collectives.
//!
//! Each kind of memory has a block table behind one lock. It says how to find a block's counts, and
//! what becomes of a block with none. All else is here. A block that has only ever had its owner
//! need not come here at all.

use std::hash::Hash;
use std::sync::Arc;

use pinhold_os::sync::{Mutex, MutexGuard, lock_spinning};
use smallvec::SmallVec;

use super::counts::Holds;
use super::graphs::{Graph, GraphHolds};
use super::streams::{Keys, PendingEvent, StreamHolds};
use crate::driver::{Capture, Driver, DriverResult, Stream};
use crate::types::PoolId;

/// The streams and graphs that hold some of a table's blocks, which are named by `K`.
pub struct Holders<K> {
    pub driver: Arc<dyn Driver>,
    pub streams: StreamHolds<K>,
    pub graphs: GraphHolds<K>,
}

impl<K: Copy + Eq + Hash> Holders<K> {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self {
            driver,
            streams: StreamHolds::default(),
            graphs: GraphHolds::default(),
        }
    }

    /// Whether no event or graph is waited for.
    pub(crate) fn is_empty(&self) -> bool {
        self.streams.is_empty() && self.graphs.is_empty()
    }
}

/// A block table.
pub trait HoldTracker {
    type Key: Copy + Eq + Hash;

    fn holders(&mut self) -> &mut Holders<Self::Key>;
    /// Changes a block's counts, and makes its bytes reusable if none is left.
    fn update(&mut self, key: Self::Key, change: impl FnOnce(&mut Holds));
    /// Hears of a graph's end once it has let go of its blocks, with the pools that it held.
    fn graph_ended(&mut self, _graph: Graph, _pools: &[PoolId]) {}

    /// Holds blocks for the work queued on `stream` when the event is recorded.
    #[inline(always)]
    fn hold_for_stream(
        &mut self,
        keys: Keys<Self::Key>,
        stream: Stream,
    ) -> PendingEvent<Self::Key> {
        for &key in &keys {
            self.update(key, |holds| holds.streams += 1);
        }
        self.holders().streams.begin(keys, stream)
    }

    /// Holds a block for a graph, unless that has it already or has ended.
    fn hold_for_graph(&mut self, key: Self::Key, graph: Graph) {
        if self.holders().graphs.add_block(graph, key) {
            self.update(key, |holds| holds.graphs += 1);
        }
    }

    /// Holds a block for the graph that `stream` is capturing.
    fn hold_for_capture(&mut self, key: Self::Key, stream: Stream, capture: u64) {
        let Holders { driver, graphs, .. } = self.holders();
        let graph = graphs.open_capture(&**driver, stream, capture);
        self.hold_for_graph(key, graph);
    }

    /// Ends the hold of a graph that cannot touch the block after all.
    fn end_graph_hold(&mut self, key: Self::Key, graph: Graph) {
        if self.holders().graphs.remove_block(graph, key) {
            self.update(key, |holds| holds.graphs -= 1);
        }
    }

    fn hold_for_collective(&mut self, key: Self::Key) {
        self.update(key, |holds| holds.collectives += 1);
    }

    /// Ends a collective's hold. The stream that has waited for it takes over, or else the graph
    /// that this stream is capturing.
    fn end_collective(
        &mut self,
        key: Self::Key,
        waiter: Option<(Stream, Capture)>,
    ) -> Option<PendingEvent<Self::Key>> {
        let mut pending = None;
        match waiter {
            Some((stream, Capture::Active(capture))) => self.hold_for_capture(key, stream, capture),
            Some((stream, _)) => pending = Some(self.hold_for_stream([key].into(), stream)),
            None => {}
        }
        self.update(key, |holds| holds.collectives -= 1);
        pending
    }

    /// Ends the stream holds whose work is done. One whose event cannot be queried stays.
    fn poll_streams(&mut self) -> DriverResult<()> {
        let mut ended = SmallVec::<[Self::Key; 8]>::new();
        let holders = self.holders();
        let polled = (holders.streams).poll(&*holders.driver, |key| ended.push(key));
        for &key in &ended {
            self.update(key, |holds| holds.streams -= 1);
        }
        polled
    }

    /// Ends the holds of the graphs that are gone.
    #[inline]
    fn poll_graphs(&mut self) {
        while let Some((graph, held)) = self.holders().graphs.next_ended() {
            for key in held.blocks {
                self.update(key, |holds| holds.graphs -= 1);
            }
            self.graph_ended(graph, &held.pools);
        }
    }

    /// Ends the holds of graphs and streams that are over. It only queries events, so it never
    /// blocks.
    fn poll(&mut self) -> DriverResult<()> {
        self.poll_graphs();
        self.poll_streams()
    }
}

/// A block table's lock. Recording an event can block, so that is done with the lock let go.
///
/// It spins before it sleeps, which takes a third off the time of 8 threads that contend for it.
pub struct TableLock<T> {
    driver: Arc<dyn Driver>,
    table: Mutex<T>,
}

impl<T: HoldTracker> TableLock<T> {
    pub fn new(mut table: T) -> Self {
        Self {
            driver: table.holders().driver.clone(),
            table: Mutex::new(table),
        }
    }

    pub fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        lock_spinning(&self.table)
    }

    pub fn is_poisoned(&self) -> bool {
        self.table.is_poisoned()
    }

    /// Records the events of new stream holds, and unlocks the table.
    #[inline(always)]
    pub fn record<'a>(
        &'a self,
        table: MutexGuard<'a, T>,
        pending: impl IntoIterator<Item = PendingEvent<T::Key>>,
    ) {
        drop(self.record_in(table, pending, |table| &mut table.holders().streams));
    }

    /// Records the events that had to wait for a capture's end, where they now can be.
    pub fn record_deferred<'a>(&'a self, mut table: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        let pending = table.holders().streams.resume_deferred(self.driver());
        self.record_in(table, pending, |table| &mut table.holders().streams)
    }

    /// Records events for any of the table's `queues`. With none, the table stays locked throughout.
    #[inline(always)]
    pub fn record_in<'a, K: Copy + Eq>(
        &'a self,
        table: MutexGuard<'a, T>,
        pending: impl IntoIterator<Item = PendingEvent<K>>,
        queues: fn(&mut T) -> &mut StreamHolds<K>,
    ) -> MutexGuard<'a, T> {
        let mut pending = pending.into_iter();
        let Some(first) = pending.next() else {
            return table;
        };
        drop(table);
        let first = first.record(self.driver());
        let rest = Vec::from_iter(pending.map(|event| event.record(self.driver())));
        let mut table = self.lock();
        queues(&mut table).finish(first);
        (rest.into_iter()).for_each(|recorded| queues(&mut table).finish(recorded));
        table
    }
}
