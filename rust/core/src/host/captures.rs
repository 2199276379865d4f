//! A heap's side of its recordings, and the blocks that are born in them.

use std::sync::Arc;

use pinhold_os::sync::MutexGuard;

use super::heap::Heap;
use super::ledger::BlockId;
use crate::driver::{Driver, Stream};
use crate::holds::Graph;
use crate::pools::captures::{Captures, Keeper};
use crate::pools::scope::Route;
use crate::pools::tenure::Tenure;
use crate::pools::{Entry, registry};
use crate::{PoolId, lock};

/// The moment in a capture at which a block was allocated.
pub(super) struct Birth {
    pub graph: Graph,
    /// How many nodes the graph had, if that is known.
    nodes: Option<usize>,
}

impl Keeper for Heap {
    fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    fn pool_for_begin(&self, id: PoolId) -> Arc<Entry> {
        let home = &self.settings.pool.home;
        registry::find_pool(home, id).unwrap_or_else(|| Entry::for_graphs(home, id))
    }

    fn with_tenure(&self, pool: &Arc<Entry>, change: impl FnOnce(&mut Tenure)) {
        change(&mut self.ledger().account(pool).tenure);
    }

    fn announce(&self, pool: &Arc<Entry>, graph: Graph) {
        self.ledger().announce(pool, graph);
    }

    fn holds_any(&self, graph: Graph) -> bool {
        self.ledger().graphs.holds_any(graph)
    }

    fn watch(&self, graph: Graph, stream: Stream) {
        self.ledger().graphs.watch(&*self.driver, graph, stream);
    }

    fn leave_unwatched(&self, pool: &Arc<Entry>, graph: Graph) {
        self.ledger().leave_unwatched(pool, graph);
    }

    fn abandon(&self, pool: PoolId, unwatched: Option<Graph>) {
        let mut ledger = self.ledger();
        if let Some(graph) = unwatched {
            ledger.graphs.end(graph);
        }
        ledger.release_begin(pool);
    }
}

impl Heap {
    /// The recordings, less those that are over.
    pub(super) fn reviewed_captures(&self) -> MutexGuard<'_, Captures> {
        let mut captures = lock(&self.captures);
        captures.review(self);
        captures
    }

    /// The recording that accepts the calling thread's request.
    pub(super) fn find_recording(&self, size: usize) -> Option<(Route, Option<Birth>)> {
        let (mut captures, driver) = (self.reviewed_captures(), &*self.driver);
        let (_, recording) = captures.best_fit(driver, |_| true)?;
        let graph = recording.graph().or_else(|| {
            let (stream, capture) = recording.current_capture(driver)?;
            Some(self.ledger().graphs.open_capture(driver, stream, capture))
        });
        let birth = graph.map(|graph| Birth {
            graph,
            nodes: recording.nodes_at_birth(driver, size),
        });
        Some((recording.route.clone(), birth))
    }

    /// Ends the hold of the graph that a block was born in, if the graph has not grown since.
    pub(super) fn clear_if_untouched(&self, id: BlockId, birth: &Birth) {
        let Some(nodes) = birth.nodes.filter(|_| self.ledger().graph_holds(id) == 1) else {
            return;
        };
        let mut captures = lock(&self.captures);
        let mut recordings = captures.recordings.iter_mut();
        let recording = recordings.find(|recording| recording.graph() == Some(birth.graph));
        if recording.is_some_and(|recording| recording.is_unchanged(&*self.driver, nodes)) {
            self.ledger().clear_of_graph(id, birth.graph);
        }
    }
}
