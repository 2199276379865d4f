//! Free ranges of addresses: best fit, with splitting and coalescing.
//!
//! The arena knows only what is free. Adding memory and freeing a block are the same operation. Its
//! choices do not depend on the order of frees, so a program that repeats gets the same addresses.
//!
//! Equal fits are ordered by segment first. Pinned and symmetric memory name a segment by an id, so
//! there the choices do not depend on where it is mapped either.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use slotmap::SlotMap;

/// Every span starts and ends at a multiple of this.
pub const GRAIN: usize = 256;
/// Spans of this size and more are multiples of it, and aligned to it.
pub const PAGE: usize = 4096;
/// The largest size that counts as small.
pub(crate) const SMALL: usize = 128 << 10;
/// More than any machine has, and little enough that sums cannot overflow.
pub(crate) const MAX_CAPACITY: usize = 1 << 62;

/// Each power of two has `1 << STEP_BITS` bins.
const STEP_BITS: u32 = 5;
const BINS: usize = (usize::BITS as usize) << STEP_BITS;

/// The size of the span that serves a request.
#[inline]
pub fn capacity_for(size: usize) -> usize {
    let unit = if size < PAGE { GRAIN } else { PAGE };
    (size.clamp(1, MAX_CAPACITY) + unit - 1) & !(unit - 1)
}

/// A range of addresses in a segment. Ranges of different segments never merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span<S> {
    pub segment: S,
    pub start: usize,
    pub len: usize,
}

impl<S: Copy> Span<S> {
    pub fn new(segment: S, start: usize, len: usize) -> Self {
        Self {
            segment,
            start,
            len,
        }
    }

    pub fn end(&self) -> usize {
        self.start + self.len
    }

    /// Whether `next` starts where this ends, in the same segment.
    pub fn precedes(&self, next: Self) -> bool
    where
        S: Eq,
    {
        (self.segment, self.end()) == (next.segment, next.start)
    }

    /// The part that lies between two addresses, which may be empty.
    pub fn clip(&self, start: usize, end: usize) -> Self {
        let start = start.max(self.start);
        let len = end.min(self.end()).saturating_sub(start);
        Self::new(self.segment, start, len)
    }

    /// The greatest capacity that fits at its alignment. Every smaller capacity fits too, so
    /// binning by this makes alignment free.
    #[inline]
    fn room(&self, align: usize) -> usize {
        match (self.end() / align).saturating_sub(self.start.div_ceil(align)) {
            0 => self.len.min(align - GRAIN),
            units => units * align,
        }
    }
}

pub(crate) fn merge_adjacent<S: Copy + Eq>(in_order: &mut Vec<Span<S>>) {
    in_order.dedup_by(|next, last| {
        let is_adjacent = last.precedes(*next);
        last.len += usize::from(is_adjacent) * next.len;
        is_adjacent
    });
}

slotmap::new_key_type! { struct NodeId; }

/// A range's room, its segment and its start. A request takes the least that fits.
/// `None` comes before any segment.
type Rank<S> = (usize, Option<S>, usize);

/// A free range that fits some request.
#[derive(Clone, Copy)]
pub(crate) struct Fit {
    id: NodeId,
    pub room: usize,
}

struct Node<S> {
    span: Span<S>,
    room: usize,
    bin: usize,
}

impl<S: Copy> Node<S> {
    fn rank(&self) -> Rank<S> {
        (self.room, Some(self.span.segment), self.span.start)
    }
}

/// Most bins have one range or none, and need no search.
#[derive(Clone, Copy, Default)]
struct Bin {
    least: Option<NodeId>,
    others: u32,
}

/// Spans of `ALIGN` bytes and more are multiples of it, and aligned to it.
pub struct Arena<S, const ALIGN: usize = PAGE> {
    nodes: SlotMap<NodeId, Node<S>>,
    by_start: FxHashMap<usize, NodeId>,
    by_end: FxHashMap<usize, NodeId>,
    bins: Vec<Bin>,
    /// The ranges that are not the least of their bin.
    others: BTreeMap<Rank<S>, NodeId>,
    /// A bit for each bin that is not empty, and a bit for each word of those that is not zero.
    filled: [u64; BINS / 64],
    filled_words: u64,
}

fn bin_of(room: usize) -> usize {
    let power = room.ilog2();
    let step = (room >> (power - STEP_BITS)) - (1 << STEP_BITS);
    ((power as usize) << STEP_BITS) + step
}

impl<S, const ALIGN: usize> Default for Arena<S, ALIGN> {
    fn default() -> Self {
        Self {
            nodes: SlotMap::default(),
            by_start: FxHashMap::default(),
            by_end: FxHashMap::default(),
            bins: vec![Bin::default(); BINS],
            others: BTreeMap::new(),
            filled: [0; BINS / 64],
            filled_words: 0,
        }
    }
}

