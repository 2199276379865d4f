//! A Python object as a store.

use pinhold_symm::{Result, Store, Wait};
use pyo3::prelude::*;

/// Has `set(rank, info)` and `get(rank)`.
pub(super) struct PythonStore {
    pub object: Py<PyAny>,
    /// What the object raised. To the caller of the store it looked like an interruption.
    pub raised: Option<PyErr>,
}

impl PythonStore {
    fn call<T>(&mut self, f: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        let result = Python::try_attach(|py| f(self.object.bind(py))).transpose();
        let result = result.map_err(|error| self.raised = Some(error));
        (result.ok().flatten()).ok_or(pinhold_core::Error::Interrupted.into())
    }
}

impl Store for PythonStore {
    fn set(&mut self, rank: usize, info: &str) -> Result<()> {
        self.call(|store| store.call_method1("set", (rank, info)).map(drop))
    }

    fn get(&mut self, rank: usize, _: &mut Wait) -> Result<Option<String>> {
        self.call(|store| store.call_method1("get", (rank,))?.extract())
    }
}
