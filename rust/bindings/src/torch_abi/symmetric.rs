//! The table for symmetric memory. `bridge/symmetric_table.h` mirrors it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use pinhold_symm::{Buffer, Channel, Endpoint, Error, Handle, Operation, RankTable, Result};
use pinhold_symm::{Place, Store, Team, Wait};
use pyo3::pyfunction;

use super::{Status, VERSION, guarded_with, last_error, stream, text};
use crate::backend::Backend;
use crate::gil::run_signal_handlers;
use crate::symm::endpoint;

/// Never dropped.
type Lasting = &'static Arc<Endpoint>;

/// A group's store. Each function returns null, or why it failed. The bridge keeps each text until
/// the next call.
#[repr(C)]
struct TorchStore {
    context: *mut c_void,
    set: extern "C" fn(*mut c_void, usize, *const c_char) -> *const c_char,
    get: extern "C" fn(*mut c_void, usize, &mut *const c_char) -> *const c_char,
}

fn outcome(failure: *const c_char) -> Result<()> {
    let explain = |cause| Error::Team(format!("the group's store failed: {cause}"));
    // SAFETY: by the contract of `TorchStore`.
    unsafe { text(failure) }.map(explain).map_or(Ok(()), Err)
}

impl Store for TorchStore {
    fn set(&mut self, rank: usize, card: &str) -> Result<()> {
        let card = CString::new(card).expect("a card is printable");
        outcome((self.set)(self.context, rank, card.as_ptr()))
    }

    fn get(&mut self, rank: usize, _: &mut Wait) -> Result<Option<String>> {
        let mut card = std::ptr::null();
        outcome((self.get)(self.context, rank, &mut card))?;
        // SAFETY: by the contract of `TorchStore`.
        Ok(unsafe { text(card) })
    }
}

#[repr(C)]
#[allow(dead_code, reason = "the bridge makes them")]
enum Action {
    Barrier,
    Put,
    Take,
}

fn answer<T>(out: &mut T, f: impl FnOnce() -> Result<T>) -> Status {
    guarded_with(|| f().map(|value| *out = value).map(|()| Status::Ok))
}

/// A Python exception cannot pass through torch, so that of a signal handler goes in the message.
fn waiting<T>(out: &mut T, millis: u64, f: impl FnOnce(&mut Wait) -> Result<T>) -> Status {
    answer(out, || {
        let mut raised = None;
        let mut interrupt = || {
            raised = run_signal_handlers();
            raised.is_some()
        };
        let result = f(&mut Wait::new(
            Duration::from_millis(millis),
            &mut interrupt,
        ));
        let explain = |raised| Error::Team(format!("a wait was interrupted by {raised}"));
        raised.map(explain).map_or(result, Err)
    })
}

/// Memory, and its one owner.
#[repr(C)]
struct Owned {
    address: usize,
    owner: Option<Box<Buffer>>,
}

impl From<Buffer> for Owned {
    fn from(buffer: Buffer) -> Self {
        Self {
            address: buffer.place.address,
            owner: Some(Box::new(buffer)),
        }
    }
}

extern "C" fn open(device: u32, out: &mut Option<Lasting>) -> Status {
    answer(out, || {
        let endpoint = endpoint::open(&Backend::for_torch()?, Some(device))?;
        Ok(Some(&*Box::leak(Box::new(endpoint))))
    })
}

/// # Safety
/// There are `count` handles, of streams that are never destroyed.
unsafe extern "C" fn include_streams(
    endpoint: Lasting,
    handles: *const usize,
    count: usize,
) -> Status {
    let device = endpoint.device() as c_int;
    // SAFETY: by this function's contract.
    let streams = (0..count).map(|i| unsafe { stream(*handles.add(i), device) });
    answer(&mut (), || {
        endpoint.include_streams(&Vec::from_iter(streams))
    })
}

extern "C" fn allocate(endpoint: Lasting, size: usize, out: &mut Owned) -> Status {
    answer(out, || endpoint.allocate(size).map(Owned::from))
}

/// # Safety
/// There are `count` words.
unsafe extern "C" fn constant(
    endpoint: Lasting,
    words: *const u64,
    count: usize,
    millis: u64,
    out: &mut Owned,
) -> Status {
    // SAFETY: by this function's contract.
    let words = unsafe { std::slice::from_raw_parts(words, count) };
    waiting(out, millis, |wait| {
        endpoint.constant(words, wait).map(Owned::from)
    })
}

extern "C" fn discard<T>(owner: Box<T>) {
    answer(&mut (), || {
        drop(owner);
        Ok(())
    });
}

