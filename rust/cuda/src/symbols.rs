//! Finding the driver's functions.
//!
//! cudarc supplies their types, and its loader is not used. That opens `libcuda.so` first, which on
//! a path with a toolkit's `stubs` folder is a stub. The CUDA runtime, and so torch, opens only
//! `libcuda.so.1`.

use std::ffi::c_void;
use std::mem::transmute;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;

/// `None` where there is no NVIDIA driver.
pub(crate) fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: loading the library runs only its own initialisers.
    let open = || unsafe { Library::new("libcuda.so.1") }.ok();
    LIBRARY.get_or_init(open).as_ref()
}

/// The address of a function, unless the driver is too old to have it.
#[cold]
pub(crate) fn find(name: &str) -> Option<usize> {
    // SAFETY: only the address is taken, and the library is never closed.
    let symbol = unsafe { library()?.get::<*const c_void>(name) };
    Some(*symbol.ok()? as usize)
}

/// Calls a driver function with the types that cudarc declares for it, and gives its `CUresult`.
macro_rules! raw_call {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let address = *ADDRESS.get_or_init(|| $crate::symbols::find(stringify!($name)));
        let declared: unsafe fn($($crate::symbols::inferred!($argument)),*) -> _ =
            cudarc::driver::sys::$name;
        $crate::symbols::Declared::call_at(declared, address, ($($argument,)*))
    }};
}

macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}
pub(crate) use {inferred, raw_call};

/// The type of one of cudarc's wrappers, which have the arguments of the C functions.
pub(crate) trait Declared {
    type Arguments;

    /// # Safety
    /// `address` is that of the function, and the arguments meet its contract.
    unsafe fn call_at(self, address: Option<usize>, arguments: Self::Arguments) -> CUresult;
}

macro_rules! declared {
    ($(($($kind:ident $value:ident),*))*) => {$(
        impl<$($kind),*> Declared for unsafe fn($($kind),*) -> CUresult {
            type Arguments = ($($kind,)*);

            #[inline(always)]
            unsafe fn call_at(self, address: Option<usize>, all: Self::Arguments) -> CUresult {
                let Some(address) = address else {
                    return CUresult::CUDA_ERROR_NOT_SUPPORTED;
                };
                let ($($value,)*) = all;
                // SAFETY: by this function's contract.
                unsafe {
                    let function: unsafe extern "C" fn($($kind),*) -> CUresult = transmute(address);
                    function($($value),*)
                }
            }
        }
    )*};
}
declared! {
    ()
    (A a)
    (A a, B b)
    (A a, B b, C c)
    (A a, B b, C c, D d)
    (A a, B b, C c, D d, E e)
    (A a, B b, C c, D d, E e, F f)
}
