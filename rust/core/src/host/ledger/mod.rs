//! The books: every block that is out of the arena, and what holds it.

mod blocks;
mod graphs;
mod in_place;
mod pools;
mod report;

use std::sync::Arc;
use std::time::Instant;

use pinhold_os::Extent;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

pub(super) use self::blocks::{BlockId, Lifetime, Origin};
use self::blocks::{Blocks, Promise, Record};
pub(super) use self::in_place::{Anchor, Standing};
use super::ceiling::Patience;
use super::tag::{State, Tag};
use super::upkeep::Upkeep;
use super::usage::Usage;
use super::windows::{WindowSpan, Windows};
use crate::arena::Search;
use crate::driver::{Capture, Driver, DriverResult, Stream, streams_at_free};
use crate::hazards::Hazards;
use crate::holds::{self, GraphHolds, Mark, StreamHolds};
use crate::{Hold, PoolId, Stats};

/// A block that has just left an arena: its id, its address and its tag.
pub(super) type Taken = (BlockId, usize, Arc<Tag>);

pub(super) type ToMark = holds::ToMark<BlockId>;

/// Driver calls that pin or unpin, which run with no lock held.
#[derive(Default)]
pub(super) struct InFlight {
    pub calls: usize,
    pub pinning: usize,
    pub unpinning: usize,
}

impl InFlight {
    pub fn begin(&mut self, pinning: usize, unpinning: usize) {
        self.calls += 1;
        self.pinning += pinning;
        self.unpinning += unpinning;
    }

    pub fn end(&mut self, pinning: usize, unpinning: usize) {
        self.calls -= 1;
        self.pinning -= pinning;
        self.unpinning -= unpinning;
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub windows: Windows,
    pub holds: StreamHolds<BlockId>,
    pub graphs: GraphHolds<BlockId>,
    pub hazards: Hazards,
    pub usage: Usage,
    pub in_flight: InFlight,
    /// The figures about pinning. [`Ledger::stats`] fills in the rest.
    pub stats: Stats,
    /// Bytes pinned since the last release only to keep small blocks out of wide windows.
    pub sheltering: usize,
    /// Counts the changes after which a request that failed may succeed.
    pub progress: u64,
    /// The most that was [`taken`](Self::taken) in the idle ceiling's current period.
    pub peak_taken: usize,
    pub patience: Patience,
    pub upkeep: Upkeep,
    blocks: Blocks,
    /// The blocks that collectives hold.
    in_collectives: FxHashSet<BlockId>,
}

impl Ledger {
    /// Takes an owned block out of the arena.
    pub fn take(
        &mut self,
        size: usize,
        capacity: usize,
        search: Search,
        narrow_only: bool,
    ) -> Option<Taken> {
        let span = self.windows.take(capacity, search, narrow_only)?;
        Some(self.add_owned(span, size))
    }

    fn add_owned(&mut self, span: WindowSpan, size: usize) -> Taken {
        let (id, tag) = self.blocks.insert(span);
        self.usage.allocated(size, span.len);
        self.peak_taken = self.peak_taken.max(self.taken());
        (id, span.start, tag)
    }

    /// Ends the owner hold.
    pub fn free(&mut self, driver: &dyn Driver, id: BlockId, size: usize) -> SmallVec<[ToMark; 1]> {
        let to_mark = self.keep_promises(driver, id, true);
        self.blocks.records[id].tag.set(State::Unowned);
        self.usage.requested -= size as i64;
        self.update(id, |record| record.freed = true);
        to_mark
    }

    fn update(&mut self, id: BlockId, change: impl FnOnce(&mut Record)) {
        if let Some(len) = self.blocks.update(id, &mut self.windows, change) {
            self.usage.reusable(len);
            self.progress += 1;
        }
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
        let is_owned = |&id: &BlockId| self.blocks.records[id].tag.get() != State::Unowned;
        self.blocks.at(address).filter(is_owned)
    }

    pub fn is_in_place(&self, id: BlockId) -> bool {
        self.blocks.records[id].is_in_place()
    }

