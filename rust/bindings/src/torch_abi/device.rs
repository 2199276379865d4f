//! The table for device memory.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use pinhold_core::device::{
    BlockState, Checkpoint, Client, ClientStream, DeviceAllocator, DeviceStats, Export, Heap,
    LegacyPools, Origin, SegmentHooks, SegmentInfo, SpillSize, StreamList,
};
use pinhold_core::device_ipc::{HANDLE_PREFIX, OpenBlock};
use pinhold_core::driver::{DriverError, DriverResult};
use pinhold_core::history::{self, Action, MemoryKind, Place, Stacks};
use pinhold_core::{Error, Gauge, PoolId};
use pyo3::pyfunction;

use super::device_ipc::{ChangeCounter, Message, exporter, importer};
use super::history::{EventRow, HistoryTable, StackView, history_table, push_events};
use super::table::{BASE, Base, Status, table};
use super::types::{
    Address, Sink, TorchBytes, TorchContext, TorchError, TorchFilter, TorchStream, lasting_streams,
};
use crate::backend::{Backend, device_allocator};
use crate::{shim, spill};

/// A device of the allocator.
#[repr(C)]
#[derive(Clone, Copy)]
struct Device {
    all: &'static DeviceAllocator,
    ordinal: c_int,
}

impl Device {
    #[inline(always)]
    fn heap(self) -> Result<&'static Heap, Error> {
        self.all.device(self.ordinal.into())
    }
}

impl From<&TorchStream> for ClientStream {
    #[inline]
    fn from(stream: &TorchStream) -> Self {
        Self {
            stream: stream.into(),
            lasting: stream.lasting,
        }
    }
}

/// A `MemPool`'s allocator, and torch's trackers.
#[repr(C)]
struct TorchHooks {
    context: TorchContext,
    supplies: bool,
    supply: extern "C" fn(context: *mut c_void, len: usize, out: &mut Address) -> TorchError,
    added:
        extern "C" fn(context: *mut c_void, at: Address, len: usize, stream: usize) -> TorchError,
    removing: extern "C" fn(context: *mut c_void, at: Address, len: usize, stream: usize),
}

impl SegmentHooks for TorchHooks {
    fn supplies(&self) -> bool {
        self.supplies
    }

    fn supply(&self, len: usize) -> DriverResult<Option<usize>> {
        let mut address = 0;
        let error = (self.supply)(self.context.object, len, &mut address);
        error.into_result().map_err(DriverError::new)?;
        Ok((address != 0).then_some(address))
    }

    fn added(&self, address: usize, len: usize, stream: usize) -> DriverResult<()> {
        let error = (self.added)(self.context.object, address, len, stream);
        error.into_result().map_err(DriverError::new)
    }

    fn removing(&self, address: usize, len: usize, stream: usize) {
        (self.removing)(self.context.object, address, len, stream);
    }
}

/// Room for more streams than torch has on a device.
type StreamHandles = [usize; 256];

/// What the core asks of torch, and tells it.
#[repr(C)]
struct TorchClient {
    /// Returns how many it has written.
    streams: extern "C" fn(device: c_int, out: &mut StreamHandles) -> usize,
    trace: extern "C" fn(device: c_int, action: Action, place: &Place),
    legacy_hooks: extern "C" fn(device: c_int, pool: PoolId) -> TorchHooks,
    free_memory: extern "C" fn(),
    warn: extern "C" fn(message: TorchBytes),
    change_counter: ChangeCounter,
}

/// Set by the bridge, before torch makes a request.
static CLIENT: OnceLock<TorchClient> = OnceLock::new();

struct Torch;

impl Client for Torch {
    fn streams(&self, device: u32) -> StreamList {
        let mut handles: StreamHandles = [0; 256];
        let list = |torch: &TorchClient| (torch.streams)(device as c_int, &mut handles);
        let count = CLIENT.get().map_or(0, list);
        StreamList {
            // SAFETY: torch never destroys its own streams.
            streams: unsafe { lasting_streams(&handles[..count], device) },
            // The default stream comes first, and torch makes all the others together.
            is_final: count > 1,
        }
    }

