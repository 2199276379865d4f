//! The start and the end of a capture.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::backend::Backend;
use crate::gil::{detached, without_gil};
use crate::stream;

/// Keeps other threads away from the graph of `stream`'s capture, until the end of a `with`.
#[pyclass(module = "pinhold._native")]
pub(crate) struct EndingCapture(Option<pinhold_cuda::EndingCapture>);

#[pymethods]
impl EndingCapture {
    #[new]
    fn new(stream: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, stream) = (stream.py(), stream::extract(stream)?);
        Ok(without_gil(py, || {
            Self(pinhold_cuda::EndingCapture::new(stream))
        }))
    }

    fn __enter__(&self) {}

    #[pyo3(signature = (*raised))]
    fn __exit__(&mut self, raised: &Bound<'_, PyTuple>) {
        let ending = self.0.take();
        without_gil(raised.py(), || drop(ending));
    }
}

#[pyfunction]
pub(crate) fn after_capture_begins(stream: &Bound<'_, PyAny>) -> PyResult<()> {
    pinhold_cuda::EndingCapture::after_capture_begins(stream::extract(stream)?);
    Ok(())
}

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

/// The id of the CUDA capture that `stream` is in.
#[pyfunction]
pub(crate) fn capture_id(stream: &Bound<'_, PyAny>) -> PyResult<Option<u64>> {
    let (py, stream) = (stream.py(), stream::extract(stream)?);
    detached(py, || {
        let driver = Backend::Auto.connect(false)?;
        Ok::<_, pinhold_core::Error>(driver.capture(driver.resolve(stream)?)?.id())
    })
}

/// Leaves a capture's holds to its executable. Its graph must be live, and never be used again.
#[pyfunction]
pub(crate) fn release_from_graph(py: Python<'_>, capture: u64) {
    // SAFETY: by this function's contract.
    without_gil(py, || unsafe { pinhold_cuda::release_from_graph(capture) });
}
