//! Tickets: how a process tells the others that it still uses something, with no message.
//!
//! Each endpoint has a shared table that only it writes. A ticket is valid while its slot has its
//! number. Numbers are never reused, so a slot can be, at once, and a late reader is still right.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pinhold_core::lock;
use pinhold_os::sync::Mutex;
use pinhold_os::{PageFile, Words};

use crate::error::Doing;
use crate::{Error, Result};

const SLOTS: u64 = 1 << 20;
const TABLE_BYTES: usize = 8 * SLOTS as usize;

/// Some endpoint's table. Its pages take memory only once they are used.
pub(crate) struct Table(Words<AtomicU64>);

impl Table {
    pub fn open(file: OwnedFd) -> Result<Self> {
        let words = PageFile::received(file, TABLE_BYTES);
        let words = words.and_then(|(file, all)| Words::map(&file, all));
        words.map(Self).doing("mapping a table of tickets")
    }

    fn slot(&self, number: u64) -> &AtomicU64 {
        &self.0[(number % SLOTS) as usize]
    }

    pub fn is_valid(&self, number: u64) -> bool {
        number >= SLOTS && self.slot(number).load(Ordering::Acquire) == number
    }
}

/// This endpoint's table.
pub(crate) struct Tickets {
    file: PageFile,
    pub table: Table,
    /// The tickets that were given back, and how many slots have ever been used.
    spent: Mutex<(Vec<u64>, u64)>,
}

/// Valid until it is dropped.
pub(crate) struct Ticket {
    tickets: Arc<Tickets>,
    pub number: u64,
}

impl Tickets {
    pub fn new() -> Result<Arc<Self>> {
        let (file, _) = PageFile::sealed(TABLE_BYTES).doing("making a table of tickets")?;
        Ok(Arc::new(Self {
            table: Table::open(file.share().doing("making a table of tickets")?)?,
            file,
            spent: Mutex::default(),
        }))
    }

    pub fn share(&self) -> Result<OwnedFd> {
        self.file.share().doing("sharing a table of tickets")
    }

    pub fn issue(self: &Arc<Self>) -> Result<Ticket> {
        let (spent, used) = &mut *lock(&self.spent);
        if spent.is_empty() && *used < SLOTS {
            spent.push(*used);
            *used += 1;
        }
        let full = || format!("a process can have {SLOTS} live rendezvous: free some buffers");
        let number = spent.pop().ok_or_else(|| Error::Invalid(full()))? + SLOTS;
        self.table.slot(number).store(number, Ordering::Release);
        let tickets = self.clone();
        Ok(Ticket { tickets, number })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let Tickets { table, spent, .. } = &*self.tickets;
        table.slot(self.number).store(0, Ordering::Release);
        lock(spent).0.push(self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_slot_does_not_revive_its_old_ticket() {
        let tickets = Tickets::new().unwrap();
        let theirs = Table::open(tickets.share().unwrap()).unwrap();
        assert!(!theirs.is_valid(0));
        let first = tickets.issue().unwrap().number;
        let second = tickets.issue().unwrap();
        assert_eq!(first % SLOTS, second.number % SLOTS);
        assert!(theirs.is_valid(second.number) && !theirs.is_valid(first));
    }
}