    fn trace(&self, device: u32, action: Action, place: Place) {
        if let Some(torch) = CLIENT.get() {
            (torch.trace)(device as c_int, action, &place);
        }
    }

    fn legacy_hooks(&self, device: u32, pool: PoolId) -> Option<Arc<dyn SegmentHooks>> {
        Some(Arc::new((CLIENT.get()?.legacy_hooks)(
            device as c_int,
            pool,
        )))
    }

    fn spill_size(&self) -> SpillSize {
        spill::spill_size()
    }

    fn warn(&self, message: &str) {
        if let Some(torch) = CLIENT.get() {
            (torch.warn)(TorchBytes::of(message.as_bytes()));
        }
    }

    fn free_memory(&self) {
        if let Some(torch) = CLIENT.get() {
            (torch.free_memory)();
        }
    }
}

/// A block's size, and its device's totals.
#[repr(C)]
struct Usage {
    device: u32,
    block: usize,
    allocated: usize,
    reserved: usize,
}

#[repr(C)]
struct PoolRow {
    pool: PoolId,
    /// All, small and large, in the order of torch's `StatType`.
    reserved: [Gauge; 3],
}

#[repr(C)]
struct BlockRow {
    len: usize,
    requested: usize,
    state: BlockState,
    stack: StackView,
}

#[repr(C)]
struct SegmentRow {
    device: u32,
    pool: PoolId,
    stream: usize,
    address: usize,
    len: usize,
    serial: u64,
    small: bool,
    expandable: bool,
    asleep: bool,
    stack: StackView,
    blocks: *const BlockRow,
    block_count: usize,
}

fn push_segment(device: u32, segment: &SegmentInfo, sink: &Sink<SegmentRow>) {
    let blocks = Vec::from_iter(segment.blocks.iter().map(|block| BlockRow {
        len: block.len,
        requested: block.requested,
        state: block.state,
        stack: StackView::of(block.stack.as_ref()),
    }));
    sink.extend([SegmentRow {
        device,
        pool: segment.pool,
        stream: segment.stream,
        address: segment.address,
        len: segment.len,
        serial: segment.serial,
        small: segment.small,
        expandable: segment.paged,
        asleep: segment.sleeping > 0,
        stack: StackView::of(segment.stack.as_ref()),
        blocks: blocks.as_ptr(),
        block_count: blocks.len(),
    }]);
}

/// Stacks are gathered in the calls in which torch's allocator gathers them, and in no other, since the
/// caller of any other may hold a lock that a thread with the GIL waits for.
#[inline(always)]
fn with_stack<T>(stacks: Stacks, call: impl FnOnce() -> T) -> T {
    history::with_stack(MemoryKind::Device, stacks, call)
}

