//! When idle bytes may pass to a new owner, or be unmapped.
//!
//! torch gives a freed block only to a request of the same pool, stream and size class. Programs
//! count on that: they leave work queued on a tensor that they drop, on any stream, and order only
//! that one list of free blocks behind it. Every other hand-over must therefore wait for all
//! streams.

use super::block_table::BlockTable;
use super::cache::{BlockCache, CacheId, CacheKey};
use super::pool::{DevicePool, Layout};
use crate::pools::PoolState;
use crate::types::PoolId;

/// When a cache's idle pages may leave it, or move within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reuse {
    /// At once, since stock torch would reuse them for this request too.
    Now,
    /// Once a fence has passed that came after the cache's last free.
    AfterFence,
    /// Only by going back to the driver, after a wait for the whole device.
    AfterDeviceSync,
    /// Not while its pool is in use, in a graph or registered.
    Never,
}

/// The rule. `to` is the cache that wants the pages, or `None` for the driver.
///
/// A page's old address is unmapped only after a fence or a device sync, whatever the answer. A
/// block that a cache takes from its own free ranges, or from a `use_on_oom` pool's as torch does,
/// moves no page and is not asked about.
fn when_reusable(pool: &PoolState<DevicePool>, from: &BlockCache, to: Option<CacheKey>) -> Reuse {
    let can_move = from.lasting && pool.memory.layout == Layout::Pages;
    match to {
        _ if !pool.is_freeable() => Reuse::Never,
        Some(to) if can_move && to == from.key => Reuse::Now,
        Some(_) if can_move => Reuse::AfterFence,
        _ => Reuse::AfterDeviceSync,
    }
}

/// The answer for each cache of the `wanted` pools, less most of those for which it is never.
pub(super) fn reusable_caches(
    table: &mut BlockTable,
    to: Option<CacheKey>,
    wanted: impl Fn(PoolId) -> bool,
) -> Vec<(CacheId, Reuse)> {
    let mut answers = Vec::new();
    for pool in table.pools.candidates().filter(|pool| wanted(pool.info.id)) {
        let answer = |&id: &CacheId| (id, when_reusable(pool, &table.caches[id], to));
        answers.extend(pool.memory.caches.iter().map(answer));
    }
    answers
}
