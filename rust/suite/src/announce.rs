//! Capturing as torch does: with a current stream, and with calls that announce each capture.

use std::cell::Cell;

use pinhold_core::device::Heap;
use pinhold_core::driver::StreamRef;
use pinhold_core::{Filter, Hazard, HostAllocator, PoolId, before_capture_ends};

use crate::Copier;

thread_local! {
    static CURRENT: Cell<Option<StreamRef>> = const { Cell::new(None) };
}

/// Runs `body` with the copier's stream as the thread's current one.
pub fn on_stream<T>(copier: &impl Copier, body: impl FnOnce() -> T) -> T {
    with_current_stream(copier.stream(), body)
}

/// Runs `body` with `stream` as the thread's current one.
pub fn with_current_stream<T>(stream: StreamRef, body: impl FnOnce() -> T) -> T {
    let previous = CURRENT.replace(Some(stream));
    let result = body();
    CURRENT.set(previous);
    result
}

/// The filter of a capture.
pub struct CurrentStream;

impl Filter for CurrentStream {
    fn announces_capture(&self) -> bool {
        true
    }

    fn current_stream(&self) -> Option<StreamRef> {
        CURRENT.get()
    }

    fn accepts(&self) -> bool {
        panic!("a capture's filter was called, and torch's may outlive its graph")
    }
}

/// An allocator that hears of captures.
pub trait Listener {
    /// Announces a capture on the current stream.
    fn begin(&self, pool: PoolId);
    /// False if the pool was not recording.
    fn end(&self, pool: PoolId) -> bool;
    /// False if there was no use to release.
    fn release(&self, pool: PoolId) -> bool;
}

macro_rules! listeners {
    ($($allocator:ty),*) => {$(
        impl Listener for $allocator {
            fn begin(&self, pool: PoolId) {
                self.begin_pool(pool, Box::new(CurrentStream)).unwrap();
            }

            fn end(&self, pool: PoolId) -> bool {
                self.end_pool(pool)
            }

            fn release(&self, pool: PoolId) -> bool {
                self.release_pool(pool)
            }
        }
    )*};
}
listeners!(HostAllocator, Heap);

/// A graph and its use of a pool.
pub struct PooledGraph<'a, C: Copier> {
    allocator: &'a (dyn Listener + Sync),
    pool: PoolId,
    /// The graph.
    pub graph: C::Graph,
    /// What was found as the capture ended.
    pub hazards: Vec<Hazard>,
}

impl<'a, C: Copier> PooledGraph<'a, C> {
    /// Captures `body`. After a failure it calls neither `end` nor `release`, like torch 2.11.
    pub fn capture(
        allocator: &'a (dyn Listener + Sync),
        copier: &C,
        pool: PoolId,
        body: impl FnOnce(),
    ) -> Option<Self> {
        on_stream(copier, || {
            allocator.begin(pool);
            let mut hazards = Vec::new();
            let graph = copier.capture(|| {
                body();
                hazards = before_capture_ends(copier.stream());
            })?;
            assert!(allocator.end(pool));
            Some(Self {
                allocator,
                pool,
                graph,
                hazards,
            })
        })
    }
}

impl<C: Copier> Drop for PooledGraph<'_, C> {
    fn drop(&mut self) {
        assert!(self.allocator.release(self.pool) || std::thread::panicking());
    }
}
