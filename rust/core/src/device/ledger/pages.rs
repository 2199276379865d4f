//! Creating, mapping and releasing pages, and counting them. The thread must be relaxed.

use std::sync::Arc;

use super::Ledger;
use super::reuse::Reuse;
use crate::PoolId;
use crate::device::lane::{Extent, LaneId, LaneKey, Page};
use crate::device::{PageHandle, SegmentHooks};
use crate::driver::DriverResult;

/// Addresses that serve no new block, and that queued work may still use.
pub(crate) struct Retired {
    pub(in crate::device) key: LaneKey,
    pub(in crate::device) extent: Extent,
    /// The page, unless it lives on at another address.
    pub(in crate::device) page: Option<Page>,
    pub hooks: Option<Arc<dyn SegmentHooks>>,
}

impl Retired {
    /// Whether it is a segment that another allocator supplied.
    pub fn is_foreign(&self) -> bool {
        self.page.as_ref().is_some_and(|page| page.handle.is_none())
    }
}

impl Ledger {
    /// Maps a page for this device and its peers.
    pub(super) fn map(&self, page: &PageHandle, at: Extent) -> DriverResult<()> {
        self.driver.map(page, at.start, at.len)?;
        let grant = |&device: &u32| self.driver.grant(device, at.start, at.len);
        let offer = |peer| match grant(peer) {
            Err(refusal) if !refusal.out_of_memory => Ok(()),
            other => other,
        };
        let mut devices = std::iter::once(&self.device).chain(&self.peers);
        let granted = devices.try_for_each(grant);
        let granted = granted.and_then(|()| self.possible_peers.iter().try_for_each(offer));
        granted.inspect_err(|_| drop(self.driver.unmap(at.start, at.len)))
    }

    /// Fills the start of a hole with a new page.
    pub(super) fn create_page(&mut self, lane: LaneId, at: Extent) -> DriverResult<()> {
        let handle = self.driver.create_page(self.device, at.len)?;
        if let Err(error) = self.map(&handle, at) {
            let _ = self.driver.release_page(handle);
            return Err(error);
        }
        self.add_page(lane, at, Some(handle));
        Ok(())
    }

    /// Enters new memory, which is mapped.
    pub(super) fn add_page(&mut self, lane: LaneId, extent: Extent, handle: Option<PageHandle>) {
        self.last_page += 1;
        self.lanes[lane].add_page(Page {
            extent,
            handle,
            serial: self.last_page,
            captures: None,
        });
        let key = self.lanes[lane].key;
        self.stats.all.reserved_pages.add(1);
        self.stats.all.reserved_bytes.add(extent.len);
        self.stats.maps += 1;
        self.share(key.pool).driver_allocations += 1;
        self.count_in(key, extent.len);
        self.note_page(key, extent, true);
    }

    /// Counts a page as a lane's.
    pub(super) fn count_in(&mut self, key: LaneKey, len: usize) {
        let class = self.stats.class(key.small);
        class.reserved_pages.add(1);
        class.reserved_bytes.add(len);
        self.share(key.pool).reserved.add(len);
        (self.reserved_by_pool).count(key.pool, key.small, |gauge| gauge.add(len));
    }

    pub(super) fn count_out(&mut self, key: LaneKey, len: usize) {
        let class = self.stats.class(key.small);
        class.reserved_pages.remove(1);
        class.reserved_bytes.remove(len);
        self.share(key.pool).reserved.remove(len);
        (self.reserved_by_pool).count(key.pool, key.small, |gauge| gauge.remove(len));
    }

    /// Lets `peer` use every page, now and later.
    pub fn grant_peer(&mut self, peer: u32) -> DriverResult<()> {
        if peer == self.device || self.peers.contains(&peer) || self.possible_peers.contains(&peer)
        {
            return Ok(());
        }
        let pages = self.lanes.values().flat_map(|lane| lane.pages.values());
        for page in pages.filter(|page| page.handle.is_some()) {
            self.driver
                .grant(peer, page.extent.start, page.extent.len)?;
        }
        self.peers.push(peer);
        self.unlisted_devices.push(peer);
        Ok(())
    }

    /// Takes away all that can go after a drain: the idle pages of the `wanted` pools that give
    /// theirs up, and then every old address, since a page that is still mapped is not freed.
    pub fn retire_idle(&mut self, wanted: impl Fn(PoolId) -> bool) -> Vec<Retired> {
        let mut retired = std::mem::take(&mut self.doomed);
        for (id, reuse) in self.reusable_lanes(None, &wanted) {
            if reuse == Reuse::AfterDrain {
                retired.extend(self.retire(id, |_| true));
            }
        }
        if !retired.is_empty() || wanted(PoolId::DEFAULT) {
            retired.extend(self.moved.drain(..).map(|(_, old)| old));
        }
        retired
    }

    /// Leaves an idle segment to the next trim, though its pool is in use.
    pub(in crate::device) fn doom_segment(&mut self, lane: LaneId, address: usize) {
        if self.lanes.contains_key(lane) {
            let retired = self.retire(lane, |extent| extent.start == address);
            self.postpone(retired);
        }
    }

    fn retire(&mut self, id: LaneId, wanted: impl Fn(&Extent) -> bool) -> Vec<Retired> {
        let lane = &mut self.lanes[id];
        let idle: Vec<_> = lane.idle_pages().map(|p| p.extent).filter(wanted).collect();
        let (key, pages) = (lane.key, lane.remove_pages(&idle));
        (pages.iter()).for_each(|page| self.note_page(key, page.extent, false));
        let retire = |page: Page| Retired {
            key,
            extent: page.extent,
            page: Some(page),
            hooks: self.shares[&key.pool].hooks.clone(),
        };
        pages.into_iter().map(retire).collect()
    }

    /// Keeps what could not be drained for the next try.
    pub fn postpone(&mut self, retired: Vec<Retired>) {
        self.doomed.extend(retired);
    }

    /// Unmaps and releases what no work can use any more. What the driver refuses is lost.
    pub fn dispose(&mut self, retired: Retired) {
        let (key, extent) = (retired.key, retired.extent);
        self.stats.unmaps += 1;
        if !retired.is_foreign() && self.driver.unmap(extent.start, extent.len).is_ok() {
            self.vacate(self.lane_ids[&key], extent);
        }
        if let Some(page) = retired.page {
            let _ = page.handle.map(|handle| self.driver.release_page(handle));
            self.stats.all.reserved_pages.remove(1);
            self.stats.all.reserved_bytes.remove(extent.len);
            self.count_out(key, extent.len);
        }
        self.settle(key.pool);
    }

    /// Makes addresses a hole again, and frees their region if nothing else is in it.
    pub(super) fn vacate(&mut self, lane: LaneId, extent: Extent) {
        if let Some(region) = self.lanes[lane].vacate(extent) {
            let _ = self.driver.free_addresses(region.start, region.len);
        }
    }
}