    pub fn pages_of(&self, id: BlockId) -> Option<(Vec<Extent>, usize)> {
        self.windows.pages_of(self.span(id))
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
        let is_lasting = |p: &Promise| p.stream == stream && p.lifetime == Lifetime::ForEver;
        if lifetime == Lifetime::Brief && promises.iter().any(is_lasting) {
            return;
        }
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
                due.extend(streams_at_free(driver, promise.stream));
                promise.marked = true;
            }
        }
        due.into_iter()
            .map(|stream| self.hold_now(id, stream))
            .collect()
    }

    fn recorded(&mut self, id: BlockId) -> &mut Record {
        let record = &mut self.blocks.records[id];
        if record.freed {
            return record;
        }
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

    /// Adds a collective's hold on an owned block.
    pub fn hold_for_collective(&mut self, id: BlockId) {
        self.recorded(id).collective_holds += 1;
        self.in_collectives.insert(id);
    }

    /// Ends a collective's hold, and starts one of the stream that has waited for it.
    pub fn end_collective(&mut self, id: BlockId, after: Option<Stream>) -> Option<ToMark> {
        if self.blocks.records[id].collective_holds == 1 {
            self.in_collectives.remove(&id);
        }
        self.update(id, |record| {
            record.collective_holds -= 1;
            record.stream_holds += u32::from(after.is_some());
        });
        Some(self.holds.start_marking([id].into(), after?))
    }

    /// Holds an owned block, from its free, for the processes that may have it open.
    pub fn hold_for_peers(&mut self, id: BlockId) {
        self.recorded(id).lent = true;
    }

    pub fn clear_of_peers(&mut self, id: BlockId) {
        self.update(id, |record| record.lent = false);
    }

    pub fn is_in_flight(&self, id: BlockId) -> bool {
        self.in_collectives.contains(&id)
    }

    /// The held block that starts at `address`.
    pub fn held_at(&self, address: usize) -> BlockId {
        self.blocks.at(address).expect("a held block")
    }

    pub fn has_stream_holds(&self, id: BlockId) -> bool {
        self.blocks.records[id].stream_holds > 0
    }

    /// Ends the holds whose work is done. Never waits.
    pub fn poll(&mut self, driver: &dyn Driver) -> DriverResult<()> {
        while let Some((graph, blocks)) = self.graphs.next_ended() {
            self.end_graph(graph, blocks);
        }
        let mut ended = SmallVec::<[BlockId; 8]>::new();
        let polled = self.holds.poll(driver, |id| ended.push(id));
        for &id in &ended {
            self.update(id, |record| record.stream_holds -= 1);
        }
        polled
    }

    /// Whether waiting for streams will free a block, of `pool` if one is given.
    pub fn will_wait_for_freed(&self, driver: &dyn Driver, pool: Option<PoolId>) -> bool {
        self.holds.will_wait_for(driver, |id| {
            let record = &self.blocks.records[id];
            record.keeper() == Some(Hold::Stream) && pool.is_none_or(|pool| pool == record.pool())
        })
    }

    /// Whether a stream, a graph or another process may still touch some memory.
    pub fn has_holds(&self) -> bool {
        let others = self.blocks.tally.of(Hold::Peer) + self.in_place();
        !self.holds.is_empty() || !self.graphs.is_empty() || others > 0
    }

    /// Bytes that are owned, cached or held.
    pub fn taken(&self) -> usize {
        self.blocks.tally.total() + self.blocks.accounts.private_idle()
    }

    /// The part of those that no wait for a stream can free.
    pub fn taken_for_good(&self) -> usize {
        self.taken() - self.blocks.tally.of(Hold::Stream)
    }

    /// Bytes that are pinned.
    pub fn reserved(&self) -> usize {
        self.stats.reserved_bytes.current as usize
    }

    /// Bytes that are pinned, or about to be.
    pub fn committed(&self) -> usize {
        self.reserved() + self.in_flight.pinning
    }

    pub fn note_pinned(&mut self, bytes: usize, started: Instant) {
        self.stats.driver_allocations += 1;
        self.stats.pin_time.add(started.elapsed());
        self.stats.reserved_bytes.add(bytes);
        self.stats.reserved_extents.add(usize::from(bytes > 0));
        let reserved = self.stats.reserved_bytes.current;
        self.blocks.accounts.note_growth(reserved);
    }

    pub fn note_unpinned(&mut self, bytes: usize, extents: usize, started: Instant) {
        self.progress += 1;
        self.stats.unpin_time.add(started.elapsed());
        self.stats.reserved_bytes.remove(bytes);
        self.stats.reserved_extents.remove(extents);
    }

    /// Ends the idle ceiling's period by closing windows that would yield `excess` bytes.
    pub fn end_period(&mut self, excess: usize) {
        let mut kept = FxHashSet::default();
        for record in self.blocks.records.values_mut() {
            if std::mem::replace(&mut record.is_old, true) {
                kept.insert(record.span.segment);
            }
        }
        self.windows.close_underused(excess, &kept);
    }

    pub fn begin_period(&mut self) {
        self.peak_taken = self.taken();
        self.windows.begin_period();
    }
}
