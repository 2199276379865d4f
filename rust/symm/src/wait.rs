//! Waits that have a deadline, and can be interrupted.

use std::time::Duration;

use pinhold_core::Interrupt;
use pinhold_core::parts::Backoff;

use crate::error::{Error, Result};

/// The time that one call may spend waiting, in all.
pub struct Wait<'a> {
    backoff: Backoff<'a>,
    timeout: Duration,
    /// Remembered, because a step that completes in spite of it must not hide it from the next.
    interrupted: bool,
}

impl<'a> Wait<'a> {
    /// Starts the clock.
    pub fn new(timeout: Duration, interrupt: Interrupt<'a>) -> Self {
        Self {
            backoff: Backoff::new(interrupt),
            timeout,
            interrupted: false,
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Pauses briefly. At the deadline it fails instead, and `awaited` says for what it waited.
    pub(crate) fn pause(&mut self, call: &str, awaited: impl FnOnce() -> String) -> Result<()> {
        if !self.interrupted && self.backoff.waited() >= self.timeout {
            return Err(Error::Team(format!(
                "{call} timed out after {:?}, waiting for {}. Check that every rank makes the same \
                 calls in the same order, or raise the timeout",
                self.timeout,
                awaited()
            )));
        }
        self.interrupted = self.interrupted || self.backoff.pause().is_err();
        if self.interrupted {
            return Err(pinhold_core::Error::Interrupted.into());
        }
        Ok(())
    }
}
