//! Symmetric memory: the ranks of one node map each other's buffers.
//!
//! Each process has an [`Endpoint`], from which it allocates alone. Endpoints find each other
//! through a [`Store`], and make a [`RankTable`]. Any part of a rank table can form a [`Team`],
//! which has shared memory of its own, so it never waits for an outsider.
//!
//! The crate serves the bindings, and is not yet stable API.

#![forbid(unsafe_code)]

mod allocate;
mod background;
mod block_table;
mod control_block;
mod endpoint;
mod error;
mod flags;
#[cfg(test)]
mod fuzz;
mod heap;
mod membership;
mod offer;
mod peer;
mod rank_info;
mod rank_table;
mod registry;
mod release;
mod rendezvous;
mod segment;
mod signals;
mod store;
mod team;
mod wait;
mod watchdog;

pub use block_table::Place;
pub use control_block::MOST_MEMBERS;
pub use endpoint::{Buffer, Endpoint};
pub use error::{Error, Result};
pub use rank_info::node;
pub use rank_table::RankTable;
pub use registry::{active_allocations, endpoint_of_process};
pub use rendezvous::{Paired, rendezvous, rendezvous_part};
pub use signals::{Channel, Operation};
pub use store::{Directory, Store};
pub use team::{Handle, Team};
pub use wait::Wait;
