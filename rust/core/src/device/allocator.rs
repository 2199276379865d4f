//! The allocator of all devices, which starts each one's heap on first use.

use std::sync::{Arc, OnceLock};

use pinhold_os::{PerProcess, Process};

use super::client::Client;
use super::heap::Heap;
use crate::driver::{DeviceDriver, DriverError, DriverResult};
use crate::vmm::Gpu;
use crate::{PoolId, Result};

type Connect = dyn Fn() -> DriverResult<Arc<dyn DeviceDriver>> + Send + Sync;

struct Devices {
    driver: Arc<dyn DeviceDriver>,
    heaps: Box<[OnceLock<Arc<Heap>>]>,
}

/// A caching allocator of the memory of every device, safe to share between threads.
///
/// Blocks are named by address, as torch names them. Those that outlive it stay valid for ever.
pub struct DeviceAllocator {
    devices: PerProcess<Devices>,
    connect: Box<Connect>,
    client: Option<Arc<dyn Client>>,
    born_in: Process,
}

impl DeviceAllocator {
    /// An allocator on `driver`.
    pub fn new(driver: Arc<dyn DeviceDriver>) -> Self {
        Self::lazy(move || Ok(driver.clone()))
    }

    /// An allocator that calls `connect` for its driver when a process first needs one.
    pub fn lazy(
        connect: impl Fn() -> DriverResult<Arc<dyn DeviceDriver>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            devices: PerProcess::new(),
            connect: Box::new(connect),
            client: None,
            born_in: Process::current(),
        }
    }

    /// Gives it a client. With none, it knows only the streams that its callers name.
    pub fn serving(mut self, client: Arc<dyn Client>) -> Self {
        self.client = Some(client);
        self
    }

    /// The device's heap. It makes no context until it is asked for memory.
    #[inline]
    pub fn device(&self, ordinal: i64) -> Result<&Heap> {
        let devices = self.devices.get();
        let heap = devices.and_then(|devices| devices.heaps.get(ordinal as usize)?.get());
        heap.map_or_else(|| self.start(ordinal), |heap| Ok(&**heap))
    }

    /// The heaps that this process has asked for.
    #[inline]
    pub fn heaps(&self) -> impl Iterator<Item = &Heap> {
        let heaps = self.devices.get().map_or(&[][..], |d| &d.heaps);
        heaps.iter().filter_map(|heap| Some(&**heap.get()?))
    }

    /// Ends the owner's hold on a block of any device, and returns its heap. `None` if no live
    /// block starts at `address`.
    #[inline]
    pub fn free(&self, address: usize) -> Option<&Heap> {
        self.heaps().find(|heap| heap.free(address))
    }

    /// [`free`](Self::free) for a caller that caches a named pool's blocks itself. It frees one only
    /// when it wants the memory for something else, so that goes back to the driver.
    pub fn free_uncached(&self, address: usize) -> Option<&Heap> {
        let (heap, pool) =
            (self.heaps()).find_map(|heap| Some((heap, heap.origin(address)?.pool)))?;
        let was_live = heap.free(address);
        if was_live && pool != PoolId::DEFAULT {
            // It fails only once the context is lost, or the process is ending.
            let _ = heap.trim_where(|pool| pool != PoolId::DEFAULT);
        }
        was_live.then_some(heap)
    }

    /// Whether an unknown address may be a block from before a fork, and so no fault to free.
    pub fn may_have_inherited(&self) -> bool {
        !self.born_in.is_current()
    }

    #[cold]
    fn start(&self, ordinal: i64) -> Result<&Heap> {
        let Devices { driver, heaps } = self.devices.get_or_try_init(|| {
            let driver = (self.connect)()?;
            let heaps = (0..driver.device_count()).map(|_| OnceLock::new());
            let heaps = heaps.collect();
            DriverResult::Ok(Devices { driver, heaps })
        })?;
        let heap = heaps.get(ordinal as usize).ok_or_else(|| {
            let count = heaps.len();
            DriverError::new(format!("there is no GPU {ordinal}: {count} are visible"))
        })?;
        let (driver, device) = (driver.clone(), ordinal as u32);
        Ok(heap.get_or_init(|| Heap::new(Gpu { driver, device }, self.client.clone())))
    }
}

impl Drop for DeviceAllocator {
    fn drop(&mut self) {
        for heap in self.heaps() {
            let _ = heap.trim();
        }
    }
}
