//! A request that misses: what is tried before it fails.

use super::block_table::BlockTable;
use super::cache::{CacheId, CacheKey, rounded};
use super::client::{ClientStream, SegmentHooks};
use super::growth::{self, Failure, Growth};
use super::growth_policy::Need;
use super::locks::{Locks, ShortageGuard, Table};
use super::pages::Release;
use super::pool::Layout;
use super::spilling::{self, Refusal};
use super::trace::place;
use super::{barrier, needless_holds, out_of_memory, pages, release, segments, transfer};
use crate::arena::GRAIN;
use crate::budget::Effort;
use crate::driver::{Driver, DriverError, DriverResult, Stream};
use crate::history::Action;
use crate::holds::{HoldTracker, is_eager};
use crate::wait::{Backoff, LONGEST_WAIT};
use crate::{PoolId, Result};

/// How often a request starts again after it has had to let others in. They may go on for ever.
const MOST_RESTARTS: usize = 4;

/// A new block's address, and its stream.
pub(super) type Served = (usize, Stream);
type Attempt = std::result::Result<Served, Failure>;

/// Whether the device lacks memory, which another allocator may have idle.
fn is_device_full(attempt: &Attempt) -> bool {
    matches!(
        attempt,
        Err(Failure::DeviceFull
            | Failure::Supplier {
                is_device_full: true
            })
    )
}

/// Whether freeing other memory could help.
fn is_short(attempt: &Attempt) -> bool {
    use Failure::*;
    matches!(
        attempt,
        Err(DeviceFull | Supplier { .. } | Limit | PoolLimit)
    )
}

fn open_cache(
    table: &mut BlockTable,
    key: CacheKey,
    on: ClientStream,
) -> std::result::Result<CacheId, Failure> {
    table.check_awake(key.pool).map_err(Failure::Other)?;
    Ok(table.open_cache(key, on)?)
}

/// Changes whenever a block loses its owner or its last hold.
fn progress(table: &BlockTable) -> i64 {
    table.stats.all.allocated_blocks.removed + table.stats.all.active_blocks.removed
}

struct Request<'a> {
    locks: &'a Locks,
    pool: PoolId,
    size: usize,
    on: ClientStream,
    /// Let go before a hook or another allocator is called, which may need the GIL or come back.
    shortage: Option<ShortageGuard<'a>>,
    may_spill: bool,
    /// Whether it could spill when it began. Then it keeps to pages, though legacy memory is turned on while it
    /// waits: a legacy cache must get no page, and no supplier is called under the capture lock.
    keeps_to_pages: bool,
    /// Why it may not, if spill is on.
    refusal: Option<Refusal>,
}

/// Each step is taken only if those before it have failed for lack of memory.
#[cold]
pub(super) fn serve(locks: &Locks, pool: PoolId, size: usize, on: ClientStream) -> Result<Served> {
    let mut request = Request {
        locks,
        pool,
        size,
        on,
        shortage: None,
        may_spill: false,
        keeps_to_pages: false,
        refusal: None,
    };
    if locks.table.lock().spill_size() > 0 {
        request.refusal = request.exclusion().map(Refusal::Excluded);
        request.may_spill = request.refusal.is_none();
        request.keeps_to_pages = request.may_spill;
    }
    // Grow, or use idle pages as the growth policy says.
    let mut result = request.attempt(Need::Ordinary);
    if matches!(result, Err(Failure::MustWait)) {
        result = request.lock_shortage().attempt(Need::Ordinary);
    }
    // Use every idle page that needs no wait.
    if is_short(&result) && request.is_paged() {
        result = request.lock_shortage().attempt(Need::Urgent);
    }
    // Release the pages that were kept for a capture, which a pool of segments cannot use.
    if is_short(&result) && release::release_kept(locks) {
        result = request.lock_shortage().attempt(Need::Urgent);
    }
    // Take what the GPU's other allocators can release at once.
    request.ask_others(&mut result, Effort::NoWait)?;
    // Here torch would synchronize, which it counts as a retry.
    let is_a_retry = is_short(&result) && request.may_sync();
    if is_a_retry {
        locks.table.lock().stats.retries += 1;
    }
    // Have the streams wait for each other, and use the rest.
    if is_short(&result) && request.is_paged() && request.order_streams() {
        result = request.attempt(Need::Urgent);
    }
    // Synchronize, release all idle memory, and have the others do the same.
    if is_short(&result) && is_a_retry {
        result = request.release_and_retry()?;
        request.ask_others(&mut result, Effort::MaySync)?;
    }
    // Use the pools that offer their free ranges.
    if is_short(&result)
        && pool == PoolId::DEFAULT
        && let Some(served) = request.take_from_use_on_oom_pools()
    {
        return Ok(served);
    }
    // Take what was kept only in case: by pools in use, and for graphs that do not refer to it.
    if is_short(&result) && !matches!(result, Err(Failure::PoolLimit)) && request.could_fit() {
        result = request.take_last_resorts(result)?;
    }
    // Put what the device still lacks in host pages.
    if is_short(&result) && request.may_spill {
        result = request.spill()?;
    }
    result.map_err(|failure| out_of_memory::error(locks, pool, size, failure, request.refusal))
}

