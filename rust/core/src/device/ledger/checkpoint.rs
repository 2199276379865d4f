//! Putting a pool's blocks back as they once were.
//!
//! A replay makes its outputs live again with no allocation. Before it captures the next graph in
//! the pool, `torch.compile` makes the books say so.

use rustc_hash::FxHashMap;

use super::Ledger;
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
        let owned = self.blocks.values().filter(|block| block.owned);
        let here = owned.filter(|block| self.lanes[block.lane].key.pool == pool);
        let mut blocks: Vec<_> = here.map(|b| (b.lane, b.extent, b.size)).collect();
        blocks.sort_unstable_by_key(|(_, extent, _)| extent.start);
        Checkpoint { pool, blocks }
    }

    /// Whether a stream or a graph holds a freed block of the pool.
    pub fn has_held_blocks(&self, pool: PoolId) -> bool {
        let mut freed = self.blocks.values().filter(|block| !block.owned);
        freed.any(|block| self.lanes[block.lane].key.pool == pool)
    }

    /// Makes the checkpoint's blocks owned. Their addresses must be free.
    pub fn reinstate(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let mut by_lane = FxHashMap::<LaneId, Vec<Extent>>::default();
        for &(lane, extent, _) in &checkpoint.blocks {
            by_lane.entry(lane).or_default().push(extent);
        }
        for (id, extents) in by_lane {
            let lane = self.lanes.get_mut(id);
            if !lane.is_some_and(|lane| lane.free().cut(&extents)) {
                return Err(Error::StaleCheckpoint(checkpoint.pool));
            }
            for &(_, extent, size) in checkpoint.blocks.iter().filter(|block| block.0 == id) {
                self.own(id, extent, size);
            }
        }
        Ok(())
    }
}
