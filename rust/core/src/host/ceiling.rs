//! The idle ceiling: giving back what has gone unused for a whole period.
//!
//! Memory counts as idle only above the period's peak use, so a loop that is shorter than the period
//! loses nothing. A longer loop pins again what was released, and that lengthens the period.

use std::time::{Duration, Instant};

use super::heap::Heap;
use super::ledger::Ledger;
use super::release::floor_slack;

const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
/// Pinning again after a pause that is half as long as this is no thrashing.
const LONGEST_PERIOD: Duration = Duration::from_secs(32);

/// How long a period is.
pub(super) struct Patience {
    period: Duration,
    /// When memory was last released, and how much of it must come back to show a mistake.
    last_release: Option<(Instant, usize)>,
}

impl Default for Patience {
    fn default() -> Self {
        Self {
            period: SHORTEST_PERIOD,
            last_release: None,
        }
    }
}

impl Patience {
    pub fn period(&self) -> Duration {
        self.period
    }

    pub fn note_growth(&mut self, bytes: usize, now: Instant) {
        let Some((released, left)) = self.last_release.take() else {
            return;
        };
        let pause = now - released;
        if pause > LONGEST_PERIOD / 2 {
            self.period = SHORTEST_PERIOD;
        } else if bytes < left {
            self.last_release = Some((released, left - bytes));
        } else {
            // The memory lay idle for up to two periods, and then for the pause.
            self.period = (2 * self.period + pause).min(LONGEST_PERIOD);
        }
    }

    fn note_release(&mut self, bytes: usize, now: Instant) {
        self.last_release = Some((now, bytes / 2));
    }
}

impl Heap {
    /// The most that may stay pinned beside `taken` bytes in use.
    fn ceiling(&self, ledger: &Ledger, taken: usize) -> usize {
        let floor = self.settings.floor();
        let kept = floor.saturating_add(usize::from(floor > 0) * floor_slack(floor));
        (taken.saturating_add(self.settings.max_idle())).max(kept.saturating_add(ledger.in_place()))
    }

    /// Whether frees alone could bring the heap above its ceiling. They tell nobody.
    pub(super) fn may_pass_ceiling(&self, ledger: &Ledger) -> bool {
        ledger.reserved() > self.ceiling(ledger, ledger.in_place())
    }

    /// Releases what the period did not need, and starts the next. A window that it barely needed
    /// is closed, so that it can go once its blocks have.
    pub(super) fn end_period(&self) {
        self.sweep_loans();
        self.drain_caches();
        let mut ledger = self.fresh_ledger();
        let ceiling = self.ceiling(&ledger, ledger.peak_taken);
        let excess = ledger.reserved().saturating_sub(ceiling);
        ledger.end_period(excess);
        if ledger.reserved() > self.ceiling(&ledger, ledger.taken()) {
            ledger.trim_named_pools();
        }
        ledger.begin_period();
        let closed = ledger.windows.closed();
        if closed.is_empty() {
            return;
        }
        let is_above = |reserved, _| reserved > ceiling;
        let released = self.release_among(ledger, |window| closed.contains(window), is_above);
        if let Ok(bytes @ 1..) = released {
            // If this fails, the next growth tries again.
            let _ = self.fill_floor();
            let mut ledger = self.ledger();
            ledger.patience.note_release(bytes, Instant::now());
            if ledger.reserved() <= ceiling {
                ledger.windows.reopen();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The period, in seconds, after 100 bytes were released and these growths followed.
    fn period_after(mut patience: Patience, growths: &[(usize, u64)]) -> u64 {
        let released = Instant::now();
        patience.note_release(100, released);
        for &(bytes, seconds) in growths {
            patience.note_growth(bytes, released + Duration::from_secs(seconds));
        }
        patience.period().as_secs()
    }

    #[test]
    fn only_pinning_most_of_it_again_soon_lengthens_the_period() {
        assert_eq!(period_after(Patience::default(), &[(10, 1)]), 1);
        assert_eq!(period_after(Patience::default(), &[(30, 1), (30, 5)]), 7);
        assert_eq!(period_after(Patience::default(), &[(99, 1), (99, 5)]), 3);
        let patient = || Patience {
            period: Duration::from_secs(20),
            last_release: None,
        };
        assert_eq!(period_after(patient(), &[(100, 5)]), 32);
        assert_eq!(period_after(patient(), &[(100, 17)]), 1);
    }
}
