//! The ledger's side of pools: lending to them, and taking back.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{BlockId, Ledger, Origin, Taken};
use crate::PoolId;
use crate::arena::capacity_for;
use crate::holds::Graph;
use crate::host::windows::WindowId;
use crate::pools::Entry;
use crate::pools::accounts::Account;

impl Ledger {
    pub fn account(&mut self, pool: &Arc<Entry>) -> &mut Account<WindowId, BlockId> {
        self.blocks.accounts.open(pool)
    }

    /// Takes an owned block out of the pool's idle ranges.
    pub fn take_idle(&mut self, pool: PoolId, size: usize) -> Option<Taken> {
        let span = self.blocks.accounts.take_idle(pool, capacity_for(size))?;
        Some(self.add_owned(span, size))
    }

    /// Moves an owned block from the default pool to `pool`.
    pub fn lend(&mut self, id: BlockId, pool: PoolId, driver_allocations: u64) {
        let len = self.span(id).len;
        self.blocks.accounts.borrow(pool, len, driver_allocations);
    }

    /// Finishes the books of a block that was taken from a pool or lent to it.
    pub fn set_origin(&mut self, id: BlockId, origin: Origin) {
        if let Some(account) = self.blocks.accounts.get(origin.pool) {
            account.requested += origin.size;
            account.owned.insert(id);
        }
        self.recorded(id).origin = Some(Box::new(origin));
    }

    /// Lets `graph` hold blocks, starting with those of its pool. Their owners can use them in the
    /// capture, in kernels that tell nobody.
    pub fn announce(&mut self, pool: &Arc<Entry>, graph: Graph) {
        self.graphs.open(graph);
        let account = self.account(pool);
        account.tenure.graphs += 1;
        for id in account.owned.iter().copied().collect::<Vec<_>>() {
            self.hold_for_graph(id, graph);
        }
    }

    /// Lets a graph that could not be watched last as long as its pool is in use.
    pub fn leave_unwatched(&mut self, pool: &Arc<Entry>, graph: Graph) {
        if self.graphs.holds_any(graph) {
            self.account(pool).tenure.unwatched.push(graph);
            self.settle(pool.id);
        } else {
            self.graphs.end(graph);
        }
    }

    /// Ends a `begin`'s use of the pool. False if there is none.
    pub fn release_begin(&mut self, pool: PoolId) -> bool {
        let account = self.blocks.accounts.get(pool);
        let released = account.is_some_and(|account| account.tenure.release_begin());
        self.settle(pool);
        released
    }

    pub fn release_all_begins(&mut self) {
        let accounts = self.blocks.accounts.iter();
        for pool in Vec::from_iter(accounts.map(|account| account.tenure.pool.id)) {
            while self.release_begin(pool) {}
        }
    }

    /// To be called when a pool loses a use, a graph or a promise.
    pub fn settle(&mut self, pool: PoolId) {
        if let Some(account) = self.blocks.accounts.get(pool) {
            for graph in account.tenure.take_lapsed() {
                self.graphs.end(graph);
            }
        }
        self.blocks.settle(pool, &mut self.windows);
        self.progress += 1;
    }

    /// Takes back the idle ranges of a pool that is not private. Returns their bytes, and the outer
    /// windows that they are in.
    pub fn trim_pool(&mut self, pool: PoolId) -> (usize, FxHashSet<WindowId>) {
        let accounts = &mut self.blocks.accounts;
        if accounts.get(pool).is_none_or(|a| a.is_private()) {
            return Default::default();
        }
        let ranges = accounts.drain_idle(pool);
        ranges.iter().for_each(|&range| self.windows.give(range));
        let windows = ranges.iter().map(|&range| self.windows.outer_of(range));
        (ranges.iter().map(|r| r.len).sum(), windows.collect())
    }

    pub fn trim_named_pools(&mut self) {
        for pool in self.blocks.accounts.named() {
            self.trim_pool(pool);
        }
    }
}
