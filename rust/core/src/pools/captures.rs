//! An allocator's recordings: `begin` and `end`, and the failures after which `end` never comes.
//!
//! Their lock comes before that of the block table, which each step takes for itself.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::recording::{Filter, Fit, Progress, Recording};
use super::table::PoolTracker;
use crate::driver::{Driver, Stream};
use crate::holds::TableLock;
use crate::info::{AllocatorInfo, PoolInfo};
use crate::registry;
use crate::report::UsageByPool;
use crate::{Error, PoolId, Result, Role};

pub(crate) struct Captures {
    allocator: Arc<AllocatorInfo>,
    pub recordings: Vec<Recording>,
    /// Pools whose recording was found over, and was ended and released here. If `end` does come,
    /// so will `release`.
    abandoned: FxHashSet<PoolId>,
    /// Pools whose last `end` may have come in the middle of a capture, with its stream if known.
    paused: FxHashMap<PoolId, Option<Stream>>,
}

impl Captures {
    pub fn new(allocator: &Arc<AllocatorInfo>) -> Self {
        Self {
            allocator: allocator.clone(),
            recordings: Vec::new(),
            abandoned: FxHashSet::default(),
            paused: FxHashMap::default(),
        }
    }

    /// Adds to a report which pools are recording.
    pub fn noted_in(&self, mut all: UsageByPool) -> UsageByPool {
        for pool in self.recording_pools() {
            all.entry(pool).and_modify(|usage| usage.recording = true);
        }
        all
    }

    fn recording_pools(&self) -> impl Iterator<Item = PoolId> {
        self.recordings.iter().map(|r| r.route.pool.id)
    }

    /// The pool of this id, made for graphs if there is none.
    fn pool(&self, table: &TableLock<impl PoolTracker>, id: PoolId) -> Arc<PoolInfo> {
        let open = table.lock().pools().get(id).map(|pool| pool.info.clone());
        let known = open.or_else(|| registry::find_pool(&self.allocator, id));
        let new = || PoolInfo::new(&self.allocator, id, Role::Graph, format!("graph {id}"));
        known.unwrap_or_else(new)
    }

    pub fn begin(
        &mut self,
        table: &TableLock<impl PoolTracker>,
        id: PoolId,
        filter: Box<dyn Filter>,
    ) -> Result<()> {
        if id == PoolId::DEFAULT {
            return Err(Error::DefaultPoolCannotRecord);
        }
        self.review(table);
        let mut recording = Recording::new(table.driver(), self.pool(table, id), filter);
        self.abandon_if(table, |old| old.is_displaced_by(&recording));
        if self.recording_pools().any(|pool| pool == id) {
            return Err(Error::AlreadyRecording(id));
        }
        let shares_use = (self.paused.remove(&id)).is_some_and(|stream| recording.resume(stream));
        let mut table = table.lock();
        let pool = table.open_pool(&recording.route.pool);
        if !(shares_use && pool.is_begun()) {
            pool.add_begin();
        }
        if let Some(graph) = recording.graph() {
            table.holders().graphs.open(graph);
            table.hold_pool(id, graph);
            table.capture_begins(id, graph);
        }
        self.abandoned.remove(&id);
        self.recordings.push(recording);
        Ok(())
    }

    /// False if the pool was not recording.
    pub fn end(&mut self, table: &TableLock<impl PoolTracker>, id: PoolId) -> bool {
        let at = self.recording_pools().position(|pool| pool == id);
        if let Some(at) = at {
            let mut recording = self.recordings.remove(at);
            review(table, &mut recording);
            if let Some(stream) = recording.unfinished_capture(table.driver()) {
                self.paused.insert(id, Some(stream));
            }
            if let Some(graph) = recording.unwatched_graph() {
                table.lock().leave_unwatched(id, graph);
            }
        } else if self.abandoned.remove(&id) {
            let pool = self.pool(table, id);
            table.lock().open_pool(&pool).add_begin();
            self.paused.insert(id, None);
        } else {
            return false;
        }
        true
    }

    /// Drops the recordings that are over.
    pub fn review(&mut self, table: &TableLock<impl PoolTracker>) {
        self.abandon_if(table, |each| review(table, each) == Progress::Over);
    }

    /// A graph that holds nothing is left as it was captured.
    pub fn watch_graphs_that_hold(&mut self, table: &TableLock<impl PoolTracker>) {
        for recording in &mut self.recordings {
            let graph = recording.unwatched_graph();
            if graph.is_some_and(|graph| table.lock().needs_watching(graph)) {
                review(table, recording);
            }
        }
    }

    /// The innermost of the `wanted` recordings that accept the calling thread's request.
    pub fn best_fit(
        &mut self,
        driver: &dyn Driver,
        wanted: impl Fn(&Recording) -> bool,
    ) -> Option<(Fit, &mut Recording)> {
        let fits = self.recordings.iter_mut().filter(|r| wanted(r));
        let fits = fits.filter_map(|recording| Some((recording.fit(driver)?, recording)));
        // Of equals this takes the last.
        fits.max_by_key(|&(fit, _)| fit)
    }

    /// Ends the use of each such recording, and its graph if that was never watched.
    fn abandon_if(
        &mut self,
        table: &TableLock<impl PoolTracker>,
        is_over: impl FnMut(&mut Recording) -> bool,
    ) {
        for recording in self.recordings.extract_if(.., is_over) {
            let (mut table, pool) = (table.lock(), recording.route.pool.id);
            if let Some(graph) = recording.unwatched_graph() {
                table.holders().graphs.end(graph);
            }
            table.release_begin(pool);
            self.abandoned.insert(pool);
        }
    }
}

/// Asks how the capture is going, and starts to watch its graph at the first chance.
fn review(table: &TableLock<impl PoolTracker>, recording: &mut Recording) -> Progress {
    let progress = recording.review(table.driver());
    if let Progress::Started(graph, stream) = progress {
        (table.lock().holders().graphs).watch(table.driver(), graph, stream);
    }
    progress
}
