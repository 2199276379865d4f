//! A heap's side of its recordings.

use std::sync::Arc;

use pinhold_os::sync::MutexGuard;

use super::heap::{Heap, Queue};
use super::ledger::{Layout, Ledger, Share};
use crate::driver::{Driver, Stream};
use crate::holds::Graph;
use crate::pools::Entry;
use crate::pools::captures::{Captures, Keeper};
use crate::pools::recording::Recording;
use crate::pools::registry;
use crate::pools::tenure::Tenure;
use crate::{Detail, Filter, PoolId, PoolReport, Result, lock};

impl Heap {
    /// As [`HostAllocator::begin_pool`](crate::HostAllocator::begin_pool), except that a graph holds
    /// the pool's pages, and its blocks are reused in stream order.
    pub fn begin_pool(&self, id: PoolId, filter: Box<dyn Filter>) -> Result<()> {
        let _no_release = filter.announces_capture().then(|| self.exclude_releases());
        lock(&self.captures).begin(self, id, filter)
    }

    /// Stops routing to the pool. False if it was not recording.
    pub fn end_pool(&self, id: PoolId) -> bool {
        let ended = lock(&self.captures).end(self, id);
        // Holds that waited for the capture get their events while their streams surely live.
        self.reclaim();
        ended
    }

    /// Ends the use that a `begin_pool` or an `open_pool` added. False if there is none.
    pub fn release_pool(&self, id: PoolId) -> bool {
        self.ledger().release_begin(id)
    }

    /// This heap's part of [`pools`](crate::pools()).
    pub fn pools(&self, detail: Detail) -> Vec<PoolReport> {
        registry::reports(Some(&self.home), detail)
    }

    #[inline(never)]
    pub(super) fn allocate_routed(&self, size: usize, queue: Queue) -> Result<usize> {
        let mut captures = self.reviewed_captures();
        let innermost = captures.best_fit(self.driver(), |_| true);
        let (pool, graph) = match innermost.map(|r| (r.route.pool.id, r.graph())) {
            None => (PoolId::DEFAULT, None),
            Some((pool, None)) => {
                let outer = captures.best_fit(self.driver(), is_a_capture);
                (pool, outer.and_then(|recording| recording.graph()))
            }
            Some(route) => route,
        };
        drop(captures);
        let Some(graph) = graph else {
            return self.allocate_in(pool, size, queue);
        };
        let (address, _) = self.serve(pool, size, queue)?;
        self.ledger().hold_pool(pool, graph);
        Ok(address)
    }

    /// A thread that drops an older block in its capture has most likely just used it there.
    #[cold]
    pub(super) fn hold_if_capturing(&self, address: usize) {
        let captures = lock(&self.captures);
        let announced = captures.recordings.iter().find(|r| is_a_capture(r));
        if let Some((stream, capture)) = announced.and_then(|r| r.current_capture(self.driver())) {
            self.ledger().hold_used_in_capture(address, stream, capture);
        }
    }

    /// Whether an announced capture is under way.
    pub(super) fn is_capturing(&self) -> bool {
        self.reviewed_captures().recordings.iter().any(is_a_capture)
    }

    pub(super) fn reviewed_captures(&self) -> MutexGuard<'_, Captures> {
        let mut captures = lock(&self.captures);
        captures.review(self);
        captures
    }
}

fn is_a_capture(recording: &Recording) -> bool {
    recording.graph().is_some()
}

fn graph_share<'a>(ledger: &'a mut Ledger, pool: &Arc<Entry>) -> &'a mut Share {
    ledger.open_share(pool.id, || Share::new(pool, Layout::Pages, None))
}

impl Keeper for Heap {
    fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    fn pool_for_begin(&self, id: PoolId) -> Arc<Entry> {
        let known = self.ledger().find_share(id).map(|s| s.tenure.pool.clone());
        known.unwrap_or_else(|| Entry::for_graphs(&self.home, id))
    }

    fn with_tenure(&self, pool: &Arc<Entry>, change: impl FnOnce(&mut Tenure)) {
        change(&mut graph_share(&mut self.ledger(), pool).tenure);
    }

    fn announce(&self, pool: &Arc<Entry>, graph: Graph) {
        let mut ledger = self.ledger();
        graph_share(&mut ledger, pool);
        ledger.announce(pool.id, graph);
    }

    fn holds_any(&self, graph: Graph) -> bool {
        self.ledger().graphs.holds_any(graph)
    }

    fn watch(&self, graph: Graph, stream: Stream) {
        self.ledger().graphs.watch(self.driver(), graph, stream);
    }

    fn leave_unwatched(&self, pool: &Arc<Entry>, graph: Graph) {
        let mut ledger = self.ledger();
        ledger.share(pool.id).tenure.unwatched.push(graph);
        ledger.settle(pool.id);
    }

    fn abandon(&self, pool: PoolId, unwatched: Option<Graph>) {
        let mut ledger = self.ledger();
        if let Some(graph) = unwatched {
            ledger.graphs.end(graph);
        }
        ledger.release_begin(pool);
    }
}
