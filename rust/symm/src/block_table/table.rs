//! Adding and finding entries, and what holds them: references, the fence after them, streams,
//! graphs, collectives and peers.

use std::collections::VecDeque;
use std::sync::Arc;

use pinhold_core::Driver;
use pinhold_core::driver::{Capture, Stream};
use pinhold_core::parts::{AddressMap, Fence, Fences, GraphHolds, StreamHolds, ToMark};
use pinhold_ipc::leases::Lease;
use rustc_hash::FxHashSet;
use slotmap::SlotMap;
use smallvec::SmallVec;

use super::entry::{Block, Entry, Id, Ids, Kind, Link, Pairing, Place, Registered};
use super::segments::{Segments, Span};
use crate::control_block::bit;
use crate::membership::Membership;

/// A fence costs an event on every stream. A free pays for one at once only if the bytes that wait
/// are this many for each stream, and otherwise leaves it to the background thread.
const BYTES_WORTH_AN_EVENT: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct BlockTable {
    pub(super) entries: SlotMap<Id, Entry>,
    /// The blocks that have an owner.
    by_address: AddressMap<Id>,
    /// The pairings that have references, and have had a view.
    viewed: FxHashSet<Id>,
    pub active: usize,

    /// Entries that lost their last reference during a capture, which may have used them.
    in_capture: Vec<Id>,
    /// Entries that wait for a fence to be raised, and their bytes.
    dropped: (Vec<Id>, usize),
    fenced: VecDeque<(Fence, Vec<Id>)>,
    pub fences: Fences,
    pub streams: StreamHolds<Id>,
    graphs: GraphHolds<Id>,
    /// Unused pairings that are not over.
    awaiting: Vec<Id>,

    pub pending_unpins: Vec<Registered>,
    pub segments: Segments,
}

impl BlockTable {
    /// The new entry has one reference.
    fn add(&mut self, kind: Kind) -> Id {
        self.entries.insert(Entry {
            references: 1,
            streams: 0,
            graphs: 0,
            collectives: 0,
            kind,
        })
    }

    pub fn add_membership(&mut self, membership: Arc<Membership>, registered: Registered) -> Id {
        self.add(Kind::Membership(membership, registered))
    }

    pub fn add_block(&mut self, span: Span, size: usize, is_active: bool) -> Id {
        let id = self.add(Kind::Block(Block {
            span,
            size,
            is_active,
            pairings: SmallVec::new(),
        }));
        self.by_address.insert(span.start, id);
        self.active += usize::from(is_active);
        id
    }

    /// A pairing that holds `block` from now on, though no rendezvous finds it yet.
    pub fn add_pairing(
        &mut self,
        block: Id,
        membership: &Arc<Membership>,
        lease: Lease,
        pad: Option<Span>,
        is_part: bool,
    ) -> Id {
        let pairing = self.add(Kind::Pairing(Pairing {
            block,
            membership: Arc::downgrade(membership),
            pad,
            lease: Some(lease),
            scope: 0,
            holders: Vec::new(),
            sides: Vec::new(),
            common_size: 0,
            mapped: Vec::new(),
        }));
        self.block_mut(block).pairings.push(Link {
            team: None,
            pairing,
            is_part,
        });
        pairing
    }

    #[inline]
    pub(super) fn block(&self, id: Id) -> &Block {
        match &self.entries[id].kind {
            Kind::Block(block) => block,
            _ => unreachable!("the id is a block's"),
        }
    }

    pub fn place_of_block(&self, id: Id) -> Option<Place> {
        match &self.entries[id].kind {
            Kind::Block(block) => Some(block.place()),
            _ => None,
        }
    }

    fn block_mut(&mut self, id: Id) -> &mut Block {
        match &mut self.entries[id].kind {
            Kind::Block(block) => block,
            _ => unreachable!("the id is a block's"),
        }
    }

    pub fn pairing_mut(&mut self, id: Id) -> &mut Pairing {
        match &mut self.entries[id].kind {
            Kind::Pairing(pairing) => pairing,
            _ => unreachable!("the id is a pairing's"),
        }
    }

    /// The block that has an owner, and has `address`.
    #[inline]
    pub fn block_at(&self, address: usize) -> Option<(Id, &Block)> {
        let id = self.by_address.at_or_below(address)?;
        let block = self.block(id);
        (address - block.span.start < block.size.max(1)).then_some((id, block))
    }

    /// Lets rendezvous in `team` find the pairing. False if its block has lost its owner.
    pub fn pair(&mut self, id: Id, team: Id) -> bool {
        let block = self.pairing_mut(id).block;
        if self.entries[block].references == 0 {
            return false;
        }
        let links = self.block_mut(block).pairings.iter_mut();
        (links.filter(|link| link.pairing == id)).for_each(|link| link.team = Some(team));
        self.entries[id].references += 1;
        true
    }

