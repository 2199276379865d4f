//! The peaks of pools that are gone, for a report at exit.

use pinhold_os::PerProcess;
use pinhold_os::sync::{Mutex, MutexGuard, lock};

use crate::info::PoolInfo;
use crate::stats::Stats;
use crate::types::Role;

/// A program may name a pool after each request.
const MOST_ROWS: usize = 64;

/// The pools of one name that have ended, by the one that reserved most.
#[derive(Clone, Debug)]
pub struct Ended {
    pub kind: &'static str,
    pub device: Option<u32>,
    pub name: String,
    pub count: u64,
    pub peak_reserved: usize,
    pub peak_active: usize,
}

/// No other lock is taken under this one.
fn rows() -> MutexGuard<'static, Vec<Ended>> {
    static ROWS: PerProcess<Mutex<Vec<Ended>>> = PerProcess::new();
    lock(ROWS.get_or_init(Mutex::default))
}

pub fn note_ended(pool: &PoolInfo, stats: &Stats) {
    let peaks = [stats.reserved_bytes, stats.active_bytes].map(|gauge| gauge.peak as usize);
    if peaks[0] == 0 {
        return;
    }
    let (kind, device) = (pool.allocator.kind, pool.allocator.device);
    let name = if pool.role == Role::Graph {
        "graph"
    } else {
        &pool.name
    };
    let mut rows = rows();
    let found = rows
        .iter()
        .position(|row| (row.kind, row.device, &*row.name) == (kind, device, name));
    let mut row = found.map_or_else(
        || Ended {
            kind,
            device,
            name: name.into(),
            count: 0,
            peak_reserved: 0,
            peak_active: 0,
        },
        |at| rows.remove(at),
    );
    row.count += 1;
    [row.peak_reserved, row.peak_active] = peaks.max([row.peak_reserved, row.peak_active]);
    let at = rows.partition_point(|other| other.peak_reserved > row.peak_reserved);
    rows.insert(at, row);
    rows.truncate(MOST_ROWS);
}

/// Largest first.
pub fn ended_pools() -> Vec<Ended> {
    rows().clone()
}
