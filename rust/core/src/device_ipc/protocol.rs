//! What a receiver and a sender say to each other.
//!
//! A receiver connects, and each side introduces itself. Then it makes requests. On a second socket the
//! sender says when it has released pages, and the receiver answers once it has unmapped them.

use std::os::fd::OwnedFd;

use pinhold_ipc::leases::{LeaseTable, Leases};
use pinhold_ipc::liveness::{Liveness, own_pidfd};
use pinhold_ipc::socket::Packet;
use pinhold_ipc::{Doing, Error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// All that goes either way on the second socket.
pub(super) const NOTICE: &[u8] = b"!";

/// The counter that torch makes each time it sends a tensor. While that is above 0, the sender keeps the
/// tensor's block. torch's receiver subtracts 1 when it closes the tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RefCounter {
    /// The name of its shared memory.
    pub file: String,
    /// Which one it is there.
    pub index: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// With an [`Introduction`], and then the other end of the second socket.
    Hello,
    /// Holds a block for as long as the receiver's lease is valid.
    Open {
        serial: u64,
        lease: u64,
        counter: Option<RefCounter>,
    },
    /// Asks for the descriptors of some of a sent block's pages, by their places in it.
    Export { serial: u64, pages: Vec<usize> },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Refusal {
    Stale,
    Failed(String),
}

/// A request and its answer have the same number, so an answer that comes too late is known.
pub(super) fn encode(number: u64, message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(&(number, message)).expect("plain numbers and text")
}

pub(super) fn decode<T: DeserializeOwned>(packet: &Packet) -> Result<(u64, T), Error> {
    postcard::from_bytes(&packet.bytes).map_err(|_| Error::Malformed)
}

pub(super) fn server_name(sender: u64) -> String {
    format!("tensors/{sender}")
}

/// What each side knows of the other.
pub(super) struct Introduction {
    pub leases: LeaseTable,
    pub liveness: Liveness,
}

impl Introduction {
    /// This process's, to send.
    pub fn own(leases: &Leases) -> Result<Vec<OwnedFd>, Error> {
        // A lack of descriptors must not pass for a kernel that has no pidfd.
        let pidfd = own_pidfd();
        Ok([leases.share()?].into_iter().chain(pidfd).collect())
    }

    pub fn read(files: Vec<OwnedFd>) -> Result<Self, Error> {
        let mut files = files.into_iter();
        Ok(Self {
            leases: LeaseTable::open(files.next().ok_or(Error::Malformed)?)?,
            liveness: Liveness::new(files.next()),
        })
    }
}

/// Starts a thread that serves a socket.
pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(body);
    thread.map(drop).doing("starting a thread")
}

/// The cause of a failure, and what to do about it.
pub(super) fn describe(error: Error) -> String {
    match error {
        Error::Os(step, error) => {
            format!("{step} failed: {error}. If descriptors are short, raise ulimit -n")
        }
        Error::OtherUser => "the other process is another user's. Run both as one user".into(),
        Error::Malformed => "a message is malformed. Install the same pinhold for both".into(),
    }
}
