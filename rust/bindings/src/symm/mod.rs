//! The objects behind `pinhold.symm`.

pub(crate) mod endpoint;
mod store;
pub(crate) mod streams;
pub(crate) mod team;

use std::time::Duration;

use pinhold_symm::{Lent, Wait};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::gil::interruptible;
use crate::memory::{BaseBuffer, Owner};

/// Symmetric bytes, this rank's or another's. Supports DLPack and `with`, and on the `cpu` backend
/// the buffer protocol.
#[pyclass(frozen, extends = BaseBuffer, name = "Buffer", module = "pinhold.symm")]
pub(crate) struct SymmetricBuffer;

type Buffer<'py> = Bound<'py, SymmetricBuffer>;

fn buffer(py: Python<'_>, lent: Lent) -> PyResult<Buffer<'_>> {
    let base = BaseBuffer::new(py, Owner::Symmetric(lent), None)?;
    Bound::new(
        py,
        PyClassInitializer::from(base).add_subclass(SymmetricBuffer),
    )
}

/// Runs `f` without the GIL. It may wait for `seconds`, or until a signal handler raises.
fn waiting<T: Send>(
    py: Python<'_>,
    seconds: f64,
    f: impl Send + FnOnce(&mut Wait) -> pinhold_symm::Result<T>,
) -> PyResult<T> {
    let timeout = Duration::try_from_secs_f64(seconds);
    let timeout = timeout.map_err(|error| PyValueError::new_err(error.to_string()))?;
    interruptible(py, |interrupt| f(&mut Wait::new(timeout, interrupt)))
}
