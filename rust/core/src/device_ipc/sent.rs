//! What a sender knows of its sent blocks: their pages, and who has them open.
//!
//! Two things keep a sent block. torch's counter keeps it while a message is on its way, which only
//! torch can know. The peer hold keeps it while any receiver has it open, which the counter gets
//! wrong if one message is opened twice.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use pinhold_ipc::leases::{Lease, LeaseTable, Leases};
use rustc_hash::FxHashMap;

use super::handle::SentPage;
use super::protocol::RefCounter;
use crate::vmm::PhysicalPage;

/// Mends torch's counters where torch would lose a block for good. It is called under a lock, on any
/// thread.
pub trait RefCounters: Send + Sync {
    /// One message has been opened again, so the counter will be subtracted from again.
    fn add_one(&self, counter: &RefCounter);
    /// A receiver has died, and only `most` others will subtract from the counter.
    fn limit(&self, counter: &RefCounter, most: u64);
}

/// A receiver's leases. They mean nothing once it is forgotten.
pub(super) type ReceiverLeases = Arc<LeaseTable>;

struct Open {
    by: ReceiverLeases,
    lease: u64,
}

impl Open {
    fn is_open(&self) -> bool {
        self.by.is_valid(self.lease)
    }

    fn is_by(&self, receiver: &ReceiverLeases) -> bool {
        Arc::ptr_eq(&self.by, receiver)
    }
}

struct Record {
    /// The block keeps them.
    pages: Vec<Weak<PhysicalPage>>,
    /// By the message that was opened. A receiver's last stays after its close, since the receiver may
    /// die before torch subtracts from the counter.
    opens: HashMap<Option<RefCounter>, Vec<Open>>,
}

#[derive(Default)]
pub(super) struct SentBlocks {
    last_serial: u64,
    blocks: FxHashMap<u64, Record>,
    /// Each page that has been in a sent block, by its place in this process.
    pages: FxHashMap<usize, (Weak<PhysicalPage>, Lease)>,
}

impl SentBlocks {
    /// The new block's serial number and pages. `None` if there are too many pages.
    pub fn add(
        &mut self,
        pages: &[Arc<PhysicalPage>],
        leases: &Arc<Leases>,
    ) -> Option<(u64, Vec<SentPage>)> {
        let name = |page: &Arc<PhysicalPage>| {
            let (_, lease) = match self.pages.entry(Arc::as_ptr(page).addr()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert((Arc::downgrade(page), leases.issue()?)),
            };
            let (id, len) = (lease.number, page.size());
            Some(SentPage { id, len })
        };
        let named = pages.iter().map(name).collect::<Option<_>>()?;
        let (pages, opens) = (pages.iter().map(Arc::downgrade).collect(), HashMap::new());
        self.last_serial += 1;
        (self.blocks).insert(self.last_serial, Record { pages, opens });
        Some((self.last_serial, named))
    }

    /// False if the block is gone.
    pub fn open(
        &mut self,
        serial: u64,
        (by, lease): (&ReceiverLeases, u64),
        counter: Option<RefCounter>,
        counters: &dyn RefCounters,
    ) -> bool {
        let Some(record) = self.blocks.get_mut(&serial) else {
            return false;
        };
        // A receiver that has given up waiting for the answer has subtracted already.
        let is_again = record.opens.contains_key(&counter) && by.is_valid(lease);
        if let Some(again) = counter.as_ref().filter(|_| is_again) {
            counters.add_one(again);
        }
        let opens = record.opens.entry(counter).or_default();
        opens.retain(|open| !open.is_by(by) || open.is_open());
        let by = by.clone();
        opens.push(Open { by, lease });
        true
    }

    pub fn page(&self, serial: u64, index: usize) -> Option<Arc<PhysicalPage>> {
        self.blocks.get(&serial)?.pages.get(index)?.upgrade()
    }

    /// Forgets the block, unless a receiver has it open. No handle of it opens afterwards.
    pub fn try_end(&mut self, serial: u64) -> bool {
        let mut opens = self.blocks[&serial].opens.values().flatten();
        !opens.any(Open::is_open) && self.blocks.remove(&serial).is_some()
    }

    /// Ends the holds of a receiver that has died.
    pub fn forget(&mut self, receiver: &ReceiverLeases, counters: &dyn RefCounters) {
        let mut limits = Vec::new();
        for (counter, opens) in self.blocks.values_mut().flat_map(|it| &mut it.opens) {
            let had_it = opens.extract_if(.., |open| open.is_by(receiver)).count() > 0;
            if let Some(counter) = counter.as_ref().filter(|_| had_it) {
                limits.push((counter, opens.iter().filter(|it| it.is_open()).count()));
            }
        }
        // So that each file is mapped once.
        limits.sort_unstable_by_key(|&(counter, _)| &counter.file);
        (limits.into_iter()).for_each(|(counter, most)| counters.limit(counter, most as u64));
    }

    /// Ends the leases of the pages that have been released. False if there are none.
    pub fn end_released_pages(&mut self) -> bool {
        let before = self.pages.len();
        self.pages.retain(|_, (page, _)| page.strong_count() > 0);
        self.pages.len() < before
    }
}
