//! A receiver's mappings of its senders' pages on one device.
//!
//! Importing and mapping a page costs far more than opening a legacy handle does for a whole
//! segment, and a mapping costs no memory while the sender has the page. So it stays after its
//! tensor is closed, and the next tensor there needs no driver call.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::driver::DriverResult;
use crate::vmm::{Gpu, PageMapping, Peers, PhysicalPage};

/// A page may be in the blocks at both of its ends, and in those that lie inside it. Past this many
/// mappings for each page, the idle ones that served longest ago are unmapped.
const MAPPINGS_PER_PAGE: usize = 3;
/// But this many stay in any case, since blocks of changing size use a few pages in many orders.
const LEAST_KEPT: usize = 1 << 10;

/// A sender's name, and its id for a page.
pub(super) type PageKey = (u64, u64);

struct Mapped {
    key: PageKey,
    mapping: PageMapping,
    /// The start of its address range.
    range: usize,
    /// The open blocks in it. With none, no work uses it.
    users: usize,
    last_used: u64,
}

#[derive(Default)]
pub(super) struct Mappings {
    by_address: BTreeMap<usize, Mapped>,
    addresses: FxHashMap<PageKey, SmallVec<[usize; MAPPINGS_PER_PAGE]>>,
    peers: Peers,
    uses: u64,
}

impl Mappings {
    /// The page, if it has been imported.
    pub fn page(&self, key: PageKey) -> Option<Arc<PhysicalPage>> {
        let address = self.addresses.get(&key)?[0];
        Some(self.by_address[&address].mapping.page.clone())
    }

    /// Starts a use of addresses at which these pages lie end to end, if there are any.
    pub fn take(&mut self, keys: &[PageKey]) -> Option<Range<usize>> {
        let end_from = |&start: &usize| {
            let range = self.by_address[&start].range;
            let end = keys.iter().try_fold(start, |at, &key| {
                let next = self.by_address.get(&at)?;
                (next.key == key && next.range == range).then(|| at + next.mapping.size())
            });
            end.map(|end| start..end)
        };
        let found = self.addresses.get(&keys[0])?.iter().find_map(end_from)?;
        self.uses += 1;
        for (_, mapped) in self.by_address.range_mut(found.clone()) {
            (mapped.users, mapped.last_used) = (mapped.users + 1, self.uses);
        }
        Some(found)
    }

    /// Maps the pages at new addresses, and starts a use of those.
    pub fn add(
        &mut self,
        gpu: &Gpu,
        keys: &[PageKey],
        pages: &[Arc<PhysicalPage>],
    ) -> DriverResult<Range<usize>> {
        let mappings = PageMapping::end_to_end(gpu, pages, &self.peers)?;
        let range = mappings[0].address;
        self.uses += 1;
        for (&key, mapping) in keys.iter().zip(mappings) {
            self.addresses.entry(key).or_default().push(mapping.address);
            let mapped = Mapped {
                key,
                mapping,
                range,
                users: 1,
                last_used: self.uses,
            };
            self.by_address.insert(mapped.mapping.address, mapped);
        }
        self.evict();
        Ok(range..range + pages.iter().map(|page| page.size()).sum::<usize>())
    }

    /// Ends a use, whose work must be done. The pages that their sender `has_released` are unmapped.
    pub fn give(&mut self, used: Range<usize>, has_released: impl Fn(PageKey) -> bool) {
        (self.by_address.range_mut(used.clone())).for_each(|(_, mapped)| mapped.users -= 1);
        self.unmap_idle(used, has_released);
    }

    /// Unmaps the idle pages at some addresses that their sender `has_released`.
    pub fn unmap_idle(&mut self, within: Range<usize>, has_released: impl Fn(PageKey) -> bool) {
        let all = self.by_address.range(within);
        let gone = all.filter(|(_, it)| it.users == 0 && has_released(it.key));
        for address in Vec::from_iter(gone.map(|(&address, _)| address)) {
            self.unmap(address);
        }
    }

    /// Lets another device use every mapping, now and later.
    pub fn grant(&mut self, peer: u32) -> DriverResult<()> {
        if !self.peers.required.contains(&peer) {
            (self.by_address.values()).try_for_each(|it| it.mapping.grant(peer))?;
            self.peers.required.push(peer);
        }
        Ok(())
    }

    pub fn peers(&self) -> Vec<u32> {
        self.peers.required.clone()
    }

    fn evict(&mut self) {
        let kept = LEAST_KEPT.max(MAPPINGS_PER_PAGE * self.addresses.len());
        let excess = self.by_address.len().saturating_sub(kept);
        if excess > 0 {
            let idle = self.by_address.iter().filter(|(_, it)| it.users == 0);
            let mut idle = Vec::from_iter(idle.map(|(&address, it)| (it.last_used, address)));
            idle.sort_unstable();
            (idle.iter().take(excess)).for_each(|&(_, address)| self.unmap(address));
        }
    }

    /// What the driver refuses is lost.
    fn unmap(&mut self, address: usize) {
        let Mapped { key, mapping, .. } = self.by_address.remove(&address).expect("a mapping");
        let others = self.addresses.get_mut(&key).expect("a mapping's page");
        others.retain(|other| *other != address);
        if others.is_empty() {
            self.addresses.remove(&key);
        }
        let _ = mapping.unmap();
    }
}
