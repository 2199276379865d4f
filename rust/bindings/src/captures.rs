//! The end of a capture, and where in a Python program its buffers were allocated.

use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::stream;

/// Packages that allocate on their callers' behalf.
const GO_BETWEENS: [&str; 2] = ["pinhold", "torch"];

/// The capture's hazards, in words.
#[pyfunction]
pub(crate) fn before_capture_ends(stream: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    let (py, stream) = (stream.py(), stream::extract(stream)?);
    let hazards = py.detach(|| pinhold_core::before_capture_ends(stream));
    Ok(hazards.iter().map(ToString::to_string).collect())
}

#[pyfunction]
pub(crate) fn after_capture_fails(py: Python<'_>) {
    py.detach(pinhold_core::after_capture_fails);
}

/// The calling thread's innermost line outside the go-betweens. This takes the GIL, but only on a
/// thread that runs Python. It calls no Python function, which `torch.compile` would try to trace.
pub(crate) fn python_site() -> Option<String> {
    // SAFETY: this may be called on any thread, with or without the GIL.
    if unsafe { ffi::PyGILState_GetThisThreadState() }.is_null() {
        return None;
    }
    Python::try_attach(|py| callers_line(py).ok())?
}

fn callers_line(py: Python<'_>) -> PyResult<String> {
    // SAFETY: the GIL is held, and the result is null or a borrowed frame.
    let mut frame = unsafe { Bound::from_borrowed_ptr_or_err(py, ffi::PyEval_GetFrame().cast()) }?;
    while is_go_between(&frame) {
        match frame.getattr(intern!(py, "f_back"))? {
            caller if caller.is_none() => break,
            caller => frame = caller,
        }
    }
    let code = frame.getattr(intern!(py, "f_code"))?;
    Ok(format!(
        "{}:{} in {}",
        code.getattr(intern!(py, "co_filename"))?,
        frame.getattr(intern!(py, "f_lineno"))?,
        code.getattr(intern!(py, "co_name"))?,
    ))
}

fn is_go_between(frame: &Bound<'_, PyAny>) -> bool {
    let globals = frame.getattr(intern!(frame.py(), "f_globals"));
    let module = globals.and_then(|globals| globals.get_item("__name__")?.extract::<String>());
    module.is_ok_and(|name| GO_BETWEENS.contains(&name.split('.').next().unwrap_or_default()))
}
