//! Pools that users make: their segments, registrations and checkpoints.

use std::sync::Arc;

use pinhold_os::sync::MutexGuard;

use super::heap::{Heap, Queue};
use super::ledger::{Checkpoint, Layout, Ledger, Restored, Share, rounded};
use super::shortage::{Refusal, Turn};
use crate::arena::GRAIN;
use crate::driver::{DriverError, DriverResult, Relaxed};
use crate::pools::Entry;
use crate::{Error, Pool, PoolId, Result, lock};

/// Hears of a pool's segments, each with the handle of its stream, and may supply them. It is
/// called with the books unlocked.
pub trait SegmentHooks: Send + Sync {
    /// Whether the segments come from [`supply`](Self::supply).
    fn supplies(&self) -> bool;
    /// The address of a new segment, aligned to 256, or `None` for lack of memory.
    fn supply(&self, len: usize) -> DriverResult<Option<usize>>;
    /// The pool has a new segment. After an error, the request that caused it fails.
    fn added(&self, address: usize, len: usize, stream: usize) -> DriverResult<()>;
    /// No work uses the segment any more. One that was supplied is now the supplier's to free.
    fn removing(&self, address: usize, len: usize, stream: usize);
}

/// How a communicator has registered a pool. Its memory stays mapped where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registration {
    /// Each rank registers its own segments, so the pool may grow.
    Local,
    /// All ranks register each segment together, so it may not.
    Symmetric,
}

impl Heap {
    /// Adds a use to a pool of segments that requests are routed to, as torch's `MemPool` does.
    pub fn open_pool(&self, id: PoolId, hooks: Arc<dyn SegmentHooks>) {
        let make = || {
            Share::new(
                &Entry::for_torch(&self.home, id),
                Layout::Segments,
                Some(hooks),
            )
        };
        self.ledger().open_share(id, make).tenure.add_begin();
    }

    /// A named pool that gives each request to [`allocate_in`](Self::allocate_in) a segment of its
    /// own. A trim releases those that are freed.
    pub fn create_pool(&self, id: PoolId, name: &str, limit: Option<usize>) -> Result<Pool> {
        let pool = Pool::create(&self.home, id, name, limit)?;
        let make = || Share::new(pool.entry(), Layout::FreshSegments, None);
        self.ledger().open_share(id, make);
        Ok(pool)
    }

    /// The pool's uses: 0 if there is no such pool.
    pub fn use_count(&self, id: PoolId) -> usize {
        self.ledger()
            .find_share(id)
            .map_or(0, |s| s.tenure.pool.uses())
    }

    /// Says whether the pool's free ranges serve the default pool as a last resort.
    pub fn set_lending(&self, id: PoolId, lends: bool) {
        if let Some(share) = self.ledger().find_share(id) {
            share.lends = lends;
        }
    }

    /// Makes a pool from [`open_pool`](Self::open_pool), which is still empty, give each block a
    /// whole segment.
    pub fn forbid_splitting(&self, id: PoolId) {
        if let Some(share) = self.ledger().find_share(id)
            && share.layout == Layout::Segments
            && share.reserved.current == 0
        {
            share.layout = Layout::WholeSegments;
        }
    }

    /// Starts a registration's hold on the pool.
    pub fn register(&self, id: PoolId, how: Registration) {
        if let Some(share) = self.ledger().find_share(id) {
            share.registrations += 1;
            share.fixed += usize::from(how == Registration::Symmetric);
        }
    }

    /// Ends a hold that [`register`](Self::register) started.
    pub fn deregister(&self, id: PoolId, how: Registration) {
        let mut ledger = self.ledger();
        if let Some(share) = ledger.find_share(id).filter(|s| s.registrations > 0) {
            share.registrations -= 1;
            share.fixed = share
                .fixed
                .saturating_sub(usize::from(how == Registration::Symmetric));
            ledger.settle(id);
        }
    }

    /// The pool's owned blocks now.
    pub fn checkpoint(&self, id: PoolId) -> Checkpoint {
        self.ledger().checkpoint(id)
    }

    /// Frees the pool's owned blocks, and makes the checkpoint's owned. If other streams use some of
    /// the pool, it waits for them. After an error nothing has changed.
    pub fn restore(&self, checkpoint: &Checkpoint) -> Result<Restored> {
        let pool = checkpoint.pool;
        if pool == PoolId::DEFAULT || self.use_count(pool) == 0 {
            return Err(Error::StaleCheckpoint(pool));
        }
        let (_relaxed, _gate) = (Relaxed::enter(&*self.driver), lock(&self.gate));
        let in_use = self.reclaimed().other_streams_use(pool);
        if in_use && self.is_capturing() {
            return Err(Error::StaleCheckpoint(pool));
        } else if in_use {
            self.drain()?;
        }
        self.reclaimed().restore(checkpoint)
    }

    /// Serves a request from a new segment. A hook may need the GIL, or come back here, so `turn`
    /// ends before one is called.
    pub(super) fn add_segment<'a>(
        &'a self,
        mut ledger: MutexGuard<'a, Ledger>,
        pool: PoolId,
        size: usize,
        queue: Queue,
        turn: &mut Option<Turn<'_>>,
    ) -> std::result::Result<usize, Refusal> {
        let len = ledger.plan_segment(pool, rounded(size))?;
        let hooks = ledger.share(pool).hooks.clone();
        let supplier = hooks.as_ref().filter(|hooks| hooks.supplies());
        let (mut foreign, stream) = (None, queue.stream.handle());
        if let Some(supplier) = supplier {
            ledger.share(pool).promised += len;
            drop((ledger, turn.take()));
            let supplied = supply_aligned(&**supplier, len, stream);
            ledger = self.ledger();
            ledger.share(pool).promised -= len;
            foreign = Some(supplied?.ok_or(Refusal::Supplier)?);
        }
        // A trim may have closed the lane while the supplier ran.
        let lane = match ledger.open_lane(pool, size, queue) {
            Ok(lane) => lane,
            Err(error) => {
                drop(ledger);
                if let Some((supplier, address)) = supplier.zip(foreign) {
                    supplier.removing(address, len, stream);
                }
                return Err(error.into());
            }
        };
        // The client must hear of the segment, through the hook, before it hears of the block.
        let was_tracing = std::mem::take(&mut ledger.is_tracing);
        let address = ledger.add_segment(lane, len, foreign, size);
        ledger.is_tracing = was_tracing;
        drop((ledger, turn.take()));
        let address = address?;
        let added = hooks.map(|hooks| hooks.added(address, len, stream));
        self.ledger().trace_allocation(address);
        if let Some(Err(error)) = added {
            self.free(address);
            self.ledger().doom_segment(lane, address);
            return Err(error.into());
        }
        Ok(address)
    }
}

fn supply_aligned(
    supplier: &dyn SegmentHooks,
    len: usize,
    stream: usize,
) -> DriverResult<Option<usize>> {
    match supplier.supply(len)? {
        Some(address) if !address.is_multiple_of(GRAIN) => {
            supplier.removing(address, len, stream);
            Err(DriverError::new(format!(
                "a pool's allocator returned {address:#x}, which is not aligned to {GRAIN} bytes"
            )))
        }
        address => Ok(address),
    }
}
