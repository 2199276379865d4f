//! An endpoint's own segments, and what is free in them.

use std::sync::Arc;

use pinhold_core::Stats;
use pinhold_core::parts::{Arena, Search, Span};
use slotmap::SlotMap;

use crate::segment::Segment;
use crate::tickets::Ticket;

slotmap::new_key_type! { pub(crate) struct SegmentId; }

/// A range in one of the segments.
pub(crate) type Room = Span<SegmentId>;

/// Peers keep the segment mapped while its ticket is valid.
pub(crate) struct Own {
    pub ticket: Ticket,
    pub segment: Arc<Segment>,
}

#[derive(Default)]
pub(crate) struct Segments {
    all: SlotMap<SegmentId, Own>,
    arena: Arena<SegmentId>,
    /// Zeros, for signal pads.
    pads: Option<Room>,
    /// Only what is reserved, and what is taken of that.
    pub stats: Stats,
}

impl Segments {
    pub fn get(&self, id: SegmentId) -> &Own {
        &self.all[id]
    }

    pub fn reserved(&self) -> usize {
        self.stats.reserved_bytes.current as usize
    }

    pub fn take(&mut self, capacity: usize) -> Option<Room> {
        let room = (self.arena.take(capacity, Search::Quick))
            .or_else(|| self.arena.take(capacity, Search::Thorough))?;
        self.stats.active_bytes.set(self.active() + room.len);
        Some(room)
    }

    fn active(&self) -> usize {
        self.stats.active_bytes.current as usize
    }

    pub fn give(&mut self, room: Room) {
        self.stats.active_bytes.set(self.active() - room.len);
        self.arena.give(room);
    }

    fn whole(&self, segment: SegmentId) -> Room {
        let Segment { address, len, .. } = *self.all[segment].segment;
        Room {
            segment,
            start: address,
            len,
        }
    }

    fn count(&mut self, reserved: usize) {
        self.stats.reserved_bytes.set(reserved);
        self.stats.reserved_extents.set(self.all.len());
    }

    /// Adds a segment that has room for `capacity`, and takes that.
    pub fn add(&mut self, own: Own, capacity: usize) -> Room {
        let id = self.all.insert(own);
        let whole = self.whole(id);
        self.count(self.reserved() + whole.len);
        self.stats.driver_allocations += 1;
        self.arena.give(whole);
        self.take(capacity).expect("the new segment has room")
    }

    /// The segments that are wholly free, to be dropped with no lock held.
    #[must_use]
    pub fn take_idle(&mut self) -> Vec<Own> {
        let wholes: Vec<_> = self.all.keys().map(|id| self.whole(id)).collect();
        let mut idle = Vec::new();
        for whole in wholes {
            if self.arena.starting_at(whole.start) == Some(whole) {
                self.arena.remove(whole);
                idle.extend(self.all.remove(whole.segment));
                self.count(self.reserved() - whole.len);
            }
        }
        idle
    }

    pub fn take_pad(&mut self, len: usize) -> Option<Room> {
        let stock = self.pads.filter(|stock| stock.len >= len)?;
        self.pads = Some(stock.clip(stock.start + len, usize::MAX));
        Some(stock.clip(0, stock.start + len))
    }

    /// Frees what is left of the stock of pads, and starts another.
    pub fn restock_pads(&mut self, stock: Option<Room>) {
        if let Some(rest) = std::mem::replace(&mut self.pads, stock) {
            self.give(rest);
        }
    }
}
