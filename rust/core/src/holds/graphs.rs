//! Graph holds: blocks that a replay may touch.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::mpsc::{Receiver, Sender, channel};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::PoolId;
use crate::driver::{Driver, Relaxed, Stream};

/// A graph, by one of the two ways in which the allocator hears of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Graph {
    /// A block was recorded in the capture that has this id.
    Capture(u64),
    /// The capture was announced for a pool, before it had an id, and got this serial number.
    Announced(PoolId, u64),
}

/// The graph holds on blocks that are named by `K`.
pub struct GraphHolds<K> {
    held: FxHashMap<Graph, FxHashSet<K>>,
    gone: (Sender<Graph>, Receiver<Graph>),
}

impl<K> Default for GraphHolds<K> {
    fn default() -> Self {
        Self {
            held: FxHashMap::default(),
            gone: channel(),
        }
    }
}

impl<K: Copy + Eq + Hash> GraphHolds<K> {
    /// Lets `graph` hold blocks, until [`watch`](Self::watch) or [`end`](Self::end) ends it. False
    /// if it already can.
    pub fn open(&mut self, graph: Graph) -> bool {
        let entry = self.held.entry(graph);
        let is_new = matches!(entry, Entry::Vacant(_));
        entry.or_default();
        is_new
    }

    /// Ends `graph` once the graph that `stream` is capturing, and its executables, are gone and
    /// idle. If that cannot be watched it never ends, which is safe.
    pub fn watch(&self, driver: &dyn Driver, graph: Graph, stream: Stream) {
        let gone = self.gone.0.clone();
        let _relaxed = Relaxed::enter(driver);
        let _ = driver.on_graph_gone(stream, Box::new(move || _ = gone.send(graph)));
    }

    /// Lets the graph that `stream` is capturing hold blocks, for as long as it lasts.
    pub fn open_capture(&mut self, driver: &dyn Driver, stream: Stream, capture: u64) -> Graph {
        let graph = Graph::Capture(capture);
        if self.open(graph) {
            self.watch(driver, graph, stream);
        }
        graph
    }

    /// Ends a graph that is not watched.
    pub fn end(&self, graph: Graph) {
        let _ = self.gone.0.send(graph);
    }

    /// False if `graph` holds the block already, or has ended.
    pub fn add(&mut self, graph: Graph, block: K) -> bool {
        let blocks = self.held.get_mut(&graph);
        blocks.is_some_and(|blocks| blocks.insert(block))
    }

    /// False if `graph` did not hold the block.
    pub fn remove(&mut self, graph: Graph, block: K) -> bool {
        let blocks = self.held.get_mut(&graph);
        blocks.is_some_and(|blocks| blocks.remove(&block))
    }

    pub fn holds_any(&self, graph: Graph) -> bool {
        self.held.get(&graph).is_some_and(|held| !held.is_empty())
    }

    /// A graph that has ended, and the blocks that it held. Never waits.
    #[inline]
    pub fn next_ended(&mut self) -> Option<(Graph, FxHashSet<K>)> {
        if self.held.is_empty() {
            return None;
        }
        self.held.remove_entry(&self.gone.1.try_recv().ok()?)
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}
