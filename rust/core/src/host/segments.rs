//! Pinned memory, as segments that can share pages.
//!
//! A segment is one registration. A copy cannot cross two, and undoing one waits for running
//! kernels, so neighbours cannot simply coalesce. Instead pages are mapped again, end to end, and
//! registered as a new segment. The arenas have each free byte once, at its page's home. A *join*
//! becomes the home of all its pages, and a *stitch* only of its new ones. A block may lie in any
//! segment, and takes its bytes from their homes.
//!
//! CUDA's mapped host pages (`cuMemCreate` on a host location) would coalesce without this. But on
//! driver 580, `cudaHostGetDevicePointer` on them succeeds and returns the start of the mapping,
//! whatever the offset, so a kernel would silently read another block. They also slow `fork` in
//! proportion to their size.

use std::sync::Arc;

use pinhold_os::{Extent, Mapping};
use rustc_hash::FxHashSet;
use slotmap::SlotMap;

use super::layout::{Kind, Layout};
use super::page_map::{Offsets, PageMap, SegmentId, SegmentSpan};
use super::segment::{Pinned, Segment, WIDE};
use crate::arena::{Arena, PAGE, SMALL, merge_adjacent};

/// A page takes about as long to register as to copy. So stitches that only save memory get this
/// share of the bytes that are served.
const STITCHED_SHARE: usize = 16;

/// Shorter free ranges are no part of a stitch. There may be millions.
pub(super) const LEAST_STITCHED: usize = 16 << 10;

const NARROW: usize = 0;
const WIDE_ONES: usize = 1;
const CLOSED: usize = 2;

/// Which segments a block may lie in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placement {
    Narrow,
    /// Not as the only block of a segment that is [too long](Segment::is_too_long_for) for it.
    InProportion,
    Anywhere,
}

#[inline]
fn is_allowed(segment: &Segment, capacity: usize, placement: Placement) -> bool {
    placement == Placement::Anywhere || !segment.is_too_long_for(capacity)
}

/// What a layout has set aside while the driver works.
pub(super) struct Growth {
    layout: Layout,
    /// They keep its old pages pinned.
    homes: Vec<SegmentId>,
    /// The pages that go before and after the new ones.
    pub pages: [Vec<Extent>; 2],
}

/// What has left the block table, and is yet to be unpinned.
#[derive(Default)]
pub(super) struct Removed {
    pub pinned: Vec<Pinned>,
    pub pages: Vec<Extent>,
    pub bytes: usize,
    /// How many calls' pages are now all gone.
    pub extents: usize,
}

#[derive(Default)]
pub(super) struct Segments {
    pub all: SlotMap<SegmentId, Segment>,
    pub pages: PageMap,
    /// The free ranges of narrow segments, of wide ones and of closed ones.
    arenas: [Arena<SegmentId>; 3],
    /// The last segment that served a block away from home.
    last_stitch: SegmentId,
    /// The length of all segments, and the old pages of those on their way.
    pub mapped: usize,
    /// The bytes of all blocks so far.
    served: usize,
    /// What stitches have had of their share of those.
    stitched: usize,
    /// Whether memory was so short that the bound on `mapped` had to be passed.
    pub is_past_bound: bool,
    /// What may still be pinned only because some segments are closed.
    pub replacement_bytes: usize,
}

impl Segments {
    #[inline(always)]
    pub fn take(&mut self, capacity: usize, placement: Placement) -> Option<SegmentSpan> {
        let span = match self.arenas[NARROW].take(capacity) {
            None if placement != Placement::Narrow => self.take_if_not_narrow(capacity, placement),
            found => found,
        }?;
        self.all[span.segment].count_taken(capacity);
        self.served = self.served.saturating_add(capacity);
        Some(span)
    }

