//! Pinned memory, as segments that can be joined and taken apart.
//!
//! A segment is one registration. A copy cannot cross two, and undoing one waits for running
//! kernels, so neighbours cannot simply coalesce. Instead the pages of several segments are mapped
//! again, end to end, and registered as one. The old segments become its parts: they serve no new
//! block, but stay valid for the blocks that they have. A page is in exactly one outer segment, and
//! the arena has the free ranges of outer segments only.

use std::sync::Arc;

use pinhold_os::{Extent, Mapping};
use rustc_hash::{FxHashMap, FxHashSet};
use slotmap::SlotMap;

use super::plan::{Edges, Plan};
use crate::arena::{Arena, PAGE, Span};

slotmap::new_key_type! { pub(super) struct SegmentId; }

pub(super) type SegmentSpan = Span<SegmentId>;

/// A segment is released only whole, so a small block in one larger than this is costly.
pub(super) const WIDE: usize = 64 << 20;

/// The addresses of a segment.
pub(super) enum Pinned {
    Registered(Arc<Mapping>),
    /// From the driver's own allocator. Such memory cannot be joined.
    Allocated {
        address: usize,
        len: usize,
    },
}

#[derive(Clone, Copy)]
enum Part {
    Pages(Extent),
    Segment(SegmentId),
}

pub(super) struct Segment {
    pinned: Pinned,
    parts: Vec<Part>,
    /// The segment that this is a part of, and the offset in it.
    parent: Option<(SegmentId, usize)>,
    /// Bytes that were handed out at this segment's addresses.
    pub taken: usize,
    /// The most of those in the idle ceiling's current period.
    pub peak: usize,
    /// The period before that was one in which it was underused.
    pub was_underused: bool,
    /// A growth in flight will make it a part.
    is_joining: bool,
    /// It serves no new block, and joins nothing.
    closed: bool,
}

impl Segment {
    fn range(&self) -> (usize, usize) {
        match &self.pinned {
            Pinned::Registered(mapping) => (mapping.address(), mapping.size()),
            Pinned::Allocated { address, len } => (*address, *len),
        }
    }

    fn start(&self) -> usize {
        self.range().0
    }

    pub fn len(&self) -> usize {
        self.range().1
    }

    pub fn children(&self) -> impl Iterator<Item = SegmentId> {
        self.parts.iter().filter_map(|part| match part {
            Part::Segment(id) => Some(*id),
            Part::Pages(_) => None,
        })
    }

    fn own_pages(&self) -> impl Iterator<Item = Extent> {
        self.parts.iter().filter_map(|part| match part {
            Part::Pages(extent) => Some(*extent),
            Part::Segment(_) => None,
        })
    }

    /// The memory that goes when this segment does.
    fn own_bytes(&self) -> usize {
        match self.pinned {
            Pinned::Registered(_) => self.own_pages().map(|extent| extent.len).sum(),
            Pinned::Allocated { len, .. } => len,
        }
    }
}

/// The segments and free ranges that a plan has set aside while the driver works.
pub(super) struct Join {
    plan: Plan<SegmentId>,
    ranges: Vec<SegmentSpan>,
    /// The pages that go before and after the new ones.
    pub pages: [Vec<Extent>; 2],
}

/// What has left the block table, and is yet to be unpinned.
#[derive(Default)]
pub(super) struct Removed {
    pub pinned: Vec<Pinned>,
    pub pages: Vec<Extent>,
    pub bytes: usize,
}

#[derive(Default)]
pub(super) struct Segments {
    pub all: SlotMap<SegmentId, Segment>,
    /// The free ranges of narrow segments, of wide ones and of closed ones.
    arenas: [Arena<SegmentId>; 3],
    /// What may still be pinned only because some segments are closed.
    pub replacement_bytes: usize,
}

