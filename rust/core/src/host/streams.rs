//! A block's use on streams: recording it, freeing the block after it, and waiting for it.

use pinhold_os::sync::lock;
use smallvec::SmallVec;

use super::block::{BlockId, CaptureOrigin};
use super::block_table::{BlockTable, Record, StreamUse};
use super::heap::{Block, Heap, Table};
use super::last_large;
use super::owner_state::{OwnerState, SharedState, StreamNumber};
use crate::driver::{Capture, CaptureStatus, Driver, DriverError, DriverResult, Stream, StreamRef};
use crate::holds::{HoldTracker, PendingEvent, is_eager, streams_at_free};
use crate::wait::{Backoff, Interrupt};
use crate::{Covers, Error, Hazard, Result};

type PendingEvents = SmallVec<[PendingEvent<BlockId>; 1]>;

/// False if no owned block has `address`.
#[inline]
pub(super) fn record(
    heap: &Heap,
    address: usize,
    stream: StreamRef,
    covers: Covers,
) -> Result<bool> {
    let use_on = |state: &SharedState| {
        matches!(state.get(), OwnerState::Unused | OwnerState::UsedOn(_))
            && eager_until_free(heap, stream).is_some_and(|stream| state.use_on(stream))
    };
    if covers == Covers::UntilFreeOnLastingStream
        && heap.with_recorded(address, use_on) == Some(true)
    {
        return Ok(true);
    }
    record_in_table(heap, address, stream, covers)
}

/// A lasting stream, if it is not capturing and any thread can give it an event later.
#[inline]
fn eager_until_free(heap: &Heap, stream: StreamRef) -> Option<StreamNumber> {
    let stream = heap.driver.resolve(stream).ok()?;
    let can_defer = stream.handle() != Stream::PER_THREAD
        && heap.driver.in_primary_context(stream) == stream
        && matches!(own_capture(&*heap.driver, stream), Ok(Capture::None));
    can_defer.then(|| heap.lasting_streams.number(stream))?
}

/// The default stream has none. Asking takes the driver's lock on the stream, which all threads share.
#[inline]
fn own_capture(driver: &dyn Driver, stream: Stream) -> DriverResult<Capture> {
    match stream.can_capture() {
        true => driver.capture(stream),
        false => Ok(Capture::None),
    }
}

fn record_in_table(heap: &Heap, address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
    let (driver, mut table) = (&*heap.driver, heap.table.lock());
    let Some(id) = table.owned_at(address) else {
        return Ok(false);
    };
    let stream = driver.resolve(stream)?;
    // Another context may be gone by the free, so its default stream gets an event now.
    let primary = driver.in_primary_context(stream);
    // To the thread that frees, a per-thread handle would mean another stream.
    // Unpinning in place waits for later work anyway, and an event at the free would put it off.
    let can_defer = stream.handle() != Stream::PER_THREAD && !table.records[id].is_in_place();
    match (own_capture(driver, stream)?, covers) {
        (Capture::Active(capture), _) => record_captured(heap, table, id, stream, capture),
        (Capture::Broken, _) | (_, Covers::Captured) => {}
        (_, Covers::UntilFreeOnLastingStream) if can_defer && primary == stream => {
            let Record { span, state, .. } = &table.records[id];
            if !(heap.lasting_streams.number(stream)).is_some_and(|stream| state.use_on(stream)) {
                add_use(&mut table, id, stream, true);
            } else if span.len <= last_large::MAX_CAPACITY {
                let block = (span.start..span.end(), state.clone());
                drop(table);
                heap.note_recorded(address, block);
            }
        }
        _ => {
            if can_defer && covers != Covers::Queued {
                add_use(&mut table, id, primary, false);
            }
            // Polling here bounds the queue of a buffer that is used for ever.
            let _ = table.poll();
            let pending = table.hold_for_stream([id].into(), stream);
            heap.table.record(table, [pending]);
        }
    }
    Ok(true)
}

#[cold]
fn record_captured(heap: &Heap, mut table: Table<'_>, id: BlockId, stream: Stream, capture: u64) {
    table.hold_for_capture(id, stream, capture);
    if heap.settings.locate.get().is_some() {
        watch_reads(&mut table, &*heap.driver, stream, capture);
    }
    drop(table);
    lock(&heap.captures).watch_graphs_that_hold(&heap.table);
}