    fn take_if_not_narrow(&mut self, capacity: usize, placement: Placement) -> Option<SegmentSpan> {
        let arena = &mut self.arenas[WIDE_ONES];
        let Some(fit) = arena.best_fit(capacity) else {
            return (capacity > SMALL).then(|| self.take_from_any_stitch(capacity, placement))?;
        };
        let range = arena.range_of(fit);
        match is_allowed(&self.all[range.segment], capacity, placement) {
            true => Some(arena.take_from(fit, capacity)),
            false => self.take_from_narrow_stitch(range, capacity),
        }
    }

    /// It reads every free range that could be in one.
    #[cold]
    fn take_from_any_stitch(
        &mut self,
        capacity: usize,
        placement: Placement,
    ) -> Option<SegmentSpan> {
        let span = self.find_in_stitches(capacity, placement, Self::stitchable)?;
        self.cut(&Vec::from_iter(self.all[span.segment].offsets(span)));
        Some(span)
    }

    /// From near the start of the free range that the block would otherwise get.
    fn take_from_narrow_stitch(
        &mut self,
        range: SegmentSpan,
        capacity: usize,
    ) -> Option<SegmentSpan> {
        let near = range.clip(0, range.start + capacity + WIDE);
        let free = |this: &Self| this.in_order([near].into_iter());
        let span = self.find_in_stitches(capacity, Placement::InProportion, free)?;
        let mut parts = Vec::from_iter(self.homes_of(span));
        parts.sort_unstable_by_key(|part| part.start);
        self.arenas[WIDE_ONES].cut_from(range, &parts);
        Some(span)
    }

    /// Any segment will do for one that has bytes away from home.
    fn find_in_stitches(
        &mut self,
        capacity: usize,
        placement: Placement,
        free: impl FnOnce(&Self) -> Vec<Offsets>,
    ) -> Option<SegmentSpan> {
        let may_fit = |it: &&Segment| {
            it.len() - it.taken >= capacity
                && !it.is_home_of_all()
                && !it.closed
                && is_allowed(it, capacity, placement)
        };
        let all = (self.all.get(self.last_stitch).into_iter()).chain(self.all.values());
        let mut fitting = all.filter(may_fit).peekable();
        fitting.peek()?;
        let free = free(self);
        let span = fitting.find_map(|segment| segment.find(&free, capacity))?;
        self.last_stitch = span.segment;
        Some(span)
    }

    /// The range that a block would get, if [`Placement::InProportion`] keeps it out of that.
    pub fn range_out_of_proportion(&self, capacity: usize) -> Option<SegmentSpan> {
        let arena = &self.arenas[WIDE_ONES];
        let range = arena.range_of(arena.best_fit(capacity)?);
        (self.all[range.segment].is_too_long_for(capacity)).then_some(range)
    }

    /// How many old bytes the next stitch can afford.
    pub fn stitch_allowance(&self) -> usize {
        self.served / STITCHED_SHARE - self.stitched
    }

    pub fn fits_in_wide(&self, capacity: usize) -> bool {
        self.arenas[WIDE_ONES].fits(capacity)
    }

    #[inline(always)]
    pub fn give(&mut self, span: SegmentSpan) {
        let segment = &mut self.all[span.segment];
        segment.taken -= span.len;
        match segment.is_home_of(span) {
            true => self.add_free(span),
            false => self.give_to_homes(span),
        }
    }

    #[cold]
    fn give_to_homes(&mut self, span: SegmentSpan) {
        let parts = Vec::from_iter(self.homes_of(span));
        self.all[span.segment].forget_residency_if_due(self.served);
        parts.into_iter().for_each(|part| self.add_free(part));
    }

    /// The same bytes, at home.
    pub fn homes_of(&self, span: SegmentSpan) -> impl Iterator<Item = SegmentSpan> {
        (self.all[span.segment].offsets(span)).flat_map(|bytes| self.pages.at_home(bytes))
    }

