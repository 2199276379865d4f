//! Pools: separate parts of an allocator's memory, and which one a request goes to.
//!
//! A thread's [`scope`] or a [`recording`] routes requests to a pool, whose state is in its
//! allocator's [`table`]. None of this knows what kind of memory the pools have.

mod captures;
mod handle;
mod recording;
mod scope;
mod table;

pub(crate) use self::captures::Captures;
pub use self::handle::Pool;
pub use self::recording::Filter;
pub(crate) use self::recording::{Fit, Recording};
pub use self::scope::Scope;
pub(crate) use self::scope::{Route, innermost_scope};
pub(crate) use self::table::{PoolMemory, PoolState, PoolTable, PoolTracker};
