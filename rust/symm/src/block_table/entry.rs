//! The three kinds of entry: a block, a pairing and a membership.

use std::sync::{Arc, Weak};

use pinhold_core::parts::Holds;
use pinhold_ipc::leases::Lease;
use smallvec::SmallVec;

use super::segments::Span;
use crate::error::Result;
use crate::flags::Flags;
use crate::membership::Membership;
use crate::peer::Peer;
use crate::segment::{Gpu, Segment};

slotmap::new_key_type! { pub(crate) struct Id; }

pub(crate) type Ids = SmallVec<[Id; 1]>;

/// Some bytes, at their address in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The first byte.
    pub address: usize,
    /// Their number.
    pub size: usize,
}

pub(crate) struct Block {
    pub span: Span,
    pub size: usize,
    pub(super) is_active: bool,
    /// Those that are not over.
    pub(super) pairings: SmallVec<[Link; 2]>,
}

#[derive(Clone, Copy)]
pub(super) struct Link {
    /// The membership whose rendezvous finds this pairing. While it is set, the block references
    /// the pairing.
    pub team: Option<Id>,
    pub pairing: Id,
    /// Whether it pairs a part of the block, and is found only by its handle.
    pub is_part: bool,
}

/// This member's part in a rendezvous.
pub(crate) struct Pairing {
    pub(super) block: Id,
    pub(super) membership: Weak<Membership>,
    pub(super) pad: Option<Span>,
    pub(super) lease: Option<Lease>,
    /// Of its channels.
    pub scope: u64,
    /// The other members that are not known to have let go, with their leases.
    pub holders: Vec<(Arc<Peer>, u64)>,
    /// The address of each member's buffer and signal pad.
    pub sides: Vec<[usize; 2]>,
    /// How many bytes every member's buffer has from there on.
    pub common_size: usize,
    /// Keeps those addresses mapped.
    pub mapped: Vec<Arc<Segment>>,
}

/// A control block's flags, pinned. Dropping it waits for running kernels.
pub(crate) struct Registered(Gpu, Arc<Flags>);

pub(super) enum Kind {
    Block(Block),
    Pairing(Pairing),
    Membership(Arc<Membership>, Registered),
}

pub(super) struct Entry {
    /// Each reference counts as an owner, and the fence as a stream. Peers hold by their leases.
    pub holds: Holds,
    pub kind: Kind,
}

impl Block {
    pub fn place(&self) -> Place {
        let (address, size) = (self.span.start, self.size);
        Place { address, size }
    }

    #[inline]
    pub fn pairing_in(&self, team: Id) -> Option<Id> {
        let mut links = self.pairings.iter();
        links.find_map(|link| (link.team == Some(team) && !link.is_part).then_some(link.pairing))
    }
}

impl Registered {
    pub fn new(gpu: &Gpu, flags: &Arc<Flags>) -> Result<Self> {
        let _relaxed = gpu.relaxed();
        (gpu.driver).register_flags(gpu.device, flags.words.mapping())?;
        Ok(Self(gpu.clone(), flags.clone()))
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let _relaxed = self.0.relaxed();
        if self.0.driver.unregister(self.1.words.mapping()).is_err() {
            // Whatever was mapped there next would seem to be pinned.
            std::mem::forget(self.1.clone());
        }
    }
}
