//! Pinning memory that others have mapped.
//!
//! It is pinned in the primary context, even under an idle ceiling. Its user may copy it at any
//! time and record nothing, and only there does unpinning wait for that copy.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use pinhold_os::sync::lock;
use pinhold_os::{HUGE_PAGE, Region, cost_of_pinning, read_in};
use slotmap::Key;

use super::block::{BlockId, Extra, KeepAlive};
use super::block_table::{BlockTable, Taken};
use super::heap::{Block, Heap};
use super::page_map::{SegmentId, SegmentSpan};
use super::registered::RegisteredRange;
use super::slow_path;
use super::{background, release, streams};
use crate::driver::{DriverError, RegisterError, Relaxed};
use crate::holds::HoldTracker;
use crate::{Bytes, Error, Interrupt, Result, Shortage};

/// An error that is no shortage is an answer, and is not tried again.
type Attempt<T> = std::result::Result<Result<T>, Shortage>;

pub(super) fn register(
    heap: &Arc<Heap>,
    bytes: Range<usize>,
    keep_alive: KeepAlive,
    interrupt: Interrupt<'_>,
) -> Result<Block> {
    let (size, mut keep_alive) = (bytes.len(), Some(keep_alive));

    let attempt = || attempt(heap, bytes.clone(), &mut keep_alive);
    let (taken, read_only) = slow_path::retry(heap, size, [size; 2], interrupt, attempt)??;
    let mut block = heap.new_block(taken, size);
    block.extra = Some(Box::new(Extra::InPlace {
        read_only,
        _keep_alive: keep_alive,
    }));
    Ok(block)
}

/// Takes `keep_alive` if it makes a registration.
fn attempt(
    heap: &Heap,
    bytes: Range<usize>,
    keep_alive: &mut Option<KeepAlive>,
) -> Attempt<(Taken, bool)> {
    let (start, len, registration) = (bytes.start, bytes.len(), lock(&heap.registration));
    let mut table = heap.processed();
    while table.registered.has_ended() {
        let _ = release::unpin_ranges(heap, &registration, table);
        table = heap.table.lock();
    }
    if let Some(range) = table.registered.overlapping(bytes.clone()) {
        if start < range.bytes.start || bytes.end > range.bytes.end {
            return Ok(Err(overlap(bytes, range.bytes.clone())));
        }
        let (id, read_only) = (range.block, range.read_only);
        return Ok(Ok((add_owner(&mut table, id, start), read_only)));
    }
    if table.owned_at(start).is_some() {
        return Ok(Err(refused(bytes, PINNED)));
    }
    if table.committed().saturating_add(len) > heap.settings.limit() {
        return Err(Shortage::Limit);
    }
    table.pin_calls.begin(len, 0);
    drop(table);

    let started = Instant::now();
    let pinned = pin(heap, bytes.clone());

    let mut table = heap.table.lock();
    table.pin_calls.end(len, 0);
    table.progress += 1;
    Ok(pinned?.map(|read_only| {
        table.note_pinned(len, started);
        let taken = table.add_owned(SegmentSpan::new(SegmentId::null(), start, len), len);
        table.uncacheable(taken.0);
        table.registered.add(RegisteredRange {
            bytes,
            keep_alive: keep_alive.take().expect("only one attempt succeeds"),
            read_only,
            block: taken.0,
        });
        (taken, read_only)
    }))
}

/// Gives a registered range one more owner, even if it has only holds left.
fn add_owner(table: &mut BlockTable, id: BlockId, address: usize) -> Taken {
    let record = &table.records[id];
    if !record.holds.is_owned() {
        table.usage.requested += record.span.len as i64;
        table.registered.owned_bytes += record.span.len;
    }
    table.update(id, |holds| holds.owners += 1);
    (id, address, table.uncacheable(id).state.clone())
}

/// Ends one owner's hold. What nothing holds is unpinned now, and the rest in the background.
pub(super) fn free(heap: &Arc<Heap>, id: BlockId) {
    let mut table = heap.table.lock();
    let (holds, len) = (table.records[id].holds, table.records[id].span.len);
    if holds.owners > 1 {
        return table.update(id, |holds| holds.owners -= 1);
    }
    table.registered.owned_bytes -= len;
    let pending = streams::hold_for_uses(&mut table, &*heap.driver, id, true);
    table.free(id, len);
    heap.table.record(table, pending);
    let _ = release::unpin_ended_ranges(heap);
    background::wake(heap);
}

/// Pins for writing if that can be done, and says whether it is for reading alone.
#[allow(unsafe_code)]
fn pin(heap: &Heap, bytes: Range<usize>) -> Attempt<bool> {
    if bytes.len() >= HUGE_PAGE {
        let available = pinhold_os::Memory::spare();
        if bytes.len() > available && cost_of_pinning(bytes.clone()) > available {
            return Err(Shortage::Machine { available });
        }
        read_in(bytes.clone());
    }
    let _relaxed = Relaxed::enter(&*heap.driver);
    // SAFETY: only `HostAllocator::register` comes here, and its caller vouches for the bytes.
    let register = |read_only| unsafe { heap.driver.register_range(bytes.clone(), read_only) };
    // Looking a mapping up takes longer than pinning a small one, so it waits for a failure.
    let failure = match register(false) {
        Ok(()) => return Ok(Ok(false)),
        Err(failure) => failure,
    };
    let region = Region::of(bytes.clone());
    let failure = match failure {
        RegisterError::Failed(error)
            if !error.out_of_memory && region == Region::SharedReadOnly =>
        {
            match register(true) {
                Ok(()) => return Ok(Ok(true)),
                Err(failure) => failure,
            }
        }
        failure => failure,
    };
    Ok(Err(refused(bytes, &explain(failure, region)?)))
}

const PINNED: &str = "some or all of them are pinned already, by an allocator or another library. \
                      Pinned memory needs no registering";

/// Why some bytes cannot be pinned, unless it is a shortage.
fn explain(failure: RegisterError, region: Region) -> std::result::Result<String, Shortage> {
    let RegisterError::Failed(error) = failure else {
        return Ok(PINNED.into());
    };
    Ok(match region {
        _ if error.out_of_memory => return Err(Shortage::Driver(error)),
        Region::Absent => "some of them are not mapped for reading".into(),
        Region::PrivateReadOnly => "they are in a private read-only mapping, which CUDA cannot \
                                    pin. Map the file as shared, as mmap.ACCESS_READ does"
            .into(),
        Region::Shared => format!(
            "{error}. Linux does not pin a file on disk for writing: map it read-only, or keep it \
             in /dev/shm"
        ),
        Region::SharedReadOnly => {
            format!("{error}. They are read-only, which not every GPU supports: copy them")
        }
        Region::Unknown(errno) => {
            let cause = std::io::Error::from_raw_os_error(errno);
            let unread = DriverError::os("reading /proc/self/maps", &cause);
            return Err(Shortage::Driver(DriverError::new(format!(
                "{error}, and {unread}"
            ))));
        }
        Region::Private => return Err(Shortage::Driver(error)),
    })
}

fn overlap(bytes: Range<usize>, other: Range<usize>) -> Error {
    let why = format!(
        "they reach past the {} at {:#x}, which are registered or still held, and a copy cannot \
         cross two registrations. Register the whole first, and then any of its parts",
        Bytes(other.len()),
        other.start
    );
    refused(bytes, &why)
}

fn refused(bytes: Range<usize>, why: &str) -> Error {
    let (len, start) = (Bytes(bytes.len()), bytes.start);
    Error::CannotRegister(format!(
        "cannot pin the {len} at {start:#x} in place: {why}"
    ))
}
