//! `pinhold.Buffer`.
//!
//! The allocation's one owner is a `Memory` object. A `Buffer` and each view refer to that, so
//! `free()` ends only the buffer's own claim, and no view can dangle.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pinhold_core::{Allocation, Bytes};
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::allocator::Allocator;
use crate::errors::{StaleHandleError, detached, drop_detached, interruptible};
use crate::stream;

const DLPACK_CPU: u32 = 1;

#[pyclass(frozen, module = "pinhold._native")]
struct Memory {
    allocation: Option<Allocation>,
    /// Lets torch and simulated streams find the allocation by address while it lives.
    _allocator: Py<Allocator>,
}

impl Memory {
    fn allocation(&self) -> &Allocation {
        self.allocation.as_ref().expect("an allocation until drop")
    }

    /// # Safety
    /// `view` is the one that Python passed to `bf_getbuffer`.
    unsafe fn export(
        slf: &Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let allocation = slf.get().allocation();
        let (data, len) = (allocation.as_ptr().cast(), allocation.size() as isize);
        // SAFETY: the view takes a reference to `slf`, which owns `len` bytes at `data`.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), data, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: this is `bf_getbuffer`.
        unsafe { Self::export(&slf, view, flags) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        drop_detached(self.allocation.take());
    }
}

/// Pinned bytes. Supports the buffer protocol, DLPack and `with`.
#[pyclass(frozen, weakref, module = "pinhold")]
pub(crate) struct Buffer {
    memory: Mutex<Option<Py<Memory>>>,
    /// Set for a consumer that keeps this object instead of the view that it was given.
    lent: OnceLock<Py<Memory>>,
    /// The size in bytes.
    #[pyo3(get)]
    nbytes: usize,
}

impl Buffer {
    pub fn new(allocator: &Bound<'_, Allocator>, allocation: Allocation) -> PyResult<Self> {
        let nbytes = allocation.size();
        let memory = Memory {
            allocation: Some(allocation),
            _allocator: allocator.clone().unbind(),
        };
        Ok(Self {
            memory: Mutex::new(Some(Py::new(allocator.py(), memory)?)),
            lent: OnceLock::new(),
            nbytes,
        })
    }

    fn slot(&self) -> MutexGuard<'_, Option<Py<Memory>>> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn memory<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Memory>> {
        let memory = self.slot().as_ref().map(|memory| memory.bind(py).clone());
        memory.ok_or_else(|| {
            StaleHandleError::new_err("this buffer has been freed: allocate another")
        })
    }
}

#[pymethods]
impl Buffer {
    /// The address of the first byte, valid on the host and in kernels.
    #[getter]
    fn ptr(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.memory(py)?.get().allocation().as_ptr() as usize)
    }

    /// Gives the bytes up. They are reused once no view, stream or graph holds them.
    fn free(&self) {
        let memory = self.slot().take();
        drop(memory);
    }

    /// Holds the bytes for the work queued on `stream` so far, or for the graph it is capturing.
    fn record_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let (memory, stream) = (self.memory(stream.py())?, stream::extract(stream)?);
        let allocation = memory.get().allocation();
        detached(memory.py(), || allocation.record_stream(stream))
    }

    /// Whether all work recorded on streams is done. A graph's replays are not seen.
    fn is_idle(&self, py: Python<'_>) -> PyResult<bool> {
        let memory = self.memory(py)?;
        let allocation = memory.get().allocation();
        detached(py, || allocation.is_idle())
    }

    /// Waits until `is_idle()`.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let memory = self.memory(py)?;
        let allocation = memory.get().allocation();
        interruptible(py, |interrupt| allocation.wait(interrupt))
    }

    fn __enter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        slf.get().memory(slf.py())?;
        Ok(slf)
    }

    #[pyo3(signature = (*_args))]
    fn __exit__(&self, _args: &Bound<'_, PyTuple>) {
        self.free();
    }

    fn __len__(&self) -> usize {
        self.nbytes
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let place = self
            .ptr(py)
            .map_or("freed".into(), |address| format!("at {address:#x}"));
        format!("<pinhold.Buffer of {}, {place}>", Bytes(self.nbytes))
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "a pinned Buffer cannot be pickled or copied: use bytes(buffer)",
        ))
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = slf.get().memory(slf.py())?;
        // `numpy.ndarray(buffer=...)` asks with these flags, releases the view at once, and goes
        // on using the bytes for as long as it keeps this object.
        if flags & !ffi::PyBUF_WRITABLE == ffi::PyBUF_ANY_CONTIGUOUS {
            slf.get().lent.get_or_init(|| memory.clone().unbind());
        }
        // SAFETY: this is `bf_getbuffer`.
        unsafe { Memory::export(&memory, view, flags) }
    }

    /// Never called, since views refer to the `Memory`. That it exists makes `numpy.frombuffer`
    /// keep its view.
    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {}

    #[pyo3(signature = (**options))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = py
            .import("numpy")?
            .call_method1("frombuffer", (self.memory(py)?, "uint8"))?;
        array.call_method("__dlpack__", (), options)
    }

    fn __dlpack_device__(&self) -> (u32, u32) {
        (DLPACK_CPU, 0)
    }
}
