//! The handle by which the driver knows a stream.

use cudarc::driver::sys::CUstream;
use pinhold_core::driver::{DriverError, DriverResult, Stream};

use crate::context::inside;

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
pub(crate) fn checked_stream(handle: usize) -> DriverResult<CUstream> {
    let refuse = || DriverError::new(format!("{handle:#x} is not the handle of a CUDA stream"));
    let is_a_pointer = (1 << 16..1 << 57).contains(&handle) && handle.is_multiple_of(8);
    is_a_pointer.then_some(handle as _).ok_or_else(refuse)
}
