//! The memory of the pools other than the default one.
//!
//! A pool pins nothing of its own. It borrows each block from the default pool, and keeps the range
//! once nothing holds the block. So a pool costs exactly the bytes that it has used.

use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::ended::note_ended;
use super::tenure::Tenure;
use super::{Entry, PoolId, Role, registry};
use crate::arena::{Arena, Search, Span};
use crate::holds::Tally;
use crate::{Gauge, Hold, Stats};

/// One pool's memory, in segments named by `S`, and its blocks, named by `K`.
pub(crate) struct Account<S, K> {
    pub tenure: Tenure,
    pub tally: Tally,
    pub requested: usize,
    /// Bytes that requests in flight are about to borrow.
    pub promised: usize,
    pub owned: FxHashSet<K>,
    /// Made on first need, since most graphs' pools stay empty.
    idle: Option<Box<Arena<S>>>,
    borrowed: Gauge,
    active: Gauge,
    driver_allocations: u64,
}

impl<S: Copy + Eq, K> Account<S, K> {
    /// Whether its idle ranges are off limits to other pools, however short memory is.
    pub fn is_private(&self) -> bool {
        self.tenure.pool.role == Role::Graph
    }

    /// Whether most of it is idle, in ranges that are too small for `capacity` and that it may not
    /// give back. Exact ranges for sizes that keep rising would add up without bound.
    pub fn is_splintered(&self, capacity: usize) -> bool {
        self.private_idle() / 2 >= self.tally.total().saturating_add(capacity)
            && self.idle.as_ref().is_some_and(|idle| !idle.fits(capacity))
    }

    pub fn idle_ranges(&self) -> impl Iterator<Item = Span<S>> {
        self.idle.iter().flat_map(|arena| arena.ranges())
    }

    pub fn stats(&self) -> Stats {
        let mut stats = Stats {
            requested_bytes: self.requested,
            active_bytes: self.active,
            driver_allocations: self.driver_allocations,
            reserved_bytes: self.borrowed,
            ..Stats::default()
        };
        stats.set_held(&self.tally, self.private_idle());
        stats
    }

    fn private_idle(&self) -> usize {
        usize::from(self.is_private()) * (self.borrowed.current as usize - self.tally.total())
    }
}

pub(crate) struct Accounts<S, K> {
    all: FxHashMap<PoolId, Account<S, K>>,
    /// Those that are not private. torch trims before each capture, of which there may be
    /// thousands.
    named: FxHashSet<PoolId>,
    private_idle: usize,
    /// Of all accounts that there have been.
    driver_allocations: u64,
    default_peak: i64,
    /// The allocator's, which no reset lowers.
    active_peak: i64,
}

impl<S, K> Default for Accounts<S, K> {
    fn default() -> Self {
        Self {
            all: FxHashMap::default(),
            named: FxHashSet::default(),
            private_idle: 0,
            driver_allocations: 0,
            default_peak: 0,
            active_peak: 0,
        }
    }
}

impl<S: Copy + Eq, K: Eq + Hash> Accounts<S, K> {
    /// The pool's account, made if need be. It lasts until a [`settle`](Self::settle) finds no
    /// reason for it.
    pub fn open(&mut self, pool: &Arc<Entry>) -> &mut Account<S, K> {
        self.all.entry(pool.id).or_insert_with(|| {
            registry::add_pool(pool);
            self.named
                .extend((pool.role != Role::Graph).then_some(pool.id));
            Account {
                tenure: Tenure::new(pool),
                tally: Tally::default(),
                requested: 0,
                promised: 0,
                owned: FxHashSet::default(),
                idle: None,
                borrowed: Gauge::default(),
                active: Gauge::default(),
                driver_allocations: 0,
            }
        })
    }

    pub fn get(&mut self, id: PoolId) -> Option<&mut Account<S, K>> {
        self.all.get_mut(&id)
    }

    /// The account of a pool that has a block, a promise or a graph.
    pub fn of(&mut self, id: PoolId) -> &mut Account<S, K> {
        self.get(id).expect("an account outlasts what it counts")
    }

    pub fn iter(&self) -> impl Iterator<Item = &Account<S, K>> {
        self.all.values()
    }

    /// The pools that are not private.
    pub fn named(&self) -> Vec<PoolId> {
        self.named.iter().copied().collect()
    }

    /// Idle bytes that only graphs' pools may use.
    pub fn private_idle(&self) -> usize {
        self.private_idle
    }

    /// Counts an owned block of the default pool as the pool's.
    pub fn borrow(&mut self, id: PoolId, len: usize, driver_allocations: u64) {
        self.driver_allocations += driver_allocations;
        let account = self.of(id);
        account.driver_allocations += driver_allocations;
        account.borrowed.add(len);
        account.active.add(len);
        account.tally.shift(len, None, Some(Hold::Owner));
    }

