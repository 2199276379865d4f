//! What stock torch asks of a program, written with no knowledge of pinhold.
//!
//! torch gives freed bytes only to a later request of the same pool, stream and size class. It
//! expects the program to order that request's first use behind the bytes' earlier uses, and
//! nothing else: bytes leave a cache only through `cudaFree`, which waits for the device.

use std::collections::HashMap;

use pinhold_core::PoolId;
use pinhold_suite::MIB;

/// One of torch's lists of free blocks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cache {
    pool: PoolId,
    pub stream: usize,
    is_small: bool,
}

impl Cache {
    pub fn of(pool: PoolId, stream: usize, size: usize) -> Self {
        Self {
            pool,
            stream,
            is_small: size <= MIB,
        }
    }
}

/// For each cache and stream, the event `E` after that stream's last use of the cache's free bytes.
pub struct Stock<E>(HashMap<Cache, HashMap<usize, E>>);

impl<E> Stock<E> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// A block is freed with no `record_stream`, and `stream` uses it until `event`.
    pub fn free(&mut self, cache: Cache, stream: usize, event: E) {
        self.0.entry(cache).or_default().insert(stream, event);
    }

    /// All that the first use of a new block has to wait for.
    pub fn earlier_uses(&self, cache: Cache) -> impl Iterator<Item = &E> {
        self.0.get(&cache).into_iter().flat_map(HashMap::values)
    }
}
