//! What a device's graphs may use, beyond the blocks and pools that they hold.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use crate::driver::{SeenNodes, Stream};
use crate::holds::{Fence, Graph};

/// The serial numbers of the first and last capture that began while some addresses had a block.
#[derive(Default)]
pub(super) struct CapturesSeen(Option<RangeInclusive<u64>>);

impl CapturesSeen {
    pub fn add(&mut self, serial: u64) {
        let first = self.0.as_ref().map_or(serial, |seen| *seen.start());
        self.0 = Some(first.min(serial)..=serial);
    }
}

#[derive(Default)]
pub(super) struct LiveGraphs {
    /// The serial numbers of the announced graphs that have not ended.
    announced: BTreeSet<u64>,
    /// The fence that was recorded just before the last capture that needed one.
    pub fence: Option<Fence>,
    /// Whether the default pool has kept its idle pages for a capture, in place of the last trim.
    pub may_take_idle_pages: bool,
    /// The blocks that a graph holds though none of its nodes refers to them.
    pub needless_holds: Vec<(Graph, usize)>,
}

impl LiveGraphs {
    pub fn begin(&mut self, serial: u64) {
        self.announced.insert(serial);
    }

    pub fn end(&mut self, graph: Graph) {
        if let Graph::Announced(serial) = graph {
            self.announced.remove(&serial);
        }
        self.needless_holds.retain(|&(other, _)| other != graph);
    }

    pub fn are_any(&self) -> bool {
        !self.announced.is_empty()
    }

    /// Whether one of those captures made a graph that has not ended.
    pub fn may_use(&self, captures: &CapturesSeen) -> bool {
        (captures.0.clone()).is_some_and(|seen| self.announced.range(seen).next().is_some())
    }
}

/// What is known of the order of one capture's nodes.
#[derive(Default)]
pub(super) struct CaptureOrder {
    pub capture: u64,
    /// For a freed block and a stream that holds it, that stream's last nodes since the free.
    pub last_nodes: FxHashMap<(usize, Stream), Vec<usize>>,
    /// The nodes that come before a stream's next.
    pub ancestors: FxHashMap<Stream, SeenNodes>,
}
