//! `--report`: each pool's peak, its waste, and what still holds its bytes. It needs no GIL, since a
//! process that SIGTERM ends may never give that up.

use std::iter::once;

use pinhold_core::parts::{Ended, ended_pools, pools_as_last_seen};
use pinhold_core::{BlockReport, Bytes, Detail, Hold, PoolReport};
use pinhold_os::{SigtermWatcher, write_to_stderr};
use pyo3::prelude::*;

use crate::gil::without_gil;
use crate::process;
use crate::table::{printable, table};

const HEADINGS: [&str; 5] = [
    "pool",
    "peak reserved",
    "peak in use",
    "waste",
    "still held",
];
const HOLDERS: [(Hold, &str); 6] = [
    (Hold::Owner, "live allocations"),
    (Hold::Graph, "graphs"),
    (Hold::Collective, "collectives not waited for"),
    (Hold::Stream, "unfinished streams"),
    (Hold::Peer, "other processes"),
    (Hold::Registration, "a registration"),
];

/// Empty if nothing was ever reserved.
fn report(pools: fn(Detail) -> Vec<PoolReport>) -> String {
    let pools = pools(Detail::Blocks);
    let live = pools.iter().filter(|it| it.stats.reserved_bytes.peak > 0);
    let rows = Vec::from_iter((live.map(live_row)).chain(ended_pools().iter().map(ended_row)));
    let spills = String::from_iter(pools.iter().filter_map(spill_line));
    if rows.is_empty() && spills.is_empty() {
        return String::new();
    }
    let rows = once(HEADINGS.map(String::from).into()).chain(rows);
    format!(
        "{}\n{}\n{spills}",
        title(),
        table(rows.collect(), vec![0, 4])
    )
}

fn title() -> String {
    let facts = process::facts();
    let who = match facts.rank {
        Some(rank) => format!("rank {}", printable(&rank)),
        None => format!("process {}", std::process::id()),
    };
    let host = (facts.host).and_then(|host| host.stats_as_last_seen());
    match host.filter(|(_, stats)| stats.driver_allocations > 0) {
        None => format!("pinhold ({who})"),
        Some((backend, stats)) => format!(
            "pinhold ({who}, {backend}): peak pinned {}, driver allocations {}",
            Bytes(stats.reserved_bytes.peak as usize),
            stats.driver_allocations
        ),
    }
}

fn live_row(pool: &PoolReport) -> Vec<String> {
    let held = HOLDERS.map(|(hold, words)| {
        let is_its = |block: &&BlockReport| block.holds[0] == hold && !block.is_asleep;
        let bytes = pool.blocks.iter().filter(is_its).map(|block| block.len);
        (bytes.sum(), format!("by {words}"))
    });
    let all = (held.into_iter()).chain([(pool.stats.sleeping_bytes, "asleep".into())]);
    let parts = (all.filter(|&(bytes, _)| bytes > 0)).map(|(n, why)| format!("{} {why}", Bytes(n)));
    let held = parts
        .reduce(|a, b| format!("{a}, {b}"))
        .unwrap_or("nothing".into());
    let peaks = [pool.stats.reserved_bytes, pool.stats.active_bytes].map(|it| it.peak as usize);
    row(pool.kind, pool.device, &pool.name, peaks, held)
}

fn spill_line(pool: &PoolReport) -> Option<String> {
    let spilled = Some(pool.stats.spilled_bytes).filter(|it| it.peak > 0)?;
    Some(format!(
        "  GPU {} has spilled to host memory: {} at the peak, and {} now\n",
        pool.device?,
        Bytes(spilled.peak as usize),
        Bytes(spilled.current as usize)
    ))
}

fn ended_row(pool: &Ended) -> Vec<String> {
    let held = match pool.count {
        1 => "nothing: ended".into(),
        count => format!("nothing: the largest of {count} that ended"),
    };
    row(pool.kind, pool.device, &pool.name, pool.peaks, held)
}

fn row(
    kind: &str,
    device: Option<u32>,
    name: &str,
    [reserved, active]: [usize; 2],
    held: String,
) -> Vec<String> {
    let ordinal = device.map_or(String::new(), |device| format!(" {device}"));
    let waste = reserved.saturating_sub(active);
    let share = 100.0 * waste as f64 / reserved as f64;
    vec![
        format!("{kind}{ordinal}: {name}"),
        Bytes(reserved).to_string(),
        Bytes(active).to_string(),
        format!("{} ({share:.0}%)", Bytes(waste)),
        held,
    ]
}

#[pyfunction]
pub(crate) fn exit_report(py: Python<'_>) -> String {
    without_gil(py, || report(pinhold_core::pools))
}

/// Prints the report before SIGTERM's default action, while it is running. Python does not know of
/// the handler, so a library that installs its own only over the default still does.
#[pyclass(module = "pinhold._native")]
#[derive(Default)]
pub(crate) struct SigtermReport(Option<SigtermWatcher>);

#[pymethods]
impl SigtermReport {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Also in a forked child.
    fn resume(&mut self) {
        if !self.0.as_ref().is_some_and(SigtermWatcher::is_here) {
            self.0 = None;
            self.0 = SigtermWatcher::start(|| write_to_stderr(&report(pools_as_last_seen))).ok();
        }
        self.catch();
    }

    /// For when the program may have given SIGTERM its default action back.
    fn catch(&self) {
        if self.0.is_some() {
            SigtermWatcher::catch();
        }
    }

    /// If SIGTERM has come, this does not return.
    fn pause(&mut self) {
        self.0 = None;
    }
}
