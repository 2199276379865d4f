//! Collective holds: blocks that asynchronous work may use until it has been waited for.

use std::sync::Arc;

use pinhold_os::sync::{Mutex, lock};
use pinhold_os::{PerProcess, Process};

use crate::driver::{CaptureStatus, Driver, DriverError, Event, Relaxed, StreamRef};
use crate::error::{Error, Result};
use crate::registry::{self, Allocator};
use crate::types::Covers;
use crate::wait::{Backoff, Interrupt};

/// The point in a stream's work at which a collective is done.
struct Finish {
    driver: Arc<dyn Driver>,
    name: StreamRef,
    event: Option<Event>,
    is_captured: bool,
    /// Its stream may no longer be used.
    is_deferred: bool,
}

/// Holds blocks of any of this process's allocators, whatever their owners do, until a wait.
///
/// Unlike a stream hold it needs no event to end. So a device block is reusable at once after a
/// wait on its own stream, which makes the peak independent of timing.
///
/// If it is dropped, the stream given to [`run_on`](Self::run_on) holds the blocks instead. With
/// none, nothing can say when the work ends, so they stay held.
pub struct Collective {
    held: Vec<(Arc<dyn Allocator>, u64)>,
    finish: Option<Finish>,
    process: Process,
}

impl Default for Collective {
    fn default() -> Self {
        Self {
            held: Vec::new(),
            finish: None,
            process: Process::current(),
        }
    }
}

impl Collective {
    /// Holds the live block at `address`, which for device memory must be its start. False if there
    /// is none.
    pub fn hold(&mut self, address: usize) -> Result<bool> {
        if let Some(finish) = self.finish.as_ref().filter(|finish| finish.is_captured) {
            registry::record_anywhere(address, finish.name, Covers::Captured)?;
        }
        let before = self.held.len();
        for allocator in registry::allocators(None) {
            let keys = allocator.hold_for_collective(address).into_iter();
            self.held.extend(keys.map(|key| (allocator.clone(), key)));
        }
        Ok(self.held.len() > before)
    }

    /// Says that the collective is the work queued on `stream` so far. Call it once, before any
    /// `hold`. The stream must live for as long as this value.
    pub fn run_on(&mut self, driver: Arc<dyn Driver>, name: StreamRef) -> Result<()> {
        poll_deferred_collectives();
        let stream = driver.resolve(name)?;
        let status = driver.capture_status(stream)?;
        if status == CaptureStatus::Blocked {
            return Err(Error::Capturing);
        }
        let is_captured = status != CaptureStatus::None;
        let finish = self.finish.insert(Finish {
            driver,
            name,
            event: None,
            is_captured,
            is_deferred: false,
        });
        let _relaxed = Relaxed::enter(&*finish.driver);
        let event = finish.driver.create_event(stream.context())?;
        let recorded = finish.driver.record_event(&event, stream);
        match recorded {
            Ok(()) => finish.event = Some(event),
            Err(_) => finish.driver.destroy_event(event),
        }
        Ok(recorded?)
    }

    /// Orders `stream` behind the collective, and ends the holds. Without
    /// [`run_on`](Self::run_on), the caller must have ordered it. After an error the rest stay.
    pub fn wait_on(&mut self, stream: StreamRef) -> Result<()> {
        self.check_process()?;
        if let Some(finish) = &self.finish {
            let waiter = finish.driver.resolve(stream)?;
            finish.driver.wait_event(waiter, finish.event()?)?;
        }
        self.end(Some(stream))
    }

    /// The same for the calling thread, which waits.
    pub fn wait(&mut self, interrupt: Interrupt<'_>) -> Result<()> {
        self.check_process()?;
        if let Some(finish) = &self.finish {
            if finish.is_captured {
                return Err(Error::Capturing);
            }
            let mut backoff = Backoff::new(interrupt);
            loop {
                finish.driver.will_wait_for(finish.event()?);
                if finish.is_done()? {
                    break;
                }
                backoff.pause()?;
            }
        }
        self.end(None)
    }

    fn check_process(&self) -> Result<()> {
        (self.process.is_current().then_some(())).ok_or(Error::Inherited)
    }

    fn end(&mut self, after: Option<StreamRef>) -> Result<()> {
        while let Some((allocator, key)) = self.held.last() {
            allocator.end_collective(*key, after)?;
            self.held.pop();
        }
        Ok(())
    }
}

impl Finish {
    fn event(&self) -> Result<&Event> {
        let missing = || DriverError::new("the driver could not record the collective's event");
        Ok(self.event.as_ref().ok_or_else(missing)?)
    }

    fn is_done(&self) -> Result<bool> {
        let _relaxed = Relaxed::enter(&*self.driver);
        Ok(self.driver.event_done(self.event()?)?)
    }

    /// A captured one is leaked if its capture may be ending, which its stream may have left already.
    fn destroy_event(mut self) {
        let (driver, event) = (&self.driver, &mut self.event);
        let _relaxed = Relaxed::enter(&**driver);
        let mut destroy = || (event.take().into_iter()).for_each(|it| driver.destroy_event(it));
        match self.is_captured {
            true => driver.unless_capture_is_ending(None, &mut destroy),
            false => destroy(),
        }
    }

    /// Whether it is eager work on a stream that has begun a capture since.
    fn is_behind_a_capture(&self) -> bool {
        let status = (self.driver.resolve(self.name)).and_then(|s| self.driver.capture_status(s));
        !self.is_captured && matches!(status, Ok(CaptureStatus::Active | CaptureStatus::Broken))
    }
}

/// Eager collectives that were dropped while their stream was capturing. Neither an event on that
/// stream nor its graph would cover their work, so they wait for their own events.
static DEFERRED: PerProcess<Mutex<Vec<Collective>>> = PerProcess::new();

/// Ends those whose work is done. No allocator's lock may be held.
pub(crate) fn poll_deferred_collectives() {
    if let Some(deferred) = DEFERRED.get() {
        let all = std::mem::take(&mut *lock(deferred));
        drop(all);
    }
}

impl Drop for Collective {
    fn drop(&mut self) {
        match self.finish.take() {
            Some(mut finish) if self.process.is_current() => {
                finish.is_deferred = finish.is_deferred || finish.is_behind_a_capture();
                if finish.is_deferred && !matches!(finish.is_done(), Ok(true)) {
                    let waiting = Self {
                        held: std::mem::take(&mut self.held),
                        finish: Some(finish),
                        process: self.process,
                    };
                    return lock(DEFERRED.get_or_init(Mutex::default)).push(waiting);
                }
                let _ = self.end((!finish.is_deferred).then_some(finish.name));
                finish.destroy_event();
            }
            other => std::mem::forget(other),
        }
        // What is still held keeps its allocator's memory.
        self.held.drain(..).for_each(std::mem::forget);
    }
}