impl Segments {
    #[inline(always)]
    pub fn take(&mut self, capacity: usize, narrow_only: bool) -> Option<SegmentSpan> {
        let usable = &mut self.arenas[..if narrow_only { 1 } else { 2 }];
        let span = usable.iter_mut().find_map(|it| it.take(capacity))?;
        let segment = &mut self.all[span.segment];
        segment.taken += span.len;
        segment.peak = segment.peak.max(segment.taken);
        Some(span)
    }

    pub fn fits_in_wide(&self, capacity: usize) -> bool {
        self.arenas[1].fits(capacity)
    }

    #[inline(always)]
    pub fn give(&mut self, span: SegmentSpan) {
        self.all[span.segment].taken -= span.len;
        self.add_free(self.in_outer(span));
    }

    /// The segments that a plan can use.
    pub fn edges(&self) -> Vec<Edges<SegmentId>> {
        let is_joinable = |it: &Segment| !it.closed && matches!(it.pinned, Pinned::Registered(_));
        let joinable = self.outer().filter(|(_, segment)| is_joinable(segment));
        let edges = joinable.map(|(id, segment)| {
            let [head, tail] =
                (self.ends(id)).map(|end| end.map_or(0, |end| end.len / PAGE * PAGE));
            Edges {
                segment: id,
                len: segment.len(),
                head,
                tail,
            }
        });
        edges.filter(|edges| edges.head + edges.tail > 0).collect()
    }

    /// Keeps other threads from the free ranges that `plan` counts on.
    pub fn begin_join(&mut self, plan: Plan<SegmentId>) -> Join {
        let (mut ranges, mut pages) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (side, ids) in [(0, &plan.before[..]), (1, plan.after.as_slice())] {
            for &id in ids {
                let [head, tail] = self.ends(id);
                let range = [tail, head][side].expect("a plan joins free ends");
                self.remove_free(range);
                ranges.push(range);
                self.all[id].is_joining = true;
                self.collect_pages(id, &mut pages[side]);
            }
        }
        Join {
            plan,
            ranges,
            pages,
        }
    }

    /// Undoes [`begin_join`](Self::begin_join).
    pub fn cancel_join(&mut self, join: Join) -> Plan<SegmentId> {
        for range in join.ranges {
            self.all[range.segment].is_joining = false;
            self.add_free(range);
        }
        join.plan
    }

    /// Adds the segment that was made for `join`, and returns the mappings that it supersedes.
    pub fn add(
        &mut self,
        join: Join,
        pinned: Pinned,
        new_pages: Option<Extent>,
    ) -> Vec<Arc<Mapping>> {
        let plan = self.cancel_join(join);
        let before = plan.before.into_iter().map(Part::Segment);
        let rest = [new_pages.map(Part::Pages), plan.after.map(Part::Segment)];
        let parts = Vec::from_iter(before.chain(rest.into_iter().flatten()));
        let segment = Segment {
            pinned,
            parts: parts.clone(),
            parent: None,
            taken: 0,
            peak: 0,
            was_underused: false,
            is_joining: false,
            closed: false,
        };
        let id = self.all.insert(segment);
        let whole = self.whole(id);
        if parts.is_empty() {
            self.add_free(whole);
        }
        let (mut offset, mut superseded) = (0, Vec::new());
        for part in parts {
            offset += match part {
                Part::Pages(extent) => {
                    self.add_free(Span::new(id, whole.start + offset, extent.len));
                    extent.len
                }
                Part::Segment(child) => {
                    let child = &mut self.all[child];
                    child.parent = Some((id, offset));
                    if let Pinned::Registered(mapping) = &child.pinned {
                        superseded.push(mapping.clone());
                    }
                    child.len()
                }
            };
        }
        if !superseded.is_empty() {
            let is_inner = |range: &SegmentSpan| self.all[range.segment].parent.is_some();
            for range in self.free_ranges().filter(is_inner).collect::<Vec<_>>() {
                self.remove_free(range);
                self.add_free(self.in_outer(range));
            }
        }
        superseded
    }

