//! Choosing a driver.

use std::sync::Arc;

use pinhold_core::HostAllocator;
use pinhold_core::device::DeviceAllocator;
use pinhold_core::driver::{DriverError, DriverResult, SharingDriver};
use pinhold_cpu::CpuDriver;
use pinhold_cuda::CudaDriver;
use pyo3::prelude::*;

use crate::errors::from_core;
use crate::simulated::{DEFAULT_GPU, Gpu};

pub(crate) enum Backend {
    Auto,
    Cuda,
    Cpu,
    /// `Auto`, where torch has found a GPU.
    OfTorch,
    Simulated(CpuDriver),
}

impl Backend {
    fn named(name: &str) -> DriverResult<Self> {
        match name.trim().to_lowercase().as_str() {
            "" | "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::Cuda),
            "cpu" => Ok(Self::Cpu),
            _ => Err(DriverError::new(format!(
                "the backend is {name:?}, but must be one of auto, cuda, cpu"
            ))),
        }
    }

    /// Reads a name, or a simulated GPU.
    pub fn extract(backend: &Bound<'_, PyAny>) -> PyResult<Self> {
        match backend.cast::<Gpu>() {
            Ok(gpu) => Ok(Self::Simulated(gpu.get().0.clone())),
            Err(_) => Self::named(&backend.extract::<String>()?).map_err(from_core),
        }
    }

    /// For the C entry points, which can be used without importing pinhold.
    pub fn from_variable() -> DriverResult<Self> {
        let name = std::env::var_os("PINHOLD_BACKEND").unwrap_or_default();
        Self::named(&name.to_string_lossy())
    }

    /// For memory that torch's kernels will use, which is simulated only if that is asked for.
    pub fn for_torch() -> DriverResult<Self> {
        Ok(match Self::from_variable()? {
            Self::Auto => Self::OfTorch,
            named => named,
        })
    }

    pub fn is_named(&self) -> bool {
        !matches!(self, Self::Simulated(_))
    }

    pub fn connect(&self, huge_pages: bool) -> DriverResult<Arc<dyn SharingDriver>> {
        match self {
            Self::Cpu => return Ok(Arc::new(DEFAULT_GPU.clone())),
            Self::Simulated(gpu) => return Ok(Arc::new(gpu.clone())),
            Self::Auto | Self::Cuda | Self::OfTorch => {}
        }
        match (CudaDriver::open(huge_pages)?, self) {
            // SAFETY: only the allocators get the driver, and all its kind are made here.
            (Some(cuda), _) => Ok(Arc::new(unsafe { cuda.with_unchecked_events() })),
            (None, Self::Auto) => Ok(Arc::new(DEFAULT_GPU.clone())),
            (None, Self::OfTorch) => Err(DriverError::new(
                "torch has a GPU, but libcuda.so.1 cannot be loaded or shows none. Check \
                 LD_LIBRARY_PATH and LD_PRELOAD, or run pinhold doctor",
            )),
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

/// A device allocator that connects on first use.
pub(crate) fn device_allocator(backend: fn() -> DriverResult<Backend>) -> DeviceAllocator {
    DeviceAllocator::lazy(move || Ok(backend()?.connect(false)?))
}
