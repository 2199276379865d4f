//! The table for pinned host memory. `bridge/host_table.h` mirrors it.

use std::ffi::{c_char, c_int, c_void};
use std::panic::catch_unwind;
use std::sync::Arc;

use pinhold_core::{Allocation, Covers, Gauge, HostAllocator, PoolId, Timing, record_anywhere};

use super::{Status, TorchFilter, VERSION, guarded, last_error, stream};
use crate::backend::Backend;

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
    suits_gpus: extern "C" fn(&HostAllocator, &mut bool) -> Status,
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
        suits_gpus,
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

/// Whether its memory will do where torch has a GPU: it is pinned, or the `cpu` backend was asked
/// for and torch's GPU is no real one.
extern "C" fn suits_gpus(host: &HostAllocator, out: &mut bool) -> Status {
    guarded(|| {
        *out = host.backend()? != "cpu"
            || matches!(Backend::from_variable(), Ok(Backend::Cpu))
                && matches!(pinhold_cuda::survey(), Ok(None));
        Ok(Status::Ok)
    })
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
