//! The ledger's blocks that are in no window: memory that others have mapped.

use std::collections::BTreeMap;
use std::ops::Range;

use slotmap::Key;
use smallvec::SmallVec;

use super::{BlockId, Ledger, Taken, ToMark};
use crate::arena::Span;
use crate::driver::Driver;
use crate::host::tag::State;
use crate::host::windows::WindowId;

/// Keeps some memory mapped until it is dropped.
pub(crate) type Anchor = Box<dyn Send + Sync>;

/// One registration.
pub(crate) struct Site {
    pub bytes: Range<usize>,
    pub anchor: Anchor,
    read_only: bool,
    block: BlockId,
    /// The allocations that lie in it. Together they are its block's owner.
    owners: usize,
}

#[derive(Default)]
pub(super) struct Sites {
    /// They start at any byte, which the address map cannot index.
    by_start: BTreeMap<usize, Site>,
    /// Nothing holds these, and they are yet to be unpinned.
    ended: Vec<Site>,
    /// Of both kinds.
    bytes: usize,
    /// Of those that have an owner.
    owned_bytes: usize,
    is_unpinning: bool,
}

impl Sites {
    /// The last one that has any of `bytes`.
    fn overlapping(&self, bytes: Range<usize>) -> Option<&Site> {
        let (_, site) = self.by_start.range(..bytes.end).next_back()?;
        (site.bytes.end > bytes.start).then_some(site)
    }

    pub fn block_at(&self, address: usize) -> Option<BlockId> {
        Some(self.overlapping(address..address.saturating_add(1))?.block)
    }

    pub fn end(&mut self, start: usize) {
        self.ended.extend(self.by_start.remove(&start));
    }
}

/// What stands where some bytes are to be pinned.
pub(crate) enum Standing {
    Nothing,
    /// A registration has all of them, and now has one more owner.
    Joined {
        taken: Taken,
        read_only: bool,
    },
    /// A registration of these bytes has some of them.
    Overlap(Range<usize>),
}

impl Ledger {
    /// Bytes that are pinned in place.
    pub fn in_place(&self) -> usize {
        self.blocks.sites.bytes
    }

    /// Whether a site has lost its owners, and is not unpinned yet.
    pub fn has_leaving_sites(&self) -> bool {
        self.in_place() > self.blocks.sites.owned_bytes || self.blocks.sites.is_unpinning
    }

    /// Adds the owned block of bytes that have just been pinned.
    pub fn add_site(&mut self, bytes: Range<usize>, read_only: bool, anchor: Anchor) -> Taken {
        let (start, len) = (bytes.start, bytes.len());
        let segment = WindowId::null();
        let taken = self.add_owned(
            Span {
                segment,
                start,
                len,
            },
            len,
        );
        self.recorded(taken.0);
        let site = Site {
            bytes,
            anchor,
            read_only,
            block: taken.0,
            owners: 1,
        };
        self.blocks.sites.by_start.insert(start, site);
        self.blocks.sites.bytes += len;
        self.blocks.sites.owned_bytes += len;
        taken
    }

    /// Joins the site that has all of `bytes`, even one that has only holds left.
    pub fn join_site(&mut self, bytes: Range<usize>) -> Standing {
        let Some(site) = self.blocks.sites.overlapping(bytes.clone()) else {
            return Standing::Nothing;
        };
        let (id, whole, read_only) = (site.block, site.bytes.clone(), site.read_only);
        if bytes.start < whole.start || bytes.end > whole.end {
            return Standing::Overlap(whole);
        }
        if self.count_owners(id, 1) == 1 {
            self.usage.requested += whole.len() as i64;
            self.blocks.sites.owned_bytes += whole.len();
            self.update(id, |record| record.freed = false);
        }
        let tag = self.blocks.records[id].tag.clone();
        tag.set(State::InLedger);
        let taken = (id, bytes.start, tag);
        Standing::Joined { taken, read_only }
    }

    /// Ends the claim of one of a site's owners.
    pub fn leave_site(&mut self, driver: &dyn Driver, id: BlockId) -> SmallVec<[ToMark; 1]> {
        if self.count_owners(id, -1) > 0 {
            return SmallVec::new();
        }
        let len = self.span(id).len;
        self.blocks.sites.owned_bytes -= len;
        self.free(driver, id, len)
    }

    fn count_owners(&mut self, id: BlockId, change: isize) -> usize {
        let start = self.span(id).start;
        let site = self.blocks.sites.by_start.get_mut(&start);
        let owners = &mut site.expect("a block outside the windows has a site").owners;
        *owners = owners.saturating_add_signed(change);
        *owners
    }

    pub fn has_ended_sites(&self) -> bool {
        !self.blocks.sites.ended.is_empty()
    }

    /// Also while another thread is unpinning them.
    pub fn has_sites_to_unpin(&self) -> bool {
        self.has_ended_sites() || self.blocks.sites.is_unpinning
    }

    /// The sites to unpin, and their bytes. If there are any, [`sites_unpinned`] must follow.
    ///
    /// [`sites_unpinned`]: Self::sites_unpinned
    pub fn take_ended_sites(&mut self) -> (Vec<Site>, usize) {
        let sites = &mut self.blocks.sites;
        let bytes = sites.ended.iter().map(|site| site.bytes.len()).sum();
        sites.bytes -= bytes;
        sites.is_unpinning = bytes > 0;
        (std::mem::take(&mut sites.ended), bytes)
    }

    pub fn sites_unpinned(&mut self) {
        self.blocks.sites.is_unpinning = false;
    }
}
