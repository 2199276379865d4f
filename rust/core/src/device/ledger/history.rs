//! Telling the history, if one is kept, and the client, if it asks, of blocks and pages.

use super::{Block, Layout, Ledger};
use crate::device::lane::{Extent, LaneKey};
use crate::history::{self, Action, Place};

impl Ledger {
    #[inline(always)]
    pub(super) fn note(&self, action: Action, key: LaneKey, address: usize, size: usize) {
        if history::is_on() || self.is_tracing {
            self.tell(action, key, address, size);
        }
    }

    #[inline(always)]
    pub(super) fn note_block(&self, action: Action, block: &Block) {
        if history::is_on() || self.is_tracing {
            let key = self.lanes[block.lane].key;
            self.tell(action, key, block.extent.start, block.size);
        }
    }

    pub(super) fn note_page(&self, key: LaneKey, page: Extent, is_added: bool) {
        let action = match (self.shares[&key.pool].layout, is_added) {
            (Layout::Pages, true) => Action::MapPage,
            (Layout::Pages, false) => Action::UnmapPage,
            (_, true) => Action::AddSegment,
            (_, false) => Action::RemoveSegment,
        };
        self.note(action, key, page.start, page.len);
    }

    /// Tells the client alone of a block that it has not heard of.
    pub fn trace_allocation(&self, address: usize) {
        let block = &self.blocks[&address];
        self.trace(
            Action::Allocate,
            place(self.lanes[block.lane].key, address, block.size),
        );
    }

    #[cold]
    fn tell(&self, action: Action, key: LaneKey, address: usize, size: usize) {
        let place = place(key, address, size);
        if history::is_on() && !self.shares[&key.pool].is_supplied() {
            history::note(&self.default_pool().home, action, place);
        }
        self.trace(action, place);
    }

    fn trace(&self, action: Action, place: Place) {
        if let Some(client) = self.client.as_ref().filter(|_| self.is_tracing) {
            client.trace(self.device, action, place);
        }
    }
}

fn place(key: LaneKey, address: usize, size: usize) -> Place {
    Place {
        address,
        size,
        pool: key.pool,
        stream: key.stream,
    }
}
