//! Pinned memory, as windows that can be joined and taken apart.
//!
//! A window is one registration. A copy cannot cross two, and undoing one waits for running
//! kernels, so neighbours cannot simply coalesce. Instead the pages of several windows are mapped
//! again, end to end, and registered as one. The old windows become its parts: they serve no new
//! block, but stay valid for the blocks that they have. A page is in exactly one outer window, and
//! the arena has the free ranges of outer windows only.

mod closing;

use std::sync::Arc;

use pinhold_os::{Extent, Mapping};
use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use super::plan::{Edges, Plan};
use crate::arena::{Arena, PAGE, Search, Span};

slotmap::new_key_type! { pub(super) struct WindowId; }

pub(super) type WindowSpan = Span<WindowId>;

/// A window is released only whole, so a small block in one larger than this is costly.
pub(super) const WIDE: usize = 64 << 20;

/// The addresses of a window.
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
    Window(WindowId),
}

struct Window {
    pinned: Pinned,
    parts: Vec<Part>,
    /// The window that this is a part of, and the offset in it.
    parent: Option<(WindowId, usize)>,
    /// Bytes that were handed out at this window's addresses.
    taken: usize,
    /// The most of those in the idle ceiling's current period.
    peak: usize,
    /// The period before that was one in which it was underused.
    was_underused: bool,
    /// A growth in flight will make it a part.
    claimed: bool,
    /// It serves no new block, and joins nothing.
    closed: bool,
}

impl Window {
    fn range(&self) -> (usize, usize) {
        match &self.pinned {
            Pinned::Registered(mapping) => (mapping.address(), mapping.size()),
            Pinned::Allocated { address, len } => (*address, *len),
        }
    }

    fn start(&self) -> usize {
        self.range().0
    }

    fn len(&self) -> usize {
        self.range().1
    }

    fn children(&self) -> impl Iterator<Item = WindowId> {
        self.parts.iter().filter_map(|part| match part {
            Part::Window(id) => Some(*id),
            Part::Pages(_) => None,
        })
    }

    fn own_pages(&self) -> impl Iterator<Item = Extent> {
        self.parts.iter().filter_map(|part| match part {
            Part::Pages(extent) => Some(*extent),
            Part::Window(_) => None,
        })
    }

    /// The memory that goes when this window does.
    fn own_bytes(&self) -> usize {
        match self.pinned {
            Pinned::Registered(_) => self.own_pages().map(|extent| extent.len).sum(),
            Pinned::Allocated { len, .. } => len,
        }
    }
}

/// The windows and free ranges that a plan has set aside while the driver works.
pub(super) struct Claim {
    plan: Plan<WindowId>,
    ranges: Vec<WindowSpan>,
    /// The pages that go before and after the new ones.
    pub pages: [Vec<Extent>; 2],
}

/// What has left the books, and is yet to be unpinned.
#[derive(Default)]
pub(super) struct Dismantled {
    pub pinned: Vec<Pinned>,
    pub pages: Vec<Extent>,
    pub bytes: usize,
}

#[derive(Default)]
pub(super) struct Windows {
    all: SlotMap<WindowId, Window>,
    /// The free ranges of narrow windows, of wide ones and of closed ones.
    arenas: [Arena<WindowId>; 3],
    /// What may still be pinned only because some windows are closed.
    replacement_budget: usize,
}

impl Windows {
    pub fn take(
        &mut self,
        capacity: usize,
        search: Search,
        narrow_only: bool,
    ) -> Option<WindowSpan> {
        let usable = &mut self.arenas[..if narrow_only { 1 } else { 2 }];
        let span = usable
            .iter_mut()
            .find_map(|arena| arena.take(capacity, search))?;
        let window = &mut self.all[span.segment];
        window.taken += span.len;
        window.peak = window.peak.max(window.taken);
        Some(span)
    }

    pub fn fits_in_wide(&self, capacity: usize) -> bool {
        self.arenas[1].fits(capacity)
    }

    pub fn give(&mut self, span: WindowSpan) {
        self.all[span.segment].taken -= span.len;
        self.add_free(self.in_outer(span));
    }

    /// The windows that a plan can use.
    pub fn edges(&self) -> Vec<Edges<WindowId>> {
        let joinable = self
            .outer()
            .filter(|(_, w)| !w.closed && matches!(w.pinned, Pinned::Registered(_)));
        let edges = joinable.map(|(id, window)| {
            let [head, tail] = self
                .ends(id)
                .map(|end| end.map_or(0, |end| end.len / PAGE * PAGE));
            Edges {
                window: id,
                len: window.len(),
                head,
                tail,
            }
        });
        edges.filter(|edges| edges.head + edges.tail > 0).collect()
    }

