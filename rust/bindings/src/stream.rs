//! Other libraries' streams.

use pinhold_core::driver::StreamRef;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

/// Reads a torch, CuPy, cuda.core, cuda.bindings or simulated stream, or a raw handle.
///
/// The result is valid while the caller keeps `stream`.
pub(crate) fn extract(stream: &Bound<'_, PyAny>) -> PyResult<StreamRef> {
    let py = stream.py();
    let of_torch = stream.getattr_opt(intern!(py, "cuda_stream"))?;
    // Arrays and buffers have a `ptr` too, and the driver would follow it. A missing attribute is
    // slow to look up, so torch's streams are spared that.
    let is_memory = of_torch.is_none() && first_of(stream, &["nbytes", "mem", "size"])?.is_some();
    let handle = if let Some(handle) = of_torch {
        handle
    } else if let Some(handle) = first_of(stream, &["ptr", "native_handle"])? {
        handle
    } else if let Some(protocol) = stream.getattr_opt(intern!(py, "__cuda_stream__"))? {
        let called = protocol.is_callable().then(|| protocol.call0());
        called.unwrap_or(Ok(protocol))?.get_item(1)?
    } else if stream.get_type().name()? == "CUstream" || stream.get_type().name()? == "cudaStream_t"
    {
        stream.call_method0("__int__")?
    } else {
        stream.clone()
    };
    if is_memory || !handle.is_instance_of::<PyInt>() || handle.is_instance_of::<PyBool>() {
        return Err(PyTypeError::new_err(format!(
            "stream must be a torch, CuPy or cuda.core stream, or a raw handle as an int, not {}",
            stream.get_type().name()?
        )));
    }
    let handle = handle
        .extract()
        .map_err(|_| PyValueError::new_err(format!("{handle} is not a stream handle")))?;
    // CuPy gives its default streams the device -1, which is no `u32`.
    let device =
        first_of(stream, &["device_index", "device_id"])?.and_then(|index| index.extract().ok());
    // SAFETY: a stream object keeps its stream alive. For a raw handle the user does.
    Ok(unsafe { StreamRef::new(handle, device) })
}

fn first_of<'py>(
    object: &Bound<'py, PyAny>,
    names: &[&str],
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let get = |&name: &&str| object.getattr_opt(name).transpose();
    names.iter().find_map(get).transpose()
}
