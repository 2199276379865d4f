//! The ledger's stream, graph and collective holds.

use smallvec::smallvec;

use super::{Block, Layout, Ledger};
use crate::PoolId;
use crate::device::Queue;
use crate::driver::{Capture, DriverResult, Stream, streams_at_free};
use crate::history::Action;
use crate::holds::{Graph, ToMark};

/// What a graph can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Held {
    /// The block at this address is not reused.
    Block(usize),
    /// The pool's pages stay where they are. Its blocks are reused in stream order.
    Pool(PoolId),
}

impl Ledger {
    /// Notes that another stream uses an owned block. False if there is no such block.
    pub fn record(&mut self, address: usize, queue: Queue) -> DriverResult<bool> {
        let Some(lane) = self.owned(address).map(|block| block.lane) else {
            return Ok(false);
        };
        // Another device's stream needs peer access to use a block that it has not recorded.
        if queue
            .stream
            .device()
            .is_none_or(|device| device == self.device)
        {
            self.note_stream(queue)?;
        }
        let (lane, stream) = (&self.lanes[lane], self.resolve(queue.stream)?);
        let is_its_own = stream == lane.stream && queue.identity() == lane.key.stream;
        if let Capture::Active(capture) = self.driver.capture(stream)? {
            self.hold_used_in_capture(address, stream, capture);
        }
        let streams = &mut self.block(address).streams;
        if !is_its_own && !streams.contains(&stream) {
            streams.push(stream);
        }
        Ok(true)
    }

    /// Holds an owned block of the default pool for a capture that may have used it. Other pools
    /// are there to share their blocks between graphs.
    pub fn hold_used_in_capture(&mut self, address: usize, stream: Stream, capture: u64) {
        if self.pool_of(address) == Some(PoolId::DEFAULT) {
            self.hold_for_capture(address, stream, capture);
        }
    }

    /// Holds a block for the graph that `stream` is capturing.
    pub fn hold_for_capture(&mut self, address: usize, stream: Stream, capture: u64) {
        let graph = self.graphs.open_capture(&*self.driver, stream, capture);
        if self.graphs.add(graph, Held::Block(address)) {
            let block = self.block(address);
            block.graph_holds += 1;
            self.kept_for_graphs += usize::from(!block.owned && block.graph_holds == 1);
            self.graph_may_end = true;
        }
    }

    pub fn hold_pool(&mut self, pool: PoolId, graph: Graph) {
        if self.graphs.add(graph, Held::Pool(pool)) {
            self.share(pool).tenure.graphs += 1;
        }
    }

    /// Lets a graph that is about to be captured hold its pool. Its kernels may also use any live
    /// block of the default pool, so those pages do not move while it lasts.
    pub fn announce(&mut self, pool: PoolId, graph: Graph) {
        self.graphs.open(graph);
        self.hold_pool(pool, graph);
        let Graph::Announced(_, serial) = graph else {
            return;
        };
        self.announced.insert(serial);
        for &id in &self.shares[&PoolId::DEFAULT].lanes {
            let lane = &mut self.lanes[id];
            let mut idle: Vec<_> = lane.idle_pages().map(|page| page.extent.start).collect();
            idle.sort_unstable();
            for (start, page) in &mut lane.pages {
                if idle.binary_search(start).is_err() {
                    let first = page.captures.as_ref().map_or(serial, |c| *c.start());
                    page.captures = Some(first.min(serial)..=serial);
                }
            }
        }
    }

    /// Starts the holds of a block that has just lost its owner.
    #[cold]
    pub(super) fn keep_for_holders(&mut self, address: usize) -> Vec<ToMark<usize>> {
        self.note_block(Action::Free, &self.blocks[&address]);
        let recorded = std::mem::take(&mut self.block(address).streams).into_iter();
        let streams: Vec<_> = recorded
            .flat_map(|stream| streams_at_free(&*self.driver, stream))
            .collect();
        let block = self.block(address);
        block.stream_holds += streams.len() as u32;
        self.kept_for_graphs += usize::from(block.graph_holds > 0);
        let start = |stream| self.holds.start_marking(smallvec![address], stream);
        streams.into_iter().map(start).collect()
    }

    /// Adds a collective's hold on an owned block. False if there is none, or if it is a segment
    /// that the caller splits.
    pub fn hold_for_collective(&mut self, address: usize) -> bool {
        let layout = self.pool_of(address).map(|pool| self.shares[&pool].layout);
        let is_a_block = layout.is_some_and(|layout| layout != Layout::FreshSegments);
        if is_a_block {
            self.block(address).collective_holds += 1;
        }
        is_a_block
    }

    /// Ends a collective's hold. A block serves only its own stream, so a wait there is enough.
    /// After a captured wait, the graph holds a block of the default pool.
    pub fn end_collective(
        &mut self,
        address: usize,
        mut after: Option<Stream>,
    ) -> DriverResult<Vec<ToMark<usize>>> {
        let lane = &self.lanes[self.blocks[&address].lane];
        let own = lane.stream;
        if let Some(stream) = after.filter(|_| lane.key.pool == PoolId::DEFAULT)
            && let Capture::Active(capture) = self.driver.capture(stream)?
        {
            self.hold_for_capture(address, stream, capture);
            after = None;
        }
        let other = after.filter(|&stream| stream != own || stream.handle() == Stream::PER_THREAD);
        let block = self.block(address);
        block.collective_holds -= 1;
        block.stream_holds += u32::from(other.is_some());
        self.recycle_if_unheld(address);
        let mark = |stream| self.holds.start_marking(smallvec![address], stream);
        Ok(Vec::from_iter(other.map(mark)))
    }

    /// Ends the stream holds whose work is done. One whose event cannot be queried stays.
    pub fn poll_streams(&mut self) -> DriverResult<()> {
        let mut ended = Vec::new();
        let polled = self.holds.poll(&*self.driver, |block| ended.push(block));
        for address in ended {
            self.block(address).stream_holds -= 1;
            self.recycle_if_unheld(address);
        }
        polled
    }

    pub fn poll_graphs(&mut self) {
        while let Some((graph, all_held)) = self.graphs.next_ended() {
            if let Graph::Announced(_, serial) = graph {
                self.announced.remove(&serial);
            }
            for held in all_held {
                match held {
                    Held::Block(address) => {
                        let block = self.block(address);
                        block.graph_holds -= 1;
                        self.kept_for_graphs -= usize::from(!block.owned && block.graph_holds == 0);
                        self.recycle_if_unheld(address);
                    }
                    Held::Pool(pool) => {
                        self.share(pool).tenure.graphs -= 1;
                        self.settle(pool);
                    }
                }
            }
        }
    }

    /// Whether nothing but a graph keeps some memory from being released.
    pub fn waits_for_a_graph(&mut self) -> bool {
        self.prune_unreserved();
        let mut tenures = self.unreserved.iter().map(|pool| &self.shares[pool].tenure);
        self.kept_for_graphs > 0 || tenures.any(|t| t.graphs > 0 && !t.is_in_use())
    }

    fn recycle_if_unheld(&mut self, address: usize) {
        let block = self.block(address);
        if !block.owned && !block.is_held() {
            let block = self.blocks.remove(&address).expect("it was just read");
            self.recycle(&block);
        }
    }

    pub(super) fn block(&mut self, address: usize) -> &mut Block {
        self.blocks.get_mut(&address).expect("a held block")
    }
}
