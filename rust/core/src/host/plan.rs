//! How to grow: which windows to join, and how many new pages to add.

use std::cmp::Reverse;

use pinhold_os::HUGE_PAGE;

/// A window with blocks in it is joined only if this share of it is gained, since joining
/// registers all of it again.
const WORTHWHILE_SHARE: usize = 4;
/// A joined window grows by at least this share, so that sizes which creep upward cause a
/// logarithmic number of registrations. Each costs kernel memory until a trim.
const HEADROOM_SHARE: usize = 12;
/// What rounding to huge pages leaves over is joined only once there is this much of it.
const MAX_SLACK: usize = 16 << 20;
/// A new window may take this share of the heap, up to a cap, to serve several like requests. That
/// spreads the rounding to huge pages, and the driver's cost per call.
const BATCH_SHARE: usize = 32;
const MAX_BATCH: usize = 64 << 20;

/// A window, and the whole pages that are free at each of its ends.
#[derive(Clone, Copy, Debug)]
pub(super) struct Edges<W> {
    pub window: W,
    pub len: usize,
    pub head: usize,
    pub tail: usize,
}

impl<W> Edges<W> {
    fn is_idle(&self) -> bool {
        self.head == self.len
    }
}

/// A new window, laid out as `before`, new pages, `after`. Joining makes none longer than `most`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Plan<W> {
    /// At most one window with a free tail, then idle ones.
    pub before: Vec<W>,
    /// A window with a free head.
    pub after: Option<W>,
    /// The fewest new bytes that serve the request.
    pub needed: usize,
    /// The new bytes to take if there is room.
    pub wanted: usize,
}

impl<W: Copy + Eq> Plan<W> {
    /// New pages only.
    pub fn alone(capacity: usize, reserved: usize) -> Self {
        let batch = (reserved / BATCH_SHARE).min(MAX_BATCH) / capacity * capacity;
        let wanted = capacity.max(batch).next_multiple_of(HUGE_PAGE);
        Self {
            before: Vec::new(),
            after: None,
            needed: capacity,
            wanted,
        }
    }

    /// Adds `missing` bytes to the idle windows, which makes the largest possible free range. If
    /// they do not fit in one window, this is the first of several.
    pub fn top_up(edges: &[Edges<W>], missing: usize, most: usize) -> Self {
        let wanted = missing.next_multiple_of(HUGE_PAGE).min(most);
        let mut room = most - wanted;
        let mut fits = |edges: &Edges<W>| {
            room.checked_sub(edges.len)
                .map(|left| room = left)
                .is_some()
        };
        let idle = edges.iter().filter(|edges| edges.is_idle() && fits(edges));
        Self {
            before: idle.map(|edges| edges.window).collect(),
            after: None,
            needed: missing,
            wanted,
        }
    }

    /// Makes a free range of `capacity`, joining what is worth it.
    pub fn thrifty(edges: &[Edges<W>], capacity: usize, reserved: usize, most: usize) -> Self {
        // Where idle windows serve half of a request, busy ones are left alone. Buffers of like
        // sizes then keep a window each. In one long window, first-in, first-out traffic would
        // waste a buffer's worth at the wrap.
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
    pub fn leanest(edges: &[Edges<W>], capacity: usize, most: usize) -> Self {
        Self::joining(edges, capacity, most, |free, _| free > 0)
    }

    fn joining(
        edges: &[Edges<W>],
        capacity: usize,
        most: usize,
        worthwhile: impl Fn(usize, usize) -> bool,
    ) -> Self {
        let (mut idle, busy): (Vec<&Edges<W>>, Vec<_>) = edges.iter().partition(|e| e.is_idle());
        idle.sort_by_key(|edges| Reverse(edges.len));
        let (mut needed, mut joined) = (capacity, 0);
        let mut join = |edges: &Edges<W>, free: usize| {
            let left = needed.saturating_sub(free);
            let fits = joined + edges.len + left.next_multiple_of(HUGE_PAGE) <= most;
            (needed > 0 && fits).then(|| {
                needed = left;
                joined += edges.len;
                edges.window
            })
        };
        let mut before: Vec<W> = idle
            .iter()
            .filter_map(|edges| join(edges, edges.len))
            .collect();
        let best = |free: fn(&Edges<W>) -> usize, except: Option<W>| {
            let usable = |e: &&&Edges<W>| worthwhile(free(e), e.len) && Some(e.window) != except;
            busy.iter().filter(usable).max_by_key(|edges| free(edges))
        };
        let first = best(|edges| edges.tail, None).and_then(|edges| join(edges, edges.tail));
        let after = best(|edges| edges.head, first).and_then(|edges| join(edges, edges.head));
        before.splice(0..0, first);
        let headroom = if needed > 0 {
            (joined / HEADROOM_SHARE).min((most - joined) / HUGE_PAGE * HUGE_PAGE)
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

    fn edges(window: char, len: usize, head: usize, tail: usize) -> Edges<char> {
        Edges {
            window,
            len: len * MIB,
            head: head * MIB,
            tail: tail * MIB,
        }
    }

    #[test]
    fn a_tail_idle_windows_and_a_head_make_one_range() {
        let all = [
            edges('h', 20, 8, 0),
            edges('i', 6, 6, 6),
            edges('t', 20, 0, 10),
        ];
        let plan = Plan::thrifty(&all, 30 * MIB, 46 * MIB, ANY);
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
        let plan = Plan::thrifty(&all, 12 * MIB, 26 * MIB, ANY);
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
    fn a_sliver_of_a_large_window_is_joined_only_when_memory_is_short() {
        let all = [edges('a', 1000, 0, 10)];
        assert_eq!(Plan::thrifty(&all, 20 * MIB, 0, ANY).before, []);
        assert_eq!(Plan::leanest(&all, 20 * MIB, ANY).needed, 10 * MIB);
    }

    #[test]
    fn a_window_is_not_joined_to_itself() {
        let plan = Plan::leanest(&[edges('a', 10, 4, 4)], 8 * MIB, ANY);
        assert_eq!(
            (plan.before, plan.after, plan.needed),
            (vec!['a'], None, 4 * MIB)
        );
    }
}
