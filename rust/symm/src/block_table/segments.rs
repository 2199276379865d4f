//! An endpoint's own segments, and what is free in them.

use std::sync::Arc;

use pinhold_core::Stats;
use pinhold_core::parts::Arena;
use pinhold_ipc::leases::Lease;
use slotmap::SlotMap;

use crate::segment::Segment;

slotmap::new_key_type! { pub(crate) struct SegmentId; }

/// A range in one of the segments.
pub(crate) type Span = pinhold_core::parts::Span<SegmentId>;

/// Peers keep the segment mapped while its lease is valid.
pub(crate) struct OwnSegment {
    pub lease: Lease,
    pub segment: Arc<Segment>,
}

#[derive(Default)]
pub(crate) struct Segments {
    all: SlotMap<SegmentId, OwnSegment>,
    arena: Arena<SegmentId>,
    /// Zeros, for signal pads.
    pads: Option<Span>,
    /// Only what is reserved, and what is taken of that.
    pub stats: Stats,
}

impl Segments {
    pub fn get(&self, id: SegmentId) -> &OwnSegment {
        &self.all[id]
    }

    pub fn reserved(&self) -> usize {
        self.stats.reserved_bytes.current as usize
    }

    pub fn take(&mut self, capacity: usize) -> Option<Span> {
        let span = self.arena.take(capacity)?;
        self.stats.active_bytes.add(span.len);
        Some(span)
    }

    pub fn give(&mut self, span: Span) {
        self.stats.active_bytes.remove(span.len);
        self.arena.give(span);
    }

    fn whole(&self, segment: SegmentId) -> Span {
        let mapping = &self.all[segment].segment;
        Span::new(segment, mapping.address, mapping.size())
    }

    /// Adds a segment that has room for `capacity`, and takes that.
    pub fn add(&mut self, own: OwnSegment, capacity: usize) -> Span {
        let id = self.all.insert(own);
        let whole = self.whole(id);
        self.stats.reserved_bytes.add(whole.len);
        self.stats.reserved_extents.add(1);
        self.stats.driver_allocations += 1;
        self.arena.give(whole);
        self.take(capacity).expect("the new segment has room")
    }

    /// The segments that are wholly free, to be dropped with no lock held.
    #[must_use]
    pub fn take_idle(&mut self) -> Vec<OwnSegment> {
        let wholes: Vec<_> = self.all.keys().map(|id| self.whole(id)).collect();
        let mut idle = Vec::new();
        for whole in wholes {
            if self.arena.starting_at(whole.start) == Some(whole) {
                self.arena.remove(whole);
                idle.extend(self.all.remove(whole.segment));
                self.stats.reserved_bytes.remove(whole.len);
                self.stats.reserved_extents.remove(1);
            }
        }
        idle
    }

    pub fn take_pad(&mut self, len: usize) -> Option<Span> {
        let zeroed = self.pads.filter(|zeroed| zeroed.len >= len)?;
        self.pads = Some(zeroed.clip(zeroed.start + len, usize::MAX));
        Some(zeroed.clip(0, zeroed.start + len))
    }

    /// Frees what is left of the span for signal pads, and starts another.
    pub fn replace_zeroed(&mut self, zeroed: Option<Span>) {
        if let Some(rest) = std::mem::replace(&mut self.pads, zeroed) {
            self.give(rest);
        }
    }
}
