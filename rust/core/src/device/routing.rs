//! A heap's side of its recordings.

use std::sync::Arc;

use pinhold_os::sync::MutexGuard;

use super::heap::{Heap, Queue, Served};
use super::ledger::{Layout, Ledger, Share};
use crate::driver::{Capture, Driver, DriverError, Stream};
use crate::holds::Graph;
use crate::pools::Entry;
use crate::pools::captures::{Captures, Keeper};
use crate::pools::recording::{Fit, Recording};
use crate::pools::registry;
use crate::pools::tenure::Tenure;
use crate::{Bytes, Detail, Error, Filter, PoolId, PoolReport, Result, history, lock};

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

    /// [`allocate`](Self::allocate) at an address that is free, in the pool, stream and size class
    /// that the request would be served from.
    pub fn allocate_at(&self, address: usize, size: usize, queue: Queue) -> Result<()> {
        let take = |pool| {
            let mut ledger = self.reclaimed();
            let lane = ledger.find_lane(pool, size, queue);
            let lane = lane.filter(|&lane| ledger.take_at(lane, address, size));
            Ok((
                address,
                ledger.lanes[lane.ok_or_else(|| not_free(address, size))?].stream,
            ))
        };
        self.routed(queue, take).map(drop)
    }

    #[inline(never)]
    pub(super) fn allocate_routed(&self, size: usize, queue: Queue) -> Result<usize> {
        self.routed(queue, |pool| self.serve(pool, size, queue))
    }

    /// Has `serve` take a block from the pool that the calling thread's requests go to.
    fn routed(&self, queue: Queue, serve: impl FnOnce(PoolId) -> Result<Served>) -> Result<usize> {
        let mut captures = self.reviewed_captures();
        let other = captures.best_fit(self.driver(), |r| !is_a_capture(r));
        let other = other.map(|(_, recording)| (recording.route.serial, recording.route.pool.id));
        let (mut pool, mut graph, mut outermost) = (other.map(|(_, pool)| pool), None, None);
        if let Some((fit, capture)) = captures.best_fit(self.driver(), is_a_capture) {
            // The newer of the two wins, but not a capture that may be another thread's.
            if other.is_none_or(|(serial, _)| fit > Fit::Loose && capture.route.serial > serial) {
                pool = Some(capture.route.pool.id);
            }
            (graph, outermost) = (capture.graph(), capture.outermost_capture(self.driver()));
        }
        drop(captures);
        let pool = pool.unwrap_or(PoolId::DEFAULT);
        let served = serve(pool)?;
        self.hold_if_captured(served, queue, graph.map(|graph| (pool, graph)));
        if let Some(capture) = outermost {
            self.ledger().note_capture(served.0, capture);
        }
        history::add_stack(served.0);
        Ok(served.0)
    }

    /// The graph that was `announced` holds a new block's pool. A capture that nobody announced has
    /// no pool, so its graph holds each of its blocks.
    #[inline(always)]
    pub(super) fn hold_if_captured(
        &self,
        (address, stream): Served,
        queue: Queue,
        announced: Option<(PoolId, Graph)>,
    ) {
        if let Some((pool, graph)) = announced {
            self.ledger().hold_pool(pool, graph);
        }
        if queue.stream.can_capture()
            && let Ok(Capture::Active(capture)) = self.driver.capture(stream)
        {
            let mut ledger = self.ledger();
            ledger.note_capture(address, capture);
            if announced.is_none() {
                ledger.hold_for_capture(address, stream, capture);
            }
        }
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

fn not_free(address: usize, size: usize) -> Error {
    let cause = format!(
        "cannot allocate {} at the exact address {address:#x}: that is not an aligned, free and \
         mapped range of the current pool, stream and size class. A block that was freed in a \
         capture is held for the graph. Idle pages of the default pool can move, and those of a \
         MemPool or a graph's pool stay where they are",
        Bytes(size)
    );
    DriverError::new(cause).into()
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
