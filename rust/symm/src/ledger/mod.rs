//! The handle table: every block, rendezvous and seat of an endpoint, by generation-checked id.
//!
//! Each is a *lease*, and all end in one way. Owners and views *claim* it. After the last claim,
//! a fence and any streams, graphs and collectives hold it. Then it is *quiet*: this process is done
//! with it. A quiet pairing voids its ticket, and is over once every other member has voided
//! theirs. A quiet block is free once its pairings are over.

mod holds;
mod report;
mod segments;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use pinhold_core::parts::{AddressMap, Fence, Fences, GraphHolds, StreamHolds};
use rustc_hash::FxHashSet;
use slotmap::SlotMap;
use smallvec::SmallVec;

pub(crate) use self::segments::{Own, Room, Segments};
use crate::flags::Flags;
use crate::peer::Peer;
use crate::seat::{Seat, bit};
use crate::segment::{Gpu, Segment};
use crate::tickets::Ticket;
use crate::{Place, Result};

slotmap::new_key_type! { pub(crate) struct Id; }

pub(crate) type Ids = SmallVec<[Id; 1]>;

pub(crate) struct Block {
    pub room: Room,
    pub size: usize,
    is_active: bool,
    /// Those that are not over.
    pairings: SmallVec<[Link; 2]>,
}

#[derive(Clone, Copy)]
struct Link {
    /// The seat whose rendezvous finds this pairing. While it is set, the block claims the pairing.
    team: Option<Id>,
    pairing: Id,
    /// Whether it pairs a part of the block, and is found only by its handle.
    is_part: bool,
}

/// This member's part in a rendezvous.
pub(crate) struct Pairing {
    block: Id,
    seat: Weak<Seat>,
    pad: Option<Room>,
    ticket: Option<Ticket>,
    /// Of its channels.
    pub scope: u64,
    /// The other members that are not known to have let go, with their tickets.
    pub holders: Vec<(Arc<Peer>, u64)>,
    /// The address of each member's buffer and signal pad.
    pub sides: Vec<[usize; 2]>,
    /// How many bytes every member's buffer has from there on.
    pub room: usize,
    /// Keeps those addresses mapped.
    pub mapped: Vec<Arc<Segment>>,
}

/// A board's flags, pinned. Dropping it waits for running kernels.
pub(crate) struct Registered(Gpu, Arc<Flags>);

enum Kind {
    Block(Block),
    Pairing(Pairing),
    Seat(Arc<Seat>, Registered),
}

struct Lease {
    claims: u32,
    /// The fence counts as one.
    streams: u32,
    graphs: u32,
    collectives: u32,
    kind: Kind,
}

#[derive(Default)]
pub(crate) struct Ledger {
    leases: SlotMap<Id, Lease>,
    /// The blocks that have an owner.
    by_address: AddressMap<Id>,
    /// The pairings that have claims, and have had a view.
    viewed: FxHashSet<Id>,
    pub active: usize,

    /// Leases that lost their last claim during a capture, which may have used them.
    in_capture: Vec<Id>,
    /// Leases that wait for a fence to be raised, and their bytes.
    dropped: (Vec<Id>, usize),
    fenced: VecDeque<(Fence, Vec<Id>)>,
    pub fences: Fences,
    pub streams: StreamHolds<Id>,
    graphs: GraphHolds<Id>,
    /// Quiet pairings that are not over.
    awaiting: Vec<Id>,

    pub spent_boards: Vec<Registered>,
    pub segments: Segments,
}

impl Block {
    pub fn place(&self) -> Place {
        let (address, size) = (self.room.start, self.size);
        Place { address, size }
    }

    #[inline]
    pub fn pairing_in(&self, team: Id) -> Option<Id> {
        let mut links = self.pairings.iter();
        Some(
            links
                .find(|link| link.team == Some(team) && !link.is_part)?
                .pairing,
        )
    }
}

