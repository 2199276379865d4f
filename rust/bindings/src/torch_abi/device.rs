//! The table for device memory. `bridge/device_table.h` mirrors it.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, OnceLock};

use pinhold_core::device::{
    Checkpoint, Client, DeviceAllocator, DeviceStats, Heap, Origin, Piece, Queue, SegmentHooks,
    StreamList,
};
use pinhold_core::driver::{DriverError, DriverResult};
use pinhold_core::history::{Action, Place};
use pinhold_core::{Error, Gauge, PoolId};
use pyo3::pyfunction;

use super::{Status, TorchFilter, VERSION, guarded, last_error, stream, text};
use crate::backend::{Backend, device_allocator};
use crate::shim;

/// A device of the allocator.
#[repr(C)]
#[derive(Clone, Copy)]
struct Device {
    all: &'static DeviceAllocator,
    ordinal: c_int,
}

impl Device {
    #[inline(always)]
    fn call(self, f: impl FnOnce(&Heap) -> Result<(), Error>) -> Status {
        guarded(|| f(self.all.device(self.ordinal.into())?).map(|()| Status::Ok))
    }

    fn read<T>(self, out: &mut T, f: impl FnOnce(&Heap) -> Result<T, Error>) -> Status {
        self.call(|heap| f(heap).map(|value| *out = value))
    }

    fn tell<T>(self, f: impl FnOnce(&Heap) -> T) -> Status {
        self.call(|heap| {
            f(heap);
            Ok(())
        })
    }
}

/// Writes the first device that has an answer, and that answer.
fn find<T>(
    all: &DeviceAllocator,
    (ordinal, out): (&mut u32, &mut T),
    ask: impl Fn(&Heap) -> Option<T>,
) -> Status {
    guarded(|| {
        let found = (all.heaps()).find_map(|heap| Some((heap.ordinal(), ask(heap)?)));
        Ok(Status::found(
            found.map(|found| (*ordinal, *out) = found).is_some(),
        ))
    })
}

/// Only the bridge makes one, of a stream that lives as long as the core may use it.
#[repr(C)]
struct TorchQueue {
    handle: usize,
    device: c_int,
    lasting: bool,
}

impl From<&TorchQueue> for Queue {
    #[inline]
    fn from(queue: &TorchQueue) -> Self {
        Self {
            // SAFETY: the bridge vouches for the stream.
            stream: unsafe { stream(queue.handle, queue.device) },
            lasting: queue.lasting,
        }
    }
}

/// A `MemPool`'s allocator, and torch's trackers. Each function returns null, or why it failed.
#[repr(C)]
struct TorchHooks {
    context: *mut c_void,
    supplies: bool,
    supply: extern "C" fn(*mut c_void, usize, &mut usize) -> *const c_char,
    added: extern "C" fn(*mut c_void, usize, usize, usize) -> *const c_char,
    removing: extern "C" fn(*mut c_void, usize, usize, usize) -> *const c_char,
    destroy: extern "C" fn(*mut c_void),
}

// SAFETY: torch calls allocators and trackers on every thread.
unsafe impl Send for TorchHooks {}
// SAFETY: as above, and the bridge never changes the context.
unsafe impl Sync for TorchHooks {}

fn outcome(failure: *const c_char) -> DriverResult<()> {
    // SAFETY: the bridge keeps the text until this thread's next call of a hook.
    unsafe { text(failure) }.map_or(Ok(()), |cause| Err(DriverError::new(cause)))
}

impl SegmentHooks for TorchHooks {
    fn supplies(&self) -> bool {
        self.supplies
    }

    fn supply(&self, len: usize) -> DriverResult<Option<usize>> {
        let mut address = 0;
        outcome((self.supply)(self.context, len, &mut address))?;
        Ok((address != 0).then_some(address))
    }

    fn added(&self, address: usize, len: usize, stream: usize) -> DriverResult<()> {
        outcome((self.added)(self.context, address, len, stream))
    }

    fn removing(&self, address: usize, len: usize, stream: usize) {
        (self.removing)(self.context, address, len, stream);
    }
}

impl Drop for TorchHooks {
    fn drop(&mut self) {
        (self.destroy)(self.context);
    }
}

/// More streams than torch has on a device.
const MOST_STREAMS: usize = 256;

