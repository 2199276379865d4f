//! Answering `pinhold top` and `pinhold dump`, and asking for them. Each answer is JSON.
//!
//! They are for processes that are stuck, so no answer depends on the GIL. A snapshot tries for it
//! only to describe torch's stacks, and otherwise goes without them.

use std::os::fd::{IntoRawFd, OwnedFd, RawFd};

use pinhold_core::Detail;
use pinhold_core::parts::pools_as_last_seen;
use pinhold_ipc::inspection::{self, Responder};
use pinhold_os::unless_exiting;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use serde::Serialize;

use crate::pools::{PoolRow, pool_rows};
use crate::{own_threads, process, snapshot};

#[derive(Serialize)]
struct Summary {
    rank: Option<String>,
    pools: Vec<PoolRow>,
}

fn answer(question: &[u8]) -> Option<Vec<u8>> {
    unless_exiting(|| match question {
        b"pools" => {
            let (rank, pools) = (
                process::facts().rank,
                pool_rows(pools_as_last_seen(Detail::Totals)),
            );
            serde_json::to_vec(&Summary { rank, pools }).ok()
        }
        b"snapshot" => serde_json::to_vec(&snapshot::take_unattached()).ok(),
        _ => None,
    })?
}

/// Answers while it is running. Where the system refuses a socket or a thread, the process is not seen.
#[pyclass(module = "pinhold._native")]
pub(crate) struct Inspection(Option<Responder>);

#[pymethods]
impl Inspection {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        own_threads::watch_for_exit(py).map(|()| Self(None))
    }

    /// Also in a forked child, which answers for itself.
    fn resume(&mut self) {
        if !self.0.as_mut().is_some_and(Responder::resume) {
            self.0 = Responder::open(answer).ok();
        }
    }

    /// Ends its thread. Callers wait meanwhile.
    fn pause(&mut self) {
        self.0.iter_mut().for_each(Responder::pause);
    }
}

/// The id and the socket's name of each process of this user that may answer.
#[pyfunction]
pub(crate) fn inspectable_processes() -> PyResult<Vec<(u32, String)>> {
    Ok(inspection::list()?)
}

/// A socket to read the answer from, which the caller must close. `None` if it cannot be asked now.
#[pyfunction]
pub(crate) fn ask_process(name: &str, question: &[u8]) -> PyResult<Option<RawFd>> {
    match inspection::ask(name, question) {
        Ok(socket) => Ok(socket.map(OwnedFd::into_raw_fd)),
        Err(pinhold_ipc::Error::Os(step, error)) => {
            Err(PyOSError::new_err(format!("{step}: {error}")))
        }
        Err(_) => Ok(None),
    }
}
