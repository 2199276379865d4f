//! The simulated GPU behind `pinhold.testing`.

use std::sync::LazyLock;

use pinhold_core::{Covers, record_anywhere};
use pinhold_cpu::{CpuDriver, DeviceBuffer, Graph, Place, SimulatedStream};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::from_simulation;
use crate::gil::{detached, without_gil};

/// The simulated GPU of every allocator on the plain `cpu` backend.
pub(crate) static DEFAULT_GPU: LazyLock<CpuDriver> = LazyLock::new(CpuDriver::default);

#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct Gpu(pub CpuDriver);

#[pymethods]
impl Gpu {
    #[new]
    fn new() -> Self {
        Self(CpuDriver::default())
    }

    /// The one behind the plain `cpu` backend.
    #[staticmethod]
    fn default() -> Self {
        Self(DEFAULT_GPU.clone())
    }

    fn stream(&self) -> GpuStream {
        GpuStream(self.0.stream(), self.0.clone())
    }
}

#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct GpuBuffer(DeviceBuffer);

#[pymethods]
impl GpuBuffer {
    #[new]
    fn new(size: usize) -> PyResult<Self> {
        let mut bytes = Vec::new();
        let reserved = bytes.try_reserve_exact(size);
        reserved.map_err(|error| PyMemoryError::new_err(error.to_string()))?;
        bytes.resize(size, 0);
        Ok(Self(DeviceBuffer::new(bytes)))
    }

    fn read<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.bytes())
    }
}

#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct GpuStream(SimulatedStream, CpuDriver);

#[pymethods]
impl GpuStream {
    fn gpu(&self) -> Gpu {
        Gpu(self.1.clone())
    }

    fn handle(&self) -> usize {
        self.0.as_ref().handle()
    }

    /// Queues a copy between `device` and the host, and tells no allocator.
    fn copy(
        &self,
        device: &GpuBuffer,
        address: usize,
        len: usize,
        to_device: bool,
    ) -> PyResult<()> {
        let (device, host) = (Place::Device(device.0.clone()), Place::Host(address));
        match to_device {
            true => self.0.copy(device, host, len),
            false => self.0.copy(host, device, len),
        }
        .map_err(from_simulation)
    }

    fn record(&self, py: Python<'_>, address: usize) -> PyResult<bool> {
        detached(py, || {
            record_anywhere(address, self.0.as_ref(), Covers::Queued)
        })
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || self.0.synchronize()).map_err(from_simulation)
    }

    fn begin_capture(&self) -> PyResult<GpuGraph> {
        Ok(GpuGraph(self.0.begin_capture().map_err(from_simulation)?))
    }
}

/// Dropping it destroys the graph.
#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct GpuGraph(Graph);

#[pymethods]
impl GpuGraph {
    fn end_capture(&self) -> PyResult<()> {
        self.0.end_capture().map_err(from_simulation)
    }

    fn replay(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || self.0.replay()).map_err(from_simulation)
    }
}
