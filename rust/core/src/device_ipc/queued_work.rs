//! The work that a receiver has queued by the time that it closes a block, on whatever stream.
//!
//! An event for the context stands for it. A device sync takes 95 µs, which would be most of the
//! cost of receiving a tensor.

use crate::budget::Budget;
use crate::driver::{DriverResult, Event, SharingDriver, StreamRef};
use crate::vmm::Gpu;

/// That of one device.
pub(super) struct QueuedWork {
    gpu: Gpu<dyn SharingDriver>,
    /// `None` if the work is known to be done.
    event: Option<Event>,
}

impl QueuedWork {
    /// `None` if that would break a capture. Where the driver has no event for a context, it waits.
    pub fn so_far(gpu: &Gpu<dyn SharingDriver>, budget: &Budget) -> DriverResult<Option<Self>> {
        let (_relaxed, _capture_lock) = (gpu.relaxed(), budget.lock_captures());
        if budget.is_capturing() {
            return Ok(None);
        }
        let (driver, device, gpu) = (&gpu.driver, gpu.device, gpu.clone());
        let stream = driver.in_primary_context(driver.resolve(StreamRef::default_of(device))?);
        let mut event = Some(driver.create_event(stream.context())?);
        if let Some(unused) = event.take_if(|it| driver.record_context_event(device, it).is_err()) {
            driver.destroy_event(unused);
            driver.synchronize(device)?;
        }
        Ok(Some(Self { gpu, event }))
    }

    /// For a caller that waits until it is.
    pub fn is_done(&self) -> DriverResult<bool> {
        let (_relaxed, driver) = (self.gpu.relaxed(), &self.gpu.driver);
        self.event.as_ref().map_or(Ok(true), |event| {
            driver.will_wait_for(event);
            driver.event_done(event)
        })
    }
}

impl Drop for QueuedWork {
    fn drop(&mut self) {
        if let Some(event) = self.event.take() {
            self.gpu.driver.destroy_event(event);
        }
    }
}
