//! What keeps a lease from being quiet: claims, the fence after them, streams and graphs.

use pinhold_core::Driver;
use pinhold_core::driver::{Capture, Stream};
use pinhold_core::parts::{Fence, ToMark};

use super::{Id, Ids, Kind, Ledger};

/// A fence costs an event on every stream. A free pays for one at once only if the bytes that wait
/// are this many for each stream, and otherwise leaves it to the janitor.
const BYTES_WORTH_AN_EVENT: usize = 16 << 10;

impl Ledger {
    fn is_capturing(&self, driver: &dyn Driver) -> bool {
        let is_active = |&stream: &Stream| matches!(driver.capture(stream), Ok(Capture::Active(_)));
        self.fences.streams().iter().any(is_active)
    }

    /// Ends one claim. True if a fence should be raised now.
    pub fn let_go(&mut self, id: Id, driver: &dyn Driver) -> bool {
        let is_last = self.leases[id].claims == 1;
        self.end_claim(id, is_last && self.is_capturing(driver));
        // The others should hear at once that a member has left.
        let is_seat = matches!(self.leases[id].kind, Kind::Seat(..));
        is_last && (is_seat || self.dropped.1 >= self.fences.streams().len() * BYTES_WORTH_AN_EVENT)
    }

    pub(super) fn end_claim(&mut self, id: Id, in_capture: bool) {
        let lease = &mut self.leases[id];
        lease.claims -= 1;
        if lease.claims > 0 {
            return;
        }
        lease.streams += 1;
        if in_capture {
            self.in_capture.push(id);
        } else {
            self.dropped.0.push(id);
        }
        match &lease.kind {
            Kind::Block(block) => {
                self.dropped.1 += block.room.len;
                self.active -= usize::from(block.is_active);
                self.by_address.remove(block.room.start);
                for pairing in self.unpair(id, |_| true) {
                    self.end_claim(pairing, in_capture);
                }
            }
            Kind::Pairing(_) => _ = self.viewed.remove(&id),
            Kind::Seat(..) => {}
        }
    }

    /// The marks that are due, to be taken with no lock held.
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
            self.leases[id].streams -= 1;
            self.settle(id);
        }
        while let Some((_, ids)) = self.graphs.next_ended() {
            for id in ids {
                self.leases[id].graphs -= 1;
                self.settle(id);
            }
        }
    }

    /// `None` where the fence will cover the stream anyway.
    pub fn hold_for_stream(&mut self, stream: Stream, ids: Ids) -> Option<ToMark<Id>> {
        let has_its_fence_ahead = |&id: &Id| self.leases[id].claims > 0;
        if ids.is_empty()
            || self.fences.streams().contains(&stream) && ids.iter().all(has_its_fence_ahead)
        {
            return None;
        }
        ids.iter().for_each(|&id| self.leases[id].streams += 1);
        Some(self.streams.start_marking(ids, stream))
    }

    pub fn hold_for_graph(&mut self, driver: &dyn Driver, stream: Stream, capture: u64, ids: &Ids) {
        if ids.is_empty() {
            return;
        }
        let graph = self.graphs.open_capture(driver, stream, capture);
        for &id in ids {
            self.leases[id].graphs += u32::from(self.graphs.add(graph, id));
        }
    }

    pub fn hold_for_collective(&mut self, address: usize) -> Ids {
        let ids = self.users_of(address);
        ids.iter().for_each(|&id| self.leases[id].collectives += 1);
        ids
    }

    pub fn end_collective(&mut self, id: Id) {
        self.leases[id].collectives -= 1;
        self.settle(id);
    }

    /// All memory that a capture which is under way may have used. A seat is held where it is used.
    pub fn within_reach(&self) -> Ids {
        let claimed = self.leases.iter().filter(|(_, lease)| lease.claims > 0);
        let all = claimed.map(|(id, _)| id).chain(self.in_capture.clone());
        (all.filter(|&id| !matches!(self.leases[id].kind, Kind::Seat(..)))).collect()
    }

    /// The leases that work on `address` depends on. For an allocation that includes its pairings,
    /// since the same work may use the other members' sides.
    pub fn users_of(&self, address: usize) -> Ids {
        if let Some((id, block)) = self.block_at(address) {
            let pairings = block.pairings.iter().map(|link| link.pairing);
            let claimed = pairings.filter(|&pairing| self.leases[pairing].claims > 0);
            return claimed.chain([id]).collect();
        }
        let has_it = |id: &Id| {
            let Kind::Pairing(pairing) = &self.leases[*id].kind else {
                return false;
            };
            let size = self.block(pairing.block).size.max(1);
            (pairing.sides.iter()).any(|&[start, _]| address.wrapping_sub(start) < size)
        };
        self.viewed.iter().copied().filter(has_it).collect()
    }
}
