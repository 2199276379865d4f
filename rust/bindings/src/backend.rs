//! Choosing a driver, and finding which allocator owns an address.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

use pinhold_core::driver::{DriverError, DriverResult, StreamRef};
use pinhold_core::{Covers, Driver, HostAllocator};
use pinhold_cpu::CpuDriver;
use pinhold_cuda::CudaDriver;
use pinhold_os::PerProcess;

/// The simulated GPU of every allocator on the plain `cpu` backend.
pub(crate) static DEFAULT_GPU: LazyLock<CpuDriver> = LazyLock::new(CpuDriver::default);

pub(crate) enum Backend {
    Auto,
    Cuda,
    Cpu(CpuDriver),
}

impl Backend {
    fn connect(&self, huge_pages: bool) -> DriverResult<Arc<dyn Driver>> {
        if let Self::Cpu(gpu) = self {
            return Ok(Arc::new(gpu.clone()));
        }
        match (CudaDriver::open(huge_pages)?, self) {
            (Some(cuda), _) => Ok(Arc::new(cuda)),
            (None, Self::Auto) => Ok(Arc::new(DEFAULT_GPU.clone())),
            (None, _) => Err(DriverError::new(
                "the cuda backend found no NVIDIA driver or no visible GPU. Check nvidia-smi and \
                 CUDA_VISIBLE_DEVICES, or use the auto or cpu backend",
            )),
        }
    }

    /// An allocator that connects on first use, and that [`record_anywhere`] then knows of.
    pub fn allocator(self, huge_pages: bool) -> Arc<HostAllocator> {
        Arc::new_cyclic(|this: &Weak<HostAllocator>| {
            let this = this.clone();
            HostAllocator::lazy(move || {
                let mut all = connected();
                all.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&this));
                all.push(this.clone());
                drop(all);
                self.connect(huge_pages)
            })
        })
    }
}

fn connected() -> MutexGuard<'static, Vec<Weak<HostAllocator>>> {
    static ALL: PerProcess<Mutex<Vec<Weak<HostAllocator>>>> = PerProcess::new();
    ALL.get_or_init(Mutex::default)
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
}

/// Records `stream` in whichever allocator of this process owns `address`. False if none does.
pub(crate) fn record_anywhere(
    address: usize,
    stream: StreamRef,
    covers: Covers,
) -> pinhold_core::Result<bool> {
    let all: Vec<_> = connected().iter().filter_map(Weak::upgrade).collect();
    for allocator in all {
        if allocator.record_stream(address, stream, covers)? {
            return Ok(true);
        }
    }
    Ok(false)
}
