//! What tests need beside a driver: streams, copies and graphs, on either kind of GPU.

mod announce;
mod cpu;
mod cuda;
mod hooked;
mod ordinary;
mod soak;

use std::sync::Arc;
use std::time::{Duration, Instant};

use pinhold_core::Allocation;
use pinhold_core::device::ClientStream;
use pinhold_core::driver::{SharingDriver, StreamRef};
use pinhold_cuda::EndingCapture;

pub use crate::announce::{CurrentStream, Listener, PooledGraph, on_stream, with_current_stream};
pub use crate::cpu::CpuCopier;
pub use crate::cuda::CudaCopier;
pub use crate::hooked::{Before, Interrupted, hooked};
pub use crate::ordinary::Ordinary;
pub use crate::soak::Soak;

/// A kibibyte.
pub const KIB: usize = 1 << 10;
/// A mebibyte.
pub const MIB: usize = 1 << 20;
/// The size of a copier's device buffer.
pub const COPIER_BYTES: usize = 16 * MIB;

/// How many slots a copier has, for results that must not overwrite each other.
pub const SLOTS: usize = 32;
/// The size of a slot.
pub const SLOT_BYTES: usize = 256 * KIB;

/// A stream with a device buffer of its own.
pub trait Copier: Sized {
    /// A captured graph, destroyed on drop.
    type Graph;

    /// A driver, and `N` copiers on its GPU.
    fn open<const N: usize>() -> (Arc<dyn SharingDriver>, [Self; N]);
    /// Moves the copier to the calling thread's own default stream. No other thread may then use it.
    fn on_per_thread_stream(self) -> Self;
    /// The stream.
    fn stream(&self) -> StreamRef;
    /// Keeps work that is queued from now on from running until [`finish`](Self::finish).
    fn stall(&self);
    /// Queues a copy of host memory to the device buffer. False if it is refused.
    fn upload(&self, address: usize, len: usize) -> bool;
    /// Queues a copy to or from a device allocator's memory. The other end may be pinned.
    fn copy(&self, to: usize, from: usize, len: usize);
    /// Lets all queued work run, and returns the first `len` bytes of the device buffer.
    fn finish(&self, len: usize) -> Vec<u8>;
    /// Lets queued work run, but for what waits for a stalled stream.
    fn run_ahead(&self);
    /// Queues a copy of host memory to a slot.
    fn upload_to(&self, slot: usize, address: usize, len: usize);
    /// Lets all queued work run, and returns the first `len` bytes of a slot.
    fn slot(&self, slot: usize, len: usize) -> Vec<u8>;
    /// Captures what `body` queues, in global mode. `None` if the capture broke.
    fn capture(&self, body: impl FnOnce()) -> Option<Self::Graph>;
    /// Keeps other threads' calls off this copier's capture until the result is dropped, as the wrapper
    /// of torch's `capture_end` does.
    fn announce_end(&self) -> Option<EndingCapture> {
        None
    }
    /// Brings `branch` into this copier's capture for `body`, and joins it again.
    fn fork(&self, branch: &Self, body: impl FnOnce());
    /// Breaks this copier's capture.
    fn spoil(&self);
    /// Queues a replay.
    fn replay(&self, graph: &Self::Graph);

    /// The stream, as torch names one of its own to a device allocator.
    fn client_stream(&self) -> ClientStream {
        ClientStream {
            stream: self.stream(),
            lasting: true,
        }
    }

    /// Queues a copy of a whole allocation, and records the stream on it.
    fn send(&self, block: &Allocation) {
        assert!(self.upload(block.as_ptr() as usize, block.size()));
        block.record_stream(self.stream()).unwrap();
    }
}

/// Sets every byte of `block`, and passes it on.
pub fn filled(block: Allocation, value: u8) -> Allocation {
    // SAFETY: an allocation owns `size` bytes.
    unsafe { block.as_ptr().write_bytes(value, block.size()) };
    block
}

/// Whether every byte of `block` is `value`.
pub fn holds(block: &Allocation, value: u8) -> bool {
    // SAFETY: an allocation owns `size` bytes, and no test writes while it reads.
    all_are(
        unsafe { std::slice::from_raw_parts(block.as_ptr(), block.size()) },
        value,
    )
}

/// Whether every byte is `value`.
pub fn all_are(bytes: &[u8], value: u8) -> bool {
    bytes
        .first()
        .is_none_or(|&first| first == value && bytes[1..] == bytes[..bytes.len() - 1])
}

/// Waits for something that another thread or process does in its own time.
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}