    /// The free bytes that could be in a stitch, in order.
    pub fn stitchable(&self) -> Vec<Offsets> {
        self.in_order((self.arenas[..CLOSED].iter()).flat_map(|it| it.ranges_for(LEAST_STITCHED)))
    }

    fn in_order(&self, ranges: impl Iterator<Item = SegmentSpan>) -> Vec<Offsets> {
        let aligned = (ranges.filter(|range| self.all[range.segment].is_open()))
            .map(|it| it.clip(it.start.next_multiple_of(PAGE), it.end() / PAGE * PAGE));
        let mut all = Vec::from_iter(aligned.flat_map(|it| self.all[it.segment].offsets(it)));
        all.sort_unstable_by_key(|bytes| bytes.start);
        merge_adjacent(&mut all);
        all
    }

    /// The length of the free range that starts where `span` does, and of the one that ends where it does.
    pub fn free_ends(&self, span: SegmentSpan) -> [usize; 2] {
        let arena = &self.arenas[self.tier(span.segment)];
        let ends = [arena.starting_at(span.start), arena.ending_at(span.end())];
        ends.map(|end| end.map_or(0, |end| end.len))
    }

    /// Keeps the layout's old pages pinned, and other threads from the free bytes that it counts on.
    pub fn begin_growth(&mut self, layout: Layout) -> Growth {
        let homes = layout.old_pages().flat_map(|it| self.pages.at_home(it));
        let homes = Vec::from_iter(FxHashSet::from_iter(homes.map(|home| home.segment)));
        homes.iter().for_each(|&id| self.all[id].growths += 1);
        self.cut(&layout.free);
        self.mapped += layout.old_bytes();
        let extent = |&pages| self.pages.extent(pages).expect("pages of an open segment");
        let pages = [&layout.before, &layout.after].map(|all| all.iter().map(extent).collect());
        Growth {
            layout,
            homes,
            pages,
        }
    }

    /// Undoes [`begin_growth`](Self::begin_growth).
    pub fn cancel_growth(&mut self, Growth { layout, homes, .. }: Growth) -> Layout {
        homes.iter().for_each(|&id| self.all[id].growths -= 1);
        self.add_free_at_home(&layout.free);
        self.mapped -= layout.old_bytes();
        layout
    }

    /// Adds the segment that was made for `growth`, whose new pages are `extent` or the driver's own.
    /// Returns the pages that it supersedes, in their old mappings.
    pub fn add(
        &mut self,
        growth: Growth,
        pinned: Pinned,
        (len, extent): (usize, Option<Extent>),
    ) -> Vec<(Arc<Mapping>, SegmentSpan)> {
        let layout = self.cancel_growth(growth);
        if layout.kind == Kind::Stitch {
            self.stitched += layout.old_bytes().min(self.stitch_allowance());
        }
        let moved = layout.moved();
        let old_homes = moved.iter().flat_map(|&bytes| self.pages.at_home(bytes));
        let old_homes = FxHashSet::from_iter(old_homes.map(|home| home.segment));
        let mut free = self.withdraw_free(&old_homes);
        let superseded = layout.old_pages().filter(|_| layout.kind != Kind::Stitch);
        let mut superseded = Vec::from_iter(superseded.flat_map(|it| self.pages.at_home(it)));
        merge_adjacent(&mut superseded);

        let new = (len > 0).then(|| self.pages.add(len, extent));
        let pages = [&layout.before, new.as_slice(), &layout.after].concat();
        let id = (self.all).insert_with_key(|id| Segment::new(id, pinned, &pages));
        let mut address = self.all[id].whole.start;
        for pages in pages {
            self.pages.map(pages, id, address);
            address += pages.len;
        }
        moved
            .into_iter()
            .for_each(|bytes| self.pages.move_home(bytes));
        self.mapped += self.all[id].len();
        self.last_stitch = id;
        (old_homes.iter().chain([&id])).for_each(|&id| self.list_homes(id));
        free.extend(new);
        self.add_free_at_home(&free);
        let mapped = |old: SegmentSpan| Some((self.all[old.segment].mapping()?.clone(), old));
        superseded.into_iter().filter_map(mapped).collect()
    }

