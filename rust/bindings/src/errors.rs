//! Core errors as Python exceptions, and calls that run without the GIL.

use std::ops::Deref;

use pinhold_core::{Error, Interrupt};
use pinhold_cpu::SimulationError;
use pyo3::exceptions::PyValueError;
use pyo3::import_exception;
use pyo3::prelude::*;

use crate::anchor::without_gil;

import_exception!(pinhold._errors, CaptureError);
import_exception!(pinhold._errors, DriverError);
import_exception!(pinhold._errors, NotInitializedError);
import_exception!(pinhold._errors, OutOfMemoryError);
import_exception!(pinhold._errors, PinholdError);
import_exception!(pinhold._errors, StaleHandleError);
import_exception!(pinhold._errors, TeamError);

pub(crate) fn from_core(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    match error {
        Error::OutOfMemory(_) | Error::DeviceOutOfMemory(_) | Error::TooManyShared(_) => {
            OutOfMemoryError::new_err(message)
        }
        Error::Driver(_) => DriverError::new_err(message),
        Error::Capturing => CaptureError::new_err(message),
        Error::Inherited | Error::PoolClosed(_) => StaleHandleError::new_err(message),
        Error::ReserveOverLimit { .. } | Error::PoolNameTaken(_) | Error::CannotRegister(_) => {
            PyValueError::new_err(message)
        }
        _ => PinholdError::new_err(message),
    }
}

fn from_symm(error: impl Into<pinhold_symm::Error>) -> PyErr {
    use pinhold_symm::Error::*;
    let error = error.into();
    let message = error.to_string();
    match error {
        Core(error) => from_core(error),
        Team(_) => TeamError::new_err(message),
        Invalid(_) => PyValueError::new_err(message),
        Stale | Inherited => StaleHandleError::new_err(message),
        Closed => NotInitializedError::new_err(message),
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
pub(crate) fn detached<T: Send, E: Send + Into<pinhold_symm::Error>>(
    py: Python<'_>,
    f: impl Send + FnOnce() -> Result<T, E>,
) -> PyResult<T> {
    without_gil(py, f).map_err(from_symm)
}

/// [`detached`], for a wait that a signal handler can end by raising.
pub(crate) fn interruptible<T: Send, E: Send + Into<pinhold_symm::Error>>(
    py: Python<'_>,
    f: impl Send + FnOnce(Interrupt<'_>) -> Result<T, E>,
) -> PyResult<T> {
    let mut raised = None;
    let result = detached(py, || {
        f(&mut || {
            raised = run_signal_handlers();
            raised.is_some()
        })
    });
    raised.map_or(result, Err)
}

/// What a handler raised.
pub(crate) fn run_signal_handlers() -> Option<PyErr> {
    Python::try_attach(|py| py.check_signals().err()).flatten()
}

/// Drops `value` without the GIL.
pub(crate) fn drop_detached(value: impl Send) {
    Python::try_attach(|py| without_gil(py, || drop(value)));
}

/// A value that is dropped without the GIL.
pub(crate) struct Detached<T: Send>(Option<T>);

impl<T: Send> Detached<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    /// For its owner's `drop`.
    pub fn leak(&mut self) {
        std::mem::forget(self.0.take());
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("a value until drop")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        drop_detached(self.0.take());
    }
}