    /// The pairing and its block, if a rendezvous in `team` still finds it.
    pub fn paired(&self, id: Id, team: Id) -> Option<(&Pairing, &Block)> {
        let Kind::Pairing(pairing) = &self.entries.get(id)?.kind else {
            return None;
        };
        let block = self.block(pairing.block);
        let is_it = |link: &Link| (link.pairing, link.team) == (id, Some(team));
        block.pairings.iter().any(is_it).then_some((pairing, block))
    }

    /// Adds a reference to a pairing that has one.
    pub fn reference_pairing(&mut self, id: Id) {
        self.entries[id].references += 1;
        self.viewed.insert(id);
    }

    /// Ends the references of `block` on its pairings in the teams that `is_ended` picks.
    fn unpair(&mut self, block: Id, is_ended: impl Fn(Id) -> bool) -> Ids {
        let links = self.block_mut(block).pairings.iter_mut();
        let ended =
            links.filter_map(|link| link.team.take_if(|t| is_ended(*t)).map(|_| link.pairing));
        ended.collect()
    }

    /// Makes one handle stale. If true, its block's reference is now the caller's to release.
    pub fn unpair_one(&mut self, id: Id, team: Id) -> bool {
        let Some(block) = self.paired(id, team).map(|(pairing, _)| pairing.block) else {
            return false;
        };
        let links = self.block_mut(block).pairings.iter_mut();
        (links.filter(|link| link.pairing == id)).for_each(|link| link.team = None);
        true
    }

    /// Every handle of the team goes stale. The membership's own `release` follows.
    pub fn unpair_team(&mut self, team: Id) {
        let is_block = |&id: &Id| matches!(self.entries[id].kind, Kind::Block(_));
        for block in Vec::from_iter(self.entries.keys().filter(is_block)) {
            for pairing in self.unpair(block, |other| other == team) {
                // Whether a capture is under way is found out when a fence is next due.
                self.end_reference(pairing, true);
            }
        }
    }

    /// Takes the next step with an entry, if it is unused.
    fn release_if_unused(&mut self, id: Id) {
        let entry = &mut self.entries[id];
        if !entry.is_unused() {
            return;
        }
        match &mut entry.kind {
            Kind::Block(block) if !block.pairings.is_empty() => {}
            Kind::Pairing(pairing) => {
                pairing.lease = None;
                pairing.mapped.clear();
                if !self.finish(id) {
                    self.awaiting.push(id);
                }
            }
            _ => match self.entries.remove(id).map(|entry| entry.kind) {
                Some(Kind::Block(block)) => self.segments.give(block.span),
                Some(Kind::Membership(membership, registered)) => {
                    membership.control.leave(bit(membership.me));
                    self.pending_unpins.push(registered);
                }
                _ => unreachable!("pairings are matched above"),
            },
        }
    }

    /// Ends an unused pairing, if every other member has let go or died.
    fn finish(&mut self, id: Id) -> bool {
        let pairing = self.pairing_mut(id);
        (pairing.holders).retain(|(peer, lease)| peer.holds(*lease));
        if !pairing.holders.is_empty() {
            return false;
        }
        if let Some(membership) = pairing.membership.upgrade() {
            membership.free_slots(pairing.scope);
        }
        let (block, pad) = (pairing.block, pairing.pad);
        self.entries.remove(id);
        pad.into_iter().for_each(|pad| self.segments.give(pad));
        (self.block_mut(block).pairings).retain(|link| link.pairing != id);
        self.release_if_unused(block);
        true
    }

    pub fn poll_peers(&mut self) {
        let mut awaiting = std::mem::take(&mut self.awaiting);
        awaiting.retain(|&id| !self.finish(id));
        self.awaiting = awaiting;
    }

    /// Whether this process is done with everything. Peers have mappings of their own.
    pub fn is_unused(&self) -> bool {
        self.entries.values().all(Entry::is_unused)
    }

    fn is_capturing(&self, driver: &dyn Driver) -> bool {
        let is_active = |&stream: &Stream| matches!(driver.capture(stream), Ok(Capture::Active(_)));
        self.fences.streams().iter().any(is_active)
    }

    /// Ends one reference. True if a fence should be raised now.
    pub fn release(&mut self, id: Id, driver: &dyn Driver) -> bool {
        let is_last = self.entries[id].references == 1;
        self.end_reference(id, is_last && self.is_capturing(driver));
        // The others should hear at once that a member has left.
        let is_membership = matches!(self.entries[id].kind, Kind::Membership(..));
        is_last
            && (is_membership
                || self.dropped.1 >= self.fences.streams().len() * BYTES_WORTH_AN_EVENT)
    }

