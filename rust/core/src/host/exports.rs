//! The peer hold on blocks that other processes can open.

use std::io::ErrorKind;
use std::time::Instant;

use pinhold_ipc::shared_blocks::{ExportId, Exporter, MOST_EXPORTS};
use pinhold_os::PageFile;

use super::block::{BlockId, Extra};
use super::block_table::BlockTable;
use crate::driver::DriverError;
use crate::error::{Error, Result};
use crate::holds::{HoldTracker, TableLock};

/// The share of a run of growth that may go to asking about exports, at a system call for each.
const POLL_SHARE: u32 = 8;
/// So few are asked about at every growth.
const FEW_EXPORTS: usize = 8;

#[derive(Default)]
pub(super) struct Exports {
    exporter: Option<Exporter>,
    /// The blocks that are freed here, and were open elsewhere when last asked about.
    outstanding: Vec<(BlockId, ExportId)>,
    next_poll: Option<Instant>,
}

impl Exports {
    /// Lets other processes open `size` bytes of an owned block, whose pages are in `file`.
    pub fn export(
        &mut self,
        table: &TableLock<BlockTable>,
        file: Option<&PageFile>,
        block: BlockId,
        size: usize,
    ) -> Result<Extra> {
        let mut locked = table.lock();
        let span = locked.uncacheable(block).span;
        let (Some((pages, offset)), Some(file)) = (locked.segments.pages_of(span), file) else {
            return Err(DriverError::new(
                "this memory cannot be shared: the driver refused to pin shared pages, so it came \
                 from the driver's own allocator. Run pinhold doctor",
            )
            .into());
        };
        drop(locked);
        let export = |exporter: &mut Option<Exporter>| {
            match exporter {
                Some(exporter) => exporter,
                None => exporter.insert(Exporter::new(file)?),
            }
            .export(&pages, offset..offset + size)
        };
        let exported = export(&mut self.exporter).or_else(|_| {
            self.poll(table);
            export(&mut self.exporter)
        });
        let (id, own) = exported.map_err(|error| match error.kind() {
            ErrorKind::QuotaExceeded => Error::TooManyShared(MOST_EXPORTS),
            _ => DriverError::os("sharing pages through /proc", &error).into(),
        })?;
        Ok(Extra::Exported(id, own))
    }

    /// Ends the peer hold of a block that this process has let go of, now or by a later poll.
    pub fn release(&mut self, table: &TableLock<BlockTable>, block: BlockId, id: ExportId) {
        if (self.exporter.as_mut()).is_some_and(|exporter| exporter.try_end(id)) {
            table.lock().update(block, |holds| holds.peers = 0);
        } else {
            self.outstanding.push((block, id));
        }
    }

    pub fn poll(&mut self, table: &TableLock<BlockTable>) {
        let started = Instant::now();
        for (block, id) in std::mem::take(&mut self.outstanding) {
            self.release(table, block, id);
        }
        let is_slow = self.outstanding.len() > FEW_EXPORTS;
        self.next_poll = is_slow.then(|| started + POLL_SHARE * started.elapsed());
    }

    /// [`poll`](Self::poll), unless a long one has only just found them open.
    pub fn poll_if_due(&mut self, table: &TableLock<BlockTable>) {
        if self.next_poll.is_none_or(|next| Instant::now() >= next) {
            self.poll(table);
        }
    }
}
