//! The library that the allocator serves, such as torch.

use crate::driver::StreamRef;
use crate::history::{Action, Place};

/// Its methods are called under a heap's lock, so they may not call the allocator or block.
pub trait Client: Send + Sync {
    /// The streams of a device that it has handed out or can, whoever asks. They are never
    /// destroyed, so the list only grows.
    fn streams(&self, device: u32) -> Vec<StreamRef>;
    /// Hears of a block or a page, after [`Heap::start_tracing`](super::Heap::start_tracing).
    fn trace(&self, _device: u32, _action: Action, _place: Place) {}
}
