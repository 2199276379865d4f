//! Making room in a lane. The thread must be relaxed.

use std::cmp::Reverse;

use super::reuse::Reuse;
use super::{Layout, Ledger, Retired, rounded};
use crate::PoolId;
use crate::device::lane::{Extent, LaneId, LaneKey, Page, SMALL, Site};
use crate::device::shortage::Refusal;
use crate::device::thrift::page_size;
use crate::driver::DriverResult;
use crate::driver::GRANULE;

/// Addresses are not endless, and a program may have thousands of graphs. So a pool other than the
/// default one reserves this many times what it needs so far.
const REGION_GROWTH: usize = 16;
const LEAST_REGION: usize = 1 << 30;

/// A lane of small blocks would want its last idle pages back at once.
const SMALL_PAGES_KEPT: usize = 2;

/// Asking what is free costs more than this much memory does to create and give back.
const WORTH_ASKING: usize = 128 * GRANULE;

/// torch's sizes, so that a pool which was filled for a registration holds what it would there, and
/// ranks whose segments would agree there agree here.
const MEDIUM_REQUEST: usize = 10 << 20;
const MEDIUM_SEGMENT: usize = 20 << 20;

/// How short memory is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Ordinary,
    /// A first try was refused, so nothing is padded and whatever can move does.
    Urgent,
}

/// An idle page that may move.
struct Donor {
    lane: LaneId,
    extent: Extent,
}

/// What [`Ledger::grow`] has done.
pub(crate) enum Growth {
    Done,
    /// Nothing but ask for a fence. On idle streams it passes at once, in time for a second call.
    AskedForFence,
}

impl Ledger {
    /// Gives a lane of pages a free range of `capacity`, for a request of `size`.
    pub(in crate::device) fn grow(
        &mut self,
        lane: LaneId,
        size: usize,
        capacity: usize,
        need: Need,
        may_fence: bool,
    ) -> Result<Growth, Refusal> {
        let (key, size) = (self.lanes[lane].key, rounded(size));
        let mut site = self.lanes[lane].site(capacity, 0);
        let mut peak = self.stats.all.reserved_bytes.current as usize + capacity;
        let (mut slack, mut donors) = (0, Vec::new());
        if key.pool == PoolId::DEFAULT {
            (peak, slack) = (self.thrift.peak_with(size), self.slack(size));
            let should_move = need == Need::Urgent || need_of(site, capacity) > slack;
            if should_move && self.has_room_for_old_addresses() {
                if may_fence && self.fence_donors(key) {
                    return Ok(Growth::AskedForFence);
                }
                if let Some(plan) = self.plan_move(lane, size, capacity, need) {
                    (site, donors) = plan;
                }
            }
        }
        let page = if key.small { GRANULE } else { page_size(peak) };
        let moving: usize = donors.iter().map(|donor| donor.extent.len).sum();
        let mut fresh = need_of(site, capacity).saturating_sub(moving);
        self.check_room(key.pool, fresh)?;

        let mut hole = match site {
            Some(site) => site.hole,
            None => self.reserve_region(lane, moving + fresh)?,
        };
        // A whole last page is cheaper to move than the many small ones that would follow it.
        let whole = fresh.next_multiple_of(page).min(hole.len - moving);
        if need == Need::Ordinary && whole <= slack && self.check_room(key.pool, whole).is_ok() {
            fresh = whole;
        }
        let grown = self.move_pages(lane, &donors, &mut hole).and_then(|()| {
            let end = hole.start + fresh;
            let mut starts = (hole.start..end).step_by(page);
            starts.try_for_each(|start| {
                self.create_page(lane, hole.clip(start, end.min(start + page)))
            })
        });
        grown.inspect_err(|_| self.vacate(lane, hole.clip(0, 0)))?;
        Ok(Growth::Done)
    }

    /// The size of the segment for a request to a pool of segments, if the pool may have it.
    pub(in crate::device) fn plan_segment(
        &mut self,
        pool: PoolId,
        capacity: usize,
    ) -> Result<usize, Refusal> {
        let share = self.share(pool);
        let is_torchs_size = share.layout == Layout::Segments || share.is_supplied();
        let len = match is_torchs_size && capacity > SMALL && capacity < MEDIUM_REQUEST {
            true => MEDIUM_SEGMENT,
            false => capacity.next_multiple_of(GRANULE),
        };
        self.check_room(pool, len).map(|()| len)
    }

