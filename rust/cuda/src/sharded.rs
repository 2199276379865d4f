//! Data that is split by handle, so that threads with different handles seldom meet at a lock.

use std::hash::BuildHasher;
use std::sync::{Mutex, MutexGuard};

use pinhold_os::PerProcess;
use pinhold_os::sync::lock_anyway;
use rustc_hash::FxBuildHasher;

const SHARDS: usize = 64;

/// No two share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shard<T>(Mutex<T>);

pub(crate) struct Sharded<T: 'static>(PerProcess<[Shard<T>; SHARDS]>);

impl<T: Default + Send> Sharded<T> {
    pub const fn new() -> Self {
        Self(PerProcess::new())
    }

    fn shards(&self) -> &[Shard<T>; SHARDS] {
        (self.0).get_or_init(|| std::array::from_fn(|_| Shard::default()))
    }

    pub fn lock(&self, handle: usize) -> MutexGuard<'_, T> {
        lock_anyway(&self.shards()[FxBuildHasher.hash_one(handle) as usize % SHARDS].0)
    }

    /// Locks one at a time.
    pub fn any(&self, mut test: impl FnMut(&T) -> bool) -> bool {
        (self.shards().iter()).any(|shard| test(&lock_anyway(&shard.0)))
    }
}
