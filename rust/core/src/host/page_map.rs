//! A heap's pinned pages, and the segments that map each.
//!
//! A page is named by an offset that it keeps for life. Of its segments one is its *home*, at whose
//! address it is listed while it is free.

use std::collections::BTreeMap;

use pinhold_os::{Extent, HUGE_PAGE};
use smallvec::SmallVec;

use crate::arena::{Span, merge_adjacent};

slotmap::new_key_type! { pub(super) struct SegmentId; }

/// Bytes, by their addresses in one segment.
pub(super) type SegmentSpan = Span<SegmentId>;

/// Bytes, by their offsets. Those that were pinned by different calls are never adjacent.
pub(super) type Offsets = Span<()>;

/// The huge page that has an offset.
pub(super) fn page_at(offset: usize) -> Offsets {
    Span::new((), offset / HUGE_PAGE * HUGE_PAGE, HUGE_PAGE)
}

/// Bytes that have the same segments and home.
struct Run {
    len: usize,
    /// Each segment and the run's address in it, the home first.
    places: SmallVec<[(SegmentId, usize); 2]>,
}

/// The pages of one call.
struct Pinning {
    len: usize,
    /// `None` for the driver's own memory.
    extent: Option<Extent>,
}

#[derive(Default)]
pub(super) struct PageMap {
    runs: BTreeMap<usize, Run>,
    pinnings: BTreeMap<usize, Pinning>,
    next_offset: usize,
}

impl PageMap {
    /// Names new pages, which the caller must then [`map`](Self::map).
    pub fn add(&mut self, len: usize, extent: Option<Extent>) -> Offsets {
        let (start, places) = (self.next_offset, SmallVec::new());
        self.next_offset = (start + len + 1).next_multiple_of(HUGE_PAGE);
        self.pinnings.insert(start, Pinning { len, extent });
        self.runs.insert(start, Run { len, places });
        Span::new((), start, len)
    }

    /// Notes that a segment has `pages` at `address`. It is the home of those that had none.
    pub fn map(&mut self, pages: Offsets, segment: SegmentId, address: usize) {
        for (start, run) in self.exactly(pages) {
            run.places.push((segment, address + (start - pages.start)));
        }
    }

    /// Makes the segment that has last mapped some bytes their home.
    pub fn move_home(&mut self, bytes: Offsets) {
        (self.exactly(bytes)).for_each(|(_, run)| run.places.rotate_right(1));
    }

    fn exactly(&mut self, bytes: Offsets) -> impl Iterator<Item = (&usize, &mut Run)> {
        self.split_at(bytes.start);
        self.split_at(bytes.end());
        self.runs.range_mut(bytes.start..bytes.end())
    }

    fn split_at(&mut self, offset: usize) {
        let before = self.runs.range_mut(..offset).next_back();
        if let Some((start, run)) = before.filter(|(start, run)| offset < *start + run.len) {
            let kept = offset - start;
            let places = (run.places.iter().map(|&(id, at)| (id, at + kept))).collect();
            let len = std::mem::replace(&mut run.len, kept) - kept;
            self.runs.insert(offset, Run { len, places });
        }
    }

    /// Undoes [`map`](Self::map). Pages that no other segment has go to `released`. True if they are
    /// the last of their call's.
    pub fn unmap(
        &mut self,
        pages: Offsets,
        segment: SegmentId,
        released: &mut Vec<Extent>,
    ) -> bool {
        let mut unmapped = Vec::new();
        for (&start, run) in self.runs.range_mut(pages.start..pages.end()) {
            run.places.retain(|place| place.0 != segment);
            unmapped.extend(run.places.is_empty().then(|| Span::new((), start, run.len)));
        }
        unmapped
            .iter()
            .for_each(|gone| _ = self.runs.remove(&gone.start));
        merge_adjacent(&mut unmapped);
        released.extend(unmapped.iter().filter_map(|&gone| self.extent(gone)));
        let (start, pinning) = self.pinning_at(pages.start);
        let is_gone = self.runs.range(start..start + pinning.len).next().is_none();
        if is_gone {
            self.pinnings.remove(&start);
        }
        is_gone
    }

    /// Where pages are in the heap's file, unless they are the driver's own.
    pub fn extent(&self, pages: Offsets) -> Option<Extent> {
        let (start, pinning) = self.pinning_at(pages.start);
        let from_first = pinning.extent?.split_at(pages.start - start).1;
        Some(from_first.split_at(pages.len).0)
    }

    fn pinning_at(&self, offset: usize) -> (usize, &Pinning) {
        let (&start, pinning) = (self.pinnings.range(..=offset).next_back()).expect("a page");
        (start, pinning)
    }

    /// The whole huge pages that `bytes` lie in, as far as they are pinned.
    pub fn pages_under(&self, bytes: Offsets) -> Offsets {
        let (start, pinning) = self.pinning_at(bytes.start);
        let (first, last) = (page_at(bytes.start), page_at(bytes.end() - 1));
        Span::new((), start, pinning.len).clip(first.start, last.end())
    }

    /// What is pinned of `bytes`, at home.
    pub fn at_home(&self, bytes: Offsets) -> impl Iterator<Item = SegmentSpan> {
        self.runs_in(bytes).map(|(part, start, run)| {
            let (home, address) = run.places[0];
            Span::new(home, address + (part.start - start), part.len)
        })
    }

    /// The length of each run in `bytes`, and its segments, the home first.
    pub fn segments_of(
        &self,
        bytes: Offsets,
    ) -> impl Iterator<Item = (usize, impl Iterator<Item = SegmentId> + Clone)> {
        (self.runs_in(bytes)).map(|(part, _, run)| (part.len, run.places.iter().map(|it| it.0)))
    }

    /// Each part of `bytes`, with the start of its run.
    fn runs_in(&self, bytes: Offsets) -> impl Iterator<Item = (Offsets, usize, &Run)> {
        let first = self.runs.range(..=bytes.start).next_back();
        let runs = (self.runs).range(first.map_or(0, |(&start, _)| start)..bytes.end());
        let parts = runs.map(move |(&at, run)| (bytes.clip(at, at + run.len), at, run));
        parts.filter(|(part, ..)| part.len > 0)
    }

    /// The bytes that are pinned, by a visit to every run.
    pub fn count_bytes(&self) -> usize {
        self.runs.values().map(|run| run.len).sum()
    }
}
