//! The thread that gives memory back when no call would. It runs only while there is such work.

use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pinhold_os::unless_exiting;

use super::heap::Heap;

/// How often the holds on freed in-place memory are asked about.
const POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) enum Upkeep {
    #[default]
    Stopped,
    Running(Thread),
    /// A test ends the periods.
    ByHand,
}

impl Heap {
    /// To be called after a change that may make work.
    pub(super) fn wake_upkeep(self: &Arc<Self>) {
        let mut ledger = self.ledger();
        if !ledger.has_leaving_sites() && !self.may_pass_ceiling(&ledger) {
            return;
        }
        match &ledger.upkeep {
            Upkeep::Running(thread) if ledger.has_leaving_sites() => thread.unpark(),
            Upkeep::Running(_) | Upkeep::ByHand => {}
            Upkeep::Stopped => {
                let heap = Arc::downgrade(self);
                let builder = thread::Builder::new().name("pinhold-upkeep".into());
                // If it cannot start, the next change tries again.
                if let Ok(started) = builder.spawn(move || run(&heap)) {
                    ledger.upkeep = Upkeep::Running(started.thread().clone());
                }
            }
        }
    }

    /// Does what is due, and says how long to sleep. `None` once there is no more work.
    fn tend(&self, period_began: &mut Instant) -> Option<Duration> {
        let _ = self.unpin_ended_sites();
        let ledger = self.ledger();
        let (period, is_watched) = (ledger.patience.period(), self.may_pass_ceiling(&ledger));
        drop(ledger);
        if is_watched && period_began.elapsed() >= period {
            self.end_period();
            *period_began = Instant::now();
        }
        let mut ledger = self.ledger();
        if ledger.has_leaving_sites() {
            Some(POLL)
        } else if self.may_pass_ceiling(&ledger) {
            // A period can be cut short.
            Some(period.saturating_sub(period_began.elapsed()).min(50 * POLL))
        } else {
            ledger.windows.reopen();
            ledger.upkeep = Upkeep::Stopped;
            None
        }
    }
}

fn run(heap: &Weak<Heap>) {
    let mut period_began = Instant::now();
    while let Some(Some(pause)) = unless_exiting(|| heap.upgrade()?.tend(&mut period_began)) {
        thread::park_timeout(pause);
    }
}