impl<S: Copy + Ord, const ALIGN: usize> Arena<S, ALIGN> {
    /// Makes `span` free, merged with its free neighbours. An empty span is ignored.
    pub fn give(&mut self, mut span: Span<S>) {
        if span.len == 0 {
            return;
        }
        let same_segment = |arena: &Self, id: Option<&NodeId>| {
            id.copied()
                .filter(|&id| arena.nodes[id].span.segment == span.segment)
        };
        let before = same_segment(self, self.by_end.get(&span.start));
        let after = same_segment(self, self.by_start.get(&span.end()));
        let Some(kept) = before.or(after) else {
            return self.link(span);
        };
        if let Some(after) = after.filter(|&after| after != kept) {
            span.len += self.unlink(after).len;
        }
        let neighbour = self.nodes[kept].span;
        span.start = span.start.min(neighbour.start);
        span.len += neighbour.len;
        self.resize(kept, span);
    }

    /// Takes a span of `capacity`, which [`capacity_for`] gave, from the range that fits best.
    ///
    /// Small spans come from the range's end, so that one which lives long is not left between the
    /// large ones.
    pub fn take(&mut self, capacity: usize) -> Option<Span<S>> {
        Some(self.take_from(self.best_fit(capacity)?, capacity))
    }

    /// The range that [`take`](Self::take) would choose.
    #[inline(always)]
    pub(crate) fn best_fit(&self, capacity: usize) -> Option<Fit> {
        let id = self.find(capacity)?;
        let room = self.nodes[id].room;
        Some(Fit { id, room })
    }

    #[inline(always)]
    pub(crate) fn range_of(&self, fit: Fit) -> Span<S> {
        self.nodes[fit.id].span
    }

    /// Takes `capacity` from its best fit, which has just been found.
    #[inline(always)]
    pub(crate) fn take_from(&mut self, Fit { id, .. }: Fit, capacity: usize) -> Span<S> {
        let range = self.nodes[id].span;
        let align = if capacity < ALIGN { GRAIN } else { ALIGN };
        let start = match capacity {
            ..=SMALL => (range.end() - capacity) & !(align - 1),
            _ => range.start.next_multiple_of(align),
        };
        let head = range.clip(0, start);
        let tail = range.clip(start + capacity, usize::MAX);
        match (head.len, tail.len) {
            (0, 0) => _ = self.unlink(id),
            (0, _) => self.resize(id, tail),
            (_, 0) => self.resize(id, head),
            _ => {
                self.resize(id, head);
                self.link(tail);
            }
        }
        range.clip(start, start + capacity)
    }

    /// Whether [`take`](Self::take) would succeed.
    pub fn fits(&self, capacity: usize) -> bool {
        self.find(capacity).is_some()
    }

    /// The free range that starts at `address`.
    pub fn starting_at(&self, address: usize) -> Option<Span<S>> {
        self.by_start.get(&address).map(|&id| self.nodes[id].span)
    }

    /// The free range that ends at `address`.
    pub fn ending_at(&self, address: usize) -> Option<Span<S>> {
        self.by_end.get(&address).map(|&id| self.nodes[id].span)
    }

    /// Takes a whole free range, as a lookup returned it.
    pub fn remove(&mut self, range: Span<S>) {
        self.unlink(self.by_start[&range.start]);
    }

    /// Takes `parts`, which do not overlap, in time that grows with the number of ranges of
    /// about their sizes or more. False, with nothing taken, unless all are free.
    #[must_use]
    pub fn cut(&mut self, parts: impl IntoIterator<Item = Span<S>>) -> bool {
        let mut parts = Vec::from_iter(parts);
        let Some(shortest) = parts.iter().map(|part| part.len).min() else {
            return true;
        };
        parts.sort_unstable_by_key(|part| part.start);
        let within = |range: Span<S>| {
            let from = parts.partition_point(|part| part.start < range.start);
            let count = parts[from..].partition_point(|part| part.end() <= range.end());
            (count > 0).then(|| (range, &parts[from..from + count]))
        };
        // Alignment leaves a range more than a quarter of its length as room.
        let long_enough = self.ranges_for((shortest / 4).max(GRAIN));
        let cuts: Vec<_> = long_enough.filter_map(within).collect();
        if cuts.iter().map(|(_, parts)| parts.len()).sum::<usize>() < parts.len() {
            return false;
        }
        (cuts.into_iter()).for_each(|(range, parts)| self.cut_from(range, parts));
        true
    }

