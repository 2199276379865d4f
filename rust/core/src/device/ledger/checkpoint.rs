//! Putting a pool's blocks back as they once were.
//!
//! A replay makes its outputs live again with no allocation. Before it captures the next graph in
//! the pool, `torch.compile` makes the books say so.

use rustc_hash::FxHashMap;

use super::{Block, Ledger};
use crate::device::lane::{Extent, LaneId};
use crate::{Error, PoolId, Result};

/// A pool's owned blocks at one moment.
pub struct Checkpoint {
    pub(in crate::device) pool: PoolId,
    /// With their sizes.
    blocks: Vec<(LaneId, Extent, usize)>,
}

impl Checkpoint {
    /// The blocks' addresses, in order.
    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        self.blocks.iter().map(|(_, extent, _)| extent.start)
    }
}

/// What a restore changed. An address may be in both lists.
pub struct Restored {
    /// The blocks that lost their owner.
    pub freed: Vec<usize>,
    /// The blocks that now need one.
    pub allocated: Vec<usize>,
}

impl Ledger {
    pub fn checkpoint(&self, pool: PoolId) -> Checkpoint {
        let owned = self.blocks_of(pool).filter(|block| block.owned);
        let mut blocks: Vec<_> = owned.map(|b| (b.lane, b.extent, b.size)).collect();
        blocks.sort_unstable_by_key(|(_, extent, _)| extent.start);
        Checkpoint { pool, blocks }
    }

    /// Whether some block of the pool has been recorded, and is not known to be idle.
    pub fn other_streams_use(&self, pool: PoolId) -> bool {
        (self.blocks_of(pool)).any(|block| block.stream_holds > 0 || !block.streams.is_empty())
    }

    /// Swaps the pool's owned blocks for the checkpoint's. Their recorded work must be done.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<Restored> {
        let mut by_lane = FxHashMap::<LaneId, Vec<Extent>>::default();
        for &(lane, extent, _) in &checkpoint.blocks {
            by_lane.entry(lane).or_default().push(extent);
        }
        let is_mapped = |(&id, extents): (&LaneId, &Vec<Extent>)| {
            let runs = self.lanes.get(id).map_or(Vec::new(), |lane| lane.runs());
            let within = |e: &Extent| runs.iter().any(|(run, _)| run.clip(e.start, e.end()) == *e);
            extents.iter().all(within)
        };
        if !by_lane.iter().all(is_mapped) || self.blocks_of(checkpoint.pool).any(Block::is_held) {
            return Err(Error::StaleCheckpoint(checkpoint.pool));
        }

        let freed: Vec<_> = self.checkpoint(checkpoint.pool).addresses().collect();
        for &address in &freed {
            self.block(address).streams.clear();
            self.free(address);
        }
        for (lane, extents) in by_lane {
            assert!(self.lanes[lane].free().cut(&extents), "the pool is idle");
        }
        for &(lane, extent, size) in &checkpoint.blocks {
            self.own(lane, extent, size);
        }
        let allocated = checkpoint.addresses().collect();
        Ok(Restored { freed, allocated })
    }

    fn blocks_of(&self, pool: PoolId) -> impl Iterator<Item = &Block> {
        let blocks = self.blocks.values();
        blocks.filter(move |block| self.lanes[block.lane].key.pool == pool)
    }
}
