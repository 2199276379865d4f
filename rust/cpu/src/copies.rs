//! Copies, and what they read and write.

use std::sync::{Arc, PoisonError};

use pinhold_os::sync::{Mutex, MutexGuard};

/// Simulated device memory. Clones are the same memory.
#[derive(Clone)]
pub struct DeviceBuffer(Arc<Mutex<Vec<u8>>>);

impl DeviceBuffer {
    /// Device memory that starts as `bytes`.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(bytes)))
    }

    /// The contents, without the copies that are still queued.
    pub fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Length in bytes.
    pub fn size(&self) -> usize {
        self.bytes().len()
    }
}

/// One end of a copy.
#[derive(Clone)]
pub enum Place {
    /// Pinned memory, or a device allocator's, at this address.
    Host(usize),
    /// The start of a device buffer.
    Device(DeviceBuffer),
}

#[derive(Clone)]
pub(crate) struct Copy {
    pub to: Place,
    pub from: Place,
    pub len: usize,
}
