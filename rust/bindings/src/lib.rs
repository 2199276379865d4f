//! The Python module `pinhold._native`, and the C entry points for torch. Conversions only.

mod allocator;
mod backend;
mod buffer;
mod errors;
mod simulated;
mod stream;
mod system;
mod torch_abi;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::allocator::Allocator;
    #[pymodule_export]
    use crate::buffer::Buffer;
    #[pymodule_export]
    use crate::simulated::{Gpu, GpuBuffer, GpuGraph, GpuStream};
    #[pymodule_export]
    use crate::system::{format_bytes, huge_pages_work, memory, survey};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
