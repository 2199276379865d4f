//! Reading the books.

use rustc_hash::FxHashMap;

use super::Ledger;
use crate::holds::Tally;
use crate::host::tag::State;
use crate::pools::Figures;
use crate::{BlockReport, Detail, Hold, PoolId, Stats};

impl Ledger {
    /// The figures of all pools together, after `change` has reset some.
    pub fn stats(&mut self, change: impl FnOnce(&mut Stats)) -> Stats {
        let (stats, blocks) = (&mut self.stats, &mut self.blocks);
        stats.requested_bytes = self.usage.requested.max(0) as usize;
        stats.set_held(&blocks.tally, blocks.accounts.private_idle());
        let in_flight = self
            .in_collectives
            .iter()
            .map(|&id| blocks.records[id].span.len);
        stats.in_flight_bytes = in_flight.sum();
        stats
            .active_bytes
            .apply(std::mem::take(&mut self.usage.bytes));
        stats
            .active_blocks
            .apply(std::mem::take(&mut self.usage.blocks));
        blocks.accounts.note_active_peak(stats.active_bytes.peak);
        change(stats);
        *stats
    }

    /// The figures of each pool.
    pub fn figures(&mut self, detail: Detail) -> FxHashMap<PoolId, Figures> {
        let whole = self.stats(|_| {});
        let mut all = FxHashMap::<_, Figures>::default();
        all.entry(PoolId::DEFAULT).or_default().stats = self.blocks.accounts.remainder(&whole);
        for account in self.blocks.accounts.iter() {
            all.entry(account.tenure.pool.id).or_default().stats = account.stats();
        }
        for record in self
            .in_collectives
            .iter()
            .map(|&id| &self.blocks.records[id])
        {
            all.entry(record.pool()).or_default().stats.in_flight_bytes += record.span.len;
        }
        if detail == Detail::Blocks {
            for (pool, block) in self.held_blocks().chain(self.private_ranges()) {
                all.entry(pool).or_default().blocks.push(block);
            }
        }
        all
    }

    fn held_blocks(&self) -> impl Iterator<Item = (PoolId, BlockReport)> {
        let records = self.blocks.records.values();
        let uncached = records.filter(|record| record.freed || record.tag.get() != State::Unowned);
        uncached.map(|record| {
            let block = BlockReport {
                address: record.span.start,
                len: record.span.len,
                holds: record.holds().collect(),
                site: record.site(),
            };
            (record.pool(), block)
        })
    }

    fn private_ranges(&self) -> impl Iterator<Item = (PoolId, BlockReport)> {
        let accounts = self.blocks.accounts.iter();
        accounts.filter(|a| a.is_private()).flat_map(|account| {
            account.idle_ranges().map(|range| {
                let block = BlockReport {
                    address: range.start,
                    len: range.len,
                    holds: vec![Hold::Graph],
                    site: None,
                };
                (account.tenure.pool.id, block)
            })
        })
    }

    /// Panics unless the books agree with each other.
    pub fn check(&self) {
        let blocks = &self.blocks;
        let tally = |pool: Option<PoolId>| {
            let mut tally = Tally::default();
            for record in blocks.records.values() {
                if pool.is_none_or(|pool| pool == record.pool()) {
                    tally.shift(record.span.len, None, record.keeper());
                }
            }
            tally
        };
        assert_eq!(blocks.tally, tally(None));
        for account in blocks.accounts.iter() {
            assert_eq!(account.tally, tally(Some(account.tenure.pool.id)));
        }
        blocks.accounts.check();
        for (id, record) in &blocks.records {
            assert!(record.keeper().is_some());
            let last_byte = record.span.end() - 1;
            assert_eq!(blocks.at(last_byte), Some(id));
        }
        let idle = blocks.accounts.iter().flat_map(|a| a.idle_ranges());
        let in_windows = blocks.records.values().filter(|r| !r.is_in_place());
        let spans: Vec<_> = idle.chain(in_windows.map(|r| r.span)).collect();
        (self.windows).check(spans.into_iter(), self.reserved() - self.in_place());
    }
}