    /// Removes the idle segments that are `wanted`, and that `release` accepts. That is given the bytes
    /// released so far, and those that only this segment has. Its other pages get a new home, which is
    /// the next to be removed unless it is `spared`. Idle segments that are no page's home go too.
    pub fn remove_idle(
        &mut self,
        wanted: impl Fn(SegmentId) -> bool,
        spared: impl Fn(SegmentId) -> bool,
        release: impl Fn(usize, usize) -> bool,
    ) -> Removed {
        let idle = self.all.iter().filter(|(_, segment)| segment.is_idle());
        let idle = FxHashSet::from_iter(idle.map(|(id, _)| id));
        let (free, mut gone) = (self.withdraw_free(&idle), Removed::default());
        let homes = self.homes().map(|(id, _)| id);
        let mut next = Vec::from_iter(homes.filter(|&id| wanted(id)));
        let mut new_homes = FxHashSet::default();
        while let Some(id) = next.pop() {
            let Some(segment) = self.all.get(id).filter(|segment| segment.is_idle()) else {
                continue;
            };
            let (mut own_bytes, mut heirs) = (0, Vec::new());
            for (len, mut others) in segment.pages().flat_map(|it| self.pages.segments_of(it)) {
                match (others.next() == Some(id), others.next()) {
                    (true, None) => own_bytes += len,
                    (true, Some(heir)) => heirs.push(heir),
                    (false, _) => {}
                }
            }
            if release(gone.bytes, own_bytes) {
                self.remove(id, &mut gone);
                gone.bytes += own_bytes;
                heirs.dedup();
                next.extend(heirs.iter().filter(|&&heir| !spared(heir)));
                new_homes.extend(heirs);
            }
        }
        new_homes.retain(|&id| self.all.contains_key(id));
        new_homes.into_iter().for_each(|id| self.list_homes(id));
        for id in idle.into_iter().filter(|&id| !spared(id)) {
            if self.all.get(id).is_some_and(|it| it.homes.is_empty()) {
                self.remove(id, &mut gone);
            }
        }
        self.add_free_at_home(&free);
        if gone.bytes > 0 {
            // What the heap did before says nothing of what it will do now.
            self.stitched += self.stitch_allowance();
        }
        gone
    }

    fn remove(&mut self, id: SegmentId, gone: &mut Removed) {
        let segment = self.all.remove(id).expect("a listed segment");
        for pages in segment.pages() {
            gone.extents += usize::from(self.pages.unmap(pages, id, &mut gone.pages));
        }
        self.mapped -= segment.len();
        gone.pinned.push(segment.pinned);
    }

    fn list_homes(&mut self, id: SegmentId) {
        let all = self.homes_of(self.all[id].whole);
        let mut homes = Vec::from_iter(all.filter(|home| home.segment == id));
        merge_adjacent(&mut homes);
        self.all[id].homes = homes;
    }

    /// The segments that are some page's home.
    pub fn homes(&self) -> impl Iterator<Item = (SegmentId, &Segment)> {
        (self.all.iter()).filter(|(_, segment)| !segment.homes.is_empty())
    }

