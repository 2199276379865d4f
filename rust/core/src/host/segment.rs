//! One registration.

use std::sync::Arc;

use pinhold_os::Mapping;

use super::page_map::{Offsets, SegmentId, SegmentSpan};
use crate::arena::Span;
use crate::stitch::Runs;

/// A segment is released only whole, so a small block in one larger than this is costly.
pub(super) const WIDE: usize = 64 << 20;

/// A block would keep a wide segment pinned for too little if it is no more than this share of it.
const KEPT_SHARE: usize = 8;
/// A segment from which so many stitches have been wanted is in real use. Its blocks then get no
/// more, since a block in a stitch is slower to serve.
const MOST_NARROW_STITCHES: usize = 32;
/// Page-table entries that were dropped must be faulted in again. So they then stay while the heap
/// serves this many times the segment's length.
const SERVED_PER_FORGETTING: usize = 32;

/// The addresses of a segment.
pub(super) enum Pinned {
    Registered(Arc<Mapping>),
    /// From the driver's own allocator. Such memory cannot be mapped again.
    Allocated {
        address: usize,
        len: usize,
    },
}

pub(super) struct Segment {
    pub pinned: Pinned,
    pub whole: SegmentSpan,
    runs: Runs<()>,
    /// The parts of it that are their pages' home.
    pub homes: Vec<SegmentSpan>,
    /// Bytes that were handed out at this segment's addresses.
    pub taken: usize,
    /// The most of those in the idle ceiling's current period.
    pub peak: usize,
    /// The period before that was one in which it was underused.
    pub was_underused: bool,
    /// How many growths in flight are mapping its pages again.
    pub growths: usize,
    /// How often one was wanted to keep a block out of it.
    pub narrow_stitches: usize,
    /// It serves no new block, and none of its pages is mapped again.
    pub closed: bool,
    /// Once the heap has served this many bytes, its page-table entries may be dropped again.
    next_forgetting: usize,
}

impl Segment {
    /// With `pages` end to end.
    pub fn new(id: SegmentId, pinned: Pinned, pages: &[Offsets]) -> Self {
        let (start, len) = match &pinned {
            Pinned::Registered(mapping) => (mapping.address(), mapping.size()),
            Pinned::Allocated { address, len } => (*address, *len),
        };
        let mut end = start;
        let place = |&pages: &Offsets| {
            end += pages.len;
            (pages, end - pages.len)
        };
        Self {
            pinned,
            whole: Span::new(id, start, len),
            runs: pages.iter().map(place).collect(),
            homes: Vec::new(),
            taken: 0,
            peak: 0,
            was_underused: false,
            growths: 0,
            narrow_stitches: 0,
            closed: false,
            next_forgetting: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.whole.len
    }

    /// How many of the process's memory mappings it takes, at most.
    pub fn runs(&self) -> usize {
        self.runs.len()
    }

    /// Whether it could be unregistered.
    pub fn is_idle(&self) -> bool {
        self.taken == 0 && self.growths == 0
    }

    #[inline(always)]
    pub fn is_home_of(&self, span: SegmentSpan) -> bool {
        (self.homes.first())
            .is_some_and(|home| home.start <= span.start && span.end() <= home.end())
    }

    pub fn is_home_of_all(&self) -> bool {
        matches!(self.homes[..], [home] if home.len == self.whole.len)
    }

    pub fn mapping(&self) -> Option<&Arc<Mapping>> {
        match &self.pinned {
            Pinned::Registered(mapping) => Some(mapping),
            Pinned::Allocated { .. } => None,
        }
    }

    /// Whether its pages may be mapped again.
    pub fn is_open(&self) -> bool {
        !self.closed && self.mapping().is_some()
    }

    /// Whether such a block had better lie in a stitch of some of its pages.
    #[inline]
    pub fn is_too_long_for(&self, capacity: usize) -> bool {
        self.taken == 0
            && self.len() > WIDE.max(capacity.saturating_mul(KEPT_SHARE))
            && self.narrow_stitches < MOST_NARROW_STITCHES
            && self.is_open()
    }

    #[inline(always)]
    pub fn count_taken(&mut self, len: usize) {
        self.taken += len;
        self.peak = self.peak.max(self.taken);
    }

    /// For a segment away from home. The kernel counts a page as resident once for each mapping that has
    /// touched it.
    pub fn forget_residency_if_due(&mut self, served: usize) {
        if self.taken == 0 && self.next_forgetting <= served {
            let pause = self.len().saturating_mul(SERVED_PER_FORGETTING);
            self.next_forgetting = served.saturating_add(pause);
            (self.mapping().into_iter()).for_each(|mapping| mapping.forget_residency());
        }
    }

    /// The bytes at some of its addresses.
    pub fn offsets(&self, span: SegmentSpan) -> impl Iterator<Item = Offsets> + use<'_> {
        self.runs.parts(span.start, span.len)
    }

    pub fn pages(&self) -> impl Iterator<Item = Offsets> {
        self.offsets(self.whole)
    }

    /// Its first place for a block whose bytes are all in the `free` ranges, which are in order.
    pub fn find(&self, free: &[Offsets], capacity: usize) -> Option<SegmentSpan> {
        let start = self.runs.find(free, capacity)?;
        Some(self.whole.clip(start, start + capacity))
    }
}