    /// Gives the lane a segment, and returns an owned block in it. The segment is at `foreign`, or
    /// else is made here.
    pub(in crate::device) fn add_segment(
        &mut self,
        lane: LaneId,
        len: usize,
        foreign: Option<usize>,
        size: usize,
    ) -> DriverResult<usize> {
        let start = foreign.map_or_else(|| self.driver.reserve_addresses(len), Ok)?;
        let segment = Extent {
            segment: start,
            start,
            len,
        };
        if foreign.is_some() {
            self.add_page(lane, segment, None);
        } else {
            self.lanes[lane].add_region(start, len);
            let created = self.create_page(lane, segment);
            created.inspect_err(|_| self.vacate(lane, segment.clip(0, 0)))?;
        }
        let block = match self.share(self.lanes[lane].key.pool).layout {
            Layout::Segments => segment.clip(start, start + rounded(size)),
            _ => segment,
        };
        let free = self.lanes[lane].free();
        free.remove(segment);
        free.give(segment.clip(block.end(), usize::MAX));
        Ok(self.own(lane, block, size))
    }

    /// Refuses `len` new bytes that a limit forbids, or that the device surely lacks.
    fn check_room(&self, pool: PoolId, len: usize) -> Result<(), Refusal> {
        if len == 0 {
            return Ok(());
        }
        let share = &self.shares[&pool];
        let reserved = self.stats.all.reserved_bytes.current as usize;
        if share.fixed > 0 {
            Err(Refusal::Fixed)
        } else if reserved + share.promised + len > self.default_pool().limit() {
            Err(Refusal::Limit)
        } else if share.reserved.current as usize + len > share.tenure.pool.limit() {
            Err(Refusal::PoolLimit)
        } else if len >= WORTH_ASKING && !share.is_supplied() && len > self.most_available()? {
            Err(Refusal::Full)
        } else {
            Ok(())
        }
    }

    /// No more than this can be had from the driver.
    fn most_available(&self) -> DriverResult<usize> {
        let memory = self.driver.memory(self.device)?;
        let reserved = self.stats.all.reserved_bytes.current as usize;
        Ok(match self.driver.knows_free_memory(self.device) {
            true => memory.free,
            false => memory.total.saturating_sub(reserved),
        })
    }

    /// How much the default pool may still grow for a request of `size` before it moves pages. The
    /// pools whose pages it may take count as its own.
    fn slack(&mut self, size: usize) -> usize {
        self.prune_unreserved();
        let shares = self.unreserved.iter().map(|pool| &self.shares[pool]);
        let giving = shares.filter(|share| share.layout == Layout::Pages && share.gives_up_pages());
        let movable = giving.map(|share| share.reserved.current as usize).sum();
        self.thrift.allowance(size).saturating_sub(movable)
    }

    /// Asks for a fence behind the lanes whose idle pages `to` could then use. False if there are
    /// none.
    fn fence_donors(&mut self, to: LaneKey) -> bool {
        let mut is_wanted = false;
        for (id, reuse) in self.reusable_lanes(Some(to), |_| true) {
            let has_none = reuse == Reuse::AfterFence && self.lanes[id].fence.is_none();
            if has_none && !self.movable_pages(id, to).is_empty() {
                self.lanes[id].fence = Some(self.fences.ahead());
                is_wanted = true;
            }
        }
        is_wanted
    }

    /// A site with room to spare, and the first donors that meet its need. `None` if there is no
    /// donor, or moving does not pay.
    fn plan_move(
        &mut self,
        lane: LaneId,
        size: usize,
        capacity: usize,
        need: Need,
    ) -> Option<(Option<Site>, Vec<Donor>)> {
        let mut donors = self.donors(lane);
        let largest = donors.first()?.extent.len;
        if need == Need::Ordinary && !self.thrift.permits_move(size) {
            return None;
        }
        let site = self.lanes[lane].site(capacity, largest);
        // These are of use where they are.
        let lead = site.map_or(0..0, |site| site.hole.start - site.lead..site.hole.start);
        let mut missing = need_of(site, capacity);
        donors.retain(|donor| {
            let is_wanted = missing > 0 && !lead.contains(&donor.extent.start);
            missing = missing.saturating_sub(usize::from(is_wanted) * donor.extent.len);
            is_wanted
        });
        Some((site, donors))
    }

