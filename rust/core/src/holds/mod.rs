//! What keeps a block from reuse, and when that ends, for every kind of memory.
//!
//! Each hold ends exactly once. Whatever goes wrong, a hold stays rather than ends early.

mod counts;
mod fences;
mod graphs;
mod streams;
mod tracker;

pub(crate) use self::counts::BytesByHold;
pub use self::counts::Holds;
pub use self::fences::{Fence, Fences};
pub use self::graphs::Graph;
pub use self::streams::{Keys, PendingEvent, is_capturing};
pub(crate) use self::streams::{StreamEvent, is_eager, streams_at_free};
pub use self::tracker::{HoldTracker, Holders, TableLock};