    fn end_reference(&mut self, id: Id, in_capture: bool) {
        let entry = &mut self.entries[id];
        entry.references -= 1;
        if entry.references > 0 {
            return;
        }
        entry.streams += 1;
        if in_capture {
            self.in_capture.push(id);
        } else {
            self.dropped.0.push(id);
        }
        match &entry.kind {
            Kind::Block(block) => {
                self.dropped.1 += block.span.len;
                self.active -= usize::from(block.is_active);
                self.by_address.remove(block.span.start);
                for pairing in self.unpair(id, |_| true) {
                    self.end_reference(pairing, in_capture);
                }
            }
            Kind::Pairing(_) => _ = self.viewed.remove(&id),
            Kind::Membership(..) => {}
        }
    }

    /// The events that are due, to be recorded with no lock held.
    pub fn start_marking(&mut self, driver: &dyn Driver) -> (Vec<ToMark<Fence>>, Vec<ToMark<Id>>) {
        if !self.in_capture.is_empty() && !self.is_capturing(driver) {
            self.dropped.0.append(&mut self.in_capture);
        }
        if !self.dropped.0.is_empty() && !self.fences.is_full() {
            let (dropped, _) = std::mem::take(&mut self.dropped);
            self.fenced.push_back((self.fences.ahead(), dropped));
        }
        (self.fences.raise(driver), self.streams.unpark(driver))
    }

    pub fn poll_streams(&mut self, driver: &dyn Driver) {
        let mut ended = Vec::new();
        self.fences.poll(driver);
        while let Some((fence, ids)) = self.fenced.front_mut()
            && self.fences.has_passed(*fence)
        {
            ended.append(ids);
            self.fenced.pop_front();
        }
        // A hold whose event cannot be queried stays.
        let _ = self.streams.poll(driver, |id| ended.push(id));
        for id in ended {
            self.entries[id].streams -= 1;
            self.release_if_unused(id);
        }
        while let Some((_, ids)) = self.graphs.next_ended() {
            for id in ids {
                self.entries[id].graphs -= 1;
                self.release_if_unused(id);
            }
        }
    }

    /// `None` where the fence will cover the stream anyway.
    pub fn hold_for_stream(&mut self, stream: Stream, ids: Ids) -> Option<ToMark<Id>> {
        let has_its_fence_ahead = |&id: &Id| self.entries[id].references > 0;
        if ids.is_empty()
            || self.fences.streams().contains(&stream) && ids.iter().all(has_its_fence_ahead)
        {
            return None;
        }
        ids.iter().for_each(|&id| self.entries[id].streams += 1);
        Some(self.streams.start_marking(ids, stream))
    }

    pub fn hold_for_graph(&mut self, driver: &dyn Driver, stream: Stream, capture: u64, ids: &Ids) {
        if ids.is_empty() {
            return;
        }
        let graph = self.graphs.open_capture(driver, stream, capture);
        for &id in ids {
            self.entries[id].graphs += u32::from(self.graphs.add(graph, id));
        }
    }

    pub fn hold_for_collective(&mut self, address: usize) -> Ids {
        let ids = self.users_of(address);
        ids.iter().for_each(|&id| self.entries[id].collectives += 1);
        ids
    }

    pub fn end_collective(&mut self, id: Id) {
        self.entries[id].collectives -= 1;
        self.release_if_unused(id);
    }

    /// All memory that a capture which is under way may have used. A membership is held where it is
    /// used.
    pub fn reachable_by_capture(&self) -> Ids {
        let referenced = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.references > 0);
        let all = referenced.map(|(id, _)| id).chain(self.in_capture.clone());
        (all.filter(|&id| !matches!(self.entries[id].kind, Kind::Membership(..)))).collect()
    }

    /// The entries that work on `address` depends on. For an allocation that includes its pairings,
    /// since the same work may use the other members' sides.
    pub fn users_of(&self, address: usize) -> Ids {
        if let Some((id, block)) = self.block_at(address) {
            let pairings = block.pairings.iter().map(|link| link.pairing);
            let referenced = pairings.filter(|&pairing| self.entries[pairing].references > 0);
            return referenced.chain([id]).collect();
        }
        let has_it = |id: &Id| {
            let Kind::Pairing(pairing) = &self.entries[*id].kind else {
                return false;
            };
            let size = self.block(pairing.block).size.max(1);
            (pairing.sides.iter()).any(|&[start, _]| address.wrapping_sub(start) < size)
        };
        self.viewed.iter().copied().filter(has_it).collect()
    }
}