/// What the core asks of torch, and tells it.
#[repr(C)]
struct ClientFunctions {
    /// Returns how many it has written.
    streams: extern "C" fn(c_int, &mut [usize; MOST_STREAMS]) -> usize,
    trace: extern "C" fn(c_int, Action, &Place),
}

/// Set by the bridge, before torch makes a request.
static FUNCTIONS: OnceLock<ClientFunctions> = OnceLock::new();

struct Torch;

impl Client for Torch {
    fn streams(&self, device: u32) -> StreamList {
        let (device, mut handles) = (device as c_int, [0; MOST_STREAMS]);
        let count = (FUNCTIONS.get()).map_or(0, |torch| (torch.streams)(device, &mut handles));
        // SAFETY: torch never destroys its own streams.
        let name = |&handle: &usize| unsafe { stream(handle, device) };
        StreamList {
            streams: handles[..count].iter().map(name).collect(),
            // The default stream comes first, and torch makes all the others together.
            is_final: count > 1,
        }
    }

    fn trace(&self, device: u32, action: Action, place: Place) {
        if let Some(torch) = FUNCTIONS.get() {
            (torch.trace)(device as c_int, action, &place);
        }
    }
}

/// Takes the items of a list, which last only for the call.
#[repr(C)]
struct Sink<T> {
    context: *mut c_void,
    push: extern "C" fn(*mut c_void, &T),
}

impl<T> Sink<T> {
    fn extend(&self, items: impl IntoIterator<Item = T>) {
        for item in items {
            (self.push)(self.context, &item);
        }
    }
}

#[repr(C)]
struct PoolRow {
    pool: PoolId,
    reserved: [Gauge; 3],
}

#[repr(C)]
struct SegmentRow {
    device: c_int,
    pool: PoolId,
    stream: usize,
    address: usize,
    len: usize,
    serial: u64,
    small: bool,
    paged: bool,
    pieces: *const Piece,
    piece_count: usize,
}

/// Declares the table, and a constructor that fills it with the functions that follow.
macro_rules! table {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {
        #[repr(C)]
        struct Table {
            version: u32,
            all: &'static DeviceAllocator,
            last_error: extern "C" fn() -> *const c_char,
            $($name: extern "C" fn($($kind),*) -> Status,)*
        }

        impl Table {
            fn new(all: &'static DeviceAllocator) -> Self {
                $(extern "C" fn $name($($argument: $kind),*) -> Status $body)*
                Self { version: VERSION, all, last_error, $($name,)* }
            }
        }
    };
}

