//! The C entry points for torch's `CUDAPluggableAllocator`.
//!
//! They have an allocator of their own, so that torch's stats count a segment once when the bridge
//! is what asks them for it. They can only return null, so they print why.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::panic::catch_unwind;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock};

use pinhold_core::device::{ClientStream, DeviceAllocator, Heap};
use pinhold_core::driver::StreamRef;
use pinhold_core::{PoolId, Result};
use pinhold_os::{PerProcess, sync::lock_anyway, warn};

use crate::backend::{Backend, device_allocator};

pub(crate) static ALLOCATOR: LazyLock<DeviceAllocator> =
    LazyLock::new(|| device_allocator(Backend::from_variable));

type Malloc = unsafe extern "C" fn(isize, c_int, *mut c_void) -> *mut c_void;

/// torch passes no pool id, so each pool needs a function of its own.
macro_rules! mallocs {
    ($($row:literal)*) => { [$(mallocs!($row: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)),*] };
    ($row:literal: $($column:literal)*) => { [$(malloc_in::<$row, $column> as Malloc),*] };
}
static MALLOCS: [[Malloc; 16]; 16] = mallocs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
pub(crate) const SLOTS: usize = 16 * 16;

/// A request's pool, size and device, and the bytes that were reserved there.
type Failure = (PoolId, isize, c_int, i64);

struct Slots {
    /// A slot keeps its pool until it is taken again, since a graph may keep torch's going.
    pools: [PoolId; SLOTS],
    /// Longest unused first.
    vacant: VecDeque<usize>,
    last_failure: Option<Failure>,
}

fn slots() -> MutexGuard<'static, Slots> {
    static SLOTS_HERE: PerProcess<Mutex<Slots>> = PerProcess::new();
    let make = || {
        Mutex::new(Slots {
            pools: [PoolId::DEFAULT; SLOTS],
            vacant: (0..SLOTS).collect(),
            last_failure: None,
        })
    };
    lock_anyway(SLOTS_HERE.get_or_init(make))
}

/// One pool's use of a pair of entry points.
pub(crate) struct Slot(usize);

impl Slot {
    pub fn take() -> Option<Self> {
        slots().vacant.pop_front().map(Self)
    }

    /// The addresses of the two functions.
    pub fn entry_points(&self) -> (usize, usize) {
        let malloc = MALLOCS.as_flattened()[self.0];
        (malloc as usize, pinhold_free as *const () as usize)
    }

    pub fn serve(&self, pool: PoolId) {
        slots().pools[self.0] = pool;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        slots().vacant.push_back(self.0);
    }
}

pub(crate) fn heap(device: c_int) -> Result<&'static Heap> {
    ALLOCATOR.device(device.into())
}

/// The device bridge's allocator, once CUDA has started. Only it hears which peers torch enables.
pub(crate) static TORCH_ALLOCATOR: OnceLock<&DeviceAllocator> = OnceLock::new();

pub(crate) fn started_heap(device: u32) -> Option<&'static Heap> {
    ALLOCATOR.heaps().find(|heap| heap.ordinal() == device)
}

pub(crate) fn started_torch_heap(device: u32) -> Option<&'static Heap> {
    (TORCH_ALLOCATOR.get()?.heaps()).find(|heap| heap.ordinal() == device)
}

/// Follows a grant of that allocator.
pub(crate) fn grant_peer(device: u32, peer: u32) -> Result<()> {
    started_heap(device).map_or(Ok(()), |heap| heap.grant_peer(peer))
}

/// torch tries a failed request again, and once is enough to say why. The messages may differ, since
/// they give the device's free memory.
fn complain(pool: PoolId, size: isize, device: c_int, cause: impl Display) {
    let reserved = heap(device).map_or(0, |heap| heap.stats().all.reserved_bytes.current);
    let failure = (pool, size, device, reserved);
    if slots().last_failure.replace(failure) != Some(failure) {
        warn(cause);
    }
}

/// # Safety
/// `stream` is a default handle or a live stream.
unsafe fn malloc(pool: PoolId, size: isize, device: c_int, stream: *mut c_void) -> *mut c_void {
    // SAFETY: a stream that is not lasting is used only during the call.
    let stream = unsafe { StreamRef::new(stream as usize, device.try_into().ok()) };
    let lasting = false;
    let allocate = || match usize::try_from(size) {
        Ok(0) => Ok(0),
        Ok(len) => heap(device)
            .inspect(|heap| {
                // torch does not tell a pluggable allocator which peers it enables.
                heap.offer_to_peers(|| TORCH_ALLOCATOR.get()?.device(device.into()).ok())
            })
            .and_then(|heap| heap.allocate_in(pool, len, ClientStream { stream, lasting }))
            .map_err(|error| complain(pool, size, device, error)),
        Err(_) => {
            let cause = format_args!("a size cannot be negative, but is {size}");
            complain(pool, size, device, cause);
            Err(())
        }
    };
    catch_unwind(allocate).map_or(0, |address| address.unwrap_or(0)) as *mut c_void
}

/// # Safety
/// As for [`malloc`].
unsafe extern "C" fn malloc_in<const ROW: usize, const COLUMN: usize>(
    size: isize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    let pool = slots().pools[16 * ROW + COLUMN];
    // SAFETY: by this function's contract.
    unsafe { malloc(pool, size, device, stream) }
}

/// Device memory for work on `stream`. Null for size 0, and after an error.
///
/// # Safety
/// As for [`malloc`].
#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_malloc(
    size: isize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    // SAFETY: by this function's contract.
    unsafe { malloc(PoolId::DEFAULT, size, device, stream) }
}

/// Frees a block for later requests on the stream that it was allocated for. A named pool's goes
/// back to the driver.
#[unsafe(no_mangle)]
extern "C" fn pinhold_free(address: *mut c_void, _size: isize, _device: c_int, _: *mut c_void) {
    let address = address as usize;
    let _ = catch_unwind(|| {
        if address != 0
            && ALLOCATOR.free_uncached(address).is_none()
            && !ALLOCATOR.may_have_inherited()
        {
            warn(format_args!(
                "pinhold_free ignores {address:#x}: it is not a live block of pinhold_malloc"
            ));
        }
    });
}
