//! The library that the allocator serves, such as torch.

use crate::driver::StreamRef;
use crate::history::{Action, Place};

/// The streams of a device that a client has handed out or can, whoever asks. They are never
/// destroyed.
pub struct StreamList {
    /// All of them so far.
    pub streams: Vec<StreamRef>,
    /// Whether there will be no others.
    pub is_final: bool,
}

/// Its methods are called under a heap's lock, so they may not call the allocator or block.
pub trait Client: Send + Sync {
    /// Its streams on a device.
    fn streams(&self, device: u32) -> StreamList;
    /// Hears of a block or a page, after [`Heap::start_tracing`](super::Heap::start_tracing).
    fn trace(&self, _device: u32, _action: Action, _place: Place) {}
}
