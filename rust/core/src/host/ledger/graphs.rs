//! The ledger's graph holds.

use super::{BlockId, Ledger};
use crate::Hazard;
use crate::driver::{Driver, Stream};
use crate::holds::Graph;

impl Ledger {
    /// Holds a block for the graph that `stream` is capturing.
    pub fn hold_for_capture(
        &mut self,
        driver: &dyn Driver,
        id: BlockId,
        stream: Stream,
        capture: u64,
    ) {
        let graph = self.graphs.open_capture(driver, stream, capture);
        self.hold_for_graph(id, graph);
    }

    /// Holds a block, unless the graph has ended.
    pub fn hold_for_graph(&mut self, id: BlockId, graph: Graph) {
        if self.graphs.add(graph, id) {
            self.recorded(id).graph_holds += 1;
        }
    }

    /// Ends the hold of a graph that cannot touch the block after all.
    pub fn clear_of_graph(&mut self, id: BlockId, graph: Graph) {
        if self.graphs.remove(graph, id) {
            self.update(id, |record| record.graph_holds -= 1);
        }
    }

    pub fn graph_holds(&self, id: BlockId) -> u32 {
        self.blocks.records[id].graph_holds
    }

    #[cold]
    pub(super) fn end_graph(&mut self, graph: Graph, blocks: impl IntoIterator<Item = BlockId>) {
        for id in blocks {
            self.update(id, |record| record.graph_holds -= 1);
        }
        match graph {
            Graph::Capture(capture) => self.hazards.forget(capture),
            Graph::Announced(pool, _) => {
                self.blocks.accounts.of(pool).tenure.graphs -= 1;
                self.settle(pool);
            }
        }
    }

    /// Notes the contents of the owned bytes that the capture's new copies read.
    pub fn watch_reads(&mut self, driver: &dyn Driver, stream: Stream, capture: u64) {
        for read in self.hazards.new_reads(driver, stream, capture) {
            let Some(id) = self.owned_at(read.start) else {
                continue;
            };
            self.hold_for_capture(driver, id, stream, capture);
            let record = &self.blocks.records[id];
            let size = record.origin.as_ref().map_or(record.span.len, |o| o.size);
            let suspect = Hazard {
                buffer: record.span.start..record.span.start + size,
                read: read.start..read.end.min(record.span.end()),
                site: record.site(),
            };
            self.hazards.watch(capture, suspect);
        }
    }
}