    /// Takes `parts`, which are in order, out of a free range.
    pub(crate) fn cut_from(&mut self, mut range: Span<S>, parts: &[Span<S>]) {
        self.remove(range);
        for part in parts {
            self.give(range.clip(0, part.start));
            range = range.clip(part.end(), usize::MAX);
        }
        self.give(range);
    }

    /// Every free range, in no order.
    pub fn ranges(&self) -> impl Iterator<Item = Span<S>> {
        self.nodes.values().map(|node| node.span)
    }

    /// The free ranges that fit `capacity`, in no order. The others cost no time.
    pub fn ranges_for(&self, capacity: usize) -> impl Iterator<Item = Span<S>> {
        let first = bin_of(capacity);
        let filled = |&bin: &usize| self.first_above(bin).map(|id| self.nodes[id].bin);
        let bins = std::iter::successors(Some(first), filled);
        let others = self.others.range((capacity, None, 0)..).map(|(_, &id)| id);
        let nodes =
            (bins.filter_map(|bin| self.bins[bin].least).chain(others)).map(|id| &self.nodes[id]);
        nodes
            .filter(move |node| node.room >= capacity)
            .map(|node| node.span)
    }

    #[inline(always)]
    fn find(&self, capacity: usize) -> Option<NodeId> {
        let bin = bin_of(capacity);
        let Bin { least, others } = self.bins[bin];
        (least.filter(|&id| self.nodes[id].room >= capacity))
            .or_else(|| (others > 0).then(|| self.other_in(bin, capacity))?)
            .or_else(|| self.first_above(bin))
    }

    /// The least of a bin's other ranges that has this much room.
    #[inline(never)]
    fn other_in(&self, bin: usize, room: usize) -> Option<NodeId> {
        let (&(room, ..), &id) = self.others.range((room, None, 0)..).next()?;
        (bin_of(room) == bin).then_some(id)
    }

    fn first_above(&self, bin: usize) -> Option<NodeId> {
        let above = |bits: u64, index: usize| bits & (!1 << index);
        let mut word = bin / 64;
        let mut bits = above(self.filled[word], bin % 64);
        if bits == 0 {
            word = above(self.filled_words, word).trailing_zeros() as usize;
            bits = *self.filled.get(word)?;
        }
        self.bins[word * 64 + bits.trailing_zeros() as usize].least
    }

    fn link(&mut self, span: Span<S>) {
        let id = self.nodes.insert(Node {
            span,
            room: 0,
            bin: 0,
        });
        self.enter_bin(id);
        self.by_start.insert(span.start, id);
        self.by_end.insert(span.end(), id);
    }

    fn unlink(&mut self, id: NodeId) -> Span<S> {
        self.leave_bin(id);
        let span = self.nodes.remove(id).expect("a linked node").span;
        self.by_start.remove(&span.start);
        self.by_end.remove(&span.end());
        span
    }

    /// Moves one end of a range, which is half the work of replacing it.
    #[inline(always)]
    fn resize(&mut self, id: NodeId, span: Span<S>) {
        let (node, room) = (&mut self.nodes[id], span.room(ALIGN));
        let old = node.span;
        if node.bin == bin_of(room) && self.bins[node.bin].others == 0 {
            (node.span, node.room) = (span, room);
        } else {
            self.leave_bin(id);
            self.nodes[id].span = span;
            self.enter_bin(id);
        }
        let (index, from, to) = match old.start == span.start {
            true => (&mut self.by_end, old.end(), span.end()),
            false => (&mut self.by_start, old.start, span.start),
        };
        index.remove(&from);
        index.insert(to, id);
    }

    #[inline(always)]
    fn enter_bin(&mut self, id: NodeId) {
        let node = &mut self.nodes[id];
        node.room = node.span.room(ALIGN);
        let bin = bin_of(node.room);
        node.bin = bin;
        if let Some(least) = self.bins[bin].least {
            return self.share_bin(bin, [least, id]);
        }
        self.bins[bin].least = Some(id);
        self.filled[bin / 64] |= 1 << (bin % 64);
        self.filled_words |= 1 << (bin / 64);
    }

    #[inline(never)]
    fn share_bin(&mut self, bin: usize, [first, second]: [NodeId; 2]) {
        let [first, second] = [first, second].map(|id| (self.nodes[id].rank(), id));
        let (rank, other) = first.max(second);
        self.others.insert(rank, other);
        self.bins[bin].least = Some(first.min(second).1);
        self.bins[bin].others += 1;
    }

    #[inline(always)]
    fn leave_bin(&mut self, id: NodeId) {
        let bin = self.nodes[id].bin;
        if self.bins[bin].others > 0 {
            return self.leave_shared_bin(bin, id);
        }
        self.bins[bin].least = None;
        self.filled[bin / 64] &= !(1 << (bin % 64));
        if self.filled[bin / 64] == 0 {
            self.filled_words &= !(1 << (bin / 64));
        }
    }

