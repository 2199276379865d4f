//! Which segments to join, and how many new pages to add.

use std::cmp::Reverse;

use pinhold_os::HUGE_PAGE;

/// A segment with blocks in it is joined only if this share of it is gained, since joining
/// registers all of it again.
const WORTHWHILE_SHARE: usize = 3;
/// A joined segment grows by at least this share of its block, so that sizes which keep rising cause a
/// logarithmic number of registrations. Each costs kernel memory until a trim.
const HEADROOM_SHARE: usize = 12;
/// For the same reason it grows by this share where idle segments can supply that.
const IDLE_HEADROOM_SHARE: usize = 4;
/// What rounding to huge pages leaves over is joined only once there is this much of it.
const MAX_SLACK: usize = 16 << 20;
/// A new segment may take this share of the heap, up to a cap, to serve several like requests. That
/// spreads the driver's cost per call.
const BATCH_SHARE: usize = 192;
const MAX_BATCH: usize = 64 << 20;
/// In a smaller heap it may take this much, or else this share.
const EARLY_BATCH: usize = 5 << 20;
const EARLY_BATCH_SHARE: usize = 32;

/// The room that new pages should give, when `reserved` are pinned already.
pub(super) fn batch(capacity: usize, reserved: usize) -> usize {
    let early = EARLY_BATCH.min(reserved / EARLY_BATCH_SHARE);
    capacity.max((reserved / BATCH_SHARE).clamp(early, MAX_BATCH) / capacity * capacity)
}

/// A segment, and the whole pages that are free at each of its ends.
#[derive(Clone, Copy, Debug)]
pub(super) struct Edges<S> {
    pub segment: S,
    pub len: usize,
    pub head: usize,
    pub tail: usize,
}

impl<S> Edges<S> {
    fn is_idle(&self) -> bool {
        self.head == self.len
    }
}

/// A new segment, laid out as `before`, new pages, `after`. Joining makes none longer than `most`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Plan<S> {
    /// At most one segment with a free tail, then idle ones.
    pub before: Vec<S>,
    /// A segment with a free head.
    pub after: Option<S>,
    /// The fewest new bytes that serve the request.
    pub needed: usize,
    /// The new bytes to take if there is room.
    pub wanted: usize,
}

impl<S: Copy + Eq> Plan<S> {
    /// New pages only.
    pub fn alone(capacity: usize, reserved: usize) -> Self {
        let wanted = batch(capacity, reserved).next_multiple_of(HUGE_PAGE);
        Self {
            before: Vec::new(),
            after: None,
            needed: capacity,
            wanted,
        }
    }

    /// Adds `missing` bytes to the idle segments, which makes the largest possible free range. If
    /// they do not fit in one segment, this is the first of several.
    pub fn top_up(edges: &[Edges<S>], missing: usize, most: usize) -> Self {
        let wanted = missing.next_multiple_of(HUGE_PAGE).min(most);
        let mut room = most - wanted;
        let mut fits = |len| room.checked_sub(len).map(|left| room = left).is_some();
        let idle = edges.iter().filter(|it| it.is_idle() && fits(it.len));
        Self {
            before: idle.map(|edges| edges.segment).collect(),
            after: None,
            needed: missing,
            wanted,
        }
    }

    /// Makes a free range of `capacity`, joining what is worth it.
    pub fn preferred(edges: &[Edges<S>], capacity: usize, reserved: usize, most: usize) -> Self {
        // Where idle segments serve half of a request, busy ones are left alone. Buffers of like
        // sizes then keep a segment each, and waste only the spread of their sizes and the rounding
        // to huge pages. In one long segment, first-in, first-out traffic would waste a buffer's
        // worth at the wrap.
        let idle_only = Self::joining(edges, capacity, most, |_, _| false);
        if idle_only.needed <= capacity / 2 {
            return idle_only;
        }
        let slack: usize = edges.iter().map(|edges| edges.tail).sum();
        let least = if slack > MAX_SLACK { 1 } else { HUGE_PAGE };
        let plan = Self::joining(edges, capacity, most, |free, len| {
            free >= least.max(len / WORTHWHILE_SHARE)
        });
        if plan.before.is_empty() && plan.after.is_none() {
            return Self::alone(capacity, reserved);
        }
        plan
    }

