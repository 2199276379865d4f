//! What the ledger tells torch and the registry, and its check of itself.

use rustc_hash::FxHashMap;

use super::{Block, Layout, Ledger, rounded};
use crate::device::DeviceStats;
use crate::device::lane::Extent;
use crate::pools::Figures;
use crate::{BlockReport, Detail, Hold, PoolId, Role};

/// What becomes of some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum BlockState {
    /// No block has them, or they are a block's padding.
    Free,
    /// They are freed, and something still holds them.
    Held,
    /// They have an owner.
    Owned,
}

/// A part of a [`Segment`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Piece {
    /// Its length.
    pub len: usize,
    /// The size that was asked for, or 0.
    pub requested: usize,
    /// Its state.
    pub state: BlockState,
}

/// Mapped addresses with no gap.
#[derive(Clone, Debug)]
pub struct Segment {
    /// The pool that has it.
    pub pool: PoolId,
    /// The handle of the stream that it serves.
    pub stream: usize,
    /// The first byte.
    pub address: usize,
    /// The length.
    pub len: usize,
    /// Rises in the order in which the segments were made.
    pub serial: u64,
    /// Whether it serves requests of up to 1 MiB.
    pub small: bool,
    /// Whether it is a run of pages, which may grow and shrink.
    pub paged: bool,
    /// All of it, in order.
    pub pieces: Vec<Piece>,
}

impl Block {
    fn holds(&self) -> Vec<Hold> {
        let all = [
            (self.owned, Hold::Owner),
            (self.graph_holds > 0, Hold::Graph),
            (self.collective_holds > 0, Hold::Collective),
            (self.stream_holds > 0, Hold::Stream),
        ];
        all.iter()
            .filter(|hold| hold.0)
            .map(|hold| hold.1)
            .collect()
    }
}

impl Ledger {
    /// The figures, with what is stranded counted now.
    pub fn fresh_stats(&mut self) -> &mut DeviceStats {
        let mut stranded = [(0, 0); 2];
        for lane in self.lanes.values_mut() {
            let (ranges, bytes) = &mut stranded[usize::from(lane.key.small)];
            for (range, pages) in lane.free_ranges() {
                let rest = range.len - pages.map(|page| page.extent.len).sum::<usize>();
                *ranges += usize::from(rest > 0);
                *bytes += rest;
            }
        }
        let [large, small] = stranded;
        let stats = &mut self.stats;
        for (gauges, (ranges, bytes)) in [
            (&mut stats.all, (large.0 + small.0, large.1 + small.1)),
            (&mut stats.small, small),
            (&mut stats.large, large),
        ] {
            gauges.stranded_ranges.set(ranges);
            gauges.stranded_bytes.set(bytes);
        }
        stats
    }

    /// The segments of one pool or of all, in the order of their addresses.
    pub fn segments(&self, pool: Option<PoolId>) -> Vec<Segment> {
        let mut blocks: Vec<_> = self.blocks.values().collect();
        blocks.sort_unstable_by_key(|block| block.extent.start);
        let from = |address| blocks.partition_point(|block| block.extent.start < address);
        let mut segments = Vec::new();
        for lane in self.lanes.values() {
            if pool.is_none_or(|pool| pool == lane.key.pool) {
                segments.extend(lane.runs().into_iter().map(|(run, serial)| Segment {
                    pool: lane.key.pool,
                    stream: lane.stream.handle(),
                    address: run.start,
                    len: run.len,
                    serial,
                    small: lane.key.small,
                    paged: self.shares[&lane.key.pool].layout == Layout::Pages,
                    pieces: pieces(run, &blocks[from(run.start)..from(run.end())]),
                }));
            }
        }
        segments.sort_unstable_by_key(|segment| segment.address);
        segments
    }

