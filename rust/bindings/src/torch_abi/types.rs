//! What more than one table takes from its bridge.

use std::ffi::{CStr, c_char, c_int, c_void};

use pinhold_core::Filter;
use pinhold_core::driver::StreamRef;

/// A `void*` to the bridges.
pub(super) type Address = usize;

/// Only a bridge makes one, of a stream that lives for as long as the core may use it.
#[repr(C)]
#[derive(Default)]
pub(super) struct TorchStream {
    pub handle: usize,
    pub device: c_int,
    /// Whether it is never destroyed.
    pub lasting: bool,
}

impl From<&TorchStream> for StreamRef {
    #[inline]
    fn from(stream: &TorchStream) -> Self {
        // SAFETY: the bridge vouches for the stream.
        unsafe { Self::new(stream.handle, stream.device.try_into().ok()) }
    }
}

/// torch's filter, and its current stream. The core owns `context`, and the bridge vouches for
/// each function, on any thread.
#[repr(C)]
pub(super) struct TorchFilter {
    context: *mut c_void,
    announces_capture: bool,
    releases_each_begin: bool,
    /// A capture's stream outlives the capture.
    current_stream: extern "C" fn(out: &mut TorchStream) -> bool,
    accepts: extern "C" fn(context: *mut c_void) -> bool,
    destroy: extern "C" fn(context: *mut c_void),
}

// SAFETY: torch calls its filters on every thread.
unsafe impl Send for TorchFilter {}

impl Filter for TorchFilter {
    fn announces_capture(&self) -> bool {
        self.announces_capture
    }

    fn releases_each_begin(&self) -> bool {
        self.releases_each_begin
    }

    fn current_stream(&self) -> Option<StreamRef> {
        let mut stream = TorchStream::default();
        (self.current_stream)(&mut stream).then(|| (&stream).into())
    }

    fn accepts(&self) -> bool {
        (self.accepts)(self.context)
    }
}

impl Drop for TorchFilter {
    fn drop(&mut self) {
        (self.destroy)(self.context);
    }
}

/// # Safety
/// The handles are of streams that are never destroyed.
pub(super) unsafe fn lasting_streams(handles: &[usize], device: u32) -> Vec<StreamRef> {
    // SAFETY: by this function's contract.
    let stream = |&handle: &usize| unsafe { StreamRef::new(handle, Some(device)) };
    handles.iter().map(stream).collect()
}

/// # Safety
/// `text` is null, or a C string that lasts for the call.
pub(super) unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: by this function's contract.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}
