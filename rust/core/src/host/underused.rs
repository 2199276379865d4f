//! Closing a segment to new blocks, so that a trickle of them cannot keep it for ever.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;

use super::page_map::SegmentId;
use super::segment::Segment;
use super::segments::Segments;

/// A segment is underused if it is at least this large, and was never half full.
const LEAST_WORTH_REPLACING: usize = 16 << 20;

/// Closes the segments that the period had least use for, until they would yield `excess` bytes.
///
/// Replacing one that then stays would only add memory. So a segment in use is closed only if it
/// was underused before too, and is not among those `kept` by a block from before the period.
pub(super) fn close(segments: &mut Segments, mut excess: usize, kept: &FxHashSet<SegmentId>) {
    segments.reopen();
    let candidate = |(id, segment): (SegmentId, &Segment)| {
        if segment.peak == 0 {
            return Some((false, untouched(segments, segment), id));
        }
        let unused = unused(segments, id)?;
        (segment.was_underused && !kept.contains(&id)).then_some((true, unused, id))
    };
    let mut found: Vec<_> = segments.homes().filter_map(candidate).collect();
    found.sort_by_key(|&(is_in_use, gain, _)| (is_in_use, Reverse(gain)));
    let mut chosen = FxHashSet::default();
    for (_, gain, id) in found {
        if excess > 0 && gain > 0 {
            excess = excess.saturating_sub(gain);
            chosen.insert(id);
        }
    }
    segments.replacement_bytes = chosen.iter().map(|&id| segments.all[id].len() / 2).sum();
    segments.set_closed(&chosen, true);
}

/// Counts `bytes` that are about to be pinned, and says to use the closed segments instead if
/// replacing them has come to cost too much.
pub(super) fn reopen_rather_than_pin(segments: &mut Segments, bytes: usize) -> bool {
    match segments.replacement_bytes.checked_sub(bytes) {
        Some(left) => segments.replacement_bytes = left,
        None => return segments.reopen(),
    }
    false
}

pub(super) fn begin_period(segments: &mut Segments) {
    let underused = (segments.homes()).filter(|&(id, _)| unused(segments, id).is_some());
    let underused: FxHashSet<_> = underused.map(|(id, _)| id).collect();
    for (id, segment) in &mut segments.all {
        segment.peak = segment.taken;
        segment.was_underused = underused.contains(&id);
    }
}

/// The bytes at home in a segment that no segment with a block in this period has.
fn untouched(segments: &Segments, segment: &Segment) -> usize {
    let runs = segments.runs_at_home(segment);
    let untouched = runs.filter(|(_, all)| all.clone().all(|id| segments.all[id].peak == 0));
    untouched.map(|(len, _)| len).sum()
}

/// What the period did not use of a segment, at any address, if that makes it underused.
fn unused(segments: &Segments, id: SegmentId) -> Option<usize> {
    let runs = segments.runs_at_home(&segments.all[id]);
    let sharing = FxHashSet::from_iter(runs.flat_map(|(_, all)| all));
    let peak: usize = sharing.iter().map(|&id| segments.all[id].peak).sum();
    let len: usize = segments.all[id].homes.iter().map(|home| home.len).sum();
    (len >= LEAST_WORTH_REPLACING && peak < len / 2).then(|| len - peak)
}
