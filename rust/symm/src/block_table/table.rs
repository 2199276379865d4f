//! Adding and finding entries, and what holds them: references, the fence after them, streams,
//! graphs, collectives and peers.

use std::collections::VecDeque;
use std::sync::Arc;

use pinhold_core::PoolId;
use pinhold_core::driver::Stream;
use pinhold_core::history::{self, Action};
use pinhold_core::parts::{
    AddressMap, AllocatorInfo, Fence, Fences, HoldTracker, Holders, Holds, PendingEvent,
    is_capturing,
};
use pinhold_ipc::leases::Lease;
use rustc_hash::FxHashSet;
use slotmap::SlotMap;
use smallvec::SmallVec;

use super::entry::{Block, Entry, Id, Ids, Kind, Link, Pairing, Place, Registered};
use super::segments::{Segments, Span};
use crate::control_block::bit;
use crate::membership::Membership;
use crate::segment::Gpu;

/// A fence costs an event on every stream. A free pays for one at once only if the bytes that wait
/// are this many for each stream, and otherwise leaves it to the background thread.
const BYTES_WORTH_AN_EVENT: usize = 16 << 10;

pub(crate) struct BlockTable {
    allocator: Arc<AllocatorInfo>,
    pub(super) entries: SlotMap<Id, Entry>,
    /// The blocks that have an owner.
    by_address: AddressMap<Id>,
    /// The pairings that have references, and have had a view.
    viewed: FxHashSet<Id>,
    pub active: usize,

    /// Entries that lost their last reference during a capture, which may have used them.
    in_capture: Vec<Id>,
    /// Entries that wait for a fence to be requested, and their bytes.
    dropped: (Vec<Id>, usize),
    fenced: VecDeque<(Fence, Vec<Id>)>,
    pub fences: Fences,
    pub holders: Holders<Id>,
    /// Unused pairings that are not over.
    awaiting: Vec<Id>,

    pub pending_unpins: Vec<Registered>,
    pub segments: Segments,
}

impl BlockTable {
    pub fn new(gpu: &Gpu, allocator: Arc<AllocatorInfo>) -> Self {
        Self {
            allocator,
            entries: SlotMap::default(),
            by_address: AddressMap::default(),
            viewed: FxHashSet::default(),
            active: 0,
            in_capture: Vec::new(),
            dropped: (Vec::new(), 0),
            fenced: VecDeque::new(),
            fences: Fences::default(),
            holders: Holders::new(gpu.driver.clone()),
            awaiting: Vec::new(),
            pending_unpins: Vec::new(),
            segments: Segments::default(),
        }
    }

    /// The new entry has one reference.
    fn add(&mut self, kind: Kind) -> Id {
        let holds = Holds::OWNER;
        self.entries.insert(Entry { holds, kind })
    }

