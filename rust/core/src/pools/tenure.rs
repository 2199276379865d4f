//! What keeps a pool going: its uses, and the graphs that were captured in it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Entry;
use crate::holds::Graph;

pub(crate) struct Tenure {
    pub pool: Arc<Entry>,
    /// The graphs that hold the pool and have not ended.
    pub graphs: usize,
    /// Those that could not be watched. They are taken to end with the pool's last use.
    pub unwatched: Vec<Graph>,
    /// How many of the pool's uses are a `begin`'s.
    begun: usize,
}

impl Tenure {
    pub fn new(pool: &Arc<Entry>) -> Self {
        Self {
            pool: pool.clone(),
            graphs: 0,
            unwatched: Vec::new(),
            begun: 0,
        }
    }

    pub fn add_begin(&mut self) {
        self.begun += 1;
        self.pool.uses.fetch_add(1, SeqCst);
    }

    /// False if there was no `begin` to release.
    pub fn release_begin(&mut self) -> bool {
        let any = self.is_begun();
        self.begun -= usize::from(any);
        self.pool.uses.fetch_sub(usize::from(any), SeqCst);
        any
    }

    pub fn is_begun(&self) -> bool {
        self.begun > 0
    }

    pub fn is_in_use(&self) -> bool {
        self.pool.uses() > 0
    }

    /// Whether it has no use and no graph.
    pub fn is_over(&self) -> bool {
        self.graphs == 0 && !self.is_in_use()
    }

    /// The unwatched graphs that are now taken to have ended.
    pub fn take_lapsed(&mut self) -> Vec<Graph> {
        if self.is_in_use() {
            return Vec::new();
        }
        std::mem::take(&mut self.unwatched)
    }
}
