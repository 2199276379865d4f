//! Symmetric memory: the ranks of one node map each other's buffers.
//!
//! Each process has an [`Endpoint`], from which it allocates alone. Endpoints find each other
//! through a [`Store`], and make a [`Roster`]. Any part of a roster can form a [`Team`], which has
//! shared memory of its own, so it never waits for an outsider.
//!
//! The crate serves the bindings, and is not yet stable API.

#![forbid(unsafe_code)]

mod board;
mod books;
mod card;
mod endpoint;
mod error;
mod flags;
#[cfg(test)]
mod fuzz;
mod ledger;
mod offer;
mod peer;
mod post;
mod rendezvous;
mod roster;
mod seat;
mod segment;
mod shared;
mod signals;
mod store;
mod supply;
mod team;
mod tickets;
mod upkeep;
mod wait;
mod watchdog;

pub use board::MOST_MEMBERS;
pub use card::node;
pub use endpoint::{Endpoint, Lent, Place};
pub use error::{Error, Result};
pub use rendezvous::{Handle, Paired};
pub use roster::Roster;
pub use seat::Channel;
pub use shared::active_allocations;
pub use signals::Operation;
pub use store::{Directory, Store};
pub use team::Team;
pub use wait::Wait;
