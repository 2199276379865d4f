//! Buffers.

use pyo3::prelude::*;

use crate::memory::{BaseBuffer, Owner};

/// Symmetric bytes, this rank's or another's. Supports DLPack and `with`, and on the `cpu` backend
/// the buffer protocol.
#[pyclass(frozen, extends = BaseBuffer, name = "Buffer", module = "pinhold.symm")]
pub(crate) struct SymmetricBuffer;

pub(super) type Buffer<'py> = Bound<'py, SymmetricBuffer>;

pub(super) fn buffer(py: Python<'_>, owned: pinhold_symm::Buffer) -> PyResult<Buffer<'_>> {
    let base = BaseBuffer::new(py, Owner::Symmetric(owned), None)?;
    let class = PyClassInitializer::from(base).add_subclass(SymmetricBuffer);
    Bound::new(py, class)
}
