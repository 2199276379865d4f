//! A driver that only hands out numbers. Its work is always done.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pinhold_core::Driver;
use pinhold_core::driver::{
    Capture, CaptureMode, Context, DeviceDriver, DriverError, DriverResult, Event, GRANULE, Memory,
    PageHandle, Stream, StreamRef,
};
use pinhold_os::Mapping;

/// The size of its one device.
pub(crate) const DEVICE_BYTES: usize = 4 << 40;

#[derive(Default)]
pub(crate) struct NullDriver {
    addresses_taken: AtomicUsize,
}

fn unsupported<T>() -> DriverResult<T> {
    Err(DriverError::new("a replay has no host memory and no graph"))
}

impl Driver for NullDriver {
    fn name(&self) -> &'static str {
        "null"
    }

    fn register(&self, _: &Mapping) -> DriverResult<()> {
        unsupported()
    }

    fn unregister(&self, _: &Mapping) -> DriverResult<()> {
        unsupported()
    }

    fn allocate_pinned(&self, _: usize) -> DriverResult<usize> {
        unsupported()
    }

    fn free_pinned(&self, _: usize) -> DriverResult<()> {
        unsupported()
    }

    fn resolve(&self, stream: StreamRef) -> DriverResult<Stream> {
        Ok(stream.in_context(Context(0)))
    }

    fn capture(&self, _: Stream) -> DriverResult<Capture> {
        Ok(Capture::None)
    }

    fn on_graph_gone(&self, _: Stream, _: Box<dyn FnOnce() + Send>) -> DriverResult<()> {
        unsupported()
    }

    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        mode
    }

    fn create_event(&self, _: Context) -> DriverResult<Event> {
        Ok(Event(0))
    }

    fn record_event(&self, _: &Event, _: Stream) -> DriverResult<()> {
        Ok(())
    }

    fn event_done(&self, _: &Event) -> DriverResult<bool> {
        Ok(true)
    }

    fn destroy_event(&self, _: Event) {}
}

impl DeviceDriver for NullDriver {
    fn device_count(&self) -> u32 {
        1
    }

    fn memory(&self, _: u32) -> DriverResult<Memory> {
        let (free, total) = (DEVICE_BYTES, DEVICE_BYTES);
        Ok(Memory { free, total })
    }

    fn peers(&self, _: u32) -> Vec<u32> {
        Vec::new()
    }

    fn reserve_addresses(&self, len: usize) -> DriverResult<usize> {
        let step = |taken: usize| Some(taken + len).filter(|&all| all < 1 << 62);
        let taken = self.addresses_taken.fetch_update(Relaxed, Relaxed, step);
        Ok(GRANULE + taken.map_err(|_| DriverError::new("addresses have run out"))?)
    }

    fn free_addresses(&self, _: usize, _: usize) -> DriverResult<()> {
        Ok(())
    }

    fn create_page(&self, _: u32, _: usize) -> DriverResult<PageHandle> {
        Ok(PageHandle(0))
    }

    fn release_page(&self, _: PageHandle) -> DriverResult<()> {
        Ok(())
    }

    fn map(&self, _: &PageHandle, _: usize, _: usize) -> DriverResult<()> {
        Ok(())
    }

    fn grant(&self, _: u32, _: usize, _: usize) -> DriverResult<()> {
        Ok(())
    }

    fn unmap(&self, _: usize, _: usize) -> DriverResult<()> {
        Ok(())
    }

    fn is_idle(&self, _: Stream) -> DriverResult<bool> {
        Ok(true)
    }

    fn device_sync(&self, _: u32) -> DriverResult<()> {
        Ok(())
    }
}
