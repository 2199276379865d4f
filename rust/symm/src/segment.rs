//! Segments: device memory that is mapped once, in its owner and in each peer.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use pinhold_core::device::PageHandle;
use pinhold_core::driver::{DriverResult, Relaxed, SharingDriver};
use pinhold_os::Process;

/// A device, and its driver.
#[derive(Clone)]
pub(crate) struct Gpu {
    pub driver: Arc<dyn SharingDriver>,
    pub device: u32,
}

impl Gpu {
    pub fn relaxed(&self) -> Relaxed<'_> {
        Relaxed::enter(&*self.driver)
    }

    pub fn create(&self, len: usize) -> DriverResult<Segment> {
        let _relaxed = self.relaxed();
        self.map(self.driver.create_shared_page(self.device, len)?, len)
    }

    pub fn import(&self, file: OwnedFd, len: usize) -> DriverResult<Segment> {
        let _relaxed = self.relaxed();
        self.map(self.driver.import_page(self.device, file, len)?, len)
    }

    fn map(&self, page: PageHandle, len: usize) -> DriverResult<Segment> {
        let mut segment = Segment {
            gpu: self.clone(),
            process: Process::current(),
            page,
            address: 0,
            len,
            is_mapped: false,
        };
        segment.address = self.driver.reserve_addresses(len)?;
        self.driver.map(&segment.page, segment.address, len)?;
        segment.is_mapped = true;
        self.driver.grant(self.device, segment.address, len)?;
        Ok(segment)
    }
}

/// Dropping it unmaps at once, so no work may still use it. The memory lasts until every process
/// has dropped it, so a peer's death leaves no dangling address.
pub(crate) struct Segment {
    gpu: Gpu,
    process: Process,
    page: PageHandle,
    pub address: usize,
    pub len: usize,
    is_mapped: bool,
}

impl Segment {
    pub fn export(&self) -> DriverResult<OwnedFd> {
        let _relaxed = self.gpu.relaxed();
        self.gpu.driver.export_page(self.gpu.device, &self.page)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        let (_relaxed, driver) = (self.gpu.relaxed(), &self.gpu.driver);
        if self.is_mapped {
            let _ = driver.unmap(self.address, self.len);
        }
        if self.address != 0 {
            let _ = driver.free_addresses(self.address, self.len);
        }
        let _ = driver.release_page(PageHandle(self.page.0));
    }
}
