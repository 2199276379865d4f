//! The end of a capture.

use pyo3::prelude::*;

use crate::gil::without_gil;
use crate::stream;

/// The capture's hazards, in words.
#[pyfunction]
pub(crate) fn before_capture_ends(stream: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    let (py, stream) = (stream.py(), stream::extract(stream)?);
    let hazards = without_gil(py, || pinhold_core::before_capture_ends(stream));
    Ok(hazards.iter().map(ToString::to_string).collect())
}

#[pyfunction]
pub(crate) fn after_capture_fails(py: Python<'_>) {
    without_gil(py, pinhold_core::after_capture_fails);
}
