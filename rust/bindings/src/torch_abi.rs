//! The table of C functions that the torch bridge calls. `bridge/host_table.h` mirrors it.
//!
//! No panic crosses the table, and nothing behind it takes the GIL, except to name an allocation's
//! place under `PINHOLD_CHECK=hazards`.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pinhold_core::driver::StreamRef;
use pinhold_core::{
    Allocation, Covers, Error, Filter, Gauge, HostAllocator, PoolId, Timing, record_anywhere,
};

/// Raised with every change to the table or its types.
const VERSION: u32 = 2;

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

#[repr(C)]
struct HostStats {
    active_blocks: Gauge,
    active_bytes: Gauge,
    reserved_extents: Gauge,
    reserved_bytes: Gauge,
    pin_time: Timing,
    unpin_time: Timing,
}

/// torch's filter, and its current stream. The bridge vouches for each function, on any thread.
#[repr(C)]
struct TorchFilter {
    context: *mut c_void,
    announces_capture: bool,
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

#[repr(C)]
struct Table {
    version: u32,
    host: *const HostAllocator,
    allocate: extern "C" fn(&HostAllocator, usize, &mut *mut c_void, &mut *mut c_void) -> Status,
    free: unsafe extern "C" fn(*mut c_void),
    record: unsafe extern "C" fn(&HostAllocator, usize, usize, c_int, Covers) -> Status,
    is_capturing: unsafe extern "C" fn(&HostAllocator, usize, c_int) -> bool,
    begin_pool: extern "C" fn(&HostAllocator, PoolId, TorchFilter) -> Status,
    end_pool: extern "C" fn(&HostAllocator, PoolId) -> Status,
    release_pool: extern "C" fn(&HostAllocator, PoolId) -> Status,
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
        is_capturing,
        begin_pool,
        end_pool,
        release_pool,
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
/// As for [`StreamRef::new`].
unsafe fn stream(handle: usize, device: c_int) -> StreamRef {
    // SAFETY: by this function's contract.
    unsafe { StreamRef::new(handle, device.try_into().ok()) }
}

/// # Safety
/// The stream lives as long as `covers` says.
unsafe extern "C" fn record(
    host: &HostAllocator,
    address: usize,
    handle: usize,
    device: c_int,
    covers: Covers,
) -> Status {
    // SAFETY: by this function's contract.
    let stream = unsafe { stream(handle, device) };
    // Nearly every address is `host`'s, and asking it first saves the registry's lock.
    guarded(|| {
        let found = host.record_stream(address, stream, covers)?
            || record_anywhere(address, stream, covers)?;
        Ok(Status::found(found))
    })
}

/// False if that cannot be told.
///
/// # Safety
/// The stream is live.
unsafe extern "C" fn is_capturing(host: &HostAllocator, handle: usize, device: c_int) -> bool {
    // SAFETY: by this function's contract.
    let stream = unsafe { stream(handle, device) };
    let status = guarded(|| host.is_capturing(stream).map(Status::found));
    matches!(status, Status::Ok)
}

extern "C" fn begin_pool(host: &HostAllocator, id: PoolId, filter: TorchFilter) -> Status {
    guarded(|| host.begin_pool(id, Box::new(filter)).map(|()| Status::Ok))
}

extern "C" fn end_pool(host: &HostAllocator, id: PoolId) -> Status {
    guarded(|| Ok(Status::found(host.end_pool(id))))
}

extern "C" fn release_pool(host: &HostAllocator, id: PoolId) -> Status {
    guarded(|| Ok(Status::found(host.release_pool(id))))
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
