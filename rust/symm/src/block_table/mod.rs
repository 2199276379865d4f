//! The block table: every block, rendezvous and membership of an endpoint, by generation-checked
//! id.
//!
//! Each is an *entry*, and all end in one way. Owners and views *reference* it. After the last
//! reference, a fence and any streams, graphs and collectives hold it. Then it is *unused*: this
//! process is done with it. An unused pairing ends its lease, and is over once every other member
//! has ended theirs. An unused block is free once its pairings are over.
//!
//! Every free waits for the fence, since torch reports streams only to its own allocator. An event
//! for the whole context would cover more streams than a fence does, but would break any capture.

mod entry;
mod report;
mod segments;
mod table;

pub use entry::Place;
pub(crate) use entry::{Id, Ids, Pairing, Registered};
pub(crate) use report::usage;
pub(crate) use segments::{OwnSegment, Span};
pub(crate) use table::BlockTable;
