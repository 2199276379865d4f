//! The allocator behind `pinhold.HostAllocator`.

use std::sync::Arc;

use pinhold_core::{Covers, HostAllocator};
use pyo3::prelude::*;

use crate::backend::Backend;
use crate::buffer::Buffer;
use crate::errors::{detached, drop_detached, from_core, interruptible};
use crate::pools::{self, Figures, Pool};
use crate::simulated::Gpu;
use crate::{captures, stream, torch_abi};

#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct Allocator(Option<Arc<HostAllocator>>);

impl Allocator {
    fn core(&self) -> &Arc<HostAllocator> {
        self.0.as_ref().expect("an allocator until drop")
    }
}

#[pymethods]
impl Allocator {
    #[new]
    fn new(backend: &Bound<'_, PyAny>, huge_pages: bool, check_hazards: bool) -> PyResult<Self> {
        let backend = match backend.cast::<Gpu>() {
            Ok(gpu) => Backend::Cpu(gpu.get().0.clone()),
            Err(_) => Backend::named(&backend.extract::<String>()?).map_err(from_core)?,
        };
        let core = backend.allocator(huge_pages);
        if check_hazards {
            core.check_hazards(captures::python_site);
        }
        Ok(Self(Some(Arc::new(core))))
    }

    fn backend(&self, py: Python<'_>) -> PyResult<&'static str> {
        detached(py, || self.core().backend())
    }

    fn connected_backend(&self) -> Option<&'static str> {
        self.core().connected_backend()
    }

    fn allocate(slf: &Bound<'_, Self>, size: usize) -> PyResult<Buffer> {
        let core = slf.get().core();
        let allocation = interruptible(slf.py(), |interrupt| {
            core.allocate_or_interrupt(size, interrupt)
        })?;
        Buffer::new(slf, allocation)
    }

    fn record_stream(&self, address: usize, stream: &Bound<'_, PyAny>) -> PyResult<bool> {
        let (py, stream) = (stream.py(), stream::extract(stream)?);
        detached(py, || {
            self.core().record_stream(address, stream, Covers::Queued)
        })
    }

    fn limit(&self) -> Option<usize> {
        self.core().limit()
    }

    fn set_limit(&self, py: Python<'_>, limit: Option<usize>) -> PyResult<()> {
        detached(py, || self.core().set_limit(limit))
    }

    fn floor(&self) -> usize {
        self.core().floor()
    }

    fn set_floor(&self, floor: usize) -> PyResult<()> {
        self.core().set_floor(floor).map_err(from_core)
    }

    fn reserve(&self, py: Python<'_>, floor: usize) -> PyResult<()> {
        detached(py, || self.core().reserve(floor))
    }

    fn trim(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || self.core().trim())
    }

    fn stats(&self, py: Python<'_>) -> Figures {
        pools::figures(&py.detach(|| self.core().stats()))
    }

    fn create_pool(&self, name: &str, limit: Option<usize>) -> PyResult<Pool> {
        let pool = self.core().create_pool(name, limit);
        pool.map(Pool::new).map_err(from_core)
    }

    /// The address of a table for the torch bridge. It and the allocator then live for ever.
    fn bridge_table(&self) -> usize {
        torch_abi::host::leak_table(self.core().clone())
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        drop_detached(self.0.take());
    }
}