    fn is_referenced(&self, id: Id) -> bool {
        self.entries[id].holds.is_owned()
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
        if !self.is_referenced(block) {
            return false;
        }
        let links = self.block_mut(block).pairings.iter_mut();
        (links.filter(|link| link.pairing == id)).for_each(|link| link.team = Some(team));
        self.entries[id].holds.owners += 1;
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
        self.entries[id].holds.owners += 1;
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
        if !entry.holds.is_empty() {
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
                Some(Kind::Block(Block { span, size, .. })) => {
                    history::note_block(
                        &self.allocator,
                        Action::Reuse,
                        PoolId::DEFAULT,
                        span.start,
                        size,
                    );
                    self.segments.give(span);
                }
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

    pub fn awaits_peers(&self) -> bool {
        !self.awaiting.is_empty()
    }

    /// Whether this process is done with everything. Peers have mappings of their own.
    pub fn is_unused(&self) -> bool {
        self.entries.values().all(|entry| entry.holds.is_empty())
    }

    /// The bytes of the segments in which no block has an owner or a graph.
    pub fn releasable_bytes(&self) -> usize {
        let kept = self.entries.values().filter_map(|entry| match &entry.kind {
            Kind::Block(block) if entry.holds.owners + entry.holds.graphs > 0 => {
                Some(block.span.segment)
            }
            _ => None,
        });
        let len = |id| self.segments.get(id).segment.size();
        let kept: usize = FxHashSet::from_iter(kept).into_iter().map(len).sum();
        self.segments.reserved() - kept
    }

    pub fn is_capturing(&self) -> bool {
        let driver = &*self.holders.driver;
        (self.fences.streams().iter()).any(|&stream| is_capturing(driver, stream))
    }

    /// Ends one reference. True if a fence should be recorded now.
    pub fn release(&mut self, id: Id) -> bool {
        let is_last = self.entries[id].holds.owners == 1;
        self.end_reference(id, is_last && self.is_capturing());
        // The others should hear at once that a member has left.
        let is_membership = matches!(self.entries[id].kind, Kind::Membership(..));
        is_last
            && (is_membership
                || self.dropped.1 >= self.fences.streams().len() * BYTES_WORTH_AN_EVENT)
    }

    fn end_reference(&mut self, id: Id, in_capture: bool) {
        let entry = &mut self.entries[id];
        entry.holds.owners -= 1;
        if entry.holds.is_owned() {
            return;
        }
        entry.holds.streams += 1;
        if in_capture {
            self.in_capture.push(id);
        } else {
            self.dropped.0.push(id);
        }
        match &entry.kind {
            Kind::Block(block) => {
                history::note_block(
                    &self.allocator,
                    Action::Free,
                    PoolId::DEFAULT,
                    block.span.start,
                    block.size,
                );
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

    /// The events of a fence behind what has been dropped, to be recorded with no lock held.
    pub fn due_events(&mut self) -> Vec<PendingEvent<Fence>> {
        if !self.in_capture.is_empty() && !self.is_capturing() {
            self.dropped.0.append(&mut self.in_capture);
        }
        if !self.dropped.0.is_empty() && !self.fences.is_full() {
            let (dropped, _) = std::mem::take(&mut self.dropped);
            self.fenced.push_back((self.fences.request(), dropped));
        }
        self.fences.due_events(&*self.holders.driver)
    }

    pub fn poll_fences(&mut self) {
        self.fences.poll(&*self.holders.driver);
        while (self.fenced.front()).is_some_and(|&(fence, _)| self.fences.has_passed(fence)) {
            for id in self.fenced.pop_front().into_iter().flat_map(|(_, ids)| ids) {
                self.update(id, |holds| holds.streams -= 1);
            }
        }
    }

    /// Whether the fence after their last reference will cover `stream` for all of `ids`.
    pub fn will_fence(&self, stream: Stream, ids: &Ids) -> bool {
        self.fences.streams().contains(&stream) && ids.iter().all(|&id| self.is_referenced(id))
    }

    /// Tells the driver that the host waits for what has been freed. False if no event stands for
    /// any of that, and no other thread may be recording one.
    pub fn will_wait(&self) -> bool {
        let (driver, streams) = (&self.holders.driver, &self.holders.streams);
        let is_freed_on_a_stream =
            |(id, entry): (Id, &Entry)| entry.holds.streams > 0 && !self.is_referenced(id);
        self.fences.events.will_wait_for(&**driver, |_| true)
            | streams.will_wait_for(&**driver, |id| !self.is_referenced(id))
            || self.fences.events.has_pending()
            || streams.has_pending() && self.entries.iter().any(is_freed_on_a_stream)
    }

    /// All memory that a capture which is under way may have used. A membership is held where it is
    /// used.
    pub fn reachable_by_capture(&self) -> Ids {
        let referenced = self.entries.keys().filter(|&id| self.is_referenced(id));
        let all = referenced.chain(self.in_capture.clone());
        (all.filter(|&id| !matches!(self.entries[id].kind, Kind::Membership(..)))).collect()
    }

    /// The entries that work on `address` depends on. For an allocation that includes its pairings,
    /// since the same work may use the other members' sides.
    pub fn users_of(&self, address: usize) -> Ids {
        if let Some((id, block)) = self.block_at(address) {
            let pairings = block.pairings.iter().map(|link| link.pairing);
            let referenced = pairings.filter(|&pairing| self.is_referenced(pairing));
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

impl HoldTracker for BlockTable {
    type Key = Id;

    fn holders(&mut self) -> &mut Holders<Id> {
        &mut self.holders
    }

    fn update(&mut self, id: Id, change: impl FnOnce(&mut Holds)) {
        change(&mut self.entries[id].holds);
        self.release_if_unused(id);
    }
}