table! {
    struct DeviceTable {
        base: Base,
        history: *const HistoryTable,
        all: &'static DeviceAllocator,
    }

    fn set_client(client: TorchClient) {
        CLIENT.get_or_init(|| client);
    }

    /// CUDA has started, so the bridge is in torch for good.
    fn start(all: &'static DeviceAllocator) {
        shim::TORCH_ALLOCATOR.get_or_init(|| all);
    }

    fn allocate(device: Device, size: usize, stream: &TorchStream, out: &mut Address) {
        *out = with_stack(Stacks::OfLiveBlocks, || device.heap()?.allocate(size, stream.into()))?;
    }

    fn allocate_at(device: Device, size: usize, stream: &TorchStream, address: Address) {
        let heap = device.heap()?;
        with_stack(Stacks::OfLiveBlocks, || heap.allocate_at(address, size, stream.into()))?;
    }

    fn free(all: &DeviceAllocator, address: Address) {
        with_stack(Stacks::OfFrees, || all.free(address).is_some()) || all.may_have_inherited()
    }

    fn record_stream(device: Device, address: Address, stream: &TorchStream) {
        device.heap()?.record_stream(address, stream.into())?;
    }

    fn include_stream(device: Device, stream: &TorchStream) {
        device.heap()?.include_stream(stream.into())?;
    }

    fn thread_has_context(device: Device, out: &mut bool) {
        *out = device.heap()?.thread_has_context();
    }

    fn start_tracing(device: Device) {
        device.heap()?.start_tracing();
    }

    fn usage(all: &DeviceAllocator, address: Address, out: &mut Usage) {
        let found = all.heaps().find_map(|heap| {
            let [block, allocated, reserved] = heap.usage(address)?;
            Some(Usage { device: heap.ordinal(), block, allocated, reserved })
        });
        found.map(|usage| *out = usage).is_some()
    }

    fn origin(all: &DeviceAllocator, address: Address, device: &mut u32, out: &mut Origin) {
        let found = all.heaps().find_map(|heap| Some((heap.ordinal(), heap.origin(address)?)));
        found.map(|found| (*device, *out) = found).is_some()
    }

    /// The default pool's id stands for every pool. For a capture, `pool` is the graph's.
    fn empty_cache(all: &DeviceAllocator, pool: PoolId, is_for_a_capture: bool) {
        for heap in all.heaps() {
            with_stack(Stacks::OfFrees, || match pool {
                _ if is_for_a_capture => heap.trim_for_capture(pool),
                PoolId::DEFAULT => heap.trim(),
                _ => heap.trim_where(|other| other == pool),
            })?;
        }
    }

    fn grant_peer(device: Device, peer: u32) {
        let heap = device.heap()?;
        heap.grant_peer(peer)?;
        shim::grant_peer(heap.ordinal(), peer)?;
        importer()?.grant_peer(heap.ordinal(), peer)?;
    }

    fn set_legacy(device: Device, pools: LegacyPools) {
        device.heap()?.set_legacy(pools);
    }

    /// Gives either a handle, or the start of a segment that is not pinhold's.
    fn export_block(all: &DeviceAllocator, address: Address, handle: Sink<TorchBytes>, segment: &mut Address) {
        let exporter = || exporter(CLIENT.get().expect("the bridge is installed").change_counter);
        let export = |heap: &Heap| heap.export(address, shim::started_heap(heap.ordinal()), exporter);
        let export = all.heaps().find_map(|heap| export(heap).transpose()).transpose()?;
        match &export {
            Some(Export::Handle(bytes)) => handle.extend([TorchBytes::of(bytes)]),
            Some(Export::InSegment(start)) => *segment = *start,
            None => {}
        }
        export.is_some()
    }

    fn is_own_handle(handle: TorchBytes) {
        handle.get().starts_with(HANDLE_PREFIX)
    }

    fn device_for(handle: TorchBytes, named: i64, out: &mut u32) {
        *out = importer()?.device_for(handle.get(), named)?;
    }

    fn open_block(message: &Message, device: u32, out: &mut Option<Box<OpenBlock>>, at: &mut Address) {
        let block = importer()?.open(message.handle.get(), device, message.end, message.counter())?;
        (*at, *out) = (block.address, Some(Box::new(block)));
    }

    fn has_lost_sender(block: &OpenBlock) {
        block.has_lost_sender()
    }

    fn close_block(block: Option<Box<OpenBlock>>) {
        drop(block);
    }

    fn set_fraction(device: Device, fraction: f64) {
        device.heap()?.set_fraction(fraction)?;
    }

    fn set_reuse_in_capture(device: Device, is_on: bool) {
        device.heap()?.set_reuse_in_capture(is_on);
    }

    fn fraction(device: Device, out: &mut f64) {
        *out = device.heap()?.fraction()?;
    }

    fn headroom(device: Device, out: &mut usize) {
        *out = device.heap()?.headroom()?;
    }

    fn stats(device: Device, out: &mut DeviceStats) {
        *out = device.heap()?.stats();
    }

    fn reserved_by_pool(device: Device, sink: Sink<PoolRow>) {
        let rows = device.heap()?.reserved_by_pool().into_iter();
        sink.extend(rows.map(|(pool, reserved)| PoolRow { pool, reserved }));
    }

    fn reset_peak_stats(device: Device) {
        device.heap()?.reset_peaks();
    }

    fn reset_accumulated_stats(device: Device) {
        device.heap()?.reset_totals();
    }

    /// The default pool's id stands for every pool.
    fn snapshot(all: &DeviceAllocator, pool: PoolId, segments: Sink<SegmentRow>, events: Option<&Sink<EventRow>>) {
        let pool = Some(pool).filter(|&pool| pool != PoolId::DEFAULT);
        // All are kept to the end, since the bridge knows a stack's text by its address.
        let take = |heap: &Heap| (heap.ordinal(), heap.snapshot(pool, events.is_some()));
        for (device, snapshot) in &Vec::from_iter(all.heaps().map(take)) {
            snapshot.segments.iter().for_each(|it| push_segment(*device, it, &segments));
            events.inspect(|sink| push_events(&snapshot.events, sink));
        }
    }

    /// Only an out-of-memory event gets a stack.
    fn note(device: Device, action: Action, place: &Place) {
        let heap = device.heap()?;
        match action {
            Action::OutOfMemory => with_stack(Stacks::OfLiveBlocks, || heap.note(action, *place)),
            _ => heap.note(action, *place),
        }
    }

    fn annotate(all: &DeviceAllocator, address: Address) {
        with_stack(Stacks::OfAllocations, || all.heaps().any(|heap| heap.annotate(address)))
    }

    fn stack_of(all: &DeviceAllocator, address: Address, sink: Sink<StackView>) {
        let stack = all.heaps().find_map(|heap| heap.stack_of(address));
        sink.extend([StackView::of(stack.as_ref())]);
    }

    /// Here too it stands for every pool.
    fn keep_segments(all: &DeviceAllocator, pool: PoolId) {
        let pool = Some(pool).filter(|&pool| pool != PoolId::DEFAULT);
        all.heaps().filter(|heap| !heap.keep_segments(pool)).count() == 0
    }

    fn note_listed_for_nccl(all: &DeviceAllocator, pool: PoolId) {
        all.heaps().for_each(|heap| heap.set_listed_for_nccl(pool, true));
    }

    fn begin_pool(device: Device, pool: PoolId, filter: TorchFilter) {
        device.heap()?.begin_pool(pool, Box::new(filter))?;
    }

    fn end_pool(device: Device, pool: PoolId) {
        pinhold_cuda::EndingCapture::after_recording_ends();
        device.heap()?.end_pool(pool)
    }

    fn release_pool(device: Device, pool: PoolId) {
        device.heap()?.release_pool(pool);
    }

    fn open_pool(device: Device, pool: PoolId, hooks: TorchHooks) {
        device.heap()?.open_pool(pool, Arc::new(hooks));
    }

    fn use_count(device: Device, pool: PoolId, out: &mut usize) {
        *out = device.heap()?.use_count(pool);
    }

    fn set_use_on_oom(device: Device, pool: PoolId, use_on_oom: bool) {
        device.heap()?.set_use_on_oom(pool, use_on_oom);
    }

    fn set_no_split(device: Device, pool: PoolId) {
        device.heap()?.set_no_split(pool);
    }

    fn owned_blocks(device: Device, pool: PoolId, sink: Sink<Address>) {
        sink.extend(device.heap()?.checkpoint(pool).addresses());
    }

    fn checkpoint(device: Device, pool: PoolId, out: &mut Option<Box<Checkpoint>>) {
        *out = Some(Box::new(device.heap()?.checkpoint(pool)));
    }

    fn restore(device: Device, to: &Checkpoint, freed: Sink<Address>, owned: Sink<Address>) {
        let restored = with_stack(Stacks::OfLiveBlocks, || device.heap()?.restore(to))?;
        freed.extend(restored.freed);
        owned.extend(restored.allocated);
    }

    fn drop_checkpoint(checkpoint: Option<Box<Checkpoint>>) {
        drop(checkpoint);
    }
}

/// The address of a table on a new allocator, both of which live for ever.
#[pyfunction]
pub(crate) fn device_table() -> usize {
    let allocator = device_allocator(Backend::for_torch).serving(Arc::new(Torch));
    DeviceTable::leak(BASE, history_table(), Box::leak(Box::new(allocator)))
}
