//! Each released type, with its fields, its variants and the traits that it has.

use std::collections::HashSet;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use pinhold_core::driver::*;
use pinhold_core::*;
use pinhold_cpu::*;
use pinhold_cuda::CudaDriver;

/// Programs can make these structs, so one more field would break them.
macro_rules! have_only_fields {
    ($($name:ident { $($field:tt: $type:ty),* })*) => {
        $(const _: fn($name) -> $name = |old| $name { $($field: { let it: $type = old.$field; it }),* };)*
    };
}

macro_rules! have_fields {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {
        $($(const _: fn(&$name) -> &$type = |it| &it.$field;)*)*
    };
}

macro_rules! have_variants {
    ($($name:ident { $($variant:ident $(($type:ty))?),* })*) => {
        $($(const _: fn($($type)?) -> $name = have_variants!(@make $name $variant $($type)?);)*)*
    };
    (@make $name:ident $variant:ident) => { || $name::$variant };
    (@make $name:ident $variant:ident $type:ty) => { $name::$variant };
}

/// Programs can match these enums with no wildcard, so one more variant would break them.
macro_rules! have_only_variants {
    ($($name:ident { $($variant:ident $(($type:ty))?),* })*) => {
        have_variants! { $($name { $($variant $(($type))?),* })* }
        $(const _: fn($name) = |it| match it { $($name::$variant { .. })|* => () };)*
    };
}

macro_rules! have_traits {
    ($([$($bounds:tt)*] $($name:ty),*;)*) => {
        $(const _: () = {
            const fn has<T: Send + Sync + $($bounds)*>() {}
            $(has::<$name>();)*
        };)*
    };
}

have_only_fields! {
    Bytes { 0: usize }
    CaptureMode { 0: u32 }
    Context { 0: usize }
    DriverError { out_of_memory: bool, message: String }
    Event { 0: usize }
    Gauge { current: i64, peak: i64, added: i64, removed: i64 }
    PoolId { 0: u64, 1: u64 }
    Timing { total: i64, max: i64, min: i64, count: i64 }
}

have_fields! {
    BlockReport { address: usize, len: usize, holds: Vec<Hold>, site: Option<Arc<str>> }
    Hazard { buffer: Range<usize>, read: Range<usize>, site: Option<Arc<str>> }
    OutOfMemory {
        requested: usize, owned: usize, held: usize, reserved: usize, limit: Option<usize>,
        cause: Shortage
    }
    PoolReport {
        allocator: u64, kind: &'static str, device: Option<u32>, id: PoolId, role: Role,
        name: String, use_count: usize, recording: bool, limit: Option<usize>, stats: Stats,
        blocks: Vec<BlockReport>
    }
    Stats {
        requested_bytes: usize, stream_held_bytes: usize, graph_held_bytes: usize,
        peer_held_bytes: usize, collective_held_bytes: usize, in_flight_bytes: usize,
        driver_allocations: u64, reserved_bytes: Gauge, reserved_extents: Gauge,
        active_bytes: Gauge, active_blocks: Gauge, pin_time: Timing, unpin_time: Timing
    }
}

have_only_variants! {
    Call {
        Register, Unregister, AllocatePinned, FreePinned, WatchGraph, CreateEvent, RecordEvent,
        QueryEvent
    }
    Capture { None, Active(u64), Broken, Blocked }
    Covers { Queued, UntilFree, UntilFreeOnLastingStream, Captured }
    Place { Host(usize), Device(DeviceBuffer) }
    Refusal { Pinned, Failed(DriverError) }
    SimulationError { Copy(&'static str), Capture(&'static str) }
}

have_variants! {
    Detail { Totals, Blocks }
    Error {
        OutOfMemory(Box<OutOfMemory>), DeviceOutOfMemory(String), StaleCheckpoint(PoolId),
        Driver(DriverError), Capturing, InFlight, Inherited, AlreadyRecording(PoolId),
        DefaultPoolCannotRecord, PoolClosed(String), PoolNameTaken(String), CannotRegister(String),
        TooManyShared(usize), Interrupted
    }
    Hold { Owner, Graph, Stream, Registration, Peer, Collective }
    Role { Default, Named, Graph }
    Shortage { Limit, PoolLimit(String), Driver(DriverError) }
}

const _: fn(usize, usize) -> Error = |reserve, limit| Error::ReserveOverLimit { reserve, limit };
const _: fn(usize) -> Shortage = |available| Shortage::Machine { available };
const _: fn(SeenNodes) -> HashSet<usize> = |seen| seen;

// Each is `Send` and `Sync` too.
have_traits! {
    [] HostAllocator, Relaxed<'static>;
    [UnwindSafe + RefUnwindSafe]
        BlockReport, Bytes, Capture, CaptureMode, Context, Covers, CpuDriver, CudaDriver, Detail,
        DeviceBuffer, DriverError, Error, Event, Gauge, Hazard, Hold, Loan, OutOfMemory, Place,
        Pool, PoolId, PoolReport, Refusal, Role, Scope, Shortage, SimulatedStream, Stats, Stream,
        StreamRef, Ticket, Timing;
    [Copy + Debug + Eq]
        Call, Capture, CaptureMode, Context, Covers, Detail, Gauge, Hold, PoolId, Role, Stats,
        Stream, StreamRef, Timing;
    [Clone + Debug + Eq] BlockReport, Hazard, SimulationError;
    [Clone + Debug] DriverError, OutOfMemory, PoolReport, Refusal, Shortage, Ticket;
    [Copy + Debug] Bytes;
    [Clone] CpuDriver, DeviceBuffer, Place;
    [Debug] Allocation;
    [Debug + Eq] Event;
    [Default] Collective, CpuDriver, Gauge, PoolId, Stats, Timing;
    [Display] Bytes, Hazard, PoolId;
    [Hash] Context, PoolId, Stream;
    [std::error::Error] DriverError, Error, OutOfMemory, Refusal, SimulationError;
    [From<DriverError>] Error, Refusal;
    [From<Box<OutOfMemory>>] Error;
    [Driver] CpuDriver, CudaDriver;
}
