//! The table for symmetric memory. What a function writes to `out` must start as zeros.

use std::ffi::{CString, c_char, c_void};
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use pinhold_symm::{Buffer, Channel, Endpoint, Error, Handle, Operation, RankTable, Result};
use pinhold_symm::{Place, Store, Team, Wait};
use pyo3::pyfunction;

use super::table::{BASE, Base, Status, table};
use super::types::{Address, TorchError, TorchStream, lasting_streams, text};
use crate::backend::Backend;
use crate::gil::with_signal_handlers;
use crate::symm::endpoint;

type EndpointRef = &'static Arc<Endpoint>;

/// A group's store of each rank's info. The bridge keeps what `get` gives until the next call.
#[repr(C)]
struct TorchStore {
    context: *mut c_void,
    set: extern "C" fn(context: *mut c_void, rank: usize, info: *const c_char) -> TorchError,
    get: extern "C" fn(context: *mut c_void, rank: usize, out: &mut *const c_char) -> TorchError,
}

fn store_failed(cause: String) -> Error {
    Error::Team(format!("the group's store failed: {cause}"))
}

impl Store for TorchStore {
    fn set(&mut self, rank: usize, info: &str) -> Result<()> {
        let info = CString::new(info).expect("a rank's info is printable");
        let error = (self.set)(self.context, rank, info.as_ptr());
        error.into_result().map_err(store_failed)
    }

    fn get(&mut self, rank: usize, _: &mut Wait) -> Result<Option<String>> {
        let mut info = std::ptr::null();
        let error = (self.get)(self.context, rank, &mut info);
        error.into_result().map_err(store_failed)?;
        // SAFETY: by the contract of `TorchStore`.
        Ok(unsafe { text(info) })
    }
}

/// A Python exception cannot pass through torch, so that of a signal handler goes in the message.
fn waiting<T>(timeout_ms: u64, f: impl FnOnce(&mut Wait) -> Result<T>) -> Result<T> {
    let timeout = Duration::from_millis(timeout_ms);
    let (result, raised) = with_signal_handlers(|stop| f(&mut Wait::new(timeout, stop)));
    let explain = |raised| Error::Team(format!("a wait was interrupted by {raised}"));
    raised.map(explain).map_or(result, Err)
}

/// Memory, and its one owner.
#[repr(C)]
struct Owned {
    address: Address,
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

/// A tensor in a `MemPool`'s segment.
#[repr(C)]
struct Part {
    address: Address,
    /// The tensor's, which becomes what every member has.
    size: usize,
    /// The address's last, or 0, which becomes its next.
    handle: u64,
}

#[repr(C)]
#[allow(dead_code, reason = "the bridge makes them")]
enum SignalKind {
    Barrier,
    Put,
    Wait,
}

#[repr(C)]
struct Signal {
    handle: u64,
    kind: SignalKind,
    rank: usize,
    channel: u16,
    stream: TorchStream,
}

table! {
    struct SymmetricTable {
        base: Base,
        timeout_ms: u64,
    }

    fn open(device: u32, out: &mut Option<EndpointRef>) {
        let endpoint = endpoint::open(&Backend::for_torch()?, Some(device))?;
        *out = Some(Box::leak(Box::new(endpoint)));
    }

    /// There are `count` handles, of streams that are never destroyed. With none, it may be null.
    fn include_streams(endpoint: EndpointRef, handles: *const usize, count: usize) {
        // SAFETY: by this function's contract.
        let streams = unsafe {
            let handles = if count == 0 { &[] } else { slice::from_raw_parts(handles, count) };
            lasting_streams(handles, endpoint.device())
        };
        endpoint.include_streams(&streams)?;
    }

    fn allocate(endpoint: EndpointRef, size: usize, out: &mut Owned) {
        *out = endpoint.allocate(size)?.into();
    }

    fn release_for_other_allocator(endpoint: EndpointRef) {
        endpoint.release_for_other_allocator()?;
    }

    /// Puts `count` addresses in device memory.
    fn constant(
        endpoint: EndpointRef,
        addresses: *const Address,
        count: usize,
        timeout_ms: u64,
        out: &mut Owned,
    ) {
        // SAFETY: by this function's contract, and an address has 64 bits.
        let words = unsafe { slice::from_raw_parts(addresses.cast::<u64>(), count) };
        *out = waiting(timeout_ms, |wait| endpoint.constant(words, wait))?.into();
    }

    fn free(owner: Box<Buffer>) {
        drop(owner);
    }

    fn join(
        endpoint: EndpointRef,
        store: &mut TorchStore,
        rank: usize,
        size: usize,
        timeout_ms: u64,
        out: &mut Option<Box<Team>>,
    ) {
        let assemble = |wait: &mut Wait| RankTable::assemble(endpoint, store, rank, size, wait);
        *out = Some(Box::new(waiting(timeout_ms, assemble)?.1));
    }

    fn leave(team: Box<Team>) {
        drop(team);
    }

    fn rendezvous(team: &Team, address: Address, pad: usize, timeout_ms: u64, handle: &mut u64) {
        let pair = |wait: &mut Wait| pinhold_symm::rendezvous(team, address, pad, wait);
        *handle = waiting(timeout_ms, pair)?.handle.to_bits();
    }

    fn rendezvous_part(team: &Team, part: &mut Part, pad: usize, timeout_ms: u64) {
        let place = Place { address: part.address, size: part.size };
        let previous = (part.handle != 0).then(|| Handle::from_bits(part.handle));
        let paired = waiting(timeout_ms, |wait| {
            pinhold_symm::rendezvous_part(team, place, previous, pad, wait)
        })?;
        (part.size, part.handle) = (paired.place.size, paired.handle.to_bits());
    }

    fn unpair(team: &Team, handle: u64) {
        team.unpair(Handle::from_bits(handle));
    }

    /// Each array has room for every member.
    fn addresses(team: &Team, handle: u64, buffers: *mut Address, signal_pads: *mut Address) {
        let members = team.addresses(Handle::from_bits(handle))?;
        for (rank, [buffer, signal_pad]) in members.into_iter().enumerate() {
            // SAFETY: by this function's contract.
            unsafe { (*buffers.add(rank), *signal_pads.add(rank)) = (buffer, signal_pad) };
        }
    }

    fn enqueue(team: &Team, signal: &Signal, timeout_ms: u64) {
        let operation = match signal.kind {
            SignalKind::Barrier => Operation::Barrier,
            SignalKind::Put => Operation::Put(signal.rank),
            SignalKind::Wait => Operation::Take(signal.rank),
        };
        let channel = Channel::Of(Handle::from_bits(signal.handle), signal.channel);
        let stream = (&signal.stream).into();
        waiting(timeout_ms, |wait| operation.enqueue(team, channel, stream, wait))?;
    }
}

/// The address of a table that lives for ever.
#[pyfunction]
pub(crate) fn symmetric_table(timeout: f64) -> usize {
    SymmetricTable::leak(BASE, (timeout * 1e3).ceil() as u64)
}
