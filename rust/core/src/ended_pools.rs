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
    /// Of reserved and of active bytes.
    pub peaks: [usize; 2],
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
    let is_graph = pool.role == Role::Graph;
    let (mut rows, name) = (rows(), if is_graph { "graph" } else { &pool.name });
    let is_it = |row: &Ended| (row.kind, row.device, &*row.name) == (kind, device, name);
    let old = rows.extract_if(.., |row| is_it(row)).next();
    let (count, peaks) = old.map_or((1, peaks), |old| (old.count + 1, peaks.max(old.peaks)));
    let (at, name) = (rows.partition_point(|row| row.peaks > peaks), name.into());
    rows.insert(
        at,
        Ended {
            kind,
            device,
            name,
            count,
            peaks,
        },
    );
    rows.truncate(MOST_ROWS);
}

/// Largest first.
pub fn ended_pools() -> Vec<Ended> {
    rows().clone()
}
