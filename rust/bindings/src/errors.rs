//! Core errors as Python exceptions, and calls that run without the GIL.

use pinhold_core::{Error, Interrupt};
use pinhold_cpu::SimulationError;
use pyo3::exceptions::PyValueError;
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(pinhold._errors, CaptureError);
import_exception!(pinhold._errors, DriverError);
import_exception!(pinhold._errors, OutOfMemoryError);
import_exception!(pinhold._errors, PinholdError);
import_exception!(pinhold._errors, StaleHandleError);

pub(crate) fn from_core(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    match error {
        Error::OutOfMemory(_) | Error::DeviceOutOfMemory(_) => OutOfMemoryError::new_err(message),
        Error::Driver(_) => DriverError::new_err(message),
        Error::Capturing => CaptureError::new_err(message),
        Error::Inherited | Error::PoolClosed(_) => StaleHandleError::new_err(message),
        Error::ReserveOverLimit { .. } | Error::PoolNameTaken(_) => PyValueError::new_err(message),
        _ => PinholdError::new_err(message),
    }
}

pub(crate) fn from_simulation(error: SimulationError) -> PyErr {
    match error {
        SimulationError::Copy(message) => PyValueError::new_err(message),
        SimulationError::Capture(message) => CaptureError::new_err(message),
    }
}

/// Runs `f` without the GIL. Any call may wait behind the driver, which may wait for a callback
/// that needs the GIL.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    f: impl Send + FnOnce() -> Result<T, Error>,
) -> PyResult<T> {
    py.detach(f).map_err(from_core)
}

/// [`detached`], for a wait that a signal handler can end by raising.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    f: impl Send + FnOnce(Interrupt<'_>) -> Result<T, Error>,
) -> PyResult<T> {
    let mut raised = None;
    let result = detached(py, || {
        f(&mut || {
            raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            raised.is_some()
        })
    });
    raised.map_or(result, Err)
}

/// Drops `value` without the GIL.
pub(crate) fn drop_detached(value: impl Send) {
    Python::try_attach(|py| py.detach(|| drop(value)));
}
