//! The driver calls for device memory.

use cudarc::driver::sys::{
    CUcontext, CUdevice_attribute, CUevent, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationGranularity_flags, CUmemAllocationProp, CUmemAllocationType, CUmemLocation,
    CUmemLocationType, CUresult,
};
use pinhold_core::device::{CurrentContext, DeviceDriver, GRANULE, Memory, PageHandle};
use pinhold_core::driver::{DriverError, DriverResult, Event, Stream};

use crate::CudaDriver;
use crate::context::{Gpu, inside};
use crate::driver::with_stream;
use crate::library::{attribute, call, check};
use crate::symbols::raw_call;

const FILE_DESCRIPTOR: u32 = 1;
const FABRIC: u32 = 8;

/// `CUmemAllocationProp`, with handle types that can be combined.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PageKind {
    kind: CUmemAllocationType,
    handle_types: u32,
    location: Location,
    windows_metadata: usize,
    compression: u8,
    rdma: u8,
    rest: [u8; 6],
}

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Location(CUmemLocationType, i32);

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access(Location, CUmemAccess_flags);

const _: () = assert!(
    size_of::<PageKind>() == size_of::<CUmemAllocationProp>()
        && size_of::<Location>() == size_of::<CUmemLocation>()
        && size_of::<Access>() == size_of::<CUmemAccessDesc>()
);

impl Gpu {
    fn location(&self) -> Location {
        Location(CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, self.handle)
    }

    /// What NCCL's own allocator asks for, as far as the device has it.
    fn best_page_kind(&self, driver: &CudaDriver) -> DriverResult<PageKind> {
        use CUdevice_attribute::*;
        let has = |name| attribute(self.handle, name) == Some(1);
        let mut kind = PageKind {
            kind: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: FILE_DESCRIPTOR
                * u32::from(has(
                    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                )),
            location: self.location(),
            windows_metadata: 0,
            compression: 0,
            rdma: has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED).into(),
            rest: [0; 6],
        };
        let mut unit = 0;
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the pointers are to live locals with the driver's layout.
        let asked = unsafe {
            call!(cuMemGetAllocationGranularity(
                &mut unit,
                (&raw const kind).cast(),
                least
            ))
        };
        if asked.is_err() || !GRANULE.is_multiple_of(unit) {
            return Err(DriverError::new(format!(
                "{} has no virtual memory with pages of 2 MiB, which pinhold needs for device \
                 memory: use pinhold for host memory only",
                self.device.name
            )));
        }
        // WSL offers RDMA pages that it cannot map.
        if kind.rdma != 0 && !self.can_use(&kind, driver)? {
            kind.rdma = 0;
        }
        // A device says that it has fabric handles even where the process may not make one.
        let handle_types = kind.handle_types | FABRIC;
        let with_fabric = PageKind {
            handle_types,
            ..kind
        };
        if has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)
            && self.can_use(&with_fabric, driver)?
        {
            kind = with_fabric;
        }
        Ok(kind)
    }

    /// Creates, maps and grants one page. Only a lack of memory is an error.
    fn can_use(&self, kind: &PageKind, driver: &CudaDriver) -> DriverResult<bool> {
        let address = driver.reserve_addresses(GRANULE)?;
        let trial = create(kind, GRANULE).and_then(|page| {
            let granted = driver.map(&page, address, GRANULE).and_then(|()| {
                let granted = driver.grant(self.handle as u32, address, GRANULE);
                granted.and(driver.unmap(address, GRANULE))
            });
            granted.and(release(page))
        });
        let _ = driver.free_addresses(address, GRANULE);
        match trial {
            Err(error) if error.out_of_memory => Err(error),
            other => Ok(other.is_ok()),
        }
    }

    pub(crate) fn create_page(&self, driver: &CudaDriver, len: usize) -> DriverResult<PageHandle> {
        inside(self.primary()?, || create(self.page_kind(driver)?, len))
    }

    fn page_kind(&self, driver: &CudaDriver) -> DriverResult<&PageKind> {
        if let Some(kind) = self.page_kind.get() {
            return Ok(kind);
        }
        let kind = self.best_page_kind(driver)?;
        Ok(self.page_kind.get_or_init(|| kind))
    }
}

fn create(kind: &PageKind, len: usize) -> DriverResult<PageHandle> {
    let mut handle = 0;
    // SAFETY: the pointers are to live values with the driver's layout.
    unsafe { call!(cuMemCreate(&mut handle, len, (&raw const *kind).cast(), 0)) }?;
    Ok(PageHandle(handle))
}

fn release(page: PageHandle) -> DriverResult<()> {
    // SAFETY: the handle is this driver's, and is given up.
    unsafe { call!(cuMemRelease(page.0)) }
}

