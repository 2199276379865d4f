//! Reading a heap's block table, and checking it.

use super::block_table::BlockTable;
use super::owner_state::OwnerState;
use crate::holds::{BytesByHold, Holds};
use crate::report::{Detail, PoolUsage, UsageByPool};
use crate::{Hold, PoolId, Stats};

/// The stats of all pools together, after `reset` has reset some. It visits no block.
pub(super) fn stats(table: &mut BlockTable, reset: impl FnOnce(&mut Stats)) -> Stats {
    let (counted, usage) = (&mut table.stats, &mut table.usage);
    counted.active_bytes.apply(std::mem::take(&mut usage.bytes));
    (counted.active_blocks).apply(std::mem::take(&mut usage.blocks));
    // No reset lowers a pool's peak.
    let peak = &mut table.default_stats.active_bytes.peak;
    *peak = (*peak).max(counted.active_bytes.peak);
    reset(counted);

    let requested = usage.requested.max(0) as usize;
    with_holds(*counted, requested, table.bytes, table.private_idle)
}

fn with_holds(mut stats: Stats, requested: usize, bytes: BytesByHold, private: usize) -> Stats {
    (stats.requested_bytes, stats.in_flight_bytes) = (requested, bytes.in_flight);
    stats.add_held(Hold::Graph, private);
    for hold in [Hold::Graph, Hold::Collective, Hold::Peer, Hold::Stream] {
        stats.add_held(hold, bytes.of(hold));
    }
    stats
}

/// It visits no block, unless `detail` has them listed.
pub(super) fn usage(table: &mut BlockTable, detail: Detail) -> UsageByPool {
    let (whole, mut all) = (stats(table, |_| {}), table.pools.usage());
    // The default pool has what the others do not.
    let mut default = with_holds(
        table.default_stats,
        whole.requested_bytes,
        table.bytes,
        table.private_idle,
    );
    default.reserved_bytes.current = whole.reserved_bytes.current;
    for pool in table.pools.iter() {
        let (its, memory) = (
            &mut all.entry(pool.info.id).or_default().stats,
            &pool.memory,
        );
        let idle = (pool.reserved.current - pool.active.current) as usize;
        *its = with_holds(
            *its,
            memory.requested,
            memory.bytes,
            usize::from(pool.is_private()) * idle,
        );
        default.take_away(its);
    }
    let reserved = &mut default.reserved_bytes;
    reserved.peak = reserved.peak.max(reserved.current);
    table.default_stats.reserved_bytes.peak = reserved.peak;
    // Caches count blocks of all pools together, so with other pools this is an upper bound.
    default.active_bytes.peak = default.active_bytes.peak.min(reserved.peak);
    all.insert(PoolId::DEFAULT, PoolUsage::new(default));
    if detail == Detail::Blocks {
        list_blocks(table, &mut all);
    }
    all
}

fn list_blocks(table: &BlockTable, all: &mut UsageByPool) {
    for record in table.records.values() {
        let is_cached = record.holds.is_owned() && record.state.get() == OwnerState::Unowned;
        if !is_cached {
            let usage = all.entry(record.pool()).or_default();
            usage.list(record.span, record.holds.kinds().collect(), record.site());
        }
    }
    for pool in table.pools.iter().filter(|pool| pool.is_private()) {
        let usage = all.entry(pool.info.id).or_default();
        (pool.memory.idle_ranges()).for_each(|range| usage.list(range, vec![Hold::Graph], None));
    }
}

/// Panics unless every pinned byte is in one block or one free range, and the counters agree.
pub(super) fn check(table: &BlockTable) {
    let bytes_of = |pool: Option<PoolId>| {
        let mut bytes = BytesByHold::default();
        for record in table.records.values() {
            if pool.is_none_or(|pool| pool == record.pool()) {
                bytes.shift(record.span.len, Holds::NONE, record.holds);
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
