//! What pinned and symmetric buffers share.
//!
//! An allocation's one owner is a `Memory` object. A buffer and each view refer to that, so
//! `free()` ends only the buffer's own reference, and no view can dangle.

use std::ffi::c_int;
use std::sync::{Mutex, OnceLock};

use pinhold_core::{Allocation, Bytes, SharedBlock, lock};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::errors::StaleHandleError;
use crate::gil::{Detached, detached};
use crate::{dlpack, stream, torch_streams};

pub(crate) enum Owner {
    Pinned {
        allocation: Allocation,
        read_only: bool,
    },
    /// Another process's shared allocation.
    Opened(SharedBlock),
    Symmetric(pinhold_symm::Buffer),
}

#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct Memory {
    pub owner: Detached<Owner>,
    /// Lets torch and simulated streams find a pinned allocation by address while it lives.
    _allocator: Option<Py<PyAny>>,
}

pub(crate) fn pinned<'a>(memory: &'a Bound<'_, Memory>) -> PyResult<&'a Allocation> {
    match &*memory.get().owner {
        Owner::Pinned { allocation, .. } => Ok(allocation),
        _ => Err(PyValueError::new_err(
            "this buffer came from another process, and is not pinned in this one. To use it on a \
             stream here, give it to host.register",
        )),
    }
}

impl Owner {
    fn address(&self) -> usize {
        match self {
            Self::Pinned { allocation, .. } => allocation.as_ptr() as usize,
            Self::Opened(opened) => opened.bytes().start,
            Self::Symmetric(buffer) => buffer.place.address,
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Pinned { allocation, .. } => allocation.size(),
            Self::Opened(opened) => opened.bytes().len(),
            Self::Symmetric(buffer) => buffer.place.size,
        }
    }

    /// The GPU that has the bytes, unless the CPU can read them.
    fn gpu(&self) -> Option<u32> {
        match self {
            Self::Pinned { .. } | Self::Opened(_) => None,
            Self::Symmetric(buffer) => {
                let endpoint = buffer.endpoint();
                (endpoint.backend() == "cuda").then(|| endpoint.device())
            }
        }
    }
}

impl Memory {
    /// # Safety
    /// `view` is the one that Python passed to `bf_getbuffer`.
    unsafe fn export(
        slf: &Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let owner = &slf.get().owner;
        if let Some(gpu) = owner.gpu() {
            return Err(PyBufferError::new_err(format!(
                "this buffer is on GPU {gpu}, where the CPU cannot read it: use torch.from_dlpack \
                 or cupy.from_dlpack"
            )));
        }
        let (data, len) = (owner.address() as *mut _, owner.size() as isize);
        let read_only = matches!(**owner, Owner::Pinned { read_only, .. } if read_only).into();
        // SAFETY: the view takes a reference to `slf`, which owns `len` bytes at `data`.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), data, len, read_only, flags) } {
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
        if let Owner::Symmetric(buffer) = &*self.owner
            && !torch_streams::are_included(buffer.endpoint())
        {
            self.owner.leak();
        }
    }
}

/// Some bytes. Supports the buffer protocol, DLPack and `with`.
#[pyclass(frozen, weakref, subclass, module = "pinhold._native")]
pub(crate) struct BaseBuffer {
    memory: Mutex<Option<Py<Memory>>>,
    /// Set for a consumer that keeps this object instead of the view that it was given.
    kept_view: OnceLock<Py<Memory>>,
    gpu: Option<u32>,
    /// The size in bytes.
    #[pyo3(get)]
    nbytes: usize,
}

impl BaseBuffer {
    pub fn new(py: Python<'_>, owner: Owner, allocator: Option<Py<PyAny>>) -> PyResult<Self> {
        let (nbytes, gpu) = (owner.size(), owner.gpu());
        let memory = Memory {
            owner: Detached::new(owner),
            _allocator: allocator,
        };
        Ok(Self {
            memory: Mutex::new(Some(Py::new(py, memory)?)),
            kept_view: OnceLock::new(),
            gpu,
            nbytes,
        })
    }

    pub fn memory<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Memory>> {
        let memory = lock(&self.memory).as_ref().map(|m| m.bind(py).clone());
        memory.ok_or_else(|| {
            StaleHandleError::new_err("this buffer has been freed: allocate another")
        })
    }
}

#[pymethods]
impl BaseBuffer {
    /// The address of the first byte. Kernels can use it, and for pinned memory the host can too.
    #[getter]
    fn ptr(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.memory(py)?.get().owner.address())
    }

    /// Gives the bytes up. They are reused once nothing else holds them.
    fn free(&self) {
        let memory = lock(&self.memory).take();
        drop(memory);
    }

    /// Holds the bytes for the work queued on `stream` so far, or for the graph it is capturing.
    fn record_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let (memory, stream) = (self.memory(stream.py())?, stream::extract(stream)?);
        match &*memory.get().owner {
            Owner::Symmetric(buffer) => {
                let (endpoint, address) = (buffer.endpoint(), buffer.place.address);
                detached(memory.py(), || endpoint.record_stream(address, stream)).map(drop)
            }
            _ => {
                let allocation = pinned(&memory)?;
                detached(memory.py(), || allocation.record_stream(stream))
            }
        }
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

    fn __repr__(slf: &Bound<'_, Self>) -> PyResult<String> {
        let kind = slf.get_type().fully_qualified_name()?;
        let address = slf.get().ptr(slf.py());
        let place = address.map_or("freed".into(), |address| format!("at {address:#x}"));
        Ok(format!("<{kind} of {}, {place}>", Bytes(slf.get().nbytes)))
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "a Buffer cannot be pickled or copied: copy its contents, as bytes(buffer) does. \
             multiprocessing can send one that was allocated with shared=True",
        ))
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = slf.get().memory(slf.py())?;
        // SAFETY: this is `bf_getbuffer`.
        unsafe { Memory::export(&memory, view, flags) }?;
        // `numpy.ndarray(buffer=...)` asks with these flags, releases the view at once, and goes
        // on using the bytes for as long as it keeps this object.
        if flags & !ffi::PyBUF_WRITABLE == ffi::PyBUF_ANY_CONTIGUOUS {
            slf.get().kept_view.get_or_init(|| memory.unbind());
        }
        Ok(())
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
        let memory = self.memory(py)?;
        if let Some(gpu) = self.gpu {
            let address = memory.get().owner.address();
            return dlpack::export(memory.into_any(), gpu, address, self.nbytes, options);
        }
        let array = (py.import("numpy")?).call_method1("frombuffer", (memory, "uint8"))?;
        array.call_method("__dlpack__", (), options)
    }

    fn __dlpack_device__(&self) -> (i32, u32) {
        self.gpu.map_or((dlpack::CPU, 0), |gpu| (dlpack::CUDA, gpu))
    }
}