    /// The length of each run of pages whose home this is, and the segments that have the run.
    pub fn runs_at_home<'a>(
        &'a self,
        segment: &'a Segment,
    ) -> impl Iterator<Item = (usize, impl Iterator<Item = SegmentId> + Clone)> {
        let pages = segment.homes.iter().flat_map(|&it| segment.offsets(it));
        pages.flat_map(|pages| self.pages.segments_of(pages))
    }

    /// The bytes that [`remove_idle`](Self::remove_idle) could release.
    pub fn releasable(&self) -> usize {
        let runs = self.homes().flat_map(|(_, it)| self.runs_at_home(it));
        let releasable = runs.filter(|(_, all)| all.clone().all(|id| self.all[id].is_idle()));
        releasable.map(|(len, _)| len).sum()
    }

    /// The pages of the span's segment, and where it starts in them. `None` for the driver's own.
    pub fn pages_of(&self, span: SegmentSpan) -> Option<(Vec<Extent>, usize)> {
        let segment = &self.all[span.segment];
        let pages: Option<_> = segment.pages().map(|it| self.pages.extent(it)).collect();
        Some((pages?, span.start - segment.whole.start))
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
        let free = self.withdraw_free(ids);
        ids.iter().for_each(|&id| self.all[id].closed = closed);
        self.add_free_at_home(&free);
    }

    #[inline(always)]
    fn tier(&self, id: SegmentId) -> usize {
        match &self.all[id] {
            segment if segment.closed => CLOSED,
            segment if segment.len() > WIDE => WIDE_ONES,
            _ => NARROW,
        }
    }

    #[inline(always)]
    fn add_free(&mut self, range: SegmentSpan) {
        self.arenas[self.tier(range.segment)].give(range);
    }

    /// Those that are no longer pinned are left out.
    fn add_free_at_home(&mut self, free: &[Offsets]) {
        let ranges = Vec::from_iter(free.iter().flat_map(|&it| self.pages.at_home(it)));
        ranges.into_iter().for_each(|range| self.add_free(range));
    }

    /// Takes free bytes out of the arenas.
    fn cut(&mut self, free: &[Offsets]) {
        let parts = Vec::from_iter(free.iter().flat_map(|&it| self.pages.at_home(it)));
        for tier in 0..self.arenas.len() {
            let here = parts.iter().filter(|part| self.tier(part.segment) == tier);
            let here = Vec::from_iter(here.copied());
            assert!(self.arenas[tier].cut(here), "the bytes are free");
        }
    }

    /// Takes all the free ranges of some segments out of the arenas.
    fn withdraw_free(&mut self, ids: &FxHashSet<SegmentId>) -> Vec<Offsets> {
        if ids.is_empty() {
            return Vec::new();
        }
        let ranges = Vec::from_iter(self.free_ranges().filter(|it| ids.contains(&it.segment)));
        for &range in &ranges {
            self.arenas[self.tier(range.segment)].remove(range);
        }
        let offsets = |&range: &SegmentSpan| self.all[range.segment].offsets(range);
        ranges.iter().flat_map(offsets).collect()
    }

    fn free_ranges(&self) -> impl Iterator<Item = SegmentSpan> {
        self.arenas.iter().flat_map(Arena::ranges)
    }

    /// Panics unless `blocks` and the free ranges have each pinned byte once.
    pub fn check(&self, blocks: impl Iterator<Item = SegmentSpan> + Clone, reserved: usize) {
        for (id, segment) in &self.all {
            let own = blocks.clone().filter(|block| block.segment == id);
            assert_eq!(segment.taken, own.map(|block| block.len).sum());
            let pinned = self.homes_of(segment.whole).map(|part| part.len);
            assert_eq!(segment.len(), pinned.sum());
        }
        let at_home = blocks.flat_map(|block| self.homes_of(block));
        let mut tiles = Vec::from_iter(at_home.chain(self.free_ranges()));
        tiles.sort_by_key(|tile| tile.start);
        let are_apart = tiles.is_sorted_by(|a, b| a.end() <= b.start);
        assert!(are_apart, "bytes are in use twice");
        for tile in &tiles {
            let mut homes = self.all[tile.segment].homes.iter();
            assert!(homes.any(|home| tile.clip(home.start, home.end()) == *tile));
        }
        assert_eq!(tiles.iter().map(|tile| tile.len).sum::<usize>(), reserved);
        assert_eq!(reserved, self.pages.count_bytes());
        assert_eq!(self.mapped, self.all.values().map(Segment::len).sum());
    }
}
