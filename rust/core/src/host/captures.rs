//! A heap's recordings: `begin` and `end`, and the failures after which `end` never comes.
//!
//! Their lock comes before the ledger's.

use std::sync::{Arc, MutexGuard};

use rustc_hash::FxHashSet;

use super::heap::{Heap, lock};
use super::ledger::BlockId;
use crate::holds::Graph;
use crate::pools::recording::{News, Recording};
use crate::pools::scope::Route;
use crate::pools::{Entry, registry};
use crate::{Error, Filter, PoolId, Result};

#[derive(Default)]
pub(super) struct Captures {
    recordings: Vec<Recording>,
    /// Pools whose recording was found over, and was ended and released here. If `end` does come,
    /// so will `release`.
    abandoned: FxHashSet<PoolId>,
    /// Pools whose last `end` may have come in the middle of a capture.
    paused: FxHashSet<PoolId>,
}

impl Captures {
    pub fn recording_pools(&self) -> impl Iterator<Item = PoolId> {
        self.recordings.iter().map(|r| r.route.pool.id)
    }
}

/// The moment in a capture at which a block was allocated.
pub(super) struct Birth {
    pub graph: Graph,
    /// How many nodes the graph had, if that is known.
    nodes: Option<usize>,
}

impl Heap {
    pub(super) fn begin_pool(&self, id: PoolId, filter: Box<dyn Filter>) -> Result<()> {
        let mut captures = self.reviewed_captures();
        let recording = Recording::new(&*self.driver, self.pool_for_begin(id), filter);
        self.abandon_if(&mut captures, |old| old.is_displaced_by(&recording));
        if captures.recording_pools().any(|pool| pool == id) {
            return Err(Error::AlreadyRecording(id));
        }
        let (mut ledger, pool) = (self.ledger(), &recording.route.pool);
        // A capture is released once, however often it was resumed.
        if !(captures.paused.remove(&id)
            && recording.is_resumed()
            && ledger.account(pool).is_begun())
        {
            ledger.account(pool).add_begin();
        }
        if let Some(graph) = recording.graph() {
            ledger.announce(pool, graph);
        }
        captures.abandoned.remove(&id);
        captures.recordings.push(recording);
        Ok(())
    }

    pub(super) fn end_pool(&self, id: PoolId) -> bool {
        let mut captures = lock(&self.captures);
        let at = captures.recording_pools().position(|pool| pool == id);
        if let Some(at) = at {
            let mut recording = captures.recordings.remove(at);
            if recording.current_capture(&*self.driver).is_some() {
                self.review(&mut recording);
                captures.paused.insert(id);
            }
            if let Some(graph) = recording.unwatched_graph() {
                self.ledger().leave_unwatched(&recording.route.pool, graph);
            }
        } else if captures.abandoned.remove(&id) {
            let pool = self.pool_for_begin(id);
            self.ledger().account(&pool).add_begin();
            captures.paused.insert(id);
        } else {
            return false;
        }
        true
    }

    /// The recordings, less those that are over.
    pub(super) fn reviewed_captures(&self) -> MutexGuard<'_, Captures> {
        let mut captures = lock(&self.captures);
        self.abandon_if(&mut captures, |recording| {
            self.review(recording) == News::Over
        });
        captures
    }

    /// A graph that holds nothing is left as it was captured.
    pub(super) fn watch_graphs_that_hold(&self) {
        for recording in &mut lock(&self.captures).recordings {
            let graph = recording.unwatched_graph();
            if graph.is_some_and(|graph| self.ledger().graphs.holds_any(graph)) {
                self.review(recording);
            }
        }
    }

    /// The recording that accepts the calling thread's request.
    pub(super) fn find_recording(&self, size: usize) -> Option<(Route, Option<Birth>)> {
        let (mut captures, driver) = (self.reviewed_captures(), &*self.driver);
        let fits = captures.recordings.iter_mut();
        let fits = fits.filter_map(|recording| Some((recording.fit(driver)?, recording)));
        // Of equals this takes the last, which is the innermost.
        let (_, recording) = fits.max_by_key(|&(fit, _)| fit)?;
        let graph = recording.graph().or_else(|| {
            let (stream, capture) = recording.current_capture(driver)?;
            Some(self.ledger().watch_capture(driver, stream, capture))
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

    fn pool_for_begin(&self, id: PoolId) -> Arc<Entry> {
        let home = &self.settings.pool.home;
        registry::find_pool(home, id).unwrap_or_else(|| Entry::for_graphs(home, id))
    }

    /// Asks how the capture is going, and starts to watch its graph at the first chance.
    fn review(&self, recording: &mut Recording) -> News {
        let news = recording.review(&*self.driver);
        if let News::Started(graph, stream) = news {
            self.ledger().graphs.watch(&*self.driver, graph, stream);
        }
        news
    }

    fn abandon_if(&self, captures: &mut Captures, over: impl FnMut(&mut Recording) -> bool) {
        for recording in captures.recordings.extract_if(.., over) {
            let (mut ledger, pool) = (self.ledger(), recording.route.pool.id);
            if let Some(graph) = recording.unwatched_graph() {
                ledger.graphs.end(graph);
            }
            ledger.release_begin(pool);
            captures.abandoned.insert(pool);
        }
    }
}