    /// The idle pages that `to` may use at once, largest first.
    fn donors(&mut self, to: LaneId) -> Vec<Donor> {
        let (key, mut donors) = (self.lanes[to].key, Vec::new());
        for (lane, reuse) in self.reusable_lanes(Some(key), |_| true) {
            let has_passed = (self.lanes[lane].fence).is_some_and(|f| self.fences.has_passed(f));
            if reuse == Reuse::Now || reuse == Reuse::AfterFence && has_passed {
                let pages = self.movable_pages(lane, key).into_iter();
                donors.extend(pages.map(|extent| Donor { lane, extent }));
            }
        }
        donors.sort_unstable_by_key(|donor| (Reverse(donor.extent.len), donor.extent.start));
        donors
    }

    /// A lane's idle pages that no graph may use, and that would be of use to `to`.
    fn movable_pages(&mut self, from: LaneId, to: LaneKey) -> Vec<Extent> {
        let lane = &mut self.lanes[from];
        let kept = usize::from(lane.key.small && lane.key.pool == to.pool) * SMALL_PAGES_KEPT;
        let is_in_no_graph = |page: &&Page| {
            let captures = page.captures.clone();
            captures.is_none_or(|captures| self.announced.range(captures).next().is_none())
        };
        let pages = lane.idle_pages().filter(is_in_no_graph).skip(kept);
        let extents = pages.map(|page| page.extent);
        extents.filter(|e| !to.small || e.len == GRANULE).collect()
    }

    /// Maps the donors end to end at the start of `hole`, which shrinks. After an error, those that
    /// were mapped have moved.
    fn move_pages(&mut self, to: LaneId, donors: &[Donor], hole: &mut Extent) -> DriverResult<()> {
        let mut mapped = Vec::new();
        let result = donors.iter().try_for_each(|donor| {
            let at = hole.clip(hole.start, hole.start + donor.extent.len);
            let page = &self.lanes[donor.lane].pages[&donor.extent.start];
            self.map(page.handle.as_ref().expect("a page of our own"), at)?;
            *hole = hole.clip(at.end(), usize::MAX);
            mapped.push((donor, at));
            Ok(())
        });
        // One cut for each lane, since a cut reads all of its free ranges.
        mapped.sort_by_key(|(donor, _)| donor.lane);
        let mut arrivals = Vec::new();
        for group in mapped.chunk_by(|a, b| a.0.lane == b.0.lane) {
            let from = &mut self.lanes[group[0].0.lane];
            let old: Vec<_> = group.iter().map(|(donor, _)| donor.extent).collect();
            let (key, pages) = (from.key, from.remove_pages(&old));
            arrivals.extend(
                pages
                    .into_iter()
                    .zip(group)
                    .map(|(page, &(_, at))| (key, page, at)),
            );
        }
        arrivals.sort_by_key(|(.., at)| at.start);
        for (key, mut page, at) in arrivals {
            let old = Retired {
                key,
                extent: std::mem::replace(&mut page.extent, at),
                page: None,
                hooks: None,
            };
            self.note_page(key, old.extent, false);
            self.note_page(self.lanes[to].key, at, true);
            self.moved.push_back((self.fences.ahead(), old));
            page.captures = None;
            self.lanes[to].add_page(page);
            self.stats.maps += 1;
            if key != self.lanes[to].key {
                self.count_out(key, at.len);
                self.count_in(self.lanes[to].key, at.len);
            }
        }
        result
    }

    fn reserve_region(&mut self, lane: LaneId, need: usize) -> DriverResult<Extent> {
        let key = self.lanes[lane].key;
        let ample = if key.pool == PoolId::DEFAULT && !key.small {
            (2 * self.driver.memory(self.device)?.total).next_multiple_of(GRANULE)
        } else {
            let mapped: usize = self.lanes[lane].pages.values().map(|p| p.extent.len).sum();
            LEAST_REGION.max(REGION_GROWTH * (mapped + need))
        };
        let reserve = |len| self.driver.reserve_addresses(len).map(|start| (start, len));
        let (start, len) = reserve(ample.max(need)).or_else(|_| reserve(need))?;
        Ok(self.lanes[lane].add_region(start, len))
    }
}

/// How much must be mapped at the site, or in a new region if there is none.
fn need_of(site: Option<Site>, capacity: usize) -> usize {
    site.map_or(capacity.next_multiple_of(GRANULE), |site| site.need)
}
