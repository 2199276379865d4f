//! Sleep and wake, for the pools of both device allocators.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use pinhold_core::device::{Heap, Kept, SleepRequest, Sleeper};
use pinhold_core::{Allocation, PoolId, Result};
use pinhold_os::sync::lock_anyway;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::allocator::Allocator;
use crate::card::torch_driver;
use crate::gil::{Detached, detached, without_gil};
use crate::shim::{ALLOCATOR, TORCH_ALLOCATOR};

type Id = (u64, u64);
/// `None` stands for all pools.
type Pools = Option<HashSet<Id>>;

fn has(pools: &Pools, pool: PoolId) -> bool {
    (pools.as_ref()).is_none_or(|pools| pools.contains(&(pool.0, pool.1)))
}

fn sleeper() -> Result<Sleeper<'static>> {
    Ok(Sleeper {
        allocator: TORCH_ALLOCATOR.get().copied(),
        supplier: &ALLOCATOR,
        driver: &**torch_driver()?,
    })
}

fn torch_heaps() -> impl Iterator<Item = &'static Heap> {
    TORCH_ALLOCATOR
        .get()
        .into_iter()
        .flat_map(|all| all.heaps())
}

/// The sent blocks that have a message on its way. Other threads add to it during a sleep or a wake.
#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct AwaitedBlocks(Mutex<HashSet<usize>>);

#[pymethods]
impl AwaitedBlocks {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn add(&self, addresses: Vec<usize>) {
        lock_anyway(&self.0).extend(addresses);
    }
}

impl AwaitedBlocks {
    fn has(&self, address: usize) -> bool {
        lock_anyway(&self.0).contains(&address)
    }
}

/// The bytes released and copied, and those kept by their reasons. `live` has the starts and ends of the
/// blocks that torch's own allocator has in some segments.
#[pyfunction]
pub(crate) fn sleep(
    host: &Bound<'_, Allocator>,
    pools: Pools,
    discarded_pools: Pools,
    discarded_blocks: HashSet<usize>,
    live: HashMap<usize, Vec<(usize, usize)>>,
    awaited_blocks: &AwaitedBlocks,
    are_registered: bool,
) -> PyResult<(usize, usize, HashMap<&'static str, usize>)> {
    let ranges = |all: Vec<_>| all.into_iter().map(|(start, end)| start..end).collect();
    let live = live
        .into_iter()
        .map(|(at, all)| (at, ranges(all)))
        .collect();
    let (py, host) = (host.py(), host.get().core());
    let report = detached(py, || {
        let request = SleepRequest {
            wanted: &|pool| has(&pools, pool),
            is_discarded: &|pool, at| has(&discarded_pools, pool) || discarded_blocks.contains(&at),
            live: &live,
            is_awaited: &|at| awaited_blocks.has(at),
            are_registered,
        };
        sleeper()?.sleep(host, &request)
    })?;
    let name = |reason| match reason {
        Kept::Sent => "sent",
        Kept::Registered => "registered",
        Kept::External => "external",
        Kept::EntryPoints => "entry points",
    };
    let kept = report.kept.into_iter().map(|(why, len)| (name(why), len));
    Ok((report.released, report.copied, kept.collect()))
}

#[pyfunction]
pub(crate) fn wake(py: Python<'_>, pools: Pools) -> PyResult<()> {
    detached(py, || sleeper()?.wake(&|pool| has(&pools, pool)))
}

#[pyfunction]
pub(crate) fn end_spills(py: Python<'_>, awaited_blocks: &AwaitedBlocks) -> PyResult<()> {
    detached(py, || sleeper()?.end_spills(&|at| awaited_blocks.has(at)))
}

#[pyfunction]
pub(crate) fn is_asleep(py: Python<'_>, pool: Id) -> PyResult<bool> {
    detached(py, || {
        sleeper().map(|it| it.is_asleep(PoolId(pool.0, pool.1)))
    })
}

/// The device, address and sleeping bytes of each of torch's segments that has any.
#[pyfunction]
pub(crate) fn sleeping_segments(py: Python<'_>) -> Vec<(u32, usize, usize)> {
    without_gil(py, || {
        let (all, mut rows) = (
            TORCH_ALLOCATOR.get().map_or(&*ALLOCATOR, |it| it),
            Vec::new(),
        );
        for heap in all.heaps().filter(|heap| heap.sleeping() > 0) {
            let asleep = heap.segments(None).into_iter().filter(|it| it.sleeping > 0);
            rows.extend(asleep.map(|it| (heap.ordinal(), it.address, it.sleeping)));
        }
        rows
    })
}

/// Has a graph's pool or a new `MemPool` keep to pages, whatever `expandable_segments` says.
#[pyfunction]
pub(crate) fn use_pages(py: Python<'_>, pool: Id) {
    without_gil(py, || {
        torch_heaps().for_each(|heap| heap.use_pages(PoolId(pool.0, pool.1)))
    });
}

#[pyfunction]
pub(crate) fn note_deregistered(py: Python<'_>, pool: Id) {
    without_gil(py, || {
        torch_heaps().for_each(|heap| heap.set_listed_for_nccl(PoolId(pool.0, pool.1), false));
    });
}

/// The pinned copy of some sleeping bytes, for numpy.
#[pyclass(frozen, module = "pinhold._native")]
pub(crate) struct Backup {
    copy: Detached<Arc<Allocation>>,
    offset: usize,
    len: usize,
}

#[pymethods]
impl Backup {
    #[staticmethod]
    fn find(py: Python<'_>, address: usize, len: usize) -> PyResult<Option<Self>> {
        let bytes = address..address.saturating_add(len);
        let found = detached(py, || sleeper().map(|it| it.backup(bytes)))?;
        Ok(found.map(|(copy, offset)| Self {
            copy: Detached::new(copy),
            offset,
            len,
        }))
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.len,))?;
        interface.set_item("data", (self.copy.as_ptr() as usize + self.offset, false))?;
        Ok(interface)
    }
}
