//! This process's endpoints.

use std::sync::{Arc, Weak};

use pinhold_core::driver::SharingDriver;
use pinhold_os::PerProcess;
use pinhold_os::sync::{Mutex, MutexGuard, lock};

use crate::endpoint::Endpoint;
use crate::error::Result;

/// An endpoint, and whether it may be shared.
type Listed = (Weak<Endpoint>, bool);

fn listed() -> MutexGuard<'static, Vec<Listed>> {
    static ALL: PerProcess<Mutex<Vec<Listed>>> = PerProcess::new();
    lock(ALL.get_or_init(Mutex::default))
}

/// The process's endpoint on `device`, or on the current one. Every world there, and torch's
/// backend, share it, and so their buffers. A driver that is not `common` gets a new one.
pub fn endpoint_of_process(
    driver: Arc<dyn SharingDriver>,
    device: Option<u32>,
    common: bool,
) -> Result<Arc<Endpoint>> {
    let device = device.map_or_else(|| driver.current_device(), Ok)?;
    let mut all = listed();
    all.retain(|(endpoint, _)| endpoint.strong_count() > 0);
    let shared = all.iter().filter(|&&(_, shared)| shared && common);
    let mut shared = shared.filter_map(|(endpoint, _)| endpoint.upgrade());
    if let Some(found) = shared.find(|e| (e.backend(), e.device()) == (driver.name(), device)) {
        return Ok(found);
    }
    let endpoint = Endpoint::open(driver, device)?;
    all.push((Arc::downgrade(&endpoint), common));
    Ok(endpoint)
}

/// The sum over the endpoints from [`endpoint_of_process`].
pub fn active_allocations() -> Result<usize> {
    let all: Vec<_> = listed().iter().filter_map(|(e, _)| e.upgrade()).collect();
    all.iter().map(|each| each.active_allocations()).sum()
}
