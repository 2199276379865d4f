//! The books: every block that is out of the arena, and what holds it.

use std::sync::Arc;

use slotmap::SlotMap;
use smallvec::SmallVec;

use super::tag::{State, Tag};
use super::windows::{WindowSpan, Windows};
use crate::address_map::AddressMap;
use crate::arena::Search;
use crate::driver::{Capture, Driver, DriverResult, Stream};
use crate::holds::{self, Hold, Holds, Mark};
use crate::stats::{Change, Stats};

slotmap::new_key_type! { pub(super) struct BlockId; }

/// What users have allocated. Each cache keeps one too, for its hits.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// Signed, since a thread may free what another allocated.
    pub requested: i64,
    bytes: Change,
    blocks: Change,
}

impl Usage {
    #[inline]
    pub fn allocated(&mut self, size: usize, capacity: usize) {
        self.requested += size as i64;
        self.bytes.add(capacity);
        self.blocks.add(1);
    }

    #[inline]
    pub fn reusable(&mut self, capacity: usize) {
        self.bytes.remove(capacity);
        self.blocks.remove(1);
    }

    pub fn append(&mut self, later: Self) {
        self.requested += later.requested;
        self.bytes.append(later.bytes);
        self.blocks.append(later.blocks);
    }
}

/// How long a stream's handle may be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lifetime {
    /// Only within the call that names it, or until the block is freed.
    Brief,
    ForEver,
}

/// A stream that will hold the block from the moment that it is freed.
#[derive(Clone, Copy)]
struct Promise {
    stream: Stream,
    lifetime: Lifetime,
    /// Whether some mark is later than the stream's last record.
    marked: bool,
}

struct Record {
    span: WindowSpan,
    tag: Arc<Tag>,
    freed: bool,
    stream_holds: u32,
    graph_holds: u32,
    promises: SmallVec<[Promise; 1]>,
}

pub(super) type ToMark = holds::ToMark<BlockId>;

#[derive(Default)]
struct Blocks {
    records: SlotMap<BlockId, Record>,
    by_address: AddressMap<BlockId>,
    /// Owned, cached or held.
    bytes: usize,
    stream_held: usize,
    graph_held: usize,
}

impl Blocks {
    /// The total that a freed block counts in. A graph's hold is the longer, so it comes first.
    fn held_total(&mut self, id: BlockId) -> Option<&mut usize> {
        match self.records[id] {
            Record { freed: false, .. } => None,
            Record {
                graph_holds: 1.., ..
            } => Some(&mut self.graph_held),
            Record {
                stream_holds: 1.., ..
            } => Some(&mut self.stream_held),
            _ => None,
        }
    }

    /// Changes what holds a block, and applies the rule: a block that nothing holds is free.
    fn update(
        &mut self,
        id: BlockId,
        windows: &mut Windows,
        change: impl FnOnce(&mut Record),
    ) -> Option<usize> {
        let len = self.records[id].span.len;
        if let Some(total) = self.held_total(id) {
            *total -= len;
        }
        change(&mut self.records[id]);
        if let Some(total) = self.held_total(id) {
            *total += len;
        } else if self.records[id].freed {
            let span = self.records.remove(id).expect("indexed above").span;
            self.by_address.remove(span.start);
            self.bytes -= len;
            windows.give(span);
            return Some(len);
        }
        None
    }
}

/// Driver calls that pin or unpin, which run with no lock held.
#[derive(Default)]
pub(super) struct InFlight {
    pub calls: usize,
    pub pinning: usize,
    pub unpinning: usize,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub windows: Windows,
    pub holds: Holds<BlockId>,
    pub usage: Usage,
    pub in_flight: InFlight,
    /// The figures about pinning. [`Ledger::stats`] fills in the rest.
    pub stats: Stats,
    /// Bytes pinned since the last release only to keep small blocks out of wide windows.
    pub sheltering: usize,
    /// Counts the changes after which a request that failed may succeed.
    pub progress: u64,
    blocks: Blocks,
}

