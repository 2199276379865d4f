//! When idle bytes may pass to a new owner, or be unmapped.
//!
//! torch gives a freed block only to a request of the same pool, stream and size class. Programs
//! count on that: they leave work queued on a tensor that they drop, on any stream, and order only
//! that one list of free blocks behind it. Every other hand-over must therefore wait for all
//! streams.

use super::{Layout, Ledger};
use crate::PoolId;
use crate::device::lane::{Lane, LaneId, LaneKey};

/// When a lane's idle pages may leave it, or move within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reuse {
    /// At once, since stock torch would reuse them for this request too.
    Now,
    /// Once a fence has passed that came after the lane's last free.
    AfterFence,
    /// Only by going back to the driver, after a wait for the whole device.
    AfterDrain,
    /// Not while its pool is in use, in a graph or registered.
    Never,
}

impl Ledger {
    /// The rule. `to` is the lane that wants the pages, or `None` for the driver.
    ///
    /// A page's old address is unmapped only after a fence or a drain, whatever the answer. A block
    /// that a lane takes from its own free ranges, or from a `use_on_oom` pool's as torch does,
    /// moves no page and is not asked about.
    pub(super) fn when_reusable(&self, from: &Lane, to: Option<LaneKey>) -> Reuse {
        let share = &self.shares[&from.key.pool];
        let can_move = from.lasting && share.layout == Layout::Pages;
        match to {
            _ if !share.gives_up_pages() => Reuse::Never,
            Some(to) if can_move && to == from.key => Reuse::Now,
            Some(_) if can_move => Reuse::AfterFence,
            _ => Reuse::AfterDrain,
        }
    }

    /// The answer for each lane of the `wanted` pools, less most of those for which it is never.
    pub(super) fn reusable_lanes(
        &mut self,
        to: Option<LaneKey>,
        wanted: impl Fn(PoolId) -> bool,
    ) -> Vec<(LaneId, Reuse)> {
        self.prune_unreserved();
        let pools = self.unreserved.iter().filter(|&&pool| wanted(pool));
        let lanes = pools.flat_map(|pool| &self.shares[pool].lanes);
        (lanes.map(|&id| (id, self.when_reusable(&self.lanes[id], to)))).collect()
    }
}
