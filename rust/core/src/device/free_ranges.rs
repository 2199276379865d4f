//! A block cache's free ranges.
//!
//! A medium request takes from the address ranges of large ones only if nothing else fits. So medium
//! blocks keep to their own pages, and where they lie depends little on which large blocks are alive.

use crate::arena::{Arena, Fit, GRAIN, Span};

/// torch packs large requests below this size together.
pub(super) const MEDIUM_REQUEST: usize = 10 << 20;

/// Addresses in an address range or a segment, which is named by its first address.
pub(super) type Extent = Span<usize>;

/// Aligned more finely than blocks are, since another allocator's segment may be.
pub(super) type Ranges = Arena<usize, GRAIN>;

pub(super) struct FreeRanges {
    /// The address ranges that grew for requests of [`MEDIUM_REQUEST`] and more.
    for_large: Vec<usize>,
    /// The second has what is free in those. Most caches never need it.
    arenas: Vec<Ranges>,
}

impl Default for FreeRanges {
    fn default() -> Self {
        Self {
            for_large: Vec::new(),
            arenas: vec![Ranges::default()],
        }
    }
}

impl FreeRanges {
    /// Notes that an address range grew for large requests, before any of it is given.
    pub fn note_for_large(&mut self, segment: usize) {
        if !self.for_large.contains(&segment) {
            self.for_large.push(segment);
            self.arenas.resize_with(2, Ranges::default);
        }
    }

    /// Forgets the address ranges in which the cache has no page, since others may come there.
    pub fn retain_for_large(&mut self, has_pages: impl Fn(usize) -> bool) {
        self.for_large.retain(|&segment| has_pages(segment));
    }

    #[inline(always)]
    pub fn take(&mut self, capacity: usize) -> Option<Extent> {
        let mut best = None;
        for (index, arena) in self.arenas.iter().enumerate() {
            if let Some(fit) = arena.best_fit(capacity) {
                if best.is_none_or(|(_, other): (_, Fit)| fit.room <= other.room) {
                    best = Some((index, fit));
                }
                if capacity < MEDIUM_REQUEST {
                    break;
                }
            }
        }
        best.map(|(index, fit)| self.arenas[index].take_from(fit, capacity))
    }

    #[inline(always)]
    pub fn give(&mut self, extent: Extent) {
        self.arena_of(extent).give(extent);
    }

    /// Takes a whole free range.
    pub fn remove(&mut self, range: Extent) {
        self.arena_of(range).remove(range);
    }

    /// Takes `parts`, which do not overlap. False, with nothing taken, unless all are free.
    #[must_use]
    pub fn cut(&mut self, parts: &[Extent]) -> bool {
        let for_large = &self.for_large;
        let parts_in = |arena: usize| {
            (parts.iter().copied()).filter(move |&part| arena_index(for_large, part) == arena)
        };
        let refused = (0..self.arenas.len()).find(|&it| !self.arenas[it].cut(parts_in(it)));
        for arena in 0..refused.unwrap_or(0) {
            parts_in(arena).for_each(|part| self.arenas[arena].give(part));
        }
        refused.is_none()
    }

    pub fn starting_at(&self, address: usize) -> Option<Extent> {
        self.arenas
            .iter()
            .find_map(|arena| arena.starting_at(address))
    }

    pub fn ending_at(&self, address: usize) -> Option<Extent> {
        self.arenas
            .iter()
            .find_map(|arena| arena.ending_at(address))
    }

    /// In no order.
    pub fn ranges(&self) -> impl Iterator<Item = Extent> {
        self.arenas.iter().flat_map(Ranges::ranges)
    }

    /// Those that fit `capacity`, in no order. The others cost no time.
    pub fn ranges_for(&self, capacity: usize) -> impl Iterator<Item = Extent> {
        self.arenas
            .iter()
            .flat_map(move |arena| arena.ranges_for(capacity))
    }

    #[inline(always)]
    fn arena_of(&mut self, extent: Extent) -> &mut Ranges {
        &mut self.arenas[arena_index(&self.for_large, extent)]
    }
}

#[inline(always)]
fn arena_index(for_large: &[usize], extent: Extent) -> usize {
    usize::from(for_large.contains(&extent.segment))
}