    /// The bytes that [`remove_idle`](Self::remove_idle) could release.
    pub fn releasable(&self) -> usize {
        self.releasable_from(self.outer().map(|(_, segment)| segment))
    }

    pub fn releasable_from<'a>(&'a self, outer: impl IntoIterator<Item = &'a Segment>) -> usize {
        let mut next = Vec::from_iter(outer);
        let mut bytes = 0;
        while let Some(segment) = next.pop() {
            if segment.taken == 0 {
                bytes += segment.own_bytes();
                next.extend(segment.children().map(|id| &self.all[id]));
            }
        }
        bytes
    }

    /// The pages of the span's segment, and where it starts in them. `None` for the driver's own.
    pub fn pages_of(&self, span: SegmentSpan) -> Option<(Vec<Extent>, usize)> {
        let mut pages = Vec::new();
        self.collect_pages(span.segment, &mut pages);
        (!pages.is_empty()).then(|| (pages, span.start - self.all[span.segment].start()))
    }

    /// The outer segment that has the span's pages.
    pub fn outer_of(&self, span: SegmentSpan) -> SegmentId {
        self.in_outer(span).segment
    }

    /// Takes apart each segment that has no block, lies in an outer one that `among` accepts, and
    /// that `release` accepts. That is given the bytes released so far and the segment's.
    pub fn remove_idle(
        &mut self,
        among: impl Fn(&SegmentId) -> bool,
        release: impl Fn(usize, usize) -> bool,
    ) -> Removed {
        let mut free: FxHashMap<SegmentId, Vec<SegmentSpan>> = FxHashMap::default();
        for range in (self.free_ranges()).filter(|range| self.all[range.segment].taken == 0) {
            free.entry(range.segment).or_default().push(range);
        }
        let mut gone = Removed::default();
        let mut next: Vec<_> = self.outer().map(|(id, _)| id).filter(among).collect();
        while let Some(id) = next.pop() {
            let segment = &self.all[id];
            if segment.taken > 0 || !release(gone.bytes, segment.own_bytes()) {
                continue;
            }
            let ranges = free.remove(&id).unwrap_or_default();
            ranges.iter().for_each(|&range| self.remove_free(range));
            let segment = self.all.remove(id).expect("indexed above");
            for child in segment.children() {
                let (_, offset) = self.all[child].parent.take().expect("a part has a parent");
                let (whole, start) = (self.whole(child), segment.start() + offset);
                let inside = ranges.iter().map(|it| it.clip(start, start + whole.len));
                for range in inside.filter(|range| range.len > 0) {
                    let range = Span::new(child, range.start - start + whole.start, range.len);
                    self.add_free(range);
                    free.entry(child).or_default().push(range);
                }
                next.push(child);
            }
            gone.bytes += segment.own_bytes();
            gone.pages.extend(segment.own_pages());
            gone.pinned.push(segment.pinned);
        }
        let unused = (self.all.iter()).filter(|(_, it)| it.parent.is_some() && it.taken == 0);
        for id in unused.map(|(id, _)| id).collect::<Vec<_>>() {
            gone.pinned.push(self.dissolve_into_parent(id));
        }
        gone
    }

    /// Drops an inner segment's registration. Its parts become its parent's.
    fn dissolve_into_parent(&mut self, id: SegmentId) -> Pinned {
        let segment = self.all.remove(id).expect("a listed segment");
        let (parent, base) = segment.parent.expect("an inner segment");
        for child in segment.children() {
            let link = &mut self.all[child].parent;
            *link = link.map(|(_, offset)| (parent, base + offset));
        }
        let parts = &mut self.all[parent].parts;
        let at =
            (parts.iter()).position(|part| matches!(part, Part::Segment(child) if *child == id));
        let at = at.expect("a parent lists its parts");
        parts.splice(at..=at, segment.parts);
        segment.pinned
    }

    pub fn closed(&self) -> FxHashSet<SegmentId> {
        let closed = self.all.iter().filter(|(_, segment)| segment.closed);
        closed.map(|(id, _)| id).collect()
    }

    /// False if none was closed.
    pub fn reopen(&mut self) -> bool {
        let closed = self.closed();
        self.set_closed(&closed, false);
        !closed.is_empty()
    }

    pub fn set_closed(&mut self, ids: &FxHashSet<SegmentId>, closed: bool) {
        if ids.is_empty() {
            return;
        }
        let ranges = Vec::from_iter(self.free_ranges().filter(|r| ids.contains(&r.segment)));
        ranges.iter().for_each(|&range| self.remove_free(range));
        ids.iter().for_each(|&id| self.all[id].closed = closed);
        ranges.iter().for_each(|&range| self.add_free(range));
    }

    fn tier(&self, id: SegmentId) -> usize {
        match &self.all[id] {
            segment if segment.closed => 2,
            segment => usize::from(segment.len() > WIDE),
        }
    }

    fn add_free(&mut self, range: SegmentSpan) {
        self.arenas[self.tier(range.segment)].give(range);
    }

    fn remove_free(&mut self, range: SegmentSpan) {
        self.arenas[self.tier(range.segment)].remove(range);
    }

    fn free_ranges(&self) -> impl Iterator<Item = SegmentSpan> {
        self.arenas.iter().flat_map(Arena::ranges)
    }

    /// The outer segments that no growth is joining.
    pub fn outer(&self) -> impl Iterator<Item = (SegmentId, &Segment)> {
        (self.all.iter()).filter(|(_, segment)| segment.parent.is_none() && !segment.is_joining)
    }

    fn whole(&self, id: SegmentId) -> SegmentSpan {
        let (start, len) = self.all[id].range();
        Span::new(id, start, len)
    }

    /// The free ranges at the head and the tail.
    fn ends(&self, id: SegmentId) -> [Option<SegmentSpan>; 2] {
        let (whole, arena) = (self.whole(id), &self.arenas[self.tier(id)]);
        [arena.starting_at(whole.start), arena.ending_at(whole.end())]
    }

    /// The same bytes, at their addresses in the outer segment.
    fn in_outer(&self, mut span: SegmentSpan) -> SegmentSpan {
        while let Some((parent, offset)) = self.all[span.segment].parent {
            let within = span.start - self.all[span.segment].start();
            span = Span::new(parent, self.all[parent].start() + offset + within, span.len);
        }
        span
    }

    fn collect_pages(&self, id: SegmentId, pages: &mut Vec<Extent>) {
        let mut next = vec![Part::Segment(id)];
        while let Some(part) = next.pop() {
            match part {
                Part::Pages(extent) => pages.push(extent),
                Part::Segment(id) => next.extend(self.all[id].parts.iter().rev()),
            }
        }
    }

    /// Panics unless `blocks` and the free ranges tile the outer segments exactly.
    pub fn check(&self, blocks: impl Iterator<Item = SegmentSpan> + Clone, reserved: usize) {
        for (id, segment) in &self.all {
            let own = blocks.clone().filter(|block| block.segment == id);
            assert_eq!(segment.taken, own.map(|block| block.len).sum());
            let children: usize = segment.children().map(|child| self.all[child].len()).sum();
            assert_eq!(segment.len(), segment.own_bytes() + children);
        }
        let mut tiles =
            Vec::from_iter(blocks.map(|it| self.in_outer(it)).chain(self.free_ranges()));
        tiles.sort_by_key(|tile| tile.start);
        let are_apart = tiles.is_sorted_by(|a, b| a.end() <= b.start);
        assert!(are_apart, "bytes are in use twice");
        for tile in &tiles {
            let whole = self.whole(tile.segment);
            assert!(self.all[tile.segment].parent.is_none());
            assert_eq!(tile.clip(whole.start, whole.end()), *tile);
        }
        assert_eq!(tiles.iter().map(|tile| tile.len).sum::<usize>(), reserved);
        assert_eq!(reserved, self.outer().map(|(_, it)| it.len()).sum());
    }
}
