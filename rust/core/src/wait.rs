//! Waiting by polling, so that a wait can be interrupted and is never tied to one stream.

use std::time::{Duration, Instant};

use pinhold_os::sync::{sleep, thread};

use crate::{Error, Result};

/// Asked now and then during a wait. Returning true ends it with [`Error::Interrupted`].
pub type Interrupt<'a> = &'a mut dyn FnMut() -> bool;

/// A stream can wait on something that the allocating thread would do next, so even the wait for
/// pending copies has an end.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Short copies end within this, and a sleep would overshoot them.
const SPIN: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
const INTERRUPT_EVERY: Duration = Duration::from_millis(20);

pub struct Pace<'a> {
    interrupt: Interrupt<'a>,
    started: Instant,
    asked_at: Duration,
}

impl<'a> Pace<'a> {
    pub fn new(interrupt: Interrupt<'a>) -> Self {
        Self {
            interrupt,
            started: Instant::now(),
            asked_at: Duration::ZERO,
        }
    }

    pub fn waited(&self) -> Duration {
        self.started.elapsed()
    }

    /// Pauses for a small share of the time waited so far.
    pub fn pause(&mut self) -> Result<()> {
        let waited = self.waited();
        if waited - self.asked_at >= INTERRUPT_EVERY {
            self.asked_at = waited;
            if (self.interrupt)() {
                return Err(Error::Interrupted);
            }
        }
        if waited < SPIN {
            thread::yield_now();
        } else {
            sleep(LONGEST_SLEEP.min(waited / 16));
        }
        Ok(())
    }
}
