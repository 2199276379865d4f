//! Choosing a driver.

use std::sync::{Arc, LazyLock};

use pinhold_core::HostAllocator;
use pinhold_core::device::{DeviceAllocator, DeviceDriver};
use pinhold_core::driver::{DriverError, DriverResult};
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
    pub fn named(name: &str) -> DriverResult<Self> {
        match name.trim().to_lowercase().as_str() {
            "" | "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::Cuda),
            "cpu" => Ok(Self::Cpu(DEFAULT_GPU.clone())),
            _ => Err(DriverError::new(format!(
                "the backend is {name:?}, but must be one of auto, cuda, cpu"
            ))),
        }
    }

    fn connect(&self, huge_pages: bool) -> DriverResult<Arc<dyn DeviceDriver>> {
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
        HostAllocator::lazy(move || Ok(self.connect(huge_pages)?))
    }
}

/// A device allocator that connects on first use. It reads the variable itself, because the C entry
/// points can be used without importing pinhold.
pub(crate) fn device_allocator() -> DeviceAllocator {
    DeviceAllocator::lazy(|| {
        let name = std::env::var_os("PINHOLD_BACKEND").unwrap_or_default();
        Backend::named(&name.to_string_lossy())?.connect(false)
    })
}
