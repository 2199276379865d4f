//! The device allocator. It serves the bindings, and is not part of the crate's stable API.
//!
//! Each device has a [`Heap`], whose [`block_table`] keeps a block [`cache`] for each pool, stream and
//! size class. A request that misses takes the [`slow_path`]: its cache gets new pages by [`growth`]
//! or, where the [`growth_policy`] says so, idle ones by a [`remap`]. [`reuse`] says which pages may
//! move or go, and when.

mod allocator;
mod block_table;
mod cache;
mod checkpoint;
mod client;
mod fences;
mod growth;
mod growth_policy;
mod heap;
mod locks;
mod pages;
mod pool;
mod release;
mod remap;
mod report;
mod reuse;
mod routing;
mod slow_path;
mod stats;
mod trace;

pub use self::allocator::DeviceAllocator;
pub use self::block_table::Origin;
pub use self::checkpoint::{Checkpoint, Restored};
pub use self::client::{Client, ClientStream, SegmentHooks, StreamList};
pub use self::heap::Heap;
pub use self::pool::Registration;
pub use self::stats::{DeviceStats, Gauges};
pub use crate::report::{BlockInfo, BlockState, SegmentInfo};