impl Lease {
    fn is_quiet(&self) -> bool {
        self.claims + self.streams + self.graphs + self.collectives == 0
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

impl Ledger {
    /// The new lease has one claim.
    fn add(&mut self, kind: Kind) -> Id {
        self.leases.insert(Lease {
            claims: 1,
            streams: 0,
            graphs: 0,
            collectives: 0,
            kind,
        })
    }

    pub fn add_seat(&mut self, seat: Arc<Seat>, registered: Registered) -> Id {
        self.add(Kind::Seat(seat, registered))
    }

    pub fn add_block(&mut self, room: Room, size: usize, is_active: bool) -> Id {
        let id = self.add(Kind::Block(Block {
            room,
            size,
            is_active,
            pairings: SmallVec::new(),
        }));
        self.by_address.insert(room.start, id);
        self.active += usize::from(is_active);
        id
    }

    /// A pairing that holds `block` from now on, though no rendezvous finds it yet.
    pub fn add_pairing(
        &mut self,
        block: Id,
        seat: &Arc<Seat>,
        ticket: Ticket,
        pad: Option<Room>,
        is_part: bool,
    ) -> Id {
        let pairing = self.add(Kind::Pairing(Pairing {
            block,
            seat: Arc::downgrade(seat),
            pad,
            ticket: Some(ticket),
            scope: 0,
            holders: Vec::new(),
            sides: Vec::new(),
            room: 0,
            mapped: Vec::new(),
        }));
        let team = None;
        self.block_mut(block).pairings.push(Link {
            team,
            pairing,
            is_part,
        });
        pairing
    }

    #[inline]
    fn block(&self, id: Id) -> &Block {
        match &self.leases[id].kind {
            Kind::Block(block) => block,
            _ => unreachable!("the id is a block's"),
        }
    }

    pub fn place_of_block(&self, id: Id) -> Option<Place> {
        match &self.leases[id].kind {
            Kind::Block(block) => Some(block.place()),
            _ => None,
        }
    }

    fn block_mut(&mut self, id: Id) -> &mut Block {
        match &mut self.leases[id].kind {
            Kind::Block(block) => block,
            _ => unreachable!("the id is a block's"),
        }
    }

    pub fn pairing_mut(&mut self, id: Id) -> &mut Pairing {
        match &mut self.leases[id].kind {
            Kind::Pairing(pairing) => pairing,
            _ => unreachable!("the id is a pairing's"),
        }
    }

    /// The block that has an owner, and has `address`.
    #[inline]
    pub fn block_at(&self, address: usize) -> Option<(Id, &Block)> {
        let id = self.by_address.at_or_below(address)?;
        let block = self.block(id);
        (address - block.room.start < block.size.max(1)).then_some((id, block))
    }

    /// Lets rendezvous in `team` find the pairing. False if its block has lost its owner.
    pub fn pair(&mut self, id: Id, team: Id) -> bool {
        let block = self.pairing_mut(id).block;
        if self.leases[block].claims == 0 {
            return false;
        }
        let links = self.block_mut(block).pairings.iter_mut();
        (links.filter(|link| link.pairing == id)).for_each(|link| link.team = Some(team));
        self.leases[id].claims += 1;
        true
    }

    /// The pairing and its block, if a rendezvous in `team` still finds it.
    pub fn paired(&self, id: Id, team: Id) -> Option<(&Pairing, &Block)> {
        let Kind::Pairing(pairing) = &self.leases.get(id)?.kind else {
            return None;
        };
        let block = self.block(pairing.block);
        let is_it = |link: &Link| (link.pairing, link.team) == (id, Some(team));
        block.pairings.iter().any(is_it).then_some((pairing, block))
    }

    /// Adds a claim to a pairing that has one.
    pub fn claim_pairing(&mut self, id: Id) {
        self.leases[id].claims += 1;
        self.viewed.insert(id);
    }

    /// Ends the claims of `block` on its pairings in the teams that `is_ended` picks.
    fn unpair(&mut self, block: Id, is_ended: impl Fn(Id) -> bool) -> Ids {
        let links = self.block_mut(block).pairings.iter_mut();
        let ended =
            links.filter_map(|link| link.team.take_if(|t| is_ended(*t)).map(|_| link.pairing));
        ended.collect()
    }

    /// Makes one handle stale. If true, its block's claim is now the caller's to let go of.
    pub fn unpair_one(&mut self, id: Id, team: Id) -> bool {
        let Some(block) = self.paired(id, team).map(|(pairing, _)| pairing.block) else {
            return false;
        };
        let links = self.block_mut(block).pairings.iter_mut();
        (links.filter(|link| link.pairing == id)).for_each(|link| link.team = None);
        true
    }

    /// Every handle of the team goes stale. The seat's own `let_go` follows.
    pub fn unpair_team(&mut self, team: Id) {
        let is_block = |(_, lease): &(Id, &Lease)| matches!(lease.kind, Kind::Block(_));
        let blocks: Vec<_> = self
            .leases
            .iter()
            .filter(is_block)
            .map(|(id, _)| id)
            .collect();
        for block in blocks {
            for pairing in self.unpair(block, |other| other == team) {
                // Whether a capture is under way is found out when a fence is next due.
                self.end_claim(pairing, true);
            }
        }
    }

    /// Takes the next step with a lease, if it is quiet.
    fn settle(&mut self, id: Id) {
        let lease = &mut self.leases[id];
        if !lease.is_quiet() {
            return;
        }
        match &mut lease.kind {
            Kind::Block(block) if !block.pairings.is_empty() => {}
            Kind::Pairing(pairing) => {
                pairing.ticket = None;
                pairing.mapped.clear();
                if !self.finish(id) {
                    self.awaiting.push(id);
                }
            }
            _ => match self.leases.remove(id).map(|lease| lease.kind) {
                Some(Kind::Block(block)) => self.segments.give(block.room),
                Some(Kind::Seat(seat, registered)) => {
                    seat.board.leave(bit(seat.me));
                    self.spent_boards.push(registered);
                }
                _ => unreachable!("pairings are settled above"),
            },
        }
    }

    /// Ends a quiet pairing, if every other member has let go or died.
    fn finish(&mut self, id: Id) -> bool {
        let pairing = self.pairing_mut(id);
        (pairing.holders).retain(|(peer, ticket)| peer.holds(*ticket));
        if !pairing.holders.is_empty() {
            return false;
        }
        if let Some(seat) = pairing.seat.upgrade() {
            seat.free_lanes(pairing.scope);
        }
        let (block, pad) = (pairing.block, pairing.pad);
        self.leases.remove(id);
        pad.into_iter().for_each(|pad| self.segments.give(pad));
        (self.block_mut(block).pairings).retain(|link| link.pairing != id);
        self.settle(block);
        true
    }

    pub fn poll_peers(&mut self) {
        let mut awaiting = std::mem::take(&mut self.awaiting);
        awaiting.retain(|&id| !self.finish(id));
        self.awaiting = awaiting;
    }

    /// Whether this process is done with everything. Peers have mappings of their own.
    pub fn is_quiet(&self) -> bool {
        self.leases.values().all(Lease::is_quiet)
    }
}
