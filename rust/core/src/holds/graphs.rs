//! Graph holds: the blocks and pools that a replay may touch.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::mpsc::{Receiver, Sender, channel};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::driver::{CaptureStatus, Driver, Relaxed, Stream};
use crate::types::PoolId;

/// A graph, by one of the two ways in which the allocator hears of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Graph {
    /// A block was recorded in the capture that has this id.
    Capture(u64),
    /// The capture was announced for a pool, before it had an id, and got this serial number.
    Announced(u64),
}

/// What one graph holds.
pub struct Held<K> {
    /// These are not reused.
    pub blocks: FxHashSet<K>,
    /// These keep their memory, where it is.
    pub pools: SmallVec<[PoolId; 1]>,
    /// The same graph under another name, which ends with this one.
    alias: Option<Graph>,
}

/// The graph holds on blocks that are named by `K`.
pub struct GraphHolds<K> {
    held: FxHashMap<Graph, Held<K>>,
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
    /// Lets `graph` take holds, until [`watch`](Self::watch) or [`end`](Self::end) ends it. False
    /// if it already can.
    pub(crate) fn open(&mut self, graph: Graph) -> bool {
        let Entry::Vacant(new) = self.held.entry(graph) else {
            return false;
        };
        new.insert(Held {
            blocks: FxHashSet::default(),
            pools: SmallVec::new(),
            alias: None,
        });
        true
    }

    /// Ends `graph` once the graph that `stream` is capturing, and its executables, are gone and
    /// idle. If a live capture cannot be watched it never ends, which is safe.
    pub(crate) fn watch(&self, driver: &dyn Driver, graph: Graph, stream: Stream) {
        let gone = self.gone.0.clone();
        let _relaxed = Relaxed::enter(driver);
        let watched = driver.on_graph_gone(stream, Box::new(move || _ = gone.send(graph)));
        // Another thread has just invalidated the capture, so there will be no replay.
        if watched.is_err() && matches!(driver.capture_status(stream), Ok(CaptureStatus::Broken)) {
            self.end(graph);
        }
    }

    /// Lets the graph that `stream` is capturing take holds, for as long as it lasts.
    pub(crate) fn open_capture(&mut self, driver: &dyn Driver, stream: Stream, id: u64) -> Graph {
        let graph = Graph::Capture(id);
        if self.open(graph) {
            self.watch(driver, graph, stream);
        }
        graph
    }

    /// The same with no driver call, for a capture whose graph is `watched` under another name. `None`
    /// if that has ended.
    pub(crate) fn open_alias(&mut self, watched: Graph, id: u64) -> Option<Graph> {
        let graph = Graph::Capture(id);
        let is_open = self.held.contains_key(&graph);
        let held = self.held.get_mut(&watched)?;
        if !is_open {
            held.alias = Some(graph);
            self.open(graph);
        }
        Some(graph)
    }

    /// Ends a graph that is not watched.
    pub(crate) fn end(&self, graph: Graph) {
        let _ = self.gone.0.send(graph);
    }

    /// False if `graph` holds the block already, or has ended.
    pub(super) fn add_block(&mut self, graph: Graph, block: K) -> bool {
        (self.held.get_mut(&graph)).is_some_and(|held| held.blocks.insert(block))
    }

    /// False if `graph` did not hold the block.
    pub(super) fn remove_block(&mut self, graph: Graph, block: K) -> bool {
        (self.held.get_mut(&graph)).is_some_and(|held| held.blocks.remove(&block))
    }

    /// False if `graph` holds the pool already, or has ended.
    pub(crate) fn add_pool(&mut self, graph: Graph, pool: PoolId) -> bool {
        let held = (self.held.get_mut(&graph)).filter(|held| !held.pools.contains(&pool));
        held.map(|held| held.pools.push(pool)).is_some()
    }

    pub(crate) fn holds_blocks(&self, graph: Graph) -> bool {
        self.blocks_of(graph).next().is_some()
    }

    pub(crate) fn blocks_of(&self, graph: Graph) -> impl Iterator<Item = K> {
        (self.held.get(&graph).into_iter()).flat_map(|held| held.blocks.iter().copied())
    }

    /// A graph that has ended, and what it held. Never waits.
    #[inline]
    pub(super) fn next_ended(&mut self) -> Option<(Graph, Held<K>)> {
        if self.held.is_empty() {
            return None;
        }
        let (graph, held) = self.held.remove_entry(&self.gone.1.try_recv().ok()?)?;
        held.alias.into_iter().for_each(|alias| self.end(alias));
        Some((graph, held))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}
