//! Reading a heap's block table, and checking it.

use super::block_table::BlockTable;
use super::owner_state::OwnerState;
use crate::holds::BytesByHold;
use crate::report::{Detail, PoolUsage, UsageByPool};
use crate::stats::Stats;
use crate::types::{Hold, PoolId};

/// The stats of all pools together, after `reset` has reset some. It visits no block.
pub(super) fn stats(table: &mut BlockTable, reset: impl FnOnce(&mut Stats)) -> Stats {
    let (counted, usage) = (&mut table.stats, &mut table.usage);
    counted.active_bytes.apply(std::mem::take(&mut usage.bytes));
    (counted.active_blocks).apply(std::mem::take(&mut usage.blocks));
    // No reset lowers a pool's peak.
    let peak = &mut table.default_stats.active_bytes.peak;
    *peak = (*peak).max(counted.active_bytes.peak);
    reset(counted);

    let mut stats = *counted;
    stats.requested_bytes = usage.requested.max(0) as usize;
    stats.add_held(Hold::Graph, table.private_idle);
    for hold in [Hold::Graph, Hold::Collective, Hold::Peer, Hold::Stream] {
        stats.add_held(hold, table.bytes.of(hold));
    }
    stats
}

pub(super) fn usage(table: &mut BlockTable, detail: Detail) -> UsageByPool {
    let (whole, mut all) = (stats(table, |_| {}), table.pools.usage());
    let default = &mut table.default_stats;
    let others: i64 = table.pools.iter().map(|pool| pool.reserved.current).sum();
    (default.reserved_bytes).set((whole.reserved_bytes.current - others) as usize);
    let mut default = PoolUsage::new(*default);
    // Caches count blocks of all pools together, so with other pools this is an upper bound.
    let peak = &mut default.stats.active_bytes.peak;
    *peak = (*peak).min(default.stats.reserved_bytes.peak);

    for record in table.records.values() {
        let is_cached = record.holds.is_owned() && record.state.get() == OwnerState::Unowned;
        let usage = all.get_mut(&record.pool()).unwrap_or(&mut default);
        let size = record.origin.as_ref().map_or(0, |origin| origin.size);
        if !is_cached
            && let Some(block) = usage.count(detail, record.span, size, record.holds.kinds())
        {
            block.site = record.site();
        }
    }
    for pool in table.pools.iter().filter(|pool| pool.is_private()) {
        let usage = all.entry(pool.info.id).or_default();
        for range in pool.memory.idle_ranges() {
            usage.count(detail, range, 0, std::iter::once(Hold::Graph));
        }
    }
    // Another thread's cache may have reported a free and not yet the allocation.
    let others = all.values().map(|usage| usage.stats.requested_bytes).sum();
    default.stats.requested_bytes = whole.requested_bytes.saturating_sub(others);
    all.insert(PoolId::DEFAULT, default);
    all
}

/// Panics unless every pinned byte is in one block or one free range, and the counters agree.
pub(super) fn check(table: &BlockTable) {
    let bytes_of = |pool: Option<PoolId>| {
        let mut bytes = BytesByHold::default();
        for record in table.records.values() {
            if pool.is_none_or(|pool| pool == record.pool()) {
                bytes.shift(record.span.len, None, record.holds.primary());
            }
        }
        bytes
    };
    assert_eq!(table.bytes, bytes_of(None));
    let mut private_idle = 0;
    for pool in table.pools.iter() {
        let idle: usize = pool.memory.idle_ranges().map(|range| range.len).sum();
        assert_eq!(pool.memory.bytes, bytes_of(Some(pool.info.id)));
        let reserved = pool.reserved.current as usize;
        assert_eq!(reserved, idle + pool.memory.bytes.total());
        assert!(!pool.is_over() || idle == 0);
        private_idle += usize::from(pool.is_private()) * idle;
    }
    assert_eq!(table.private_idle, private_idle);
    for (id, record) in &table.records {
        assert!(!record.holds.is_empty());
        assert_eq!(table.block_at(record.span.end() - 1), Some(id));
    }
    let idle = table.pools.iter().flat_map(|it| it.memory.idle_ranges());
    let in_segments = table.records.values().filter(|r| !r.is_in_place());
    let spans: Vec<_> = idle.chain(in_segments.map(|r| r.span)).collect();
    (table.segments).check(spans.into_iter(), table.reserved() - table.registered.bytes);
}
