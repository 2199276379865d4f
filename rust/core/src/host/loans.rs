//! The peer hold on blocks that other processes can open.

use std::io::ErrorKind;
use std::time::Instant;

use pinhold_ipc::shared_blocks::{ExportId, Exporter, MOST_EXPORTS, SharedBlock};

use super::allocation::{Block, Extra};
use super::heap::Heap;
use super::ledger::BlockId;
use crate::driver::DriverError;
use crate::{Error, Result, lock};

/// The share of a run of growth that may go to asking about loans, at a system call for each.
const SWEEP_SHARE: u32 = 8;
/// So few are asked about at every growth.
const FEW_LOANS: usize = 8;

/// Its lock is taken before the ledger's.
#[derive(Default)]
pub(super) struct Loans {
    lender: Option<Exporter>,
    /// The blocks that are freed here, and were open elsewhere when last asked about.
    outstanding: Vec<(BlockId, ExportId)>,
    next_sweep: Option<Instant>,
}

impl Heap {
    /// Lets other processes open an owned block.
    pub(super) fn lend_out(&self, block: &mut Block) -> Result<()> {
        let found = self.ledger().pages_of(block.id);
        let (Some((pages, offset)), Some(file)) = (found, self.pages.get()) else {
            return Err(DriverError::new(
                "this memory cannot be shared: the driver refused to pin shared pages, so it came \
                 from the driver's own allocator. Run pinhold doctor",
            )
            .into());
        };
        let lend = || {
            let lender = &mut lock(&self.loans).lender;
            let lender = match lender {
                Some(lender) => lender,
                None => lender.insert(Exporter::new(file)?),
            };
            lender.export(&pages, offset..offset + block.size)
        };
        let lent = lend().or_else(|_| {
            self.sweep_loans();
            lend()
        });
        let (id, loan) = lent.map_err(|error| match error.kind() {
            ErrorKind::QuotaExceeded => Error::TooManyShared(MOST_EXPORTS),
            _ => DriverError::os("sharing pages through /proc", &error).into(),
        })?;
        self.ledger().hold_for_peers(block.id);
        block.extra = Some(Box::new(Extra::Lent(id, loan)));
        Ok(())
    }

    /// Ends this process's part in the loan of a freed block.
    pub(super) fn leave_loan(&self, block: BlockId, id: ExportId, own: SharedBlock) {
        drop(own);
        let mut loans = lock(&self.loans);
        if loans.lender.as_mut().is_some_and(|l| l.try_end(id)) {
            self.ledger().clear_of_peers(block);
        } else {
            loans.outstanding.push((block, id));
        }
    }

    /// Ends the hold on each freed block that every other process has let go of.
    pub(super) fn sweep_loans(&self) {
        let loans = &mut *lock(&self.loans);
        let Some(lender) = &mut loans.lender else {
            return;
        };
        let started = Instant::now();
        let is_back = |&mut (_, id): &mut _| lender.try_end(id);
        for (block, _) in loans.outstanding.extract_if(.., is_back) {
            self.ledger().clear_of_peers(block);
        }
        let is_slow = loans.outstanding.len() > FEW_LOANS;
        loans.next_sweep = is_slow.then(|| started + SWEEP_SHARE * started.elapsed());
    }

    /// [`sweep_loans`](Self::sweep_loans), unless a long sweep has only just found them open.
    pub(super) fn sweep_loans_if_due(&self) {
        let next = lock(&self.loans).next_sweep;
        if next.is_none_or(|next| Instant::now() >= next) {
            self.sweep_loans();
        }
    }
}