    /// Makes a free range of `capacity` with as few new pages as possible.
    pub fn smallest(edges: &[Edges<S>], capacity: usize, most: usize) -> Self {
        Self::joining(edges, capacity, most, |free, _| free > 0)
    }

    fn joining(
        edges: &[Edges<S>],
        capacity: usize,
        most: usize,
        worthwhile: impl Fn(usize, usize) -> bool,
    ) -> Self {
        let (mut idle, busy): (Vec<&Edges<S>>, Vec<_>) = edges.iter().partition(|e| e.is_idle());
        idle.sort_by_key(|edges| Reverse(edges.len));
        let (mut needed, mut joined) = (capacity, 0);
        // Takes it if it is needed, or brings what is joined no further than `ample`.
        let mut join = |edges: &Edges<S>, free: usize, ample: usize| {
            let left = needed.saturating_sub(free);
            let fits = joined + edges.len + left.next_multiple_of(HUGE_PAGE) <= most;
            ((needed > 0 || joined + edges.len <= ample) && fits).then(|| {
                needed = left;
                joined += edges.len;
                edges.segment
            })
        };
        let ample = (idle.first()).map_or(0, |it| it.len + it.len / IDLE_HEADROOM_SHARE);
        let mut before = Vec::from_iter(idle.iter().filter_map(|it| join(it, it.len, ample)));
        let best = |free: fn(&Edges<S>) -> usize, except: Option<S>| {
            let usable = |e: &&&Edges<S>| worthwhile(free(e), e.len) && Some(e.segment) != except;
            busy.iter().filter(usable).max_by_key(|edges| free(edges))
        };
        let first = best(|edges| edges.tail, None).and_then(|edges| join(edges, edges.tail, 0));
        let after = best(|edges| edges.head, first).and_then(|edges| join(edges, edges.head, 0));
        before.splice(0..0, first);
        let headroom = if needed > 0 {
            (joined.min(capacity) / HEADROOM_SHARE).min((most - joined) / HUGE_PAGE * HUGE_PAGE)
        } else {
            0
        };
        Self {
            before,
            after,
            needed,
            wanted: needed.max(headroom).next_multiple_of(HUGE_PAGE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const ANY: usize = usize::MAX;

    fn edges(segment: char, len: usize, head: usize, tail: usize) -> Edges<char> {
        Edges {
            segment,
            len: len * MIB,
            head: head * MIB,
            tail: tail * MIB,
        }
    }

    #[test]
    fn a_tail_idle_segments_and_a_head_make_one_range() {
        let all = [
            edges('h', 20, 8, 0),
            edges('i', 6, 6, 6),
            edges('t', 20, 0, 10),
        ];
        let plan = Plan::preferred(&all, 30 * MIB, 46 * MIB, ANY);
        assert_eq!(
            (plan.before, plan.after, plan.needed),
            (vec!['t', 'i'], Some('h'), 6 * MIB)
        );
    }

    #[test]
    fn no_more_is_joined_than_the_request_needs() {
        let all = [
            edges('a', 4, 4, 4),
            edges('b', 8, 8, 8),
            edges('c', 6, 6, 6),
            edges('t', 8, 0, 6),
        ];
        let plan = Plan::preferred(&all, 12 * MIB, 26 * MIB, ANY);
        assert_eq!(
            plan,
            Plan {
                before: vec!['b', 'c'],
                after: None,
                needed: 0,
                wanted: 0
            }
        );
    }

    #[test]
    fn a_small_part_of_a_large_segment_is_joined_only_when_memory_is_short() {
        let all = [edges('a', 1000, 0, 10)];
        assert_eq!(Plan::preferred(&all, 20 * MIB, 0, ANY).before, []);
        assert_eq!(Plan::smallest(&all, 20 * MIB, ANY).needed, 10 * MIB);
    }

    #[test]
    fn a_segment_is_not_joined_to_itself() {
        let plan = Plan::smallest(&[edges('a', 10, 4, 4)], 8 * MIB, ANY);
        assert_eq!(
            (plan.before, plan.after, plan.needed),
            (vec!['a'], None, 4 * MIB)
        );
    }
}
