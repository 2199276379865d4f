//! An allocator's recordings: `begin` and `end`, and the failures after which `end` never comes.
//!
//! Their lock comes before the lock of the allocator's books.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::recording::{Fit, News, Recording};
use super::tenure::Tenure;
use super::{Entry, Figures, Filter, PoolId};
use crate::driver::{Driver, Stream};
use crate::holds::Graph;
use crate::{Error, Result};

/// The books that recordings are entered in. Each call takes their lock.
pub(crate) trait Keeper {
    fn driver(&self) -> &dyn Driver;
    /// The pool of this id, made for graphs if there is none.
    fn pool_for_begin(&self, id: PoolId) -> Arc<Entry>;
    fn with_tenure(&self, pool: &Arc<Entry>, change: impl FnOnce(&mut Tenure));
    /// Lets a graph that is about to be captured hold the pool.
    fn announce(&self, pool: &Arc<Entry>, graph: Graph);
    fn holds_any(&self, graph: Graph) -> bool;
    fn watch(&self, graph: Graph, stream: Stream);
    fn leave_unwatched(&self, pool: &Arc<Entry>, graph: Graph);
    /// Ends a `begin`'s use of the pool, and its graph if that was never watched.
    fn abandon(&self, pool: PoolId, unwatched: Option<Graph>);
}

#[derive(Default)]
pub(crate) struct Captures {
    pub recordings: Vec<Recording>,
    /// Pools whose recording was found over, and was ended and released here. If `end` does come,
    /// so will `release`.
    abandoned: FxHashSet<PoolId>,
    /// Pools whose last `end` may have come in the middle of a capture, with its stream if known.
    paused: FxHashMap<PoolId, Option<Stream>>,
}

impl Captures {
    /// Adds to the figures which pools are recording.
    pub fn noted_in(&self, mut all: FxHashMap<PoolId, Figures>) -> FxHashMap<PoolId, Figures> {
        for pool in self.recording_pools() {
            all.entry(pool)
                .and_modify(|figures| figures.recording = true);
        }
        all
    }

    fn recording_pools(&self) -> impl Iterator<Item = PoolId> {
        self.recordings.iter().map(|r| r.route.pool.id)
    }

    pub fn begin(
        &mut self,
        books: &impl Keeper,
        id: PoolId,
        filter: Box<dyn Filter>,
    ) -> Result<()> {
        if id == PoolId::DEFAULT {
            return Err(Error::DefaultPoolCannotRecord);
        }
        self.review(books);
        let mut recording = Recording::new(books.driver(), books.pool_for_begin(id), filter);
        self.abandon_if(books, |old| old.is_displaced_by(&recording));
        if self.recording_pools().any(|pool| pool == id) {
            return Err(Error::AlreadyRecording(id));
        }
        let shares_use = (self.paused.remove(&id)).is_some_and(|stream| recording.resume(stream));
        books.with_tenure(&recording.route.pool, |tenure| {
            if !(shares_use && tenure.is_begun()) {
                tenure.add_begin();
            }
        });
        if let Some(graph) = recording.graph() {
            books.announce(&recording.route.pool, graph);
        }
        self.abandoned.remove(&id);
        self.recordings.push(recording);
        Ok(())
    }

    /// False if the pool was not recording.
    pub fn end(&mut self, books: &impl Keeper, id: PoolId) -> bool {
        let at = self.recording_pools().position(|pool| pool == id);
        if let Some(at) = at {
            let mut recording = self.recordings.remove(at);
            if recording.current_capture(books.driver()).is_some() {
                review(books, &mut recording);
            }
            if let Some(stream) = recording.unfinished_capture(books.driver()) {
                self.paused.insert(id, Some(stream));
            }
            if let Some(graph) = recording.unwatched_graph() {
                books.leave_unwatched(&recording.route.pool, graph);
            }
        } else if self.abandoned.remove(&id) {
            books.with_tenure(&books.pool_for_begin(id), Tenure::add_begin);
            self.paused.insert(id, None);
        } else {
            return false;
        }
        true
    }

    /// Drops the recordings that are over.
    pub fn review(&mut self, books: &impl Keeper) {
        self.abandon_if(books, |recording| review(books, recording) == News::Over);
    }

    /// A graph that holds nothing is left as it was captured.
    pub fn watch_graphs_that_hold(&mut self, books: &impl Keeper) {
        for recording in &mut self.recordings {
            let graph = recording.unwatched_graph();
            if graph.is_some_and(|graph| books.holds_any(graph)) {
                review(books, recording);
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

    fn abandon_if(&mut self, books: &impl Keeper, over: impl FnMut(&mut Recording) -> bool) {
        for recording in self.recordings.extract_if(.., over) {
            let pool = recording.route.pool.id;
            books.abandon(pool, recording.unwatched_graph());
            self.abandoned.insert(pool);
        }
    }
}

/// Asks how the capture is going, and starts to watch its graph at the first chance.
fn review(books: &impl Keeper, recording: &mut Recording) -> News {
    let news = recording.review(books.driver());
    if let News::Started(graph, stream) = news {
        books.watch(graph, stream);
    }
    news
}
