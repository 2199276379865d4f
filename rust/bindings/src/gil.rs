//! Calls and drops that run without the GIL. Any of them may wait behind the driver, which may wait
//! for a callback that needs it.

use std::ops::Deref;
use std::time::Duration;

use pinhold_core::Interrupt;
use pinhold_symm::Wait;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::from_symm;
use crate::keep_alive::dropping_keep_alives;

/// Runs `f` without the GIL.
#[inline]
pub(crate) fn without_gil<T: Send>(py: Python<'_>, f: impl Send + FnOnce() -> T) -> T {
    dropping_keep_alives(py, || py.detach(f))
}

/// [`without_gil`], with an error as an exception.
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
    let (result, raised) = without_gil(py, || with_signal_handlers(f));
    raised.map_or_else(|| result.map_err(from_symm), Err)
}

/// [`interruptible`], for a wait for other ranks of at most `seconds`.
pub(crate) fn waiting<T: Send>(
    py: Python<'_>,
    seconds: f64,
    f: impl Send + FnOnce(&mut Wait) -> pinhold_symm::Result<T>,
) -> PyResult<T> {
    let timeout = Duration::try_from_secs_f64(seconds);
    let timeout = timeout.map_err(|error| PyValueError::new_err(error.to_string()))?;
    interruptible(py, |interrupt| f(&mut Wait::new(timeout, interrupt)))
}

/// Gives `f` an interrupt that runs Python's signal handlers, and also returns what one raised.
pub(crate) fn with_signal_handlers<T>(f: impl FnOnce(Interrupt<'_>) -> T) -> (T, Option<PyErr>) {
    let mut raised = None;
    let result = f(&mut || {
        raised = Python::try_attach(|py| py.check_signals().err()).flatten();
        raised.is_some()
    });
    (result, raised)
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