table! {
    fn set_client(functions: ClientFunctions) {
        FUNCTIONS.get_or_init(|| functions);
        Status::Ok
    }
    fn allocate(device: Device, size: usize, queue: &TorchQueue, address: &mut usize) {
        device.call(|heap| heap.allocate(size, queue.into()).map(|new| *address = new))
    }
    fn allocate_at(device: Device, size: usize, queue: &TorchQueue, address: usize) {
        device.call(|heap| heap.allocate_at(address, size, queue.into()))
    }
    fn free(all: &DeviceAllocator, address: usize) {
        guarded(|| Ok(Status::found(all.free(address).is_some() || all.may_have_inherited())))
    }
    fn record(device: Device, address: usize, queue: &TorchQueue) {
        device.call(|heap| heap.record_stream(address, queue.into()).map(drop))
    }
    fn include_stream(device: Device, queue: &TorchQueue) {
        device.call(|heap| heap.include_stream(queue.into()))
    }
    fn thread_has_context(device: Device, out: &mut bool) {
        device.read(out, |heap| Ok(heap.thread_has_context()))
    }
    fn start_tracing(device: Device) {
        device.tell(Heap::start_tracing)
    }
    fn usage(all: &DeviceAllocator, address: usize, ordinal: &mut u32, out: &mut [usize; 3]) {
        find(all, (ordinal, out), |heap| heap.usage(address))
    }
    fn origin(all: &DeviceAllocator, address: usize, ordinal: &mut u32, out: &mut Origin) {
        find(all, (ordinal, out), |heap| heap.origin(address))
    }
    fn trim(all: &DeviceAllocator, pool: PoolId) {
        guarded(|| {
            let trim = |heap: &Heap| match pool {
                PoolId::DEFAULT => heap.trim(),
                _ => heap.trim_where(|other| other == pool),
            };
            all.heaps().try_for_each(|heap| trim(heap).map(drop)).map(|()| Status::Ok)
        })
    }
    fn grant_peer(device: Device, peer: u32) {
        device.call(|heap| {
            heap.grant_peer(peer)?;
            shim::grant_peer(heap.ordinal(), peer)
        })
    }
    fn set_fraction(device: Device, fraction: f64) {
        device.call(|heap| heap.set_fraction(fraction))
    }
    fn fraction(device: Device, out: &mut f64) {
        device.read(out, Heap::fraction)
    }
    fn headroom(device: Device, out: &mut usize) {
        device.read(out, Heap::headroom)
    }
    fn stats(device: Device, out: &mut DeviceStats) {
        device.read(out, |heap| Ok(heap.stats()))
    }
    fn reserved_by_pool(device: Device, sink: Sink<PoolRow>) {
        device.tell(|heap| {
            let rows = heap.reserved_by_pool().into_iter();
            sink.extend(rows.map(|(pool, reserved)| PoolRow { pool, reserved }))
        })
    }
    fn reset_peaks(device: Device) {
        device.tell(Heap::reset_peaks)
    }
    fn reset_totals(device: Device) {
        device.tell(Heap::reset_totals)
    }
    fn segments(all: &DeviceAllocator, pool: PoolId, sink: Sink<SegmentRow>) {
        guarded(|| {
            for heap in all.heaps() {
                let segments = heap.segments(Some(pool).filter(|&pool| pool != PoolId::DEFAULT));
                sink.extend(segments.iter().map(|segment| SegmentRow {
                    device: heap.ordinal() as c_int,
                    pool: segment.pool,
                    stream: segment.stream,
                    address: segment.address,
                    len: segment.len,
                    serial: segment.serial,
                    small: segment.small,
                    paged: segment.paged,
                    pieces: segment.pieces.as_ptr(),
                    piece_count: segment.pieces.len(),
                }));
            }
            Ok(Status::Ok)
        })
    }
    fn begin_pool(device: Device, pool: PoolId, filter: TorchFilter) {
        device.call(|heap| heap.begin_pool(pool, Box::new(filter)))
    }
    fn end_pool(device: Device, pool: PoolId, was_recording: &mut bool) {
        device.read(was_recording, |heap| Ok(heap.end_pool(pool)))
    }
    fn release_pool(device: Device, pool: PoolId) {
        device.tell(|heap| heap.release_pool(pool))
    }
    fn open_pool(device: Device, pool: PoolId, hooks: TorchHooks) {
        shim::TORCHS.get_or_init(|| device.all);
        device.tell(|heap| heap.open_pool(pool, Arc::new(hooks)))
    }
    fn use_count(device: Device, pool: PoolId, out: &mut usize) {
        device.read(out, |heap| Ok(heap.use_count(pool)))
    }
    fn set_lending(device: Device, pool: PoolId, lends: bool) {
        device.tell(|heap| heap.set_lending(pool, lends))
    }
    fn forbid_splitting(device: Device, pool: PoolId) {
        device.tell(|heap| heap.forbid_splitting(pool))
    }
    fn owned_blocks(device: Device, pool: PoolId, sink: Sink<usize>) {
        device.tell(|heap| sink.extend(heap.checkpoint(pool).addresses()))
    }
    fn checkpoint(device: Device, pool: PoolId, out: &mut Option<Box<Checkpoint>>) {
        device.read(out, |heap| Ok(Some(Box::new(heap.checkpoint(pool)))))
    }
    fn restore(device: Device, checkpoint: &Checkpoint, freed: Sink<usize>, owned: Sink<usize>) {
        device.call(|heap| {
            let restored = heap.restore(checkpoint)?;
            freed.extend(restored.freed);
            owned.extend(restored.allocated);
            Ok(())
        })
    }
    fn drop_checkpoint(checkpoint: Option<Box<Checkpoint>>) {
        drop(checkpoint);
        Status::Ok
    }
}

/// The address of a table on a new allocator. Tensors can be freed until the process ends, so
/// neither ever is.
#[pyfunction]
pub(crate) fn device_table() -> usize {
    let allocator = device_allocator(Backend::for_torch).serving(Arc::new(Torch));
    let table = Table::new(Box::leak(Box::new(allocator)));
    Box::into_raw(Box::new(table)) as usize
}
