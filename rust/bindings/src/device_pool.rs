//! The pool behind `pinhold.torch.mem_pool`.

use std::sync::OnceLock;

use pinhold_core::device::{Heap, Registration};
use pinhold_core::{Pool, PoolId};
use pyo3::prelude::*;

use crate::backend::Backend;
use crate::errors::PinholdError;
use crate::gil::{detached, drop_detached, without_gil};
use crate::shim::{self, SLOTS, Slot};

/// It comes before torch's pool, which needs its entry points, and is opened with that pool's id.
#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct DevicePool {
    open: OnceLock<(&'static Heap, Pool)>,
    slot: Slot,
}

#[pymethods]
impl DevicePool {
    #[new]
    fn new() -> PyResult<Self> {
        let slot = Slot::take().ok_or_else(|| {
            PinholdError::new_err(format!(
                "a process can have {SLOTS} pools from mem_pool() at once: drop one first"
            ))
        })?;
        let open = OnceLock::new();
        Ok(Self { open, slot })
    }

    #[staticmethod]
    fn device_bytes(py: Python<'_>, device: i32) -> PyResult<usize> {
        detached(py, || {
            // The entry points would fall back to simulated memory.
            Backend::for_torch()?.connect(false)?;
            shim::heap(device)?.memory().map(|m| m.total)
        })
    }

    fn entry_points(&self) -> (usize, usize) {
        self.slot.entry_points()
    }

    fn open(
        &self,
        py: Python<'_>,
        device: i32,
        id: (u64, u64),
        name: &str,
        limit: Option<usize>,
    ) -> PyResult<()> {
        detached(py, || {
            let heap = shim::heap(device)?;
            let pool = heap.create_pool(PoolId(id.0, id.1), name, limit)?;
            self.slot
                .serve(self.open.get_or_init(|| (heap, pool)).1.id());
            Ok::<_, pinhold_core::Error>(())
        })
    }

    /// In the order in which they were made.
    fn segment_sizes(&self, py: Python<'_>) -> Vec<usize> {
        let segments = |(heap, pool): &(&Heap, Pool)| heap.segments(Some(pool.id()));
        let mut segments = without_gil(py, || self.open.get().map_or_else(Vec::new, segments));
        segments.sort_by_key(|segment| segment.serial);
        segments.iter().map(|segment| segment.len).collect()
    }

    fn set_registered(&self, py: Python<'_>, symmetric: bool, registered: bool) {
        let how = match symmetric {
            true => Registration::Symmetric,
            false => Registration::Local,
        };
        without_gil(py, || match self.open.get() {
            Some((heap, pool)) if registered => heap.register(pool.id(), how),
            Some((heap, pool)) => heap.deregister(pool.id(), how),
            None => {}
        });
    }
}

impl Drop for DevicePool {
    fn drop(&mut self) {
        drop_detached(self.open.take());
    }
}
