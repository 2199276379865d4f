//! Waiting by polling, so that a wait can be interrupted and is never tied to one stream.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use pinhold_os::sync::{sleep, thread};
use pinhold_os::{PerProcess, unless_exiting};

use crate::error::{Error, Result};

/// Asked now and then during a wait. Returning true ends it with [`Error::Interrupted`].
pub type Interrupt<'a> = &'a mut dyn FnMut() -> bool;

/// A stream can wait on something that the allocating thread would do next, so even the wait for
/// pending copies has an end.
pub const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Short copies end within this, and a sleep would overshoot them.
const SPIN: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
const INTERRUPT_EVERY: Duration = Duration::from_millis(20);

/// Spins at first, and then sleeps for longer and longer.
#[doc(hidden)]
pub struct Backoff<'a> {
    interrupt: Interrupt<'a>,
    started: Instant,
    asked_at: Duration,
}

#[doc(hidden)]
impl<'a> Backoff<'a> {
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

/// A call that is not blocked takes microseconds.
const BRIEFLY: Duration = Duration::from_millis(10);

/// Makes calls that can block on the GPU, for callers that must not.
pub(crate) struct Background {
    name: &'static str,
    /// How many calls have outlasted their caller's wait, and are still running.
    blocked: PerProcess<AtomicUsize>,
}

impl Background {
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            blocked: PerProcess::new(),
        }
    }

    /// Runs `call` on a new thread, and waits for it unless it blocks. It is left out while an
    /// earlier one is blocked, since the driver would block this one too.
    pub fn run_briefly(&'static self, call: impl FnOnce() + Send + 'static) {
        let blocked = self.blocked.get_or_init(AtomicUsize::default);
        if blocked.load(SeqCst) > 0 {
            return;
        }
        let ((running, progress), (late, was_late)) = (channel(), channel());
        let body = move || {
            let _ = running.send(());
            unless_exiting(call);
            drop(running);
            if was_late.recv().is_ok() {
                blocked.fetch_sub(1, SeqCst);
            }
        };
        let started = std::thread::Builder::new()
            .name(self.name.into())
            .spawn(body);
        // The time that the thread takes to start says nothing of the GPU.
        if started.is_ok()
            && progress.recv().is_ok()
            && progress.recv_timeout(BRIEFLY) == Err(RecvTimeoutError::Timeout)
        {
            blocked.fetch_add(1, SeqCst);
            let _ = late.send(());
        }
    }
}
