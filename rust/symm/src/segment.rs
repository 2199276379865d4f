//! Segments: device memory that is mapped once, in its owner and in each peer.

use std::ops::Deref;
use std::sync::Arc;

use pinhold_core::driver::{DriverResult, SharingDriver};
use pinhold_core::parts::{PageMapping, Peers, PhysicalPage};
use pinhold_os::Process;

pub(crate) type Gpu = pinhold_core::parts::Gpu<dyn SharingDriver>;

/// Dropping it unmaps at once, so no work may still use it. The memory lasts until every process
/// has dropped it, so a peer's death leaves no dangling address.
pub(crate) struct Segment(Option<PageMapping>, Process);

impl Segment {
    pub fn map(page: Arc<PhysicalPage>) -> DriverResult<Arc<Self>> {
        let mapping = PageMapping::alone(page, &Peers::default())?;
        Ok(Arc::new(Self(Some(mapping), Process::current())))
    }
}

impl Deref for Segment {
    type Target = PageMapping;

    fn deref(&self) -> &PageMapping {
        self.0.as_ref().expect("a mapping until drop")
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        match self.0.take() {
            Some(mapping) if self.1.is_current() => _ = mapping.unmap(),
            inherited => std::mem::forget(inherited),
        }
    }
}
