//! Hearing of torch's streams in time for a free.

use pinhold_symm::Endpoint;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::gil::detached;
use crate::stream;

fn include(py: Python<'_>, endpoint: &Endpoint) -> PyResult<()> {
    static LIST: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let list = LIST.import(py, "pinhold.symm._torch_use", "torch_streams")?;
    let streams = list.call1((endpoint.device(),))?;
    let streams = streams.try_iter()?.map(|stream| stream::extract(&stream?));
    let streams = streams.collect::<PyResult<Vec<_>>>()?;
    detached(py, || endpoint.include_streams(&streams))
}

/// Whether a free would now wait for every stream that torch has. It is called from a destructor,
/// so it raises nothing, and keeps the exception that may be under way.
pub(crate) fn are_included(endpoint: &Endpoint) -> bool {
    if endpoint.has_included_streams() || endpoint.backend() != "cuda" {
        return true;
    }
    let attempt = |py: Python<'_>| {
        let mut under_way = [std::ptr::null_mut(); 3];
        let [kind, value, traceback] = &mut under_way;
        // SAFETY: the thread is attached, and the three references are given back below.
        unsafe { ffi::PyErr_Fetch(kind, value, traceback) };
        let mut result = include(py, endpoint);
        if (result.as_ref()).is_err_and(|error| error.is_instance_of::<PyKeyboardInterrupt>(py)) {
            result = include(py, endpoint);
            // SAFETY: it has no conditions. The program gets its Ctrl-C once this is over.
            unsafe { ffi::PyErr_SetInterrupt() };
        }
        let is_included = result.is_ok();
        drop(result);
        // SAFETY: these are the references from above.
        unsafe { ffi::PyErr_Restore(*kind, *value, *traceback) };
        is_included
    };
    Python::try_attach(attempt).unwrap_or(false)
}
