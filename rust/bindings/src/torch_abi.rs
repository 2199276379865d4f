//! The table of C functions that the torch bridge calls. `bridge/host_table.h` mirrors it.
//!
//! No panic crosses the table, and nothing behind it takes the GIL.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pinhold_core::driver::StreamRef;
use pinhold_core::{Allocation, Covers, Error, Gauge, HostAllocator, Timing};

use crate::backend::record_anywhere;

/// Raised with every change to the table or its types.
const VERSION: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
enum Status {
    Ok,
    NotOurs,
    OutOfMemory,
    Failed,
}

#[repr(C)]
struct HostStats {
    active_blocks: Gauge,
    active_bytes: Gauge,
    reserved_extents: Gauge,
    reserved_bytes: Gauge,
    pin_time: Timing,
    unpin_time: Timing,
}

#[repr(C)]
struct Table {
    version: u32,
    host: *const HostAllocator,
    allocate: extern "C" fn(&HostAllocator, usize, &mut *mut c_void, &mut *mut c_void) -> Status,
    free: unsafe extern "C" fn(*mut c_void),
    record: unsafe extern "C" fn(&HostAllocator, usize, usize, c_int, Covers) -> Status,
    trim: extern "C" fn(&HostAllocator) -> Status,
    stats: extern "C" fn(&HostAllocator, &mut HostStats) -> Status,
    reset_peaks: extern "C" fn(&HostAllocator) -> Status,
    reset_totals: extern "C" fn(&HostAllocator) -> Status,
    last_error: extern "C" fn() -> *const c_char,
}

/// Tensors can be freed until the process ends, so neither the table nor `host` ever is.
pub(crate) fn leak_table(host: Arc<HostAllocator>) -> usize {
    let host = Arc::into_raw(host);
    let table = Table {
        version: VERSION,
        host,
        allocate,
        free,
        record,
        trim,
        stats,
        reset_peaks,
        reset_totals,
        last_error,
    };
    Box::into_raw(Box::new(table)) as usize
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[inline(always)]
fn guarded(f: impl FnOnce() -> Result<Status, Error>) -> Status {
    match catch_unwind(AssertUnwindSafe(f)) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => fail(Some(error)),
        Err(_) => fail(None),
    }
}

#[cold]
fn fail(error: Option<Error>) -> Status {
    let (status, message) = match error {
        Some(error @ Error::OutOfMemory(_)) => (Status::OutOfMemory, error.to_string()),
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

extern "C" fn allocate(
    host: &HostAllocator,
    size: usize,
    data: &mut *mut c_void,
    token: &mut *mut c_void,
) -> Status {
    guarded(|| {
        let allocation = host.allocate(size)?;
        (*data, *token) = (allocation.as_ptr().cast(), allocation.into_raw());
        Ok(Status::Ok)
    })
}

/// # Safety
/// `token` is null or came from `allocate`, and is not used again.
unsafe extern "C" fn free(token: *mut c_void) {
    if !token.is_null() {
        // SAFETY: by this function's contract.
        let _ = catch_unwind(|| drop(unsafe { Allocation::from_raw(token) }));
    }
}

/// # Safety
/// `stream` lives as long as `covers` says.
unsafe extern "C" fn record(
    host: &HostAllocator,
    address: usize,
    stream: usize,
    device: c_int,
    covers: Covers,
) -> Status {
    // SAFETY: by this function's contract.
    let stream = unsafe { StreamRef::new(stream, device.try_into().ok()) };
    guarded(|| {
        let found = host.record_stream(address, stream, covers)?
            || record_anywhere(address, stream, covers)?;
        Ok(if found { Status::Ok } else { Status::NotOurs })
    })
}

extern "C" fn trim(host: &HostAllocator) -> Status {
    guarded(|| host.trim().map(|_| Status::Ok))
}

extern "C" fn stats(host: &HostAllocator, out: &mut HostStats) -> Status {
    guarded(|| {
        let stats = host.stats();
        *out = HostStats {
            active_blocks: stats.active_blocks,
            active_bytes: stats.active_bytes,
            reserved_extents: stats.reserved_extents,
            reserved_bytes: stats.reserved_bytes,
            pin_time: stats.pin_time,
            unpin_time: stats.unpin_time,
        };
        Ok(Status::Ok)
    })
}

extern "C" fn reset_peaks(host: &HostAllocator) -> Status {
    guarded(|| {
        host.reset_peaks();
        Ok(Status::Ok)
    })
}

extern "C" fn reset_totals(host: &HostAllocator) -> Status {
    guarded(|| {
        host.reset_totals();
        Ok(Status::Ok)
    })
}
