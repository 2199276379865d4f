//! The driver calls for memory that other processes use, and for work on pinhold's own streams.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys::{
    self, CUmemAllocationHandleType, CUstreamBatchMemOpParams, CUstreamBatchMemOpType,
    CUstreamWaitValue_flags,
};
use pinhold_core::driver::{Content, PageHandle, SharingDriver, Step};
use pinhold_core::driver::{DriverError, DriverResult, Stream, StreamRef};
use pinhold_os::Mapping;

use crate::context::{Gpu, inside};
use crate::device_sync::synchronize_contexts;
use crate::driver::CudaDriver;
use crate::handles::PAGES;
use crate::library::call;
use crate::memory::create_page;
use crate::stream::with_stream;

const AS_FILE: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// The most operations that the driver takes in a call.
const BATCH: usize = 255;

/// The waits and writes of `CUstreamBatchMemOpParams`, which share a layout.
#[repr(C)]
struct Operation {
    kind: CUstreamBatchMemOpType,
    address: usize,
    value: u64,
    flags: u32,
    rest: [u64; 2],
}

const _: () = assert!(
    size_of::<Operation>() == size_of::<CUstreamBatchMemOpParams>()
        && cfg!(target_endian = "little")
);

impl Operation {
    fn new(kind: CUstreamBatchMemOpType, address: usize, value: u64, flags: u32) -> Self {
        Self {
            kind,
            address,
            value,
            flags,
            rest: [0; 2],
        }
    }
}

fn submit(stream: Stream, operations: impl Iterator<Item = Operation>) -> DriverResult<()> {
    let mut operations: Vec<_> = operations.collect();
    with_stream(stream, |handle| {
        operations.chunks_mut(BATCH).try_for_each(|batch| {
            let (count, first) = (batch.len() as u32, batch.as_mut_ptr().cast());
            // SAFETY: the stream is live by `StreamRef`'s contract, the operations have the
            // driver's layout, and the driver checks their addresses.
            unsafe { call!(cuStreamBatchMemOp_v2(handle, count, first, 0)) }
        })
    })
}

fn own_stream(gpu: &Gpu) -> DriverResult<Stream> {
    let context = gpu.primary()?;
    let handle = match gpu.own_stream.get() {
        Some(&handle) => handle,
        None => {
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            let mut made = ptr::null_mut();
            // SAFETY: the pointer is to a live local.
            inside(context, || unsafe {
                call!(cuStreamCreate(&mut made, flags))
            })?;
            *gpu.own_stream.get_or_init(|| made as usize)
        }
    };
    // SAFETY: the stream is never destroyed.
    Ok(unsafe { StreamRef::new(handle, None) }.in_context(context))
}

impl SharingDriver for CudaDriver {
    fn current_device(&self) -> DriverResult<u32> {
        // The driver's handle of a device is its ordinal.
        Ok(self.gpus.current()?.handle as u32)
    }

    fn uuid(&self, device: u32) -> DriverResult<u128> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, self.gpus.get(device)?.handle)) }?;
        Ok(u128::from_be_bytes(uuid.bytes.map(|b| b.to_ne_bytes()[0])))
    }

    fn default_stream(&self, device: u32) -> DriverResult<Option<Stream>> {
        let stream = StreamRef::default_of(device);
        Ok(Some(stream.in_context(self.gpus.get(device)?.primary()?)))
    }

    fn create_shared_page(&self, device: u32, len: usize) -> DriverResult<PageHandle> {
        create_page(self, self.gpus.get(device)?, len)
    }

    fn export_page(&self, device: u32, page: &PageHandle) -> DriverResult<OwnedFd> {
        let (mut file, page): (c_int, _) = (-1, PAGES.get(page.0 as usize)?);
        // SAFETY: for this type of handle the driver writes a descriptor, which is the caller's.
        let file = inside(self.gpus.get(device)?.primary()?, || unsafe {
            let out = (&raw mut file).cast();
            call!(cuMemExportToShareableHandle(out, page.0 as u64, AS_FILE, 0))?;
            Ok(OwnedFd::from_raw_fd(file))
        })?;
        // The copy is closed on exec, so that no child program keeps the memory.
        (file.try_clone()).map_err(|error| DriverError::os("exporting a page", &error))
    }

    fn import_page(&self, device: u32, file: OwnedFd, _: usize) -> DriverResult<PageHandle> {
        let (mut page, file) = (0, &file);
        // SAFETY: the pointer is to a live local, and the driver checks the descriptor. It checks
        // the length when the page is mapped.
        inside(self.gpus.get(device)?.primary()?, || unsafe {
            let file = file.as_raw_fd() as usize as *mut c_void;
            call!(cuMemImportFromShareableHandle(&mut page, file, AS_FILE))
        })?;
        Ok(PageHandle(PAGES.add(page as usize) as u64))
    }

    fn synchronize(&self, device: u32) -> DriverResult<()> {
        synchronize_contexts(self.gpus.get(device)?)
    }

    fn register_flags(&self, device: u32, flags: &Mapping) -> DriverResult<()> {
        let gpu = self.gpus.get(device)?;
        self.register_near(gpu, gpu.primary()?, flags)
    }

    fn enqueue(&self, stream: Stream, steps: &[Step]) -> DriverResult<()> {
        use CUstreamBatchMemOpType::*;
        let any_bit = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_AND as u32;
        let operation = |step: &Step| match *step {
            Step::Write { address, value } => {
                Operation::new(CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value.into(), 0)
            }
            Step::Await { address, any_of } => {
                Operation::new(CU_STREAM_MEM_OP_WAIT_VALUE_64, address, any_of, any_bit)
            }
        };
        submit(stream, steps.iter().map(operation))
    }

    fn store(&self, device: u32, address: usize, content: Content) -> DriverResult<Stream> {
        let stream = own_stream(self.gpus.get(device)?)?;
        let write = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_64;
        let word = |(i, &word): (usize, &u64)| Operation::new(write, address + 8 * i, word, 0);
        inside(stream.context(), || match content {
            // A copy from pageable memory could wait behind other streams' copies.
            Content::Words(words) => submit(stream, words.iter().enumerate().map(word)),
            // SAFETY: the stream is never destroyed, and the driver checks the addresses.
            Content::Zeros(len) => with_stream(stream, |handle| unsafe {
                call!(cuMemsetD8Async(address as u64, 0, len, handle))
            }),
        })?;
        Ok(stream)
    }

    unsafe fn copy(&self, device: u32, to: usize, from: usize, len: usize) -> DriverResult<Stream> {
        let stream = own_stream(self.gpus.get(device)?)?;
        // SAFETY: the stream is never destroyed, the caller keeps the pinned bytes, and the driver checks
        // the others.
        let copy = |handle| unsafe { call!(cuMemcpyAsync(to as u64, from as u64, len, handle)) };
        inside(stream.context(), || with_stream(stream, copy))?;
        Ok(stream)
    }

    fn finish(&self, stream: Stream) -> DriverResult<()> {
        // SAFETY: the stream is live by `StreamRef`'s contract.
        let wait = |handle| unsafe { call!(cuStreamSynchronize(handle)) };
        inside(stream.context(), || with_stream(stream, wait))
    }
}
