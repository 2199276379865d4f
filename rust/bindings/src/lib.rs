//! The Python module `pinhold._native`, and the C entry points for torch. Conversions only.

mod allocator;
mod backend;
mod buffer;
mod captures;
mod card;
mod collective;
mod device_pool;
mod dlpack;
mod errors;
mod exit_report;
mod frames;
mod gil;
mod history;
mod inspection;
mod keep_alive;
mod memory;
mod own_threads;
mod pools;
mod process;
mod replay;
mod shim;
mod simulated;
mod sleep;
mod snapshot;
mod spill;
mod stream;
mod symm;
mod system;
mod table;
mod torch_abi;
mod torch_streams;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        allocator::Allocator,
        buffer::{Buffer, open_buffer, send_buffer},
        captures::{
            EndingCapture, after_capture_begins, after_capture_fails, before_capture_ends,
            capture_id, release_from_graph,
        },
        card::{card_memory, card_users, torch_heap},
        collective::Collective,
        device_pool::DevicePool,
        exit_report::{SigtermReport, exit_report},
        history::keep_history,
        inspection::{Inspection, ask_process, inspectable_processes},
        memory::BaseBuffer,
        pools::{Pool, Scope, pools},
        process::note_process,
        replay::replay,
        simulated::{Gpu, GpuBuffer, GpuGraph, GpuStream},
        sleep::{
            AwaitedBlocks, Backup, end_spills, is_asleep, note_deregistered, sleep,
            sleeping_segments, use_pages, wake,
        },
        snapshot::snapshot,
        spill::{set_spill_size, spilled, try_host_pages},
        symm::endpoint::{Endpoint, active_allocations, node},
        symm::team::{RankTable, Team},
        system::{cgroup_limit_and_zfs_arc, format_bytes, huge_pages_work, memory, survey},
        table::{printable, table},
        torch_abi::device::device_table,
        torch_abi::symmetric::symmetric_table,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const LARGEST_SNAPSHOT: u64 = pinhold_replay::MOST_BYTES;

    #[pymodule_export]
    const LONGEST_PACKET: usize = pinhold_ipc::inspection::LONGEST_PACKET;

    #[pymodule_export]
    const HANDLE_PREFIX: &[u8] = pinhold_core::device_ipc::HANDLE_PREFIX;

    /// Its own name is that of the pinned one.
    #[pymodule_init]
    fn add_symmetric_buffer(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let class = (module.py()).get_type::<crate::symm::buffer::SymmetricBuffer>();
        module.add("SymmetricBuffer", class)
    }
}
