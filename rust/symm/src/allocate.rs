//! Allocating, which is local: from the arena, then from what has ended, then from a new segment.

use pinhold_core::driver::{Content, DriverError, GRANULE};
use pinhold_core::parts::{Effort, GRAIN, LONGEST_WAIT, MOST_ROUNDS, PAGE, capacity_for};
use pinhold_core::{Bytes, Detail};

use crate::block_table::{OwnSegment, Span, usage};
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::release::{release_idle_segments, wait_for_holds};
use crate::segment::Segment;
use crate::wait::Wait;

/// A segment for small blocks is half of what is reserved, within these bounds.
const SHARED_SEGMENT: [usize; 2] = [8 << 20, 64 << 20];
/// Zeroing waits for the GPU, so it is done for this many bytes of signal pads at once.
const ZEROED_BYTES: usize = 512 << 10;

pub(crate) fn take(heap: &Heap, size: usize) -> Result<Span> {
    let capacity = capacity_for(size);
    if let Some(span) = heap.table().segments.take(capacity) {
        return Ok(span);
    }
    let mut cause = DriverError::new("the request is larger than the device");
    if capacity > device_bytes(heap)? {
        return Err(out_of_memory(heap, size, &cause));
    }
    let mut attempt = || match take_or_grow(heap, capacity) {
        Err(Error::Core(pinhold_core::Error::Driver(error))) if error.out_of_memory => {
            cause = error;
            None
        }
        result => Some(result),
    };
    let may_sync = || !heap.table().is_capturing();
    let longest = || LONGEST_WAIT * u32::from(may_sync());
    let waits = (0..MOST_ROUNDS).take_while(|_| wait_for_holds(heap, longest()));
    attempt()
        .or_else(|| heap.budget.retry(Effort::NoWait, &mut attempt))
        .or_else(|| waits.filter_map(|_| attempt()).next())
        .or_else(&mut attempt)
        .or_else(|| may_sync().then(|| heap.budget.retry(Effort::MaySync, &mut attempt))?)
        .unwrap_or_else(|| Err(out_of_memory(heap, size, &cause)))
}

fn device_bytes(heap: &Heap) -> Result<usize> {
    let _relaxed = heap.gpu.relaxed();
    Ok(heap.gpu.driver.memory(heap.gpu.device)?.total)
}

fn take_or_grow(heap: &Heap, capacity: usize) -> Result<Span> {
    heap.poll();
    if let Some(span) = heap.table().segments.take(capacity) {
        return Ok(span);
    }
    // They are too small for the request, and the new one will serve their sizes too. So they go
    // first, and sizes that keep rising leave none behind.
    release_idle_segments(heap);
    let [least, most] = SHARED_SEGMENT;
    let shared = (heap.table().segments.reserved() / 2).clamp(least, most);
    let is_alone = capacity > shared / 4;
    let len = if is_alone { capacity } else { shared }.next_multiple_of(GRANULE);
    let lease = heap.issue_lease()?;
    let segment = Segment::map(heap.gpu.create_shareable_page(len)?)?;
    let own = OwnSegment { lease, segment };
    Ok(heap.table().segments.add(own, capacity))
}

fn out_of_memory(heap: &Heap, size: usize, cause: &DriverError) -> Error {
    let stats = usage(&heap.table(), Detail::Totals).stats;
    let message = format!(
        "pinhold is out of symmetric memory on device {}: requested {}, owned {}, held {} by \
         peers and {} by streams, graphs and collectives, reserved {} ({cause}). Free symmetric \
         buffers on every member, or call torch.cuda.empty_cache()",
        heap.gpu.device,
        Bytes(size),
        Bytes(stats.requested_bytes),
        Bytes(stats.peer_held_bytes),
        Bytes(stats.held_bytes() - stats.peer_held_bytes),
        Bytes(stats.reserved_bytes.current as usize),
    );
    pinhold_core::Error::DeviceOutOfMemory(message).into()
}

/// Writes device memory, and waits until that is done. After an error the write may still be
/// under way, so every later free waits for it.
pub(crate) fn store(heap: &Heap, address: usize, content: Content, wait: &mut Wait) -> Result<()> {
    let (_relaxed, driver) = (heap.gpu.relaxed(), &heap.gpu.driver);
    let stream = driver.store(heap.gpu.device, address, content)?;
    while !driver.is_idle(stream)? {
        let paused = wait.pause("a write to symmetric memory", || "this rank's GPU".into());
        paused.inspect_err(|_| heap.table().fences.include(stream))?;
    }
    Ok(())
}

/// A signal pad of at least `size` bytes that are zero.
pub(crate) fn take_pad(heap: &Heap, size: usize, wait: &mut Wait) -> Result<Span> {
    let len = capacity_for(size).min(size.saturating_add(GRAIN - 1) / GRAIN * GRAIN);
    if let Some(pad) = heap.table().segments.take_pad(len) {
        return Ok(pad);
    }
    let zeroed = take(heap, len.max(ZEROED_BYTES).next_multiple_of(PAGE))?;
    if let Err(error) = store(heap, zeroed.start, Content::Zeros(zeroed.len), wait) {
        let id = heap.table().add_block(zeroed, zeroed.len, false);
        heap.release(id);
        return Err(error);
    }
    let segments = &mut heap.table().segments;
    segments.replace_zeroed(Some(zeroed));
    Ok(segments.take_pad(len).expect("the zeroed span has room"))
}
