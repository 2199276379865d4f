//! Facts about the machine, for sizes and for `pinhold doctor`.

use pinhold_core::Bytes;
use pinhold_os::Memory;
use pyo3::prelude::*;

use crate::gil::detached;

/// A GPU's name, its NUMA node, and whether it can use registered memory.
type Device = (String, Option<u32>, bool);

/// The total and the available bytes of the machine or container.
#[pyfunction]
pub(crate) fn memory() -> (usize, usize) {
    let memory = Memory::read();
    (memory.total, memory.available)
}

#[pyfunction]
pub(crate) fn huge_pages_work() -> PyResult<bool> {
    Ok(pinhold_os::huge_pages_work()?)
}

/// The driver's CUDA version and its devices, or `None` where there is neither.
#[pyfunction]
pub(crate) fn survey(py: Python<'_>) -> PyResult<Option<(String, Vec<Device>)>> {
    let survey = detached(py, pinhold_cuda::survey)?;
    Ok(survey.map(|survey| {
        let devices = survey
            .devices
            .into_iter()
            .map(|d| (d.name, d.numa_node, d.can_register));
        (survey.version, devices.collect())
    }))
}

#[pyfunction]
pub(crate) fn format_bytes(size: usize) -> String {
    Bytes(size).to_string()
}
