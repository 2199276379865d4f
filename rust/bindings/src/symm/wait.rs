//! Calls that wait for other ranks.

use std::time::Duration;

use pinhold_symm::Wait;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::gil::interruptible;

/// Runs `f` without the GIL. It may wait for `seconds`, or until a signal handler raises.
pub(super) fn waiting<T: Send>(
    py: Python<'_>,
    seconds: f64,
    f: impl Send + FnOnce(&mut Wait) -> pinhold_symm::Result<T>,
) -> PyResult<T> {
    let timeout = Duration::try_from_secs_f64(seconds);
    let timeout = timeout.map_err(|error| PyValueError::new_err(error.to_string()))?;
    interruptible(py, |interrupt| f(&mut Wait::new(timeout, interrupt)))
}