impl DeviceDriver for CudaDriver {
    fn device_count(&self) -> u32 {
        self.gpus.count()
    }

    fn memory(&self, device: u32) -> DriverResult<Memory> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live locals.
        inside(self.gpus.get(device)?.primary()?, || unsafe {
            call!(cuMemGetInfo_v2(&mut free, &mut total))
        })?;
        Ok(Memory { free, total })
    }

    fn total_memory(&self, device: u32) -> DriverResult<usize> {
        let mut total = 0;
        // SAFETY: the pointer is to a live local.
        unsafe {
            call!(cuDeviceTotalMem_v2(
                &mut total,
                self.gpus.get(device)?.handle
            ))
        }?;
        Ok(total)
    }

    fn knows_free_memory(&self, device: u32) -> bool {
        !(self.gpus.get(device)).is_ok_and(|gpu| gpu.device.is_integrated)
    }

    fn current_context(&self, device: u32) -> CurrentContext {
        let gpu = self.gpus.get(device);
        gpu.map_or(CurrentContext::None, |gpu| gpu.current_context().1)
    }

    fn peers(&self, device: u32) -> Vec<u32> {
        let can_access = |&peer: &u32| {
            let (Ok(peer), Ok(owner), mut can) = (self.gpus.get(peer), self.gpus.get(device), 0)
            else {
                return false;
            };
            // SAFETY: the pointer is to a live local.
            unsafe { call!(cuDeviceCanAccessPeer(&mut can, peer.handle, owner.handle)) }.is_ok()
                && can != 0
        };
        (0..self.gpus.count()).filter(can_access).collect()
    }

    fn reserve_addresses(&self, len: usize) -> DriverResult<usize> {
        let mut address = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuMemAddressReserve(&mut address, len, GRANULE, 0, 0)) }?;
        Ok(address as usize)
    }

    fn free_addresses(&self, address: usize, len: usize) -> DriverResult<()> {
        // SAFETY: the driver checks that this is a reservation.
        unsafe { call!(cuMemAddressFree(address as u64, len)) }
    }

    fn create_page(&self, device: u32, len: usize) -> DriverResult<PageHandle> {
        let gpu = self.gpus.get(device)?;
        gpu.keep_a_byte();
        gpu.create_page(self, len)
    }

    fn release_page(&self, page: PageHandle) -> DriverResult<()> {
        release(page)
    }

    fn map(&self, page: &PageHandle, address: usize, len: usize) -> DriverResult<()> {
        // SAFETY: the driver checks that the addresses are reserved and vacant.
        unsafe { call!(cuMemMap(address as u64, len, 0, page.0, 0)) }
    }

    fn grant(&self, device: u32, address: usize, len: usize) -> DriverResult<()> {
        let location = self.gpus.get(device)?.location();
        let access = Access(
            location,
            CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        );
        // SAFETY: the pointer is to a live local with the driver's layout.
        unsafe {
            call!(cuMemSetAccess(
                address as u64,
                len,
                (&raw const access).cast(),
                1
            ))
        }
    }

    fn unmap(&self, address: usize, len: usize) -> DriverResult<()> {
        // SAFETY: the driver checks that this is a mapping, and the host has no reference into it.
        unsafe { call!(cuMemUnmap(address as u64, len)) }
    }

    fn is_idle(&self, stream: Stream) -> DriverResult<bool> {
        with_stream(stream, |handle| {
            // SAFETY: the stream is live by `StreamRef`'s contract.
            match unsafe { raw_call!(cuStreamQuery(handle)) } {
                CUresult::CUDA_ERROR_NOT_READY => Ok(false),
                result => check("cuStreamQuery", result).map(|()| true),
            }
        })
    }

    fn record_context_event(&self, device: u32, event: &Event) -> DriverResult<()> {
        let gpu = self.gpus.get(device)?;
        if gpu.secondary().is_some() && !is_current_context_green() {
            return Err(DriverError::new("one event cannot cover two contexts"));
        }
        let (primary, event) = (gpu.primary()?.0 as CUcontext, event.0 as CUevent);
        // SAFETY: the context is retained, and the event is this driver's.
        unsafe { call!(cuCtxRecordEvent(primary, event)) }
    }

    fn device_sync(&self, device: u32) -> DriverResult<()> {
        self.wait_as_a_free_does(device)
    }
}

fn is_current_context_green() -> bool {
    let mut green = std::ptr::null_mut();
    // SAFETY: the stream is a default one, and the pointer is to a live local.
    unsafe { call!(cuStreamGetGreenCtx(std::ptr::null_mut(), &mut green)) }.is_ok()
        && !green.is_null()
}