/// Notes the contents of the owned bytes that the capture's new copies read.
fn watch_reads(table: &mut BlockTable, driver: &dyn Driver, stream: Stream, capture: u64) {
    for read in table.hazards.new_reads(driver, stream, capture) {
        let Some(id) = table.owned_at(read.start) else {
            continue;
        };
        table.hold_for_capture(id, stream, capture);
        let record = &table.records[id];
        let size = record.origin.as_ref().map_or(record.span.len, |o| o.size);
        let suspect = Hazard {
            buffer: record.span.start..record.span.start + size,
            read: read.start..read.end.min(record.span.end()),
            site: record.site(),
        };
        table.hazards.watch(capture, suspect);
    }
}

/// Has a stream hold an owned block from the moment that it is freed.
fn add_use(table: &mut BlockTable, id: BlockId, stream: Stream, lasting: bool) {
    let uses = &mut table.uncacheable(id).stream_uses;
    if lasting || !uses.iter().any(|it| it.stream == stream && it.lasting) {
        uses.retain(|used| used.stream != stream);
        uses.push(StreamUse {
            stream,
            lasting,
            has_event: !lasting,
        });
    }
}

/// Starts holds for a block's stream uses: all of them at the free, and before it those that no
/// event covers yet. A stream that is not lasting gets an event whenever it is recorded. If it is
/// capturing at the free it may be gone before it can take another, so that one has to do.
pub(super) fn hold_for_uses(
    table: &mut BlockTable,
    driver: &dyn Driver,
    id: BlockId,
    at_free: bool,
) -> PendingEvents {
    if table.records[id].state.get() == OwnerState::Unused {
        return SmallVec::new();
    }
    let mut due = SmallVec::<[Stream; 1]>::new();
    for used in &mut table.uncacheable(id).stream_uses {
        let can_record = || used.lasting || is_eager(driver, used.stream);
        if (at_free || !used.has_event) && can_record() {
            due.extend(streams_at_free(driver, used.stream));
            used.has_event = true;
        }
    }
    let mut pending = SmallVec::new();
    for &stream in &due {
        pending.push(table.hold_for_stream([id].into(), stream));
    }
    pending
}

/// Ends the owner's hold on a block that goes to no thread's cache.
#[inline(always)]
pub(super) fn free(block: &Block) {
    let heap = &*block.heap;
    if let Some(origin) = &block.capture {
        end_hold_if_untouched(heap, block.id, origin);
    }
    let mut table = heap.reported();
    let pending = hold_for_uses(&mut table, &*heap.driver, block.id, true);
    table.free(block.id, block.size);
    heap.table.record(table, pending);
}

/// Ends the hold of the graph that a block was allocated in, if the graph has not grown since.
#[cold]
fn end_hold_if_untouched(heap: &Heap, id: BlockId, origin: &CaptureOrigin) {
    let is_only_graph = |_: &usize| heap.table.lock().records[id].holds.graphs == 1;
    let Some(nodes) = origin.nodes.filter(is_only_graph) else {
        return;
    };
    let mut captures = lock(&heap.captures);
    let recording = (captures.recordings.iter_mut()).find(|r| r.graph() == Some(origin.graph));
    if recording.is_some_and(|recording| recording.is_unchanged(&*heap.driver, nodes)) {
        heap.table.lock().end_graph_hold(id, origin.graph);
    }
}

pub(super) fn is_idle(heap: &Heap, id: BlockId) -> Result<bool> {
    let mut table = heap.table.lock();
    let pending = hold_for_uses(&mut table, &*heap.driver, id, false);
    heap.table.record(table, pending);
    let (table, polled) = heap.try_processed();
    let holds = table.records[id].holds;
    if holds.streams > 0 {
        polled?;
    }
    Ok(holds.streams + holds.collectives == 0)
}

pub(super) fn wait_until_idle(heap: &Heap, id: BlockId, interrupt: Interrupt<'_>) -> Result<()> {
    let (mut backoff, mut failed_records) = (Backoff::new(interrupt), 0);
    while !is_idle(heap, id)? {
        let table = heap.table.lock();
        if table.records[id].holds.collectives > 0 {
            return Err(Error::InFlight);
        }
        if let Some(stream) = table.holders.streams.deferred_on(id) {
            if heap.driver.capture_status(stream)? != CaptureStatus::None {
                return Err(Error::Capturing);
            }
            // Once may be a capture that has only just ended.
            failed_records += 1;
            if failed_records > 2 {
                return Err(DriverError::new("the driver could not record an event").into());
            }
        }
        (table.holders.streams).will_wait_for(&*heap.driver, |block| block == id);
        drop(table);
        backoff.pause()?;
    }
    Ok(())
}
