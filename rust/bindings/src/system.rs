//! Facts about the machine, for sizes and for `pinhold doctor`.

use pinhold_core::Bytes;
use pinhold_os::Memory;
use pyo3::prelude::*;

use crate::gil::detached;

/// [`pinhold_cuda::Device`], as a dict.
#[derive(IntoPyObject)]
pub(crate) struct Device {
    name: String,
    numa_node: Option<u32>,
    can_register: bool,
    is_integrated: bool,
    uses_host_page_tables: bool,
}

/// The total and the available bytes of the machine or container.
#[pyfunction]
pub(crate) fn memory() -> (usize, usize) {
    let memory = Memory::read();
    (memory.total, memory.available)
}

/// A cgroup's limit if it is below the machine's memory, and what ZFS's cache could give up.
#[pyfunction]
pub(crate) fn cgroup_limit_and_zfs_arc() -> (Option<usize>, Option<usize>) {
    let memory = Memory::read();
    let limit = memory.is_cgroup_limit.then_some(memory.total);
    (limit, memory.zfs_arc)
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
        let devices = survey.devices.into_iter().map(|d| Device {
            name: d.name,
            numa_node: d.numa_node,
            can_register: d.can_register,
            is_integrated: d.is_integrated,
            uses_host_page_tables: d.uses_host_page_tables,
        });
        (survey.version, devices.collect())
    }))
}

#[pyfunction]
pub(crate) fn format_bytes(size: usize) -> String {
    Bytes(size).to_string()
}
