//! The record of each block, and the rule: a block that nothing holds is free.

use std::sync::Arc;

use slotmap::{Key, SlotMap};
use smallvec::SmallVec;

use super::in_place::Sites;
use crate::address_map::AddressMap;
use crate::driver::Stream;
use crate::holds::Tally;
use crate::host::tag::{State, Tag};
use crate::host::windows::{WindowId, WindowSpan, Windows};
use crate::pools::accounts::Accounts;
use crate::{Hold, PoolId};

slotmap::new_key_type! { pub(crate) struct BlockId; }

/// How long a stream's handle may be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// Only within the call that names it, or until the block is freed.
    Brief,
    ForEver,
}

/// A stream that will hold the block from the moment that it is freed.
#[derive(Clone, Copy)]
pub(super) struct Promise {
    pub stream: Stream,
    pub lifetime: Lifetime,
    /// Whether some mark is later than the stream's last record.
    pub marked: bool,
}

/// What is known of a request that was routed. Its block never enters a thread's cache.
pub(crate) struct Origin {
    pub pool: PoolId,
    pub size: usize,
    pub site: Option<Arc<str>>,
}

pub(super) struct Record {
    pub span: WindowSpan,
    pub tag: Arc<Tag>,
    pub freed: bool,
    pub stream_holds: u32,
    pub graph_holds: u32,
    pub collective_holds: u32,
    /// It was there when the idle ceiling's current period began.
    pub is_old: bool,
    /// Other processes may have it open.
    pub lent: bool,
    pub promises: SmallVec<[Promise; 1]>,
    pub origin: Option<Box<Origin>>,
}

impl Record {
    /// The longest first, so a block counts under a stream only if a wait would free it. A cached
    /// block counts as owned.
    pub fn holds(&self) -> impl Iterator<Item = Hold> {
        [
            (Hold::Owner, !self.freed),
            (Hold::Graph, self.graph_holds > 0),
            (Hold::Collective, self.collective_holds > 0),
            (Hold::Peer, self.lent && self.freed),
            (Hold::Stream, self.stream_holds > 0),
        ]
        .into_iter()
        .filter_map(|(hold, applies)| applies.then_some(hold))
    }

    /// The hold that the block counts under.
    pub fn keeper(&self) -> Option<Hold> {
        self.holds().next()
    }

    /// Whether it is a [`Site`](super::in_place::Site)'s, and so in no window.
    pub fn is_in_place(&self) -> bool {
        self.span.segment.is_null()
    }

    pub fn pool(&self) -> PoolId {
        self.origin.as_ref().map_or(PoolId::DEFAULT, |o| o.pool)
    }

    pub fn site(&self) -> Option<Arc<str>> {
        self.origin.as_ref()?.site.clone()
    }
}

#[derive(Default)]
pub(super) struct Blocks {
    pub records: SlotMap<BlockId, Record>,
    by_address: AddressMap<BlockId>,
    /// Of the last block to go. Its owner may not have dropped it yet.
    spare_tag: Option<Arc<Tag>>,
    pub sites: Sites,
    /// Of all pools.
    pub tally: Tally,
    pub accounts: Accounts<WindowId, BlockId>,
}

impl Blocks {
    /// Adds an owned block.
    pub fn insert(&mut self, span: WindowSpan) -> (BlockId, Arc<Tag>) {
        let spare = self.spare_tag.take_if(|tag| Arc::strong_count(tag) == 1);
        let tag = spare.unwrap_or_default();
        tag.set(State::Unused);
        let id = self.records.insert(Record {
            span,
            tag: tag.clone(),
            freed: false,
            stream_holds: 0,
            graph_holds: 0,
            collective_holds: 0,
            is_old: false,
            lent: false,
            promises: SmallVec::new(),
            origin: None,
        });
        if !self.records[id].is_in_place() {
            self.by_address.insert(span.start, id);
        }
        self.tally.shift(span.len, None, Some(Hold::Owner));
        (id, tag)
    }

    /// The block that has `address`.
    #[inline]
    pub fn at(&self, address: usize) -> Option<BlockId> {
        let nearest = self.by_address.at_or_below(address);
        let found = nearest.filter(|&id| address < self.records[id].span.end());
        found.or_else(|| self.sites.block_at(address))
    }

    /// Changes what holds a block. If nothing then does, frees it and returns its length.
    pub fn update(
        &mut self,
        id: BlockId,
        windows: &mut Windows,
        change: impl FnOnce(&mut Record),
    ) -> Option<usize> {
        let record = &mut self.records[id];
        let from = record.keeper();
        change(record);
        let (span, pool, to) = (record.span, record.pool(), record.keeper());
        let is_in_place = record.is_in_place();
        self.tally.shift(span.len, from, to);
        if pool != PoolId::DEFAULT {
            if from == Some(Hold::Owner) && record.freed {
                let account = self.accounts.of(pool);
                account.owned.remove(&id);
                account.requested -= record.origin.as_ref().map_or(0, |origin| origin.size);
            }
            self.accounts.shift(pool, span, from, to);
            self.settle(pool, windows);
        } else if to.is_none() && !is_in_place {
            windows.give(span);
        }
        to.is_none().then(|| {
            self.spare_tag = self.records.remove(id).map(|record| record.tag);
            match is_in_place {
                true => self.sites.end(span.start),
                false => self.by_address.remove(span.start),
            }
            span.len
        })
    }

    /// Returns what the pool has no more reason to keep.
    pub fn settle(&mut self, pool: PoolId, windows: &mut Windows) {
        for range in self.accounts.settle(pool) {
            windows.give(range);
        }
    }
}
