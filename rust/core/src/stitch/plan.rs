//! Choosing the free ranges for a new stitch.
//!
//! Pages are mapped whole. So a block's parts meet at the ends of pages, and only its first and last
//! can share a page with other blocks.

use std::cmp::Reverse;

use crate::arena::Span;

/// A free range that reaches the end of some page.
#[derive(Clone, Copy)]
struct Piece<S> {
    range: Span<S>,
    /// From the first such end in it to the last.
    whole_pages: Span<S>,
}

impl<S: Copy> Piece<S> {
    fn as_first(self) -> Span<S> {
        self.range.clip(0, self.whole_pages.end())
    }

    fn as_last(self) -> Span<S> {
        self.range.clip(self.whole_pages.start, usize::MAX)
    }
}

/// Free ranges, in the order in which a stitch takes them.
pub(crate) struct StitchPlan<S> {
    first: Option<Piece<S>>,
    middle: Vec<Piece<S>>,
    last: Option<Piece<S>>,
}

impl<S: Copy> StitchPlan<S> {
    pub fn new(free: Vec<Span<S>>, page_at: impl Fn(usize) -> Span<S>) -> Self {
        let piece = |range: Span<S>| {
            let (first, last) = (page_at(range.start), page_at(range.end() - 1));
            let start = if first.start == range.start {
                first.start
            } else {
                first.end()
            };
            let end = if last.end() == range.end() {
                last.end()
            } else {
                last.start
            };
            let whole_pages = range.clip(start, end);
            (start <= end).then_some(Piece { range, whole_pages })
        };
        let mut middle: Vec<_> = free.into_iter().filter_map(piece).collect();
        middle.sort_by_key(|piece| Reverse(piece.whole_pages.len));
        // The ends take the most bytes that nothing else could be stitched from.
        let first = take_most(&mut middle, Piece::as_first);
        let shared = first.map(|piece| page_at(piece.range.start).start);
        for piece in &mut middle {
            if Some(piece.whole_pages.end()) == shared {
                piece.range = piece.as_first();
            }
        }
        let last = take_most(&mut middle, Piece::as_last);
        Self {
            first,
            middle,
            last,
        }
    }

    /// The largest block that it can make.
    pub fn most(&self) -> usize {
        let ends = [
            self.first.map(Piece::as_first),
            self.last.map(Piece::as_last),
        ];
        let middle = self.middle.iter().map(|piece| piece.whole_pages);
        middle
            .chain(ends.into_iter().flatten())
            .map(|part| part.len)
            .sum()
    }

    /// All the parts that new pages could follow.
    pub fn leading_parts(&self) -> Vec<Span<S>> {
        let last = self.last.iter().map(|piece| piece.whole_pages);
        let middle = self.middle.iter().map(|piece| piece.whole_pages);
        let all = self.first.map(Piece::as_first).into_iter().chain(middle);
        all.chain(last).filter(|part| part.len > 0).collect()
    }

    /// The parts of a block that no one range fits.
    pub fn parts(&self, capacity: usize) -> Option<Vec<Span<S>>> {
        let mut parts = vec![self.first?.as_first()];
        let (mut missing, mut middle) = (capacity - parts[0].len, self.middle.as_slice());
        loop {
            let ends = middle.iter().chain(&self.last).map(|piece| piece.as_last());
            if let Some(end) = (ends.filter(|end| end.len >= missing)).min_by_key(|end| end.len) {
                parts.push(end.clip(0, end.start + missing));
                parts.retain(|part| part.len > 0);
                return Some(parts);
            }
            let whole_pages = middle.split_off_first()?.whole_pages;
            missing -= whole_pages.len;
            parts.push(whole_pages);
        }
    }
}

/// Takes the first piece that gives most beyond its whole pages, when used `like` that.
fn take_most<S: Copy>(
    pieces: &mut Vec<Piece<S>>,
    like: fn(Piece<S>) -> Span<S>,
) -> Option<Piece<S>> {
    let beyond = |&index: &usize| like(pieces[index]).len - pieces[index].whole_pages.len;
    let most = (0..pieces.len()).rev().max_by_key(beyond)?;
    Some(pieces.remove(most))
}
