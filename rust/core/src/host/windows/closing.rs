//! Closing a window to new blocks, so that a trickle of them cannot keep it for ever.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;

use super::{Window, WindowId, Windows};

/// A window is underused if it is at least this large, and was never half full.
const LEAST_WORTH_REPLACING: usize = 16 << 20;

impl Windows {
    /// Closes the windows that the period had least use for, until they would yield `excess` bytes.
    ///
    /// Replacing one that then stays would only add memory. So a window in use is closed only if it
    /// was underused before too, and is not among those `kept` by a block from before the period.
    pub fn close_underused(&mut self, mut excess: usize, kept: &FxHashSet<WindowId>) {
        self.reopen();
        let candidate = |(id, window): (WindowId, &Window)| {
            if window.peak == 0 {
                return Some((false, self.releasable_from([window]), id));
            }
            let unused = self.unused(id)?;
            (window.was_underused && !kept.contains(&id)).then_some((true, unused, id))
        };
        let mut found: Vec<_> = self.outer().filter_map(candidate).collect();
        found.sort_by_key(|&(is_in_use, gain, _)| (is_in_use, Reverse(gain)));
        let mut chosen = FxHashSet::default();
        for (_, gain, id) in found {
            if excess > 0 && gain > 0 {
                excess = excess.saturating_sub(gain);
                chosen.insert(id);
            }
        }
        self.replacement_budget = chosen.iter().map(|&id| self.all[id].len() / 2).sum();
        self.set_closed(&chosen, true);
    }

    pub fn closed(&self) -> FxHashSet<WindowId> {
        let closed = self.all.iter().filter(|(_, window)| window.closed);
        closed.map(|(id, _)| id).collect()
    }

    /// False if none was closed.
    pub fn reopen(&mut self) -> bool {
        let closed = self.closed();
        self.set_closed(&closed, false);
        !closed.is_empty()
    }

    /// Counts `bytes` that are about to be pinned, and says to use the closed windows instead if
    /// replacing them has come to cost too much.
    pub fn reopen_rather_than_pin(&mut self, bytes: usize) -> bool {
        match self.replacement_budget.checked_sub(bytes) {
            Some(left) => self.replacement_budget = left,
            None => return self.reopen(),
        }
        false
    }

    pub fn begin_period(&mut self) {
        let underused = self.outer().filter(|&(id, _)| self.unused(id).is_some());
        let underused: FxHashSet<_> = underused.map(|(id, _)| id).collect();
        for (id, window) in &mut self.all {
            window.peak = window.taken;
            window.was_underused = underused.contains(&id);
        }
    }

    /// What the period did not use of a window and its parts, if that makes it underused.
    fn unused(&self, id: WindowId) -> Option<usize> {
        let (mut next, mut peak, len) = (vec![id], 0, self.all[id].len());
        while let Some(window) = next.pop().map(|id| &self.all[id]) {
            peak += window.peak;
            next.extend(window.children());
        }
        (len >= LEAST_WORTH_REPLACING && peak < len / 2).then(|| len - peak)
    }

    fn set_closed(&mut self, ids: &FxHashSet<WindowId>, closed: bool) {
        if ids.is_empty() {
            return;
        }
        let ranges = self.free_ranges().filter(|r| ids.contains(&r.segment));
        let ranges: Vec<_> = ranges.collect();
        ranges.iter().for_each(|&range| self.remove_free(range));
        ids.iter().for_each(|&id| self.all[id].closed = closed);
        ranges.iter().for_each(|&range| self.add_free(range));
    }
}