    /// Keeps other threads from the free ranges that `plan` counts on.
    pub fn claim(&mut self, plan: Plan<WindowId>) -> Claim {
        let (mut ranges, mut pages) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (side, ids) in [&plan.before, plan.after.as_slice()]
            .into_iter()
            .enumerate()
        {
            for &id in ids {
                let [head, tail] = self.ends(id);
                let range = [tail, head][side].expect("a plan joins free ends");
                self.remove_free(range);
                ranges.push(range);
                self.all[id].claimed = true;
                self.collect_pages(id, &mut pages[side]);
            }
        }
        Claim {
            plan,
            ranges,
            pages,
        }
    }

    /// Undoes a claim.
    pub fn unclaim(&mut self, claim: Claim) -> Plan<WindowId> {
        for range in claim.ranges {
            self.all[range.segment].claimed = false;
            self.add_free(range);
        }
        claim.plan
    }

    /// Adds the window that was made for `claim`, and returns the mappings that it supersedes.
    pub fn add(
        &mut self,
        claim: Claim,
        pinned: Pinned,
        new_pages: Option<Extent>,
    ) -> Vec<Arc<Mapping>> {
        let plan = self.unclaim(claim);
        let before = plan.before.into_iter().map(Part::Window);
        let parts: Vec<_> = before
            .chain(new_pages.map(Part::Pages))
            .chain(plan.after.map(Part::Window))
            .collect();
        let window = Window {
            pinned,
            parts: parts.clone(),
            parent: None,
            taken: 0,
            peak: 0,
            was_underused: false,
            claimed: false,
            closed: false,
        };
        let id = self.all.insert(window);
        let whole = self.whole(id);
        if parts.is_empty() {
            self.add_free(whole);
        }
        let (mut offset, mut superseded) = (0, Vec::new());
        for part in parts {
            offset += match part {
                Part::Pages(extent) => {
                    self.add_free(Span {
                        start: whole.start + offset,
                        len: extent.len,
                        ..whole
                    });
                    extent.len
                }
                Part::Window(child) => {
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
            let is_inner = |range: &WindowSpan| self.all[range.segment].parent.is_some();
            for range in self.free_ranges().filter(is_inner).collect::<Vec<_>>() {
                self.remove_free(range);
                self.add_free(self.in_outer(range));
            }
        }
        superseded
    }

    /// The bytes that [`dismantle`](Self::dismantle) could release.
    pub fn releasable(&self) -> usize {
        self.releasable_from(self.outer().map(|(_, window)| window))
    }

    fn releasable_from<'a>(&'a self, outer: impl IntoIterator<Item = &'a Window>) -> usize {
        let mut next = Vec::from_iter(outer);
        let mut bytes = 0;
        while let Some(window) = next.pop() {
            if window.taken == 0 {
                bytes += window.own_bytes();
                next.extend(window.children().map(|id| &self.all[id]));
            }
        }
        bytes
    }

    /// The pages of the span's window, and where it starts in them. `None` for the driver's own.
    pub fn pages_of(&self, span: WindowSpan) -> Option<(Vec<Extent>, usize)> {
        let mut pages = Vec::new();
        self.collect_pages(span.segment, &mut pages);
        (!pages.is_empty()).then(|| (pages, span.start - self.all[span.segment].start()))
    }

    /// The outer window that has the span's pages.
    pub fn outer_of(&self, span: WindowSpan) -> WindowId {
        self.in_outer(span).segment
    }

    /// Takes apart each window that has no block, lies in an outer one that `among` accepts, and
    /// that `release` accepts. That is given the bytes released so far and the window's.
    pub fn dismantle(
        &mut self,
        among: impl Fn(&WindowId) -> bool,
        release: impl Fn(usize, usize) -> bool,
    ) -> Dismantled {
        let mut free: FxHashMap<WindowId, Vec<WindowSpan>> = FxHashMap::default();
        for range in self
            .free_ranges()
            .filter(|range| self.all[range.segment].taken == 0)
        {
            free.entry(range.segment).or_default().push(range);
        }
        let mut gone = Dismantled::default();
        let mut next: Vec<_> = self.outer().map(|(id, _)| id).filter(among).collect();
        while let Some(id) = next.pop() {
            let window = &self.all[id];
            if window.taken > 0 || !release(gone.bytes, window.own_bytes()) {
                continue;
            }
            let ranges = free.remove(&id).unwrap_or_default();
            ranges.iter().for_each(|&range| self.remove_free(range));
            let window = self.all.remove(id).expect("indexed above");
            for child in window.children() {
                let (_, offset) = self.all[child].parent.take().expect("a part has a parent");
                let (whole, start) = (self.whole(child), window.start() + offset);
                let inside = ranges
                    .iter()
                    .map(|range| range.clip(start, start + whole.len));
                for range in inside.filter(|range| range.len > 0) {
                    let range = Span {
                        start: range.start - start + whole.start,
                        len: range.len,
                        ..whole
                    };
                    self.add_free(range);
                    free.entry(child).or_default().push(range);
                }
                next.push(child);
            }
            gone.bytes += window.own_bytes();
            gone.pages.extend(window.own_pages());
            gone.pinned.push(window.pinned);
        }
        let unused = self
            .all
            .iter()
            .filter(|(_, w)| w.parent.is_some() && w.taken == 0);
        for id in unused.map(|(id, _)| id).collect::<Vec<_>>() {
            gone.pinned.push(self.dissolve_into_parent(id));
        }
        gone
    }

    /// Drops an inner window's registration. Its parts become its parent's.
    fn dissolve_into_parent(&mut self, id: WindowId) -> Pinned {
        let window = self.all.remove(id).expect("a listed window");
        let (parent, base) = window.parent.expect("an inner window");
        for child in window.children() {
            let link = &mut self.all[child].parent;
            *link = link.map(|(_, offset)| (parent, base + offset));
        }
        let parts = &mut self.all[parent].parts;
        let at = parts
            .iter()
            .position(|part| matches!(part, Part::Window(child) if *child == id));
        let at = at.expect("a parent lists its parts");
        parts.splice(at..=at, window.parts);
        window.pinned
    }

    fn tier(&self, id: WindowId) -> usize {
        match &self.all[id] {
            window if window.closed => 2,
            window => usize::from(window.len() > WIDE),
        }
    }

    fn add_free(&mut self, range: WindowSpan) {
        self.arenas[self.tier(range.segment)].give(range);
    }

    fn remove_free(&mut self, range: WindowSpan) {
        self.arenas[self.tier(range.segment)].remove(range);
    }

    fn free_ranges(&self) -> impl Iterator<Item = WindowSpan> {
        self.arenas.iter().flat_map(Arena::ranges)
    }

    /// The outer windows that no growth has claimed.
    fn outer(&self) -> impl Iterator<Item = (WindowId, &Window)> {
        self.all
            .iter()
            .filter(|(_, window)| window.parent.is_none() && !window.claimed)
    }

    fn whole(&self, id: WindowId) -> WindowSpan {
        let (start, len) = self.all[id].range();
        Span {
            segment: id,
            start,
            len,
        }
    }

    /// The free ranges at the head and the tail.
    fn ends(&self, id: WindowId) -> [Option<WindowSpan>; 2] {
        let (whole, arena) = (self.whole(id), &self.arenas[self.tier(id)]);
        [arena.starting_at(whole.start), arena.ending_at(whole.end())]
    }

    /// The same bytes, at their addresses in the outer window.
    fn in_outer(&self, mut span: WindowSpan) -> WindowSpan {
        while let Some((parent, offset)) = self.all[span.segment].parent {
            let within = span.start - self.all[span.segment].start();
            span = Span {
                segment: parent,
                start: self.all[parent].start() + offset + within,
                ..span
            };
        }
        span
    }

    fn collect_pages(&self, id: WindowId, pages: &mut Vec<Extent>) {
        let mut next = vec![Part::Window(id)];
        while let Some(part) = next.pop() {
            match part {
                Part::Pages(extent) => pages.push(extent),
                Part::Window(id) => next.extend(self.all[id].parts.iter().rev()),
            }
        }
    }

    /// Panics unless `blocks` and the free ranges tile the outer windows exactly.
    pub fn check(&self, blocks: impl Iterator<Item = WindowSpan> + Clone, reserved: usize) {
        for (id, window) in &self.all {
            let own = blocks.clone().filter(|block| block.segment == id);
            assert_eq!(window.taken, own.map(|block| block.len).sum());
            let children: usize = window.children().map(|child| self.all[child].len()).sum();
            assert_eq!(window.len(), window.own_bytes() + children);
        }
        let mut tiles: Vec<_> = blocks
            .map(|block| self.in_outer(block))
            .chain(self.free_ranges())
            .collect();
        tiles.sort_by_key(|tile| tile.start);
        assert!(
            tiles.windows(2).all(|pair| pair[0].end() <= pair[1].start),
            "bytes are in use twice"
        );
        for tile in &tiles {
            let whole = self.whole(tile.segment);
            assert!(self.all[tile.segment].parent.is_none());
            assert_eq!(tile.clip(whole.start, whole.end()), *tile);
        }
        assert_eq!(tiles.iter().map(|tile| tile.len).sum::<usize>(), reserved);
        assert_eq!(
            self.outer().map(|(_, window)| window.len()).sum::<usize>(),
            reserved
        );
    }
}
