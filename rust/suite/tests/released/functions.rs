//! Each released function and constant, with its type.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::sync::{Arc, MutexGuard};

use pinhold_core::driver::*;
use pinhold_core::*;
use pinhold_cpu::*;
use pinhold_cuda::CudaDriver;
use pinhold_os::Mapping;

type Connect = fn() -> DriverResult<Arc<dyn Driver>>;
type Simulated<T> = std::result::Result<T, SimulationError>;

macro_rules! have_types {
    ($($($name:ident)::+: $type:ty;)*) => {
        $(const _: $type = $($name)::+;)*
    };
}

have_types! {
    Stream::PER_THREAD: usize;
    CaptureMode::RELAXED: CaptureMode;
    PoolId::DEFAULT: PoolId;

    DriverError::new: fn(String) -> DriverError;
    DriverError::os: fn(&str, &io::Error) -> DriverError;

    StreamRef::new: unsafe fn(usize, Option<u32>) -> StreamRef;
    StreamRef::handle: fn(StreamRef) -> usize;
    StreamRef::device: fn(StreamRef) -> Option<u32>;
    StreamRef::in_context: fn(StreamRef, Context) -> Stream;

    Stream::handle: fn(Stream) -> usize;
    Stream::context: fn(Stream) -> Context;

    Capture::id: fn(Capture) -> Option<u64>;

    Relaxed::enter: fn(&'static dyn Driver) -> Relaxed<'static>;

    Collective::hold: fn(&mut Collective, usize) -> Result<bool>;
    Collective::run_on: fn(&mut Collective, Arc<dyn Driver>, StreamRef) -> Result<()>;
    Collective::wait_on: fn(&mut Collective, StreamRef) -> Result<()>;
    Collective::wait: fn(&mut Collective, Interrupt) -> Result<()>;

    Hold::name: fn(Hold) -> &'static str;

    Allocation::as_ptr: fn(&Allocation) -> *mut u8;
    Allocation::size: fn(&Allocation) -> usize;
    Allocation::is_read_only: fn(&Allocation) -> bool;
    Allocation::ticket: fn(&Allocation, Interrupt) -> Result<Option<Ticket>>;
    Allocation::record_stream: fn(&Allocation, StreamRef) -> Result<()>;
    Allocation::is_idle: fn(&Allocation) -> Result<bool>;
    Allocation::wait: fn(&Allocation, Interrupt) -> Result<()>;
    Allocation::into_raw: fn(Allocation) -> *mut c_void;
    Allocation::from_raw: unsafe fn(*mut c_void) -> Allocation;

    HostAllocator::new: fn(Arc<dyn Driver>) -> HostAllocator;
    HostAllocator::lazy: fn(Connect) -> HostAllocator;
    HostAllocator::backend: fn(&HostAllocator) -> Result<&'static str>;
    HostAllocator::connected_backend: fn(&HostAllocator) -> Option<&'static str>;
    HostAllocator::allocate: fn(&HostAllocator, usize) -> Result<Allocation>;
    HostAllocator::allocate_or_interrupt:
        fn(&HostAllocator, usize, Interrupt) -> Result<Allocation>;
    HostAllocator::allocate_shared: fn(&HostAllocator, usize, Interrupt) -> Result<Allocation>;
    HostAllocator::register:
        unsafe fn(&HostAllocator, usize, usize, Vec<u8>, Interrupt) -> Result<Allocation>;
    HostAllocator::record_stream: fn(&HostAllocator, usize, StreamRef, Covers) -> Result<bool>;
    HostAllocator::find: fn(&HostAllocator, usize) -> Option<Range<usize>>;
    HostAllocator::limit: fn(&HostAllocator) -> Option<usize>;
    HostAllocator::set_limit: fn(&HostAllocator, Option<usize>) -> Result<()>;
    HostAllocator::max_idle: fn(&HostAllocator) -> Option<usize>;
    HostAllocator::set_max_idle: fn(&HostAllocator, Option<usize>);
    HostAllocator::floor: fn(&HostAllocator) -> usize;
    HostAllocator::set_floor: fn(&HostAllocator, usize) -> Result<()>;
    HostAllocator::reserve: fn(&HostAllocator, usize) -> Result<()>;
    HostAllocator::trim: fn(&HostAllocator) -> Result<usize>;
    HostAllocator::create_pool: fn(&HostAllocator, &str, Option<usize>) -> Result<Pool>;
    HostAllocator::begin_pool: fn(&HostAllocator, PoolId, Box<dyn Filter>) -> Result<()>;
    HostAllocator::end_pool: fn(&HostAllocator, PoolId) -> bool;
    HostAllocator::release_pool: fn(&HostAllocator, PoolId) -> bool;
    HostAllocator::pools: fn(&HostAllocator, Detail) -> Vec<PoolReport>;
    HostAllocator::is_capturing: fn(&HostAllocator, StreamRef) -> Result<bool>;
    HostAllocator::check_hazards: fn(&HostAllocator, fn() -> Option<String>);
    HostAllocator::stats: fn(&HostAllocator) -> Stats;
    HostAllocator::reset_peaks: fn(&HostAllocator);
    HostAllocator::reset_totals: fn(&HostAllocator);

    after_capture_fails: fn();
    before_capture_ends: fn(StreamRef) -> Vec<Hazard>;
    pools: fn(Detail) -> Vec<PoolReport>;
    record_anywhere: fn(usize, StreamRef, Covers) -> Result<bool>;

    Pool::id: fn(&Pool) -> PoolId;
    Pool::name: fn(&Pool) -> &str;
    Pool::enter: fn(&Pool) -> Result<Scope>;
    Pool::limit: fn(&Pool) -> Option<usize>;
    Pool::set_limit: fn(&Pool, Option<usize>) -> Result<()>;
    Pool::stats: fn(&Pool) -> Stats;
    Pool::trim: fn(&Pool) -> Result<usize>;
    Pool::close: fn(&Pool) -> Result<()>;
    Pool::is_closed: fn(&Pool) -> bool;

    Role::name: fn(Role) -> &'static str;

    Stats::held_bytes: fn(&Stats) -> usize;

    Ticket::to_numbers: fn(&Ticket) -> Vec<u64>;
    Ticket::from_numbers: fn(&[u64]) -> Option<Ticket>;

    Mapping::address: fn(&Mapping) -> usize;
    Mapping::size: fn(&Mapping) -> usize;

    Loan::open: fn(&Ticket) -> io::Result<Loan>;
    Loan::bytes: fn(&Loan) -> Range<usize>;
    Loan::send: fn(&Loan) -> Ticket;

    DeviceBuffer::new: fn(Vec<u8>) -> DeviceBuffer;
    DeviceBuffer::bytes: fn(&DeviceBuffer) -> MutexGuard<'_, Vec<u8>>;
    DeviceBuffer::size: fn(&DeviceBuffer) -> usize;

    SimulatedStream::as_ref: fn(&SimulatedStream) -> StreamRef;
    SimulatedStream::make_per_thread: fn(&SimulatedStream) -> StreamRef;
    SimulatedStream::copy: fn(&SimulatedStream, Place, Place, usize) -> Simulated<()>;
    SimulatedStream::synchronize: fn(&SimulatedStream) -> Simulated<()>;
    SimulatedStream::begin_capture: fn(&SimulatedStream) -> Simulated<Graph>;
    SimulatedStream::fork: fn(&SimulatedStream, &SimulatedStream) -> Simulated<()>;
    SimulatedStream::join: fn(&SimulatedStream, &SimulatedStream);
    SimulatedStream::launch: fn(&SimulatedStream, &Graph) -> Simulated<()>;

    CpuDriver::stream: fn(&CpuDriver) -> SimulatedStream;
    CpuDriver::calls: fn(&CpuDriver, Call) -> usize;
    CpuDriver::fail: fn(&CpuDriver, Call, usize, usize);
    CpuDriver::lie_about_graphs: fn(&CpuDriver);
    CpuDriver::live_objects: fn(&CpuDriver) -> (usize, usize);

    CudaDriver::open: fn(bool) -> DriverResult<Option<CudaDriver>>;

    Graph::end_capture: fn(&Graph) -> Simulated<()>;
    Graph::replay: fn(&Graph) -> Simulated<()>;
}
