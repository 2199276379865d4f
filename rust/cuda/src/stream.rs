//! The handle by which the driver knows a stream.

use std::ptr;

use cudarc::driver::sys::{CUresult, CUstream};
use pinhold_core::driver::{Context, DriverError, DriverResult, Stream};

use crate::context::inside;
use crate::handles::known_context;
use crate::library::check;
use crate::symbols::raw_call;

/// A default handle means a stream of the thread's context. Any other carries its own.
pub(crate) fn with_stream<T>(
    stream: Stream,
    f: impl FnOnce(CUstream) -> DriverResult<T>,
) -> DriverResult<T> {
    match stream.handle() {
        handle @ ..=Stream::PER_THREAD => inside(stream.context(), || f(handle as CUstream)),
        handle => f(checked_stream(handle)?),
    }
}

/// A handle is a pointer that the driver follows unchecked, so this refuses what cannot be one.
/// Those of simulated streams, which safe code can get, are among them.
#[inline]
fn checked_stream(handle: usize) -> DriverResult<CUstream> {
    let refuse = || DriverError::new(format!("{handle:#x} is not the handle of a CUDA stream"));
    let is_a_pointer = (1 << 16..1 << 57).contains(&handle) && handle.is_multiple_of(8);
    is_a_pointer.then_some(handle as _).ok_or_else(refuse)
}

/// The context of a handle that is not a default one. The driver does not tell while the stream is in
/// an invalidated capture.
#[inline]
pub(crate) fn context_of(handle: usize) -> DriverResult<Option<Context>> {
    let (stream, mut context) = (checked_stream(handle)?, ptr::null_mut());
    // SAFETY: the stream is live by `StreamRef`'s contract, and the pointer is to a live local.
    match unsafe { raw_call!(cuStreamGetCtx(stream, &mut context)) } {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => Ok(None),
        result => {
            check("cuStreamGetCtx", result).map(|()| Some(known_context(Context(context as usize))))
        }
    }
}