impl Ledger {
    /// Takes an owned block out of the arena.
    pub fn take(
        &mut self,
        size: usize,
        capacity: usize,
        search: Search,
        narrow_only: bool,
    ) -> Option<(BlockId, usize, Arc<Tag>)> {
        let span = self.windows.take(capacity, search, narrow_only)?;
        let tag = Arc::new(Tag::default());
        tag.set(State::Unused);
        let id = self.blocks.records.insert(Record {
            span,
            tag: tag.clone(),
            freed: false,
            stream_holds: 0,
            graph_holds: 0,
            promises: SmallVec::new(),
        });
        self.blocks.by_address.insert(span.start, id);
        self.blocks.bytes += capacity;
        self.usage.allocated(size, capacity);
        Some((id, span.start, tag))
    }

    /// Ends the owner hold.
    pub fn free(&mut self, driver: &dyn Driver, id: BlockId, size: usize) -> SmallVec<[ToMark; 1]> {
        let to_mark = self.keep_promises(driver, id, true);
        self.blocks.records[id].tag.set(State::Unowned);
        self.usage.requested -= size as i64;
        if let Some(len) = self
            .blocks
            .update(id, &mut self.windows, |record| record.freed = true)
        {
            self.usage.reusable(len);
            self.progress += 1;
        }
        to_mark
    }

    /// Returns a block whose free a cache has counted already.
    pub fn take_back_cached(&mut self, id: BlockId) {
        self.blocks
            .update(id, &mut self.windows, |record| record.freed = true);
    }

    /// Holds blocks whose frees a cache has counted already.
    pub fn hold_cached(&mut self, ids: holds::Blocks<BlockId>, mark: Mark) {
        for &id in &ids {
            self.blocks.update(id, &mut self.windows, |record| {
                record.freed = true;
                record.stream_holds += 1;
            });
        }
        self.holds.add_stream(ids, mark);
    }

    /// The block that a user owns at `address`.
    pub fn owned_at(&self, address: usize) -> Option<BlockId> {
        self.blocks.by_address.at_or_below(address).filter(|&id| {
            let record = &self.blocks.records[id];
            address < record.span.end() && record.tag.get() != State::Unowned
        })
    }

    pub fn span(&self, id: BlockId) -> WindowSpan {
        self.blocks.records[id].span
    }

    /// Adds a stream hold on an owned block.
    pub fn hold_now(&mut self, id: BlockId, stream: Stream) -> ToMark {
        self.recorded(id).stream_holds += 1;
        self.holds.start_marking([id].into(), stream)
    }

    /// Promises a stream hold from the moment that an owned block is freed.
    pub fn hold_at_free(&mut self, id: BlockId, stream: Stream, lifetime: Lifetime) {
        let tag = &self.blocks.records[id].tag;
        if lifetime == Lifetime::ForEver
            && [State::Unused, State::UsedOn(stream)].contains(&tag.get())
        {
            return tag.set(State::UsedOn(stream));
        }
        let promises = &mut self.recorded(id).promises;
        promises.retain(|promise| promise.stream != stream);
        promises.push(Promise {
            stream,
            lifetime,
            marked: lifetime == Lifetime::Brief,
        });
    }

    /// Adds holds for those promises: all of them at the free, and before it those that no mark
    /// covers yet. A brief stream is marked whenever it is recorded. If it is capturing at the free
    /// it may be gone before it can be marked again, so that mark has to do.
    pub fn keep_promises(
        &mut self,
        driver: &dyn Driver,
        id: BlockId,
        at_free: bool,
    ) -> SmallVec<[ToMark; 1]> {
        if self.blocks.records[id].tag.get() == State::Unused {
            return SmallVec::new();
        }
        let mut due = SmallVec::<[Stream; 1]>::new();
        for promise in &mut self.recorded(id).promises {
            let can_mark = || {
                promise.lifetime == Lifetime::ForEver
                    || matches!(driver.capture(promise.stream), Ok(Capture::None))
            };
            if (at_free || !promise.marked) && can_mark() {
                due.push(promise.stream);
                promise.marked = true;
            }
        }
        due.into_iter()
            .map(|stream| self.hold_now(id, stream))
            .collect()
    }

