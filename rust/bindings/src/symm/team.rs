//! Rank tables and teams.

use std::sync::{Arc, Mutex};

use pinhold_core::lock;
use pinhold_symm::{Channel, Error, Handle, Operation, Result};
use pyo3::prelude::*;

use super::buffer::{Buffer, buffer};
use crate::gil::{Detached, detached, waiting, without_gil};
use crate::stream;

#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct RankTable(pub(super) Detached<pinhold_symm::RankTable>);

#[pymethods]
impl RankTable {
    fn team(&self, py: Python<'_>, ranks: Vec<usize>, timeout: f64) -> PyResult<Team> {
        waiting(py, timeout, |wait| self.0.team(&ranks, wait)).map(Team::new)
    }
}

/// Empty once it is closed. Calls that are under way keep the team until they have failed.
#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct Team(Detached<Mutex<Option<Arc<pinhold_symm::Team>>>>);

impl Team {
    pub(super) fn new(team: pinhold_symm::Team) -> Self {
        Self(Detached::new(Mutex::new(Some(Arc::new(team)))))
    }

    /// To be called, and dropped, without the GIL.
    fn open(&self) -> Result<Arc<pinhold_symm::Team>> {
        lock(&self.0).clone().ok_or(Error::Closed)
    }
}

#[pymethods]
impl Team {
    fn gpus(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || self.open().map(|team| team.gpus()))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.open()?.check())
    }

    fn is_unusable(&self, py: Python<'_>) -> bool {
        without_gil(py, || self.open().map_or(true, |team| team.is_unusable()))
    }

    fn abort(&self, py: Python<'_>) {
        without_gil(py, || self.open().iter().for_each(|team| team.abort()));
    }

    fn close(&self, py: Python<'_>) {
        let team = lock(&self.0).take();
        without_gil(py, || team.into_iter().for_each(|team| team.close()));
    }

    fn gather(
        &self,
        py: Python<'_>,
        call: &str,
        values: Vec<u64>,
        timeout: f64,
    ) -> PyResult<Vec<Vec<u64>>> {
        waiting(py, timeout, |wait| self.open()?.gather(call, &values, wait))
    }

    /// The handle, and where the allocation starts.
    fn rendezvous(&self, py: Python<'_>, address: usize, timeout: f64) -> PyResult<(u64, usize)> {
        let paired = waiting(py, timeout, |wait| {
            pinhold_symm::rendezvous(&*self.open()?, address, 0, wait)
        })?;
        Ok((paired.handle.to_bits(), paired.place.address))
    }

    fn view<'py>(&self, py: Python<'py>, handle: u64, rank: usize) -> PyResult<Buffer<'py>> {
        let view = detached(py, || self.open()?.view(Handle::from_bits(handle), rank))?;
        buffer(py, view)
    }

    /// The operation is "barrier", "put" or "take", and the other rank. With no `channel` it is
    /// pinhold's own, and with no `stream` the host waits.
    fn signal(
        &self,
        py: Python<'_>,
        operation: (String, usize),
        channel: Option<u16>,
        stream: Option<&Bound<'_, PyAny>>,
        timeout: f64,
    ) -> PyResult<()> {
        let operation = match (&*operation.0, operation.1) {
            ("put", rank) => Operation::Put(rank),
            ("take", rank) => Operation::Take(rank),
            _ => Operation::Barrier,
        };
        let channel = channel.map_or(Channel::Internal, Channel::Team);
        let stream = stream.map(stream::extract).transpose()?;
        waiting(py, timeout, |wait| match stream {
            Some(stream) => operation.enqueue(&*self.open()?, channel, stream, wait),
            None => operation.perform(&*self.open()?, channel, wait),
        })
    }
}
