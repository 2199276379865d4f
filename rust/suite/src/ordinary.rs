//! Memory that no allocator has, to pin in place.

use std::ops::Range;
use std::sync::Arc;

use pinhold_core::{Allocation, HostAllocator, Result};

/// Filled bytes on the ordinary heap.
pub struct Ordinary(Arc<Vec<u8>>);

impl Ordinary {
    /// `len` bytes of `value`.
    pub fn new(len: usize, value: u8) -> Self {
        Self(Arc::new(vec![value; len]))
    }

    /// The address of the byte at `offset`.
    pub fn address(&self, offset: usize) -> usize {
        self.0.as_ptr() as usize + offset
    }

    /// Pins some of the bytes.
    pub fn register(&self, host: &HostAllocator, part: Range<usize>) -> Result<Allocation> {
        let (address, len) = (self.address(part.start), self.0[part].len());
        // SAFETY: the keep-alive is a reference to the vector, which is never changed.
        unsafe { host.register(address, len, self.0.clone(), &mut || false) }
    }

    /// Whether an allocator still keeps the bytes.
    pub fn is_kept_alive(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}