    /// Holds an owned block for the graph of a capture.
    pub fn hold_for_graph(
        &mut self,
        driver: &dyn Driver,
        id: BlockId,
        stream: Stream,
        capture: u64,
    ) {
        if self.holds.add_graph(driver, id, stream, capture) {
            self.recorded(id).graph_holds += 1;
        }
    }

    fn recorded(&mut self, id: BlockId) -> &mut Record {
        let record = &mut self.blocks.records[id];
        if let State::UsedOn(stream) = record.tag.get() {
            record.promises.push(Promise {
                stream,
                lifetime: Lifetime::ForEver,
                marked: false,
            });
        }
        record.tag.set(State::InLedger);
        record
    }

    pub fn has_stream_holds(&self, id: BlockId) -> bool {
        self.blocks.records[id].stream_holds > 0
    }

    /// Ends the holds whose work is done. Never waits.
    pub fn poll(&mut self, driver: &dyn Driver) -> DriverResult<()> {
        self.holds.poll(driver, |id, hold| {
            let end = |record: &mut Record| match hold {
                Hold::Stream => record.stream_holds -= 1,
                Hold::Graph => record.graph_holds -= 1,
            };
            if let Some(len) = self.blocks.update(id, &mut self.windows, end) {
                self.usage.reusable(len);
                self.progress += 1;
            }
        })
    }

    /// Whether waiting for streams will free a block.
    pub fn will_wait_for_freed(&self, driver: &dyn Driver) -> bool {
        self.holds.will_wait_for(driver, |id| {
            matches!(
                self.blocks.records[id],
                Record {
                    freed: true,
                    graph_holds: 0,
                    ..
                }
            )
        })
    }

    /// Bytes that are owned, cached or held.
    pub fn taken(&self) -> usize {
        self.blocks.bytes
    }

    /// The part of those that no wait for a stream can free.
    pub fn taken_for_good(&self) -> usize {
        self.blocks.bytes - self.blocks.stream_held
    }

    /// Bytes that are pinned.
    pub fn reserved(&self) -> usize {
        self.stats.reserved_bytes.current as usize
    }

    /// Bytes that are pinned, or about to be.
    pub fn committed(&self) -> usize {
        self.reserved() + self.in_flight.pinning
    }

    /// The figures, after `change` has reset some.
    pub fn stats(&mut self, change: impl FnOnce(&mut Stats)) -> Stats {
        let stats = &mut self.stats;
        stats.requested_bytes = self.usage.requested.max(0) as usize;
        stats.stream_held_bytes = self.blocks.stream_held;
        stats.graph_held_bytes = self.blocks.graph_held;
        stats
            .active_bytes
            .apply(std::mem::take(&mut self.usage.bytes));
        stats
            .active_blocks
            .apply(std::mem::take(&mut self.usage.blocks));
        change(stats);
        *stats
    }

    pub fn check(&self) {
        let sum = |keep: fn(&Record) -> bool| -> usize {
            self.blocks
                .records
                .values()
                .filter(|r| keep(r))
                .map(|r| r.span.len)
                .sum()
        };
        assert_eq!(self.blocks.bytes, sum(|_| true));
        assert_eq!(
            self.blocks.graph_held,
            sum(|r| r.freed && r.graph_holds > 0)
        );
        assert_eq!(
            self.blocks.stream_held,
            sum(|r| r.freed && r.graph_holds == 0)
        );
        assert_eq!(0, sum(|r| r.freed && r.graph_holds + r.stream_holds == 0));
        for (id, record) in &self.blocks.records {
            assert_eq!(
                self.blocks.by_address.at_or_below(record.span.end() - 1),
                Some(id)
            );
        }
        self.windows.check(
            self.blocks.records.values().map(|r| r.span),
            self.reserved(),
        );
    }
}
