//! Endpoints.

use std::path::PathBuf;
use std::sync::Arc;

use pinhold_symm::{Directory, Store};
use pyo3::prelude::*;

use super::buffer::{Buffer, buffer};
use super::store::PythonStore;
use super::team::{RankTable, Team};
use crate::backend::Backend;
use crate::gil::{Detached, detached, waiting};
use crate::pools::{StatsDict, stats_dict};
use crate::stream;

pub(crate) fn open(
    backend: &Backend,
    device: Option<u32>,
) -> pinhold_symm::Result<Arc<pinhold_symm::Endpoint>> {
    pinhold_symm::endpoint_of_process(backend.connect(false)?, device, backend.is_named())
}

#[pyfunction]
pub(crate) fn active_allocations(py: Python<'_>) -> PyResult<usize> {
    detached(py, pinhold_symm::active_allocations)
}

#[pyfunction]
pub(crate) fn node() -> String {
    pinhold_symm::node()
}

#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct Endpoint(Detached<Arc<pinhold_symm::Endpoint>>);

#[pymethods]
impl Endpoint {
    #[new]
    fn new(backend: &Bound<'_, PyAny>, device: Option<u32>) -> PyResult<Self> {
        let (py, backend) = (backend.py(), Backend::extract(backend)?);
        let endpoint = detached(py, || open(&backend, device))?;
        Ok(Self(Detached::new(endpoint)))
    }

    #[getter]
    fn backend(&self) -> &'static str {
        self.0.backend()
    }

    #[getter]
    fn device(&self) -> u32 {
        self.0.device()
    }

    /// `store` is a directory, or a [`PythonStore`].
    fn assemble(
        &self,
        store: &Bound<'_, PyAny>,
        rank: usize,
        size: usize,
        timeout: f64,
    ) -> PyResult<(RankTable, Team)> {
        let (py, path) = (store.py(), store.extract::<PathBuf>().ok());
        let mut python = PythonStore {
            object: store.clone().unbind(),
            raised: None,
        };
        let assembled = waiting(py, timeout, |wait| {
            let store: &mut dyn Store = match path {
                Some(path) => &mut Directory::new(&path)?,
                None => &mut python,
            };
            pinhold_symm::RankTable::assemble(&self.0, store, rank, size, wait)
        });
        let (rank_table, team) = python.raised.map_or(assembled, Err)?;
        Ok((RankTable(Detached::new(rank_table)), Team::new(team)))
    }

    fn allocate<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Buffer<'py>> {
        buffer(py, detached(py, || self.0.allocate(size))?)
    }

    fn allocate_internal<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Buffer<'py>> {
        buffer(py, detached(py, || self.0.allocate_internal(size))?)
    }

    fn constant<'py>(
        &self,
        py: Python<'py>,
        words: Vec<i64>,
        timeout: f64,
    ) -> PyResult<Buffer<'py>> {
        let words: Vec<_> = words.into_iter().map(i64::cast_unsigned).collect();
        let constant = waiting(py, timeout, |wait| self.0.constant(&words, wait))?;
        buffer(py, constant)
    }

    fn record_stream(&self, address: usize, stream: &Bound<'_, PyAny>) -> PyResult<bool> {
        let (py, stream) = (stream.py(), stream::extract(stream)?);
        detached(py, || self.0.record_stream(address, stream))
    }

    fn stats(&self, py: Python<'_>) -> PyResult<StatsDict> {
        Ok(stats_dict(&detached(py, || self.0.stats())?))
    }

    fn trim(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || self.0.trim())
    }
}