impl<'a> Request<'a> {
    fn lock_shortage(&mut self) -> &mut Self {
        let locks = self.locks;
        self.shortage.get_or_insert_with(|| locks.lock_shortage());
        self
    }

    fn key(&self) -> CacheKey {
        self.key_in(&self.locks.table.lock())
    }

    fn key_in(&self, table: &BlockTable) -> CacheKey {
        let mut key = table.key(self.pool, self.size, self.on);
        key.is_legacy &= !self.keeps_to_pages;
        key
    }

    /// What keeps it from spilling. A graph would be slow at each replay, and NCCL may yet register
    /// any `MemPool`.
    fn exclusion(&self) -> Option<&'static str> {
        if self.pool != PoolId::DEFAULT {
            Some("the pools of graphs and MemPools")
        } else if self.key().is_legacy {
            Some("the segments from cudaMalloc that expandable_segments:False asks for")
        } else {
            (!self.may_sync()).then_some("a request in a capture")
        }
    }

    /// Ends the holds that are over, and then grows if that is not enough.
    fn attempt(&mut self, need: Need) -> Attempt {
        let (locks, pool, size, on) = (self.locks, self.pool, self.size, self.on);
        let (_relaxed, mut may_fence) = (locks.gpu.relaxed(), true);
        let mut may_call_client = self.shortage.is_none();
        loop {
            let mut table = locks.processed();
            if table.is_short && self.shortage.is_none() {
                return Err(Failure::MustWait);
            }
            table.pools.get(pool).ok_or(Failure::NoPool)?;
            let key = self.key_in(&table);
            let cache = open_cache(&mut table, key, on)?;
            let stream = table.caches[cache].stream;
            let capacity = match need {
                Need::Ordinary => table.capacity(pool, size),
                Need::Urgent | Need::Last => rounded(size),
            };
            if let Some(address) = table.take_anywhere(cache, size, capacity) {
                return Ok((address, stream));
            }
            if let Some(legacy) = table.legacy_cache(key)
                && let Some(address) = table.take(legacy, size, rounded(size))
            {
                return Ok((address, stream));
            }
            if std::mem::take(&mut may_call_client)
                && let Some(client) = table.tracer.client.clone()
            {
                drop(table);
                client.free_memory();
                continue;
            }
            let has_segments = table.layout(key) != Layout::Pages;
            if key.is_legacy || has_segments && !segments::turn_to_pages(&mut table, pool, size) {
                return Ok((self.add_segment(table, key)?, stream));
            }
            let may_fence = std::mem::take(&mut may_fence);
            let address = match growth::grow(
                &mut table,
                cache,
                size,
                capacity,
                need,
                may_fence,
                self.may_spill,
            ) {
                Ok(Growth::RequestedFence) => continue,
                Ok(Growth::Served(address)) => Ok(address),
                Err(failure) => Err(failure),
            };
            let is_due = locks.record_fence(table).fences.is_context_event_due();
            if is_due {
                locks.record_fence_for_context(stream);
            }
            return Ok((address?, stream));
        }
    }

    /// Serves the request from a new segment.
    fn add_segment(
        &mut self,
        mut table: Table<'a>,
        key: CacheKey,
    ) -> std::result::Result<usize, Failure> {
        let (locks, pool, size, on) = (self.locks, self.pool, self.size, self.on);

        let len = segments::plan(&table, key, size)?;
        let hooks = table.hooks(key);
        let supplier = hooks.as_ref().filter(|hooks| hooks.supplies());
        let (mut supplied, stream) = (None, on.stream.handle());
        if let Some(supplier) = supplier {
            table.pools[pool].pending_bytes += len;
            drop((table, self.shortage.take()));
            let address = supply_aligned(&**supplier, len, stream);
            table = locks.table.lock();
            table.pools[pool].pending_bytes -= len;
            let Some(address) = address? else {
                // The supplier may round up.
                let is_device_full = !locks.gpu.driver.knows_free_memory(locks.gpu.device)
                    || growth::most_available(&table)? < 2 * len;
                return Err(Failure::Supplier { is_device_full });
            };
            supplied = Some(address);
        }
        // A trim may have closed the cache, or a sleep the pool, while the supplier ran.
        let cache = match open_cache(&mut table, key, on) {
            Ok(cache) => cache,
            Err(error) => {
                drop(table);
                if let Some((supplier, address)) = supplier.zip(supplied) {
                    supplier.removing(address, len, stream);
                }
                return Err(error);
            }
        };
        // The client must hear of the segment, through the hook, before it hears of the block.
        let was_tracing = std::mem::take(&mut table.tracer.is_tracing);
        let address = segments::add(&mut table, cache, len, supplied, size);
        table.tracer.is_tracing = was_tracing;
        drop((table, self.shortage.take()));
        let address = address?;
        let added = hooks.as_ref().map(|its| its.added(address, len, stream));
        let mut table = locks.table.lock();
        let block = place(table.caches[cache].key, address, size);
        table.tracer.tell_client(Action::Allocate, block);
        if let Some(Err(error)) = added {
            // The segment goes with the next trim, though its pool is in use.
            table.free(address);
            let segment =
                pages::take_idle(&mut table, cache, |_, page| page.extent.start == address);
            table.unmap_after_sync.extend(segment);
            return Err(error.into());
        }
        Ok(address)
    }

    /// Tries again for as long as the GPU is full and its other allocators release memory.
    fn ask_others(&mut self, result: &mut Attempt, effort: Effort) -> Result<()> {
        if !is_device_full(result) {
            return Ok(());
        }
        self.shortage = None;
        let budget = &self.locks.budget;
        let retry = || {
            let attempt = match effort {
                Effort::NoWait => Ok(self.lock_shortage().attempt(Need::Urgent)),
                Effort::MaySync => self.release_and_retry(),
            };
            self.shortage = None;
            Some(attempt).filter(|attempt| !attempt.as_ref().is_ok_and(is_device_full))
        };
        if let Some(attempt) = budget.retry(effort, retry) {
            *result = attempt?;
        }
        Ok(())
    }

    /// Waits and releases, for as long as blocks come free. No other request is served meanwhile,
    /// so there is an end to that.
    fn release_and_retry(&mut self) -> Result<Attempt> {
        let (locks, mut restarts) = (self.locks, 0);
        loop {
            let before = self.block_other_requests();
            match self.may_spill {
                true => release::trim_for_spill(locks, self.key(), || self.shortage = None)?,
                false => release::trim(locks, || self.shortage = None)?,
            };
            if locks.budget.is_capturing() {
                self.wait_for_recorded_streams()?;
            }
            restarts += usize::from(self.shortage.is_none());
            self.block_other_requests();
            let result = self.attempt(Need::Urgent);
            restarts += usize::from(self.shortage.is_none());
            let table = locks.table.lock();
            let may_help = progress(&table) != before || table.holders.streams.has_pending();
            if !is_short(&result) || !may_help || restarts >= MOST_RESTARTS {
                return Ok(result);
            }
        }
    }

    fn is_paged(&self) -> bool {
        let table = self.locks.table.lock();
        table.pools.peek(self.pool).is_some() && table.layout(self.key_in(&table)) == Layout::Pages
    }

    /// Queues a barrier, and keeps what that frees for this request. Where there can be none, one that may
    /// spill waits for the device, since the pages that it would release next are soon needed again.
    fn order_streams(&mut self) -> bool {
        self.block_other_requests();
        let _relaxed = self.locks.gpu.relaxed();
        let mut table = self.locks.table.lock();
        let stream = table.fences.resolve(self.on.stream);
        // A step that spills comes here for many of its requests.
        let cache = (table.find_cache(self.pool, self.size, self.on)).filter(|_| self.may_spill);
        if cache.is_some_and(|cache| !transfer::could_take_any(&mut table, cache)) {
            return false;
        }
        drop(table);
        stream.is_ok_and(|stream| barrier::order_streams(self.locks, stream))
            || self.may_spill && barrier::try_to_synchronize(self.locks)
    }

    /// Whether the device, the limit and any spill have room for it beside the blocks that have an owner.
    fn could_fit(&self) -> bool {
        let (_relaxed, mut table) = (self.locks.gpu.relaxed(), self.locks.table.lock());
        let most = growth::most_available(&table).map_or(0, |free| free + table.reserved());
        let elsewhere = match self.may_spill {
            true => table.spill_size(),
            false => table.count_spilled(),
        };
        let owned =
            (table.stats.all.allocated_bytes.current - table.sleeping.current).max(0) as usize;
        (owned + rounded(self.size)).saturating_sub(elsewhere)
            <= most.min(self.locks.default.limit())
    }

    fn take_last_resorts(&mut self, mut result: Attempt) -> Result<Attempt> {
        let locks = self.locks;
        self.block_other_requests();
        let has_freed = needless_holds::end(&mut locks.table.lock());
        if locks.budget.is_capturing() || !self.may_sync() {
            if self.is_paged() {
                self.wait_for_fence_before_capture()?;
            }
        } else if release::release(locks, Release::LastResort(&|_| true), || {
            self.shortage = None
        })? > 0
            || has_freed
        {
            result = self.release_and_retry()?;
        }
        if is_short(&result) && self.is_paged() {
            self.block_other_requests();
            result = self.attempt(Need::Last);
        }
        Ok(result)
    }

    /// Returns the progress so far.
    fn block_other_requests(&mut self) -> i64 {
        let mut table = self.lock_shortage().locks.table.lock();
        table.is_short = true;
        progress(&table)
    }

    /// Another thread's capture rules out a device sync, but not a wait for events.
    fn wait_for_recorded_streams(&self) -> Result<()> {
        self.wait_while(|table, driver| {
            table.poll_streams()?;
            Ok(table.holders.streams.will_wait_for(driver, |_| true))
        })
    }

    fn wait_for_fence_before_capture(&self) -> Result<()> {
        self.wait_while(|table, driver| {
            table.fences.all.poll(driver);
            let is_it = |fence| Some(fence) == table.graphs.fence;
            Ok(table.fences.all.events.will_wait_for(driver, is_it))
        })
    }

    fn wait_while(
        &self,
        is_pending: impl Fn(&mut BlockTable, &dyn Driver) -> DriverResult<bool>,
    ) -> Result<()> {
        let (mut never, table) = (|| false, &self.locks.table);
        let mut backoff = Backoff::new(&mut never);
        while backoff.waited() < LONGEST_WAIT && is_pending(&mut table.lock(), table.driver())? {
            backoff.pause()?;
        }
        Ok(())
    }

    fn may_sync(&self) -> bool {
        let driver = &self.locks.gpu.driver;
        (driver.resolve(self.on.stream)).is_ok_and(|stream| is_eager(&**driver, stream))
    }

    fn take_from_use_on_oom_pools(&self) -> Option<Served> {
        let mut table = self.locks.table.lock();
        let pools = table.pools.iter().filter(|pool| pool.memory.use_on_oom);
        let caches = pools.flat_map(|pool| table.caches_for(pool.info.id, self.size, self.on));
        Vec::from_iter(caches).into_iter().find_map(|cache| {
            let address = table.take_anywhere(cache, self.size, rounded(self.size))?;
            Some((address, table.caches[cache].stream))
        })
    }

    /// Serves it with host pages, or else with the margin that it has left the driver so far.
    fn spill(&mut self) -> Result<Attempt> {
        let mut spilled = self.spill_once();
        if matches!(spilled, Err(Refusal::SpillSize(..) | Refusal::HostFull(..)))
            && self.has_idle_host_pages()
        {
            release::trim(self.locks, || self.shortage = None)?;
            spilled = self.spill_once();
        }
        match spilled {
            Ok(address) => Ok(Ok(self.count_spill(address))),
            Err(refusal) => {
                (self.may_spill, self.refusal) = (false, Some(refusal));
                let _no_trim = self.locks.budget.lock_captures();
                Ok(self.attempt(Need::Last))
            }
        }
    }

    fn spill_once(&mut self) -> std::result::Result<usize, Refusal> {
        self.block_other_requests();
        // A trim would take the idle pages that the request counts on, and free them only after a sync.
        let _no_trim = self.locks.budget.lock_captures();
        let (_relaxed, key, on) = (self.locks.gpu.relaxed(), self.key(), self.on);
        spilling::serve(self.locks, self.size, |table| open_cache(table, key, on))
    }

    fn has_idle_host_pages(&self) -> bool {
        let mut table = self.locks.table.lock();
        (table.caches.values_mut()).any(|cache| cache.all_idle_pages().any(|page| page.is_on_host))
    }

    fn count_spill(&mut self, address: usize) -> Served {
        let mut table = self.locks.table.lock();
        let stream = table.caches[table.blocks[&address].cache].stream;
        let warning = spilling::count_and_describe(&mut table, self.size);
        let client = table.tracer.client.clone();
        drop((table, self.shortage.take()));
        if let Some((client, warning)) = client.zip(warning) {
            client.warn(&warning);
        }
        (address, stream)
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
