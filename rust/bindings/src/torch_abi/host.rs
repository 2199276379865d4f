//! The table for pinned host memory.

use std::ffi::c_void;
use std::panic::catch_unwind;
use std::sync::Arc;

use pinhold_core::history::{self, MemoryKind, Stacks};
use pinhold_core::{
    Allocation, Covers, Detail, Hold, HostAllocator, PoolId, Stats, record_anywhere,
};

use super::history::{EventRow, HistoryTable, StackView, history_table, push_events};
use super::table::{BASE, Base, Status, table};
use super::types::{Address, Sink, TorchFilter, TorchStream};
use crate::backend::Backend;

/// A block that something holds.
#[repr(C)]
struct HostBlockRow {
    pool: PoolId,
    address: usize,
    len: usize,
    requested: usize,
    is_owned: bool,
    stack: StackView,
}

table! {
    struct HostTable {
        base: Base,
        history: *const HistoryTable,
        host: *const HostAllocator,
        free: unsafe extern "C" fn(token: *mut c_void),
    }

    /// Whether its memory will do where torch has a GPU: it is pinned, or the `cpu` backend was
    /// asked for and torch's GPU is no real one.
    fn suits_gpus(host: &HostAllocator, out: &mut bool) {
        *out = host.backend()? != "cpu"
            || matches!(Backend::from_variable(), Ok(Backend::Cpu))
                && matches!(pinhold_cuda::survey(), Ok(None));
    }

    fn allocate(host: &HostAllocator, size: usize, data: &mut Address, token: &mut *mut c_void) {
        let allocation = host.allocate(size)?;
        (*data, *token) = (allocation.as_ptr() as Address, allocation.into_raw());
    }

    /// The stream lives until the block is freed.
    fn record_stream(host: &HostAllocator, address: Address, stream: &TorchStream) {
        let covers = match stream.lasting {
            true => Covers::UntilFreeOnLastingStream,
            false => Covers::UntilFree,
        };
        // Nearly every address is `host`'s, and asking it first saves the registry's lock.
        host.record_stream(address, stream.into(), covers)?
            || record_anywhere(address, stream.into(), covers)?
    }

    fn is_capturing(host: &HostAllocator, stream: &TorchStream, out: &mut bool) {
        *out = host.is_capturing(stream.into())?;
    }

    fn begin_pool(host: &HostAllocator, pool: PoolId, filter: TorchFilter) {
        host.begin_pool(pool, Box::new(filter))?;
    }

    fn end_pool(host: &HostAllocator, pool: PoolId) {
        pinhold_cuda::EndingCapture::after_recording_ends();
        host.end_pool(pool)
    }

    fn release_pool(host: &HostAllocator, pool: PoolId) {
        host.release_pool(pool)
    }

    fn empty_cache(host: &HostAllocator) {
        host.trim()?;
    }

    fn stats(host: &HostAllocator, out: &mut Stats) {
        *out = host.stats();
    }

    fn blocks(host: &HostAllocator, sink: Sink<HostBlockRow>) {
        let known = history::live_blocks(MemoryKind::Host);
        for pool in host.pools(Detail::Blocks) {
            sink.extend(pool.blocks.iter().map(|block| {
                let allocation = known.get(&block.address);
                HostBlockRow {
                    pool: pool.id,
                    address: block.address,
                    len: block.len,
                    requested: allocation.map_or(block.len, |event| event.place.size),
                    is_owned: block.holds[0] == Hold::Owner,
                    stack: StackView::of(allocation.and_then(|event| event.stack.as_ref())),
                }
            }));
        }
    }

    fn events(host: &HostAllocator, sink: Sink<EventRow>) {
        push_events(&history::events(MemoryKind::Host, Some(host.serial())), &sink);
    }

    fn reset_peak_stats(host: &HostAllocator) {
        host.reset_peaks();
    }

    fn reset_accumulated_stats(host: &HostAllocator) {
        host.reset_totals();
    }
}

/// A tensor's deleter, so it returns nothing.
///
/// # Safety
/// `token` is null or came from `allocate`, and is not used again.
unsafe extern "C" fn free(token: *mut c_void) {
    if !token.is_null() {
        // SAFETY: by this function's contract.
        let free = || drop(unsafe { Allocation::from_raw(token) });
        let _ = catch_unwind(|| history::with_stack(MemoryKind::Host, Stacks::OfFrees, free));
    }
}

/// The address of a table that keeps `host` for ever.
pub(crate) fn leak_table(host: Arc<HostAllocator>) -> usize {
    HostTable::leak(BASE, history_table(), Arc::into_raw(host), free)
}