    pub fn figures(&mut self, detail: Detail) -> FxHashMap<PoolId, Figures> {
        let mut all = FxHashMap::<PoolId, Figures>::default();
        for (&pool, share) in &self.shares {
            all.entry(pool).or_default().stats = share.stats();
        }
        let default = &mut all.entry(PoolId::DEFAULT).or_default().stats;
        default.active_bytes.peak = self.thrift.highest_peak() as i64;
        let mut enter = |pool: PoolId, extent: Extent, size: usize, mut holds: Vec<Hold>| {
            if self.shares[&pool].registrations > 0 {
                holds.push(Hold::Registration);
            }
            let figures = all.entry(pool).or_default();
            if holds.is_empty() {
                return;
            }
            figures.stats.count(&holds, size, extent.len);
            figures
                .blocks
                .extend((detail == Detail::Blocks).then_some(BlockReport {
                    address: extent.start,
                    len: extent.len,
                    holds,
                    site: None,
                }));
        };
        for block in self.blocks.values() {
            let pool = self.lanes[block.lane].key.pool;
            enter(pool, block.extent, block.size, block.holds());
        }
        for lane in self.lanes.values_mut() {
            let (pool, tenure) = (lane.key.pool, &self.shares[&lane.key.pool].tenure);
            let is_private = tenure.pool.role == Role::Graph && !tenure.is_over();
            let hold = (is_private || tenure.graphs > 0).then_some(Hold::Graph);
            for range in lane.free().ranges() {
                enter(pool, range, 0, Vec::from_iter(hold));
            }
        }
        all
    }

    /// Panics unless every mapped byte is in one block or one free range, and the counters agree.
    pub fn check(&mut self) {
        let mut reserved = FxHashMap::<PoolId, usize>::default();
        for (id, lane) in &mut self.lanes {
            let blocks = self.blocks.values().filter(|block| block.lane == id);
            let mut parts: Vec<_> = blocks
                .map(|b| b.extent)
                .chain(lane.free().ranges())
                .collect();
            parts.sort_unstable_by_key(|part| part.start);
            let mut parts = parts.into_iter();
            for (run, _) in lane.runs() {
                *reserved.entry(lane.key.pool).or_default() += run.len;
                let mut at = run.start;
                while at < run.end() {
                    let part = parts.next().expect("mapped bytes are missing");
                    assert_eq!((part.segment, part.start), (run.segment, at));
                    at = part.end();
                }
                assert_eq!(at, run.end());
            }
            assert_eq!(parts.next(), None);
        }
        for retired in self.doomed.iter().filter(|retired| retired.page.is_some()) {
            *reserved.entry(retired.key.pool).or_default() += retired.extent.len;
        }
        for (pool, share) in &self.shares {
            let counted = reserved.get(pool).copied().unwrap_or(0);
            assert_eq!(share.reserved.current as usize, counted);
        }
        let DeviceStats {
            all, small, large, ..
        } = self.stats;
        assert_eq!(all.reserved_bytes.current as usize, reserved.values().sum());
        assert_eq!(
            all.reserved_bytes.current,
            small.reserved_bytes.current + large.reserved_bytes.current
        );
        let sum = |size: fn(&Block) -> usize| self.blocks.values().map(size).sum::<usize>();
        assert_eq!(all.active_bytes.current as usize, sum(|b| rounded(b.size)));
        assert_eq!(
            all.requested_bytes.current as usize,
            sum(|b| usize::from(b.owned) * b.size)
        );
        assert_eq!(
            self.kept_for_graphs,
            sum(|b| usize::from(!b.owned && b.graph_holds > 0))
        );
    }
}

/// Parts a run by its blocks, which are in order.
fn pieces(run: Extent, blocks: &[&Block]) -> Vec<Piece> {
    let gap = |len| {
        (len > 0).then_some(Piece {
            len,
            requested: 0,
            state: BlockState::Free,
        })
    };
    let (mut pieces, mut at) = (Vec::new(), run.start);
    for block in blocks {
        pieces.extend(gap(block.extent.start - at));
        let len = rounded(block.size);
        pieces.push(Piece {
            len,
            requested: block.size,
            state: match block.owned {
                true => BlockState::Owned,
                false => BlockState::Held,
            },
        });
        at = block.extent.start + len;
    }
    pieces.extend(gap(run.end() - at));
    pieces
}
