//! Exporting device memory through DLPack. For host memory numpy does it.

use std::ffi::CStr;
use std::ptr;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub(crate) const CPU: i32 = 1;
pub(crate) const CUDA: i32 = 2;

/// A consumer renames the capsule when it takes the tensor.
const UNTAKEN: &CStr = c"dltensor";
/// The kind, the bits and the two bytes of lanes of `uint8`.
const BYTE: [u8; 4] = [1, 8, 1, 0];

/// `DLManagedTensor`, and then its one length.
#[repr(C)]
struct Tensor {
    data: usize,
    device: [i32; 2],
    dimensions: i32,
    element: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    offset: u64,
    owner: *mut ffi::PyObject,
    delete: unsafe extern "C" fn(*mut Tensor),
    len: i64,
}

/// # Safety
/// `tensor` is from [`export`], and is given once.
unsafe extern "C" fn delete(tensor: *mut Tensor) {
    // SAFETY: by this function's contract. The tensor owns a reference to its owner.
    unsafe {
        let owner = Box::from_raw(tensor).owner;
        Python::try_attach(|_| ffi::Py_DecRef(owner));
    }
}

/// # Safety
/// `capsule` is from [`export`], and Python is destroying it.
unsafe extern "C" fn delete_if_untaken(capsule: *mut ffi::PyObject) {
    // SAFETY: under this name the capsule still owns the tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNTAKEN.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNTAKEN.as_ptr()).cast());
        }
    }
}

/// A capsule of `len` bytes at `data`, which `owner` keeps valid.
pub(crate) fn export<'py>(
    owner: Bound<'py, PyAny>,
    gpu: u32,
    data: usize,
    len: usize,
    options: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = owner.py();
    for (name, value) in options.into_iter().flatten() {
        let is_copy = name.eq("copy")? && value.is_truthy()?;
        if is_copy || name.eq("dl_device")? && !value.is_none() && value.ne((CUDA, gpu))? {
            return Err(PyBufferError::new_err(format!(
                "this buffer can only be exported where it is, on GPU {gpu}: copy it afterwards"
            )));
        }
    }
    let tensor = Box::into_raw(Box::new(Tensor {
        data,
        device: [CUDA, gpu as i32],
        dimensions: 1,
        element: BYTE,
        shape: ptr::null(),
        strides: ptr::null(),
        offset: 0,
        owner: owner.into_ptr(),
        delete,
        len: len as i64,
    }));
    // SAFETY: the tensor is live, and is the capsule's unless that could not be made.
    unsafe {
        (*tensor).shape = &raw const (*tensor).len;
        let capsule = ffi::PyCapsule_New(tensor.cast(), UNTAKEN.as_ptr(), Some(delete_if_untaken));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(tensor))
    }
}
