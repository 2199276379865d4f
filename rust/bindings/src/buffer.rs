//! `pinhold.Buffer`.

use pinhold_core::Allocation;
use pyo3::prelude::*;

use crate::allocator::Allocator;
use crate::errors::{detached, interruptible};
use crate::memory::{BaseBuffer, Memory, Owner};

/// Pinned bytes. Supports the buffer protocol, DLPack and `with`.
#[pyclass(frozen, extends = BaseBuffer, module = "pinhold")]
pub(crate) struct Buffer;

impl Buffer {
    pub fn new<'py>(
        allocator: &Bound<'py, Allocator>,
        allocation: Allocation,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, allocator) = (allocator.py(), allocator.clone().unbind());
        let base = BaseBuffer::new(py, Owner::Pinned(allocation), Some(allocator))?;
        Bound::new(py, PyClassInitializer::from(base).add_subclass(Self))
    }
}

fn pinned<'a>(memory: &'a Bound<'_, Memory>) -> &'a Allocation {
    match &*memory.get().owner {
        Owner::Pinned(allocation) => allocation,
        Owner::Symmetric(_) => unreachable!("a Buffer is made of pinned memory"),
    }
}

#[pymethods]
impl Buffer {
    /// Whether all work recorded on streams is done, and no collective holds it. A graph's replays are not seen.
    fn is_idle(slf: &Bound<'_, Self>) -> PyResult<bool> {
        let memory = slf.as_super().get().memory(slf.py())?;
        let allocation = pinned(&memory);
        detached(slf.py(), || allocation.is_idle())
    }

    /// Waits until `is_idle()`.
    fn wait(slf: &Bound<'_, Self>) -> PyResult<()> {
        let memory = slf.as_super().get().memory(slf.py())?;
        let allocation = pinned(&memory);
        interruptible(slf.py(), |interrupt| allocation.wait(interrupt))
    }
}
