//! The idle ceiling's period: memory goes back once it has gone unused for a whole one. A longer
//! loop pins again what was released, and that lengthens the period.

use std::thread::Thread;
use std::time::{Duration, Instant};

const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
/// Pinning again after a pause that is half as long as this is no thrashing.
const LONGEST_PERIOD: Duration = Duration::from_secs(32);

/// What ends the periods.
pub(super) enum Timer {
    Stopped,
    Thread(Thread),
    /// A test does.
    ByHand,
}

pub(super) struct IdlePeriod {
    length: Duration,
    pub timer: Timer,
    /// The most that was owned, cached or held in the current one.
    pub peak_taken: usize,
    /// When memory was last released, and how much of it must come back to show a mistake.
    last_release: Option<(Instant, usize)>,
}

impl Default for IdlePeriod {
    fn default() -> Self {
        Self {
            length: SHORTEST_PERIOD,
            timer: Timer::Stopped,
            peak_taken: 0,
            last_release: None,
        }
    }
}

impl IdlePeriod {
    pub fn length(&self) -> Duration {
        self.length
    }

    pub fn note_growth(&mut self, bytes: usize, now: Instant) {
        let Some((released, left)) = self.last_release.take() else {
            return;
        };
        let pause = now - released;
        if pause > LONGEST_PERIOD / 2 {
            self.length = SHORTEST_PERIOD;
        } else if bytes < left {
            self.last_release = Some((released, left - bytes));
        } else {
            // The memory lay idle for up to two periods, and then for the pause.
            self.length = (2 * self.length + pause).min(LONGEST_PERIOD);
        }
    }

    pub fn note_release(&mut self, bytes: usize, now: Instant) {
        self.last_release = Some((now, bytes / 2));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The period, in seconds, after 100 bytes were released and these growths followed.
    fn period_after(mut period: IdlePeriod, growths: &[(usize, u64)]) -> u64 {
        let released = Instant::now();
        period.note_release(100, released);
        for &(bytes, seconds) in growths {
            period.note_growth(bytes, released + Duration::from_secs(seconds));
        }
        period.length().as_secs()
    }

    #[test]
    fn only_pinning_most_of_it_again_soon_lengthens_the_period() {
        assert_eq!(period_after(IdlePeriod::default(), &[(10, 1)]), 1);
        assert_eq!(period_after(IdlePeriod::default(), &[(30, 1), (30, 5)]), 7);
        assert_eq!(period_after(IdlePeriod::default(), &[(99, 1), (99, 5)]), 3);
        let long = || IdlePeriod {
            length: Duration::from_secs(20),
            ..IdlePeriod::default()
        };
        assert_eq!(period_after(long(), &[(100, 5)]), 32);
        assert_eq!(period_after(long(), &[(100, 17)]), 1);
    }
}