extern "C" fn join(
    endpoint: Lasting,
    store: &mut TorchStore,
    rank: usize,
    size: usize,
    millis: u64,
    out: &mut Option<Box<Team>>,
) -> Status {
    waiting(out, millis, |wait| {
        let (_, team) = RankTable::assemble(endpoint, store, rank, size, wait)?;
        Ok(Some(Box::new(team)))
    })
}

extern "C" fn rendezvous(team: &Team, at: usize, pad: usize, millis: u64, out: &mut u64) -> Status {
    waiting(out, millis, |wait| {
        Ok(pinhold_symm::rendezvous(team, at, pad, wait)?
            .handle
            .to_bits())
    })
}

/// A tensor in a `MemPool`'s segment.
#[repr(C)]
#[derive(Clone, Copy)]
struct Part {
    address: usize,
    /// The tensor's, which becomes what every member has.
    size: usize,
    /// The address's last, or 0, which becomes its next.
    handle: u64,
}

extern "C" fn rendezvous_part(team: &Team, part: &mut Part, pad: usize, millis: u64) -> Status {
    let Part {
        address,
        size,
        handle,
    } = *part;
    let previous = (handle != 0).then(|| Handle::from_bits(handle));
    waiting(part, millis, |wait| {
        let paired =
            pinhold_symm::rendezvous_part(team, Place { address, size }, previous, pad, wait)?;
        let (size, handle) = (paired.place.size, paired.handle.to_bits());
        Ok(Part {
            address,
            size,
            handle,
        })
    })
}

extern "C" fn unpair(team: &Team, handle: u64) -> Status {
    answer(&mut (), || {
        team.unpair(Handle::from_bits(handle));
        Ok(())
    })
}

/// # Safety
/// There is room for each member's buffer and signal pad.
unsafe extern "C" fn addresses(team: &Team, handle: u64, out: *mut [usize; 2]) -> Status {
    answer(&mut (), || {
        let sides = team.addresses(Handle::from_bits(handle))?;
        // SAFETY: by this function's contract.
        unsafe { out.copy_from(sides.as_ptr(), sides.len()) };
        Ok(())
    })
}

#[repr(C)]
struct Signal {
    handle: u64,
    action: Action,
    rank: usize,
    channel: u16,
    stream: usize,
    device: c_int,
}

/// # Safety
/// The signal's stream is live.
unsafe extern "C" fn enqueue(team: &Team, signal: &Signal, millis: u64) -> Status {
    let operation = match signal.action {
        Action::Barrier => Operation::Barrier,
        Action::Put => Operation::Put(signal.rank),
        Action::Take => Operation::Take(signal.rank),
    };
    let channel = Channel::Of(Handle::from_bits(signal.handle), signal.channel);
    // SAFETY: by this function's contract.
    let stream = unsafe { stream(signal.stream, signal.device) };
    waiting(&mut (), millis, |wait| {
        operation.enqueue(team, channel, stream, wait)
    })
}

#[repr(C)]
struct Table {
    version: u32,
    timeout_millis: u64,
    open: extern "C" fn(u32, &mut Option<Lasting>) -> Status,
    include_streams: unsafe extern "C" fn(Lasting, *const usize, usize) -> Status,
    allocate: extern "C" fn(Lasting, usize, &mut Owned) -> Status,
    constant: unsafe extern "C" fn(Lasting, *const u64, usize, u64, &mut Owned) -> Status,
    free: extern "C" fn(Box<Buffer>),
    join: extern "C" fn(
        Lasting,
        &mut TorchStore,
        usize,
        usize,
        u64,
        &mut Option<Box<Team>>,
    ) -> Status,
    leave: extern "C" fn(Box<Team>),
    rendezvous: extern "C" fn(&Team, usize, usize, u64, &mut u64) -> Status,
    rendezvous_part: extern "C" fn(&Team, &mut Part, usize, u64) -> Status,
    unpair: extern "C" fn(&Team, u64) -> Status,
    addresses: unsafe extern "C" fn(&Team, u64, *mut [usize; 2]) -> Status,
    enqueue: unsafe extern "C" fn(&Team, &Signal, u64) -> Status,
    last_error: extern "C" fn() -> *const c_char,
}

/// The address of a table that lives for ever.
#[pyfunction]
pub(crate) fn symmetric_table(timeout: f64) -> usize {
    let table = Table {
        version: VERSION,
        timeout_millis: (timeout * 1e3).ceil() as u64,
        open,
        include_streams,
        allocate,
        constant,
        free: discard,
        join,
        leave: discard,
        rendezvous,
        rendezvous_part,
        unpair,
        addresses,
        enqueue,
        last_error,
    };
    Box::into_raw(Box::new(table)) as usize
}
