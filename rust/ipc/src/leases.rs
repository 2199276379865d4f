//! Leases: how a process tells the others that it still uses something, with no message.
//!
//! It has a shared table that only it writes. A lease is valid while its slot has its number.
//! Numbers are never reused, so a slot can be, at once, and a late reader is still right.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pinhold_os::sync::{Mutex, lock};
use pinhold_os::{PageFile, Words};

use crate::error::{Doing, Result};

/// The most leases at once.
pub const SLOTS: u64 = 1 << 20;
const TABLE_BYTES: usize = 8 * SLOTS as usize;

/// Some process's table. Its pages take memory only once they are used.
pub struct LeaseTable(Words<AtomicU64>);

impl LeaseTable {
    /// Maps what [`Leases::share`] gave.
    pub fn open(file: OwnedFd) -> Result<Self> {
        let words = PageFile::received(file, TABLE_BYTES);
        let words = words.and_then(|(file, all)| Words::map(&file, all));
        words.map(Self).doing("mapping a table of leases")
    }

    fn slot(&self, number: u64) -> &AtomicU64 {
        &self.0[(number % SLOTS) as usize]
    }

    /// A dead process leaves its leases valid.
    pub fn is_valid(&self, number: u64) -> bool {
        number >= SLOTS && self.slot(number).load(Ordering::Acquire) == number
    }
}

/// Issues this process's leases.
pub struct Leases {
    file: PageFile,
    /// As the others see it.
    pub table: LeaseTable,
    /// The leases that have ended, and how many slots have ever been used.
    ended: Mutex<(Vec<u64>, u64)>,
}

/// Valid until it is dropped.
pub struct Lease {
    leases: Arc<Leases>,
    /// What the others know it by. It is never 0.
    pub number: u64,
}

impl Leases {
    /// Makes an empty table.
    pub fn new() -> Result<Arc<Self>> {
        let (file, all) = PageFile::sealed(TABLE_BYTES).doing("making a table of leases")?;
        let table = LeaseTable(Words::map(&file, all).doing("mapping a table of leases")?);
        let ended = Mutex::default();
        Ok(Arc::new(Self { file, table, ended }))
    }

    /// A descriptor of the table, to send.
    pub fn share(&self) -> Result<OwnedFd> {
        self.file.share().doing("sharing a table of leases")
    }

    /// `None` if every slot is in use.
    pub fn issue(self: &Arc<Self>) -> Option<Lease> {
        let (ended, used) = &mut *lock(&self.ended);
        if ended.is_empty() && *used < SLOTS {
            ended.push(*used);
            *used += 1;
        }
        let (leases, number) = (self.clone(), ended.pop()? + SLOTS);
        self.table.slot(number).store(number, Ordering::Release);
        Some(Lease { leases, number })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Leases { table, ended, .. } = &*self.leases;
        table.slot(self.number).store(0, Ordering::Release);
        lock(ended).0.push(self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_slot_does_not_revive_its_old_lease() {
        let leases = Leases::new().unwrap();
        let theirs = LeaseTable::open(leases.share().unwrap()).unwrap();
        assert!(!theirs.is_valid(0));
        let first = leases.issue().unwrap().number;
        let second = leases.issue().unwrap();
        assert_eq!(first % SLOTS, second.number % SLOTS);
        assert!(theirs.is_valid(second.number) && !theirs.is_valid(first));
    }
}
