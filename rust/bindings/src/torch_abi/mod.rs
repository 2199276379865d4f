//! The tables of C functions that the torch bridge calls. `bridge/abi.h` mirrors what they share.
//!
//! No panic crosses a table, and nothing behind one takes the GIL, except to name an allocation's
//! place for the hazard check or the history, and to look for Ctrl-C while it waits for other ranks.

pub(crate) mod device;
pub(crate) mod host;
pub(crate) mod symmetric;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinhold_core::driver::StreamRef;
use pinhold_core::{Error, Filter};

/// Raised with every change to a table or its types.
const VERSION: u32 = 5;

#[repr(C)]
#[derive(Clone, Copy)]
enum Status {
    Ok,
    NotOurs,
    OutOfMemory,
    Failed,
}

impl Status {
    fn found(ours: bool) -> Self {
        if ours { Self::Ok } else { Self::NotOurs }
    }
}

/// torch's filter, and its current stream. The bridge vouches for each function, on any thread.
#[repr(C)]
struct TorchFilter {
    context: *mut c_void,
    announces_capture: bool,
    releases_each_begin: bool,
    current_stream: extern "C" fn(&mut usize, &mut c_int) -> bool,
    accepts: extern "C" fn(*mut c_void) -> bool,
    destroy: extern "C" fn(*mut c_void),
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
        let (mut handle, mut device) = (0, 0);
        // SAFETY: a thread's current stream is live, and a capture's outlives the capture.
        (self.current_stream)(&mut handle, &mut device).then(|| unsafe { stream(handle, device) })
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

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[inline(always)]
fn guarded(f: impl FnOnce() -> Result<Status, Error>) -> Status {
    guarded_with(f)
}

#[inline(always)]
fn guarded_with<E: Into<pinhold_symm::Error>>(f: impl FnOnce() -> Result<Status, E>) -> Status {
    match catch_unwind(AssertUnwindSafe(f)) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => fail(Some(error.into())),
        Err(_) => fail(None),
    }
}

#[cold]
fn fail(error: Option<pinhold_symm::Error>) -> Status {
    use pinhold_symm::Error::Core;
    let (status, message) = match error {
        Some(Core(error @ (Error::OutOfMemory(_) | Error::DeviceOutOfMemory(_)))) => {
            (Status::OutOfMemory, error.to_string())
        }
        Some(error) => (Status::Failed, format!("pinhold: {error}")),
        None => (
            Status::Failed,
            "pinhold hit an internal error: see standard error".into(),
        ),
    };
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(message).unwrap_or_default()));
    status
}

extern "C" fn last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|last| last.borrow().as_ptr())
        .unwrap_or(c"pinhold failed".as_ptr())
}

/// # Safety
/// As for [`StreamRef::new`].
unsafe fn stream(handle: usize, device: c_int) -> StreamRef {
    // SAFETY: by this function's contract.
    unsafe { StreamRef::new(handle, device.try_into().ok()) }
}

/// # Safety
/// `text` is null, or a C string that lasts for the call.
unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: by this function's contract.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}