    #[inline(never)]
    fn leave_shared_bin(&mut self, bin: usize, mut id: NodeId) {
        if self.bins[bin].least == Some(id) {
            let next = self.other_in(bin, self.nodes[id].room);
            id = next.expect("the bin has others");
            self.bins[bin].least = next;
        }
        self.others.remove(&self.nodes[id].rank());
        self.bins[bin].others -= 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SEGMENT: usize = 96 * PAGE;

    /// The free runs of a model that has one flag for each grain of two adjacent segments.
    fn runs(free: &[bool]) -> Vec<Span<usize>> {
        let mut runs: Vec<Span<usize>> = Vec::new();
        for start in (0..free.len()).filter(|&i| free[i]).map(|i| i * GRAIN) {
            match runs.last_mut() {
                Some(run) if run.end() == start && start != SEGMENT => run.len += GRAIN,
                _ => runs.push(Span {
                    segment: start / SEGMENT,
                    start,
                    len: GRAIN,
                }),
            }
        }
        runs
    }

    #[test]
    fn of_equal_ranges_it_takes_the_first_segments_wherever_that_lies() {
        for starts in [[PAGE, 4 * PAGE], [4 * PAGE, PAGE]] {
            let mut arena = Arena::<usize>::default();
            (0..2).for_each(|segment| arena.give(Span::new(segment, starts[segment], PAGE)));
            assert_eq!(arena.take(PAGE).unwrap().segment, 0);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn agrees_with_a_flag_for_each_grain(
            steps in prop::collection::vec((prop_oneof![0..2 * PAGE, 0..SEGMENT], any::<prop::sample::Index>(), 0..5), 1..150),
        ) {
            let mut free = vec![true; 2 * SEGMENT / GRAIN];
            let (mut arena, mut taken) = (Arena::<_>::default(), Vec::<Span<usize>>::new());
            runs(&free).into_iter().for_each(|run| arena.give(run));
            for (size, pick, action) in steps {
                let capacity = capacity_for(size);
                let align = if capacity < PAGE { GRAIN } else { PAGE };
                if action < 2 && !taken.is_empty() {
                    let span = taken.swap_remove(pick.index(taken.len()));
                    free[span.start / GRAIN..span.end() / GRAIN].fill(true);
                    arena.give(span);
                } else if let Some(span) = arena.take(capacity) {
                    let fitting = runs(&free).into_iter().filter(|run| run.room(PAGE) >= capacity);
                    let best = fitting.min_by_key(|run| (run.room(PAGE), run.start)).unwrap();
                    prop_assert_eq!(best.clip(span.start, span.end()), span);
                    let grains = &mut free[span.start / GRAIN..span.end() / GRAIN];
                    prop_assert!(grains.iter().all(|&free| free));
                    prop_assert_eq!((span.len, span.start % align), (capacity, 0));
                    grains.fill(false);
                    taken.push(span);
                } else {
                    let fits = |run: &Span<usize>| run.start.next_multiple_of(align) + capacity <= run.end();
                    prop_assert!(!runs(&free).iter().any(fits));
                }
                let mut ranges: Vec<_> = arena.ranges().collect();
                ranges.sort_by_key(|range| range.start);
                prop_assert_eq!(&ranges, &runs(&free));
                let mut fitting: Vec<_> = arena.ranges_for(capacity).collect();
                fitting.sort_by_key(|range| range.start);
                ranges.retain(|range| range.room(PAGE) >= capacity);
                prop_assert_eq!(fitting, ranges);
            }
        }
    }

    #[test]
    fn a_cut_takes_all_of_its_parts_or_none() {
        let pages = |start: usize, end: usize| Span {
            segment: (),
            start: start * PAGE,
            len: (end - start) * PAGE,
        };
        let mut arena = Arena::<_>::default();
        arena.give(pages(0, 8));
        arena.give(pages(10, 12));
        assert!(!arena.cut([pages(0, 1), pages(7, 9)]));
        assert!(arena.cut([pages(10, 12), pages(4, 5), pages(0, 1), pages(5, 6)]));
        let mut ranges: Vec<_> = arena.ranges().collect();
        ranges.sort_by_key(|range| range.start);
        assert_eq!(ranges, [pages(1, 4), pages(6, 8)]);
    }

    #[test]
    fn sizes_are_not_limited_to_32_bits() {
        let mut arena = Arena::<_>::default();
        arena.give(Span {
            segment: (),
            start: PAGE,
            len: 1 << 62,
        });
        assert_eq!(arena.take((1 << 62) + PAGE), None);
        assert_eq!(arena.take(1 << 61).unwrap().end(), PAGE + (1 << 61));
    }
}
