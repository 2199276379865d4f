//! The holds behind `pinhold.Work`.

use std::sync::{Arc, Mutex, OnceLock};

use pinhold_core::{Driver, Error, Result, lock};
use pyo3::prelude::*;

use crate::backend::Backend;
use crate::gil::{Detached, detached, interruptible};
use crate::stream;

/// The lock is taken only without the GIL.
#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct Collective {
    holds: Detached<Mutex<pinhold_core::Collective>>,
    /// Keeps the stream until the holds have been dropped.
    stream: OnceLock<Py<PyAny>>,
}

/// Connecting asks the driver about every GPU, which is too slow for each collective.
fn driver_of(backend: Backend) -> Result<Arc<dyn Driver>> {
    static AUTO: pinhold_os::PerProcess<Arc<dyn Driver>> = pinhold_os::PerProcess::new();
    let connect = || Ok(backend.connect(false)? as Arc<dyn Driver>);
    match backend {
        Backend::Auto => AUTO.get_or_try_init(connect).cloned(),
        _ => connect(),
    }
}

#[pymethods]
impl Collective {
    #[new]
    fn new() -> Self {
        Self {
            holds: Detached::new(Mutex::default()),
            stream: OnceLock::new(),
        }
    }

    fn hold(&self, py: Python<'_>, address: usize) -> PyResult<bool> {
        detached(py, || lock(&self.holds).hold(address))
    }

    fn run_on(&self, backend: &Bound<'_, PyAny>, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let (backend, name) = (Backend::extract(backend)?, stream::extract(stream)?);
        self.stream.get_or_init(|| stream.clone().unbind());
        let run_on = || lock(&self.holds).run_on(driver_of(backend)?, name);
        detached(stream.py(), run_on)
    }

    /// With no `stream` the host waits.
    fn wait(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let stream = stream.map(stream::extract).transpose()?;
        interruptible(py, |interrupt| match stream {
            Some(stream) => lock(&self.holds).wait_on(stream),
            // The lock is let go before signal handlers run, since one may wait for this too.
            None => loop {
                let outcome = lock(&self.holds).wait(&mut || true);
                if !matches!(outcome, Err(Error::Interrupted)) || interrupt() {
                    break outcome;
                }
            },
        })
    }
}
