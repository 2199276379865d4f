//! `pinhold.Buffer`, and sending one to another process.

use std::io::ErrorKind;

use pinhold_core::{Allocation, IpcHandle, SharedBlock};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::errors::{DriverError, StaleHandleError};
use crate::gil::{detached, interruptible, without_gil};
use crate::memory::{BaseBuffer, Owner, pinned};

/// Pinned bytes. Supports the buffer protocol, DLPack and `with`.
#[pyclass(frozen, extends = BaseBuffer, module = "pinhold")]
pub(crate) struct Buffer;

impl Buffer {
    pub fn new<'py>(
        allocator: &Bound<'py, PyAny>,
        allocation: Allocation,
        read_only: bool,
    ) -> PyResult<Bound<'py, Self>> {
        let read_only = read_only || allocation.is_read_only();
        let (py, allocator) = (allocator.py(), allocator.clone().unbind());
        let owner = Owner::Pinned {
            allocation,
            read_only,
        };
        Self::on(py, BaseBuffer::new(py, owner, Some(allocator))?)
    }

    fn on(py: Python<'_>, base: BaseBuffer) -> PyResult<Bound<'_, Self>> {
        Bound::new(py, PyClassInitializer::from(base).add_subclass(Self))
    }
}

#[pymethods]
impl Buffer {
    /// Whether all work recorded on streams is done, and no collective holds it. A graph's replays are not seen.
    fn is_idle(slf: &Bound<'_, Self>) -> PyResult<bool> {
        let memory = slf.as_super().get().memory(slf.py())?;
        let allocation = pinned(&memory)?;
        detached(slf.py(), || allocation.is_idle())
    }

    /// Waits until `is_idle()`.
    fn wait(slf: &Bound<'_, Self>) -> PyResult<()> {
        let memory = slf.as_super().get().memory(slf.py())?;
        let allocation = pinned(&memory)?;
        interruptible(slf.py(), |interrupt| allocation.wait(interrupt))
    }
}

/// A handle for a shared buffer, once the work that is recorded on it is done.
#[pyfunction]
pub(crate) fn send_buffer(buffer: &Bound<'_, Buffer>) -> PyResult<Vec<u64>> {
    let memory = buffer.as_super().get().memory(buffer.py())?;
    let handle = match &*memory.get().owner {
        Owner::Opened(opened) => Some(opened.send()),
        Owner::Pinned { allocation, .. } => {
            interruptible(buffer.py(), |interrupt| allocation.ipc_handle(interrupt))?
        }
        Owner::Symmetric(_) => None,
    };
    handle.map(|handle| handle.to_numbers()).ok_or_else(|| {
        PyTypeError::new_err(
            "this Buffer cannot be sent to another process: allocate it with shared=True",
        )
    })
}

#[pyfunction]
pub(crate) fn open_buffer(py: Python<'_>, numbers: Vec<u64>) -> PyResult<Bound<'_, Buffer>> {
    let handle = IpcHandle::from_numbers(&numbers)
        .ok_or_else(|| PyValueError::new_err("the message about a shared buffer is malformed"))?;
    let opened = without_gil(py, || SharedBlock::open(&handle)).map_err(|error| match error.kind() {
        ErrorKind::NotFound => StaleHandleError::new_err(
            "this shared buffer cannot be opened: it has been freed, or the process that allocated \
             it has ended or is in another container. Keep that process until the buffer arrives",
        ),
        ErrorKind::PermissionDenied => DriverError::new_err(format!(
            "this shared buffer cannot be opened ({error}): run both processes as one user, who \
             has not changed since they started"
        )),
        _ => DriverError::new_err(format!("opening a shared buffer failed: {error}")),
    })?;
    Buffer::on(py, BaseBuffer::new(py, Owner::Opened(opened), None)?)
}
