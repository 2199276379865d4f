//! The homes that a [`Plan`] can join, and the layout that it then has.
//!
//! A home may begin or end inside a page, and a join maps only whole ones. So each page goes with the
//! home of its first byte.

use super::layout::{Kind, Layout};
use super::page_map::SegmentSpan;
use super::plan::{Edges, Plan};
use super::segments::Segments;
use crate::arena::{PAGE, Span};

/// Some whole pages, and how much is free at their head and their tail.
pub(super) type Joinable = (SegmentSpan, [usize; 2]);

pub(super) fn edges(segments: &Segments) -> Vec<Edges<Joinable>> {
    let joinable = (segments.homes()).filter(|(_, it)| it.is_open() && it.growths == 0);
    let homes = joinable.flat_map(|(_, it)| &it.homes);
    let edges = homes.filter_map(|&home| {
        let (pages, ends) = in_whole_pages(segments, home)?;
        let [head, tail] = ends.map(|len| len / PAGE * PAGE);
        Some(Edges {
            segment: (pages, [head, tail]),
            len: pages.len,
            head,
            tail,
        })
    });
    edges.filter(|edges| edges.head + edges.tail > 0).collect()
}

/// It leaves out a last page in which another home's block begins.
fn in_whole_pages(segments: &Segments, home: SegmentSpan) -> Option<Joinable> {
    let [head, tail] = Some(segments.free_ends(home)).filter(|&ends| ends != [0, 0])?;
    let (mut head_end, tail_start) = (home.start + head, home.end() - tail);
    let segment = &segments.all[home.segment];
    let byte_at = |address| segment.offsets(home.clip(address, address + 1)).next();
    let (first, last) = (byte_at(home.start)?, byte_at(home.end() - 1)?);
    let [first_page, last_page] = [first, last].map(|byte| segments.pages.pages_under(byte));

    let skipped = usize::from(first_page.start < first.start) * (first_page.end() - first.start);
    let rest = last_page.clip(last.end(), usize::MAX);
    let is_free = |at_home: SegmentSpan| {
        segments.all[at_home.segment].is_open() && segments.free_ends(at_home)[0] >= at_home.len
    };
    let mut end = home.end() + rest.len;
    if !segments.pages.at_home(rest).all(is_free) {
        end -= last_page.len;
    } else if head == home.len {
        head_end = end;
    }
    let start = home.start + skipped;
    let pages = Span::new(home.segment, start, end.saturating_sub(start));
    let [head, tail] = [pages.clip(0, head_end), pages.clip(tail_start, usize::MAX)];
    Some((
        pages,
        [head.len, if head == pages { head.len } else { tail.len }],
    ))
}

pub(super) fn layout(segments: &Segments, plan: Plan<Joinable>) -> Layout {
    let offsets = |span: SegmentSpan| segments.all[span.segment].offsets(span);
    let tails = (plan.before.iter()).map(|(it, [_, tail])| it.clip(it.end() - tail, usize::MAX));
    let head = (plan.after).map(|(it, [head, _])| it.clip(0, it.start + head));
    Layout {
        before: plan.before.iter().flat_map(|it| offsets(it.0)).collect(),
        after: plan.after.iter().flat_map(|it| offsets(it.0)).collect(),
        free: tails.chain(head).flat_map(offsets).collect(),
        kind: Kind::Join,
        needed: plan.needed,
        wanted: plan.wanted,
    }
}
