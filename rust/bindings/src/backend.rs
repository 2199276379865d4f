//! Choosing a driver.

use std::sync::{Arc, LazyLock};

use pinhold_core::driver::{DriverError, DriverResult};
use pinhold_core::{Driver, HostAllocator};
use pinhold_cpu::CpuDriver;
use pinhold_cuda::CudaDriver;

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

    /// An allocator that connects on first use.
    pub fn allocator(self, huge_pages: bool) -> HostAllocator {
        HostAllocator::lazy(move || self.connect(huge_pages))
    }
}