    /// Takes a span for an owned block from the pool's idle ranges.
    pub fn take_idle(&mut self, id: PoolId, capacity: usize) -> Option<Span<S>> {
        let span = self
            .of(id)
            .idle
            .as_mut()?
            .take(capacity, Search::Thorough)?;
        self.shift(id, span, None, Some(Hold::Owner));
        Some(span)
    }

    /// Hears that one of the pool's blocks counts under another hold. Under none, it becomes idle.
    pub fn shift(&mut self, id: PoolId, span: Span<S>, from: Option<Hold>, to: Option<Hold>) {
        self.change(id, |account| {
            account.tally.shift(span.len, from, to);
            account.active.set(account.tally.total());
            if to.is_none() {
                account.idle.get_or_insert_default().give(span);
            }
        });
    }

    /// Takes all idle ranges from the pool, for the default pool to have.
    #[must_use]
    pub fn drain_idle(&mut self, id: PoolId) -> Vec<Span<S>> {
        self.change(id, |account| {
            let ranges: Vec<_> = account.idle_ranges().collect();
            account.idle = None;
            for range in &ranges {
                account.borrowed.remove(range.len);
            }
            ranges
        })
    }

    /// Applies the rule to a pool: with no use and no graph, it keeps no idle range, and it goes
    /// with its last block. Returns ranges for the default pool to have.
    #[must_use]
    pub fn settle(&mut self, id: PoolId) -> Vec<Span<S>> {
        if !self.all.get(&id).is_some_and(|a| a.tenure.is_over()) {
            return Vec::new();
        }
        let ranges = self.drain_idle(id);
        if self.all[&id].tally.total() + self.all[&id].promised == 0 {
            let account = self.all.remove(&id).expect("it was just read");
            self.named.remove(&id);
            note_ended(&account.tenure.pool, &account.stats());
        }
        ranges
    }

    /// The default pool's figures, which are the allocator's less the other pools'.
    pub fn remainder(&mut self, whole: &Stats) -> Stats {
        let mut rest = Stats {
            requested_bytes: whole.requested_bytes,
            stream_held_bytes: whole.stream_held_bytes,
            graph_held_bytes: whole.graph_held_bytes,
            collective_held_bytes: whole.collective_held_bytes,
            peer_held_bytes: whole.peer_held_bytes,
            driver_allocations: whole
                .driver_allocations
                .saturating_sub(self.driver_allocations),
            ..Stats::default()
        };
        let mut reserved = whole.reserved_bytes.current;
        for part in self.iter().map(Account::stats) {
            // Another thread's cache may have reported a free and not yet the allocation.
            rest.requested_bytes = rest.requested_bytes.saturating_sub(part.requested_bytes);
            rest.stream_held_bytes -= part.stream_held_bytes;
            rest.graph_held_bytes -= part.graph_held_bytes;
            rest.collective_held_bytes -= part.collective_held_bytes;
            rest.peer_held_bytes -= part.peer_held_bytes;
            reserved -= part.reserved_bytes.current;
        }
        self.default_peak = self.default_peak.max(reserved);
        (rest.reserved_bytes.current, rest.reserved_bytes.peak) = (reserved, self.default_peak);
        // Caches count blocks of all pools together, so with other pools this is an upper bound.
        rest.active_bytes.peak = self.active_peak.min(self.default_peak);
        rest
    }

    pub fn note_active_peak(&mut self, peak: i64) {
        self.active_peak = self.active_peak.max(peak);
    }

    /// Hears that the allocator has grown to `reserved` bytes.
    pub fn note_growth(&mut self, reserved: i64) {
        let lent = |account: &Account<S, K>| account.borrowed.current + account.promised as i64;
        let left = reserved - self.iter().map(lent).sum::<i64>();
        self.default_peak = self.default_peak.max(left);
    }

    fn change<T>(&mut self, id: PoolId, f: impl FnOnce(&mut Account<S, K>) -> T) -> T {
        let account = self.of(id);
        let before = account.private_idle();
        let result = f(account);
        self.private_idle = self.of(id).private_idle() + self.private_idle - before;
        result
    }

    pub fn check(&self) {
        for account in self.iter() {
            let idle: usize = account.idle_ranges().map(|range| range.len).sum();
            assert_eq!(
                account.borrowed.current as usize,
                idle + account.tally.total()
            );
            assert!(!account.tenure.is_over() || idle == 0);
        }
        assert_eq!(
            self.private_idle,
            self.iter().map(Account::private_idle).sum()
        );
    }
}
