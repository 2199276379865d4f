//! The driver calls for device memory.

use cudarc::driver::sys::{CUcontext, CUresult};
use pinhold_core::driver::{
    CurrentContext, DeviceDriver, DriverError, DriverResult, Event, GRANULE, Memory, PageHandle,
    SeenNodes, Stream,
};

use crate::capture::{captured_graph, dependencies};
use crate::context::{Gpu, inside};
use crate::device_sync::{free_kept_byte, keep_a_byte, wait_as_a_free_does};
use crate::driver::CudaDriver;
use crate::handles::PAGES;
use crate::library::{call, check};
use crate::pages::{self, PageKind};
use crate::stream::with_stream;
use crate::symbols::raw_call;
use crate::{node_addresses, nodes};

pub(crate) fn create_page(driver: &CudaDriver, gpu: &Gpu, len: usize) -> DriverResult<PageHandle> {
    inside(gpu.primary()?, || {
        let best = || PageKind::best_for(driver, gpu.handle, &gpu.device.name);
        let kind = gpu.page_kind.get().copied().map_or_else(best, Ok)?;
        gpu.page_kind.get_or_init(|| kind).create(len)
    })
}

impl DeviceDriver for CudaDriver {
    /// A process has one CUDA.
    fn id(&self) -> usize {
        0
    }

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
        let (mut total, gpu) = (0, self.gpus.get(device)?);
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuDeviceTotalMem_v2(&mut total, gpu.handle)) }?;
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
        keep_a_byte(gpu);
        create_page(self, gpu, len)
    }

    fn create_host_page(&self, device: u32, len: usize) -> DriverResult<PageHandle> {
        let gpu = self.gpus.get(device)?;
        inside(gpu.primary()?, || {
            pages::create_on_host(gpu.handle, &gpu.device, len)
        })
    }

    fn release_page(&self, page: PageHandle) -> DriverResult<()> {
        PAGES.remove(page.0 as usize)
    }

    fn release_own_memory(&self, device: u32) {
        let _ = self.gpus.get(device).map(free_kept_byte);
    }

    fn map(&self, page: &PageHandle, address: usize, len: usize) -> DriverResult<()> {
        let page = PAGES.get(page.0 as usize)?;
        // SAFETY: the page is live, and the driver checks that the addresses are reserved and vacant.
        unsafe { call!(cuMemMap(address as u64, len, 0, page.0 as u64, 0)) }
    }

    fn grant(&self, device: u32, address: usize, len: usize) -> DriverResult<()> {
        pages::grant(self.gpus.get(device)?.handle, address, len)
    }

    fn unmap(&self, address: usize, len: usize) -> DriverResult<()> {
        // SAFETY: the driver checks that this is a mapping, and the host has no reference into it.
        unsafe { call!(cuMemUnmap(address as u64, len)) }
    }

    fn captured_addresses(&self, stream: Stream) -> DriverResult<Vec<usize>> {
        let (graph, _) = captured_graph(stream)?;
        // SAFETY: the graph lives until its capture ends, which the caller rules out.
        inside(stream.context(), || unsafe { node_addresses::all(graph) })
    }

    fn last_captured_nodes(&self, stream: Stream) -> DriverResult<Vec<usize>> {
        // SAFETY: the caller is in the stream's capture.
        let nodes = unsafe { dependencies(stream) }?;
        Ok(nodes.into_iter().map(|node| node as usize).collect())
    }

    fn add_captured_ancestors(&self, stream: Stream, seen: &mut SeenNodes) -> DriverResult<()> {
        // SAFETY: as above, so the nodes are live too.
        with_stream(stream, |_| unsafe {
            nodes::add_ancestors(dependencies(stream)?, seen)
        })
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
        let (primary, (event, _live)) = (gpu.primary()?.0 as CUcontext, self.events.get(event)?);
        // SAFETY: the context is retained, and the event is live.
        unsafe { call!(cuCtxRecordEvent(primary, event)) }
    }

    fn device_sync(&self, device: u32) -> DriverResult<()> {
        let peers = || Vec::from_iter(self.peers(device).iter().flat_map(|&p| self.gpus.get(p)));
        wait_as_a_free_does(self.gpus.get(device)?, peers)
    }
}

fn is_current_context_green() -> bool {
    let mut green = std::ptr::null_mut();
    // SAFETY: the stream is a default one, and the pointer is to a live local.
    unsafe { call!(cuStreamGetGreenCtx(std::ptr::null_mut(), &mut green)) }.is_ok()
        && !green.is_null()
}
