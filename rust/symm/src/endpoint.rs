//! An endpoint: one process's symmetric memory on one device, and what owns parts of it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

use pinhold_core::driver::{Content, Driver, SharingDriver, StreamRef};
use pinhold_core::parts::{
    Allocator, AllocatorInfo, HoldTracker, Keys, UsageByPool, is_capturing, process_events_briefly,
};
use pinhold_core::{Covers, Detail, Hazard, PoolId, Stats, history};
use pinhold_os::Process;
use slotmap::{Key, KeyData};

use crate::block_table::{Id, Ids, Place, usage};
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::segment::Gpu;
use crate::wait::Wait;
use crate::{allocate, background, release};

/// One process's symmetric memory on one device. Allocations, views and teams keep it alive, so
/// any drop order is safe.
pub struct Endpoint {
    pub(crate) heap: Arc<Heap>,
    process: Process,
    background: Option<JoinHandle<()>>,
    has_included_streams: AtomicBool,
}

/// One reference to an entry in the block table, given up on drop.
pub(crate) struct Reference {
    pub endpoint: Arc<Endpoint>,
    pub id: Id,
}

/// An allocation, or a view of a member's side of a rendezvous.
///
/// An allocation is the one owner of its memory: dropping it frees that, whatever handles exist.
/// While a view lives, no side is reused or unmapped.
pub struct Buffer {
    pub(crate) reference: Reference,
    /// Its bytes.
    pub place: Place,
}

impl Buffer {
    /// The endpoint in which its address is valid.
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.reference.endpoint
    }
}

impl Reference {
    /// Takes over a reference that the table has counted.
    pub fn new(endpoint: &Arc<Endpoint>, id: Id) -> Self {
        let endpoint = endpoint.clone();
        Self { endpoint, id }
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        if let Ok(heap) = self.endpoint.heap() {
            heap.release(self.id);
        }
    }
}

impl Endpoint {
    /// Starts the device's context, and three threads. It takes no device memory yet.
    pub fn open(driver: Arc<dyn SharingDriver>, device: u32) -> Result<Arc<Self>> {
        let heap = Heap::new(Gpu { driver, device })?;
        Ok(Arc::new(Self {
            background: Some(background::start(heap.clone())?),
            heap,
            process: Process::current(),
            has_included_streams: false.into(),
        }))
    }

    /// A forked child has none of the threads, and must not speak for its parent.
    #[inline]
    pub(crate) fn heap(&self) -> Result<&Heap> {
        if !self.process.is_current() {
            return Err(Error::Inherited);
        }
        Ok(&self.heap)
    }

    /// Bytes with arbitrary contents, aligned to 256. It waits for no other rank.
    pub fn allocate(self: &Arc<Self>, size: usize) -> Result<Buffer> {
        self.allocate_block(size, true)
    }

    /// The same for pinhold's own use, which does not count as active.
    pub fn allocate_internal(self: &Arc<Self>, size: usize) -> Result<Buffer> {
        self.allocate_block(size, false)
    }

    /// An internal allocation that has `words` when this returns, even in a capture.
    pub fn constant(self: &Arc<Self>, words: &[u64], wait: &mut Wait) -> Result<Buffer> {
        let allocation = self.allocate_internal(size_of_val(words))?;
        let address = allocation.place.address;
        allocate::store(&self.heap, address, Content::Words(words), wait)?;
        Ok(allocation)
    }

    fn allocate_block(self: &Arc<Self>, size: usize, is_active: bool) -> Result<Buffer> {
        let heap = self.heap()?;
        let span = allocate::take(heap, size)?;
        let id = heap.table().add_block(span, size, is_active);
        let address = span.start;
        history::note_allocated(&heap.pool.allocator, heap.pool.id, address, size);
        Ok(Buffer {
            reference: Reference::new(self, id),
            place: Place { address, size },
        })
    }

    /// `"cuda"` or `"cpu"`.
    pub fn backend(&self) -> &'static str {
        self.heap.gpu.driver.name()
    }

    /// The device's ordinal in this process.
    pub fn device(&self) -> u32 {
        self.heap.gpu.device
    }

    /// Makes every later free wait for the work on `streams`, which must never be destroyed.
    pub fn include_streams(&self, streams: &[StreamRef]) -> Result<()> {
        let heap = self.heap()?;
        for &stream in streams {
            let driver = &heap.gpu.driver;
            let stream = driver.in_primary_context(driver.resolve(stream)?);
            heap.table().fences.include(stream);
        }
        (self.has_included_streams).fetch_or(!streams.is_empty(), SeqCst);
        Ok(())
    }

    /// Whether [`include_streams`](Self::include_streams) has been given any.
    pub fn has_included_streams(&self) -> bool {
        self.has_included_streams.load(SeqCst)
    }

    /// Holds the allocation or view at `address` for the work queued on `stream` so far, or for
    /// the graph that it is capturing. False if there is none.
    pub fn record_stream(&self, address: usize, stream: StreamRef) -> Result<bool> {
        Ok(self.heap()?.record_at(address, stream)?)
    }

    /// The number of live allocations, without pinhold's own.
    pub fn active_allocations(&self) -> Result<usize> {
        Ok(self.heap()?.table().active)
    }

    /// Its stats, less the holds that are over.
    pub fn stats(&self) -> Result<Stats> {
        let heap = self.heap()?;
        process_events_briefly(self.heap.clone());
        Ok(usage(&heap.table(), Detail::Totals).stats)
    }

    /// Gives idle segments back, and returns their bytes. If a team has been closed, this also
    /// unpins its control block, which waits for running kernels.
    pub fn trim(&self) -> Result<usize> {
        Ok(release::trim(self.heap()?))
    }

    /// Gives memory back for an allocator outside the budget, which is about to ask the driver for
    /// an unknown amount. It waits once for each run of frees, and never for long.
    pub fn release_for_other_allocator(&self) -> Result<()> {
        release::for_other_allocator(self.heap()?)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let background = self.background.take().expect("a thread until drop");
        match self.heap() {
            Ok(heap) => background::stop(heap, background),
            // Its reference to the heap is never dropped either.
            Err(_) => std::mem::forget(background),
        }
    }
}

impl Allocator for Heap {
    fn info(&self) -> &AllocatorInfo {
        &self.pool.allocator
    }

    fn usage(&self, detail: Detail) -> UsageByPool {
        UsageByPool::from_iter([(PoolId::DEFAULT, usage(&self.table(), detail))])
    }

    fn has_events_to_process(&self) -> Option<&dyn Driver> {
        Some(&*self.gpu.driver)
    }

    fn process_events(&self) {
        self.peers().iter().for_each(|peer| peer.liveness.poll());
        self.poll();
    }

    fn trim_pool(&self, _: PoolId) -> pinhold_core::Result<usize> {
        Ok(release::trim(self))
    }

    /// Holds until the free are torch's, for its pinned memory.
    fn record(&self, address: usize, on: StreamRef, covers: Covers) -> pinhold_core::Result<bool> {
        Ok(matches!(covers, Covers::Queued | Covers::Captured) && self.record_at(address, on)?)
    }

    /// Nothing tells which addresses a graph's kernels use, so it holds all that they could have.
    fn before_capture_ends(&self, stream: StreamRef) -> Vec<Hazard> {
        if let Ok(stream) = self.gpu.driver.resolve(stream) {
            let _ = self.hold(stream, |table| {
                match is_capturing(&*self.gpu.driver, stream) {
                    true => table.reachable_by_capture(),
                    false => Ids::new(),
                }
            });
        }
        Vec::new()
    }

    fn hold_for_collective(&self, address: usize) -> Keys<u64> {
        let mut table = self.table();
        let ids = table.users_of(address);
        ids.iter().for_each(|&id| table.hold_for_collective(id));
        ids.iter().map(|id| id.data().as_ffi()).collect()
    }

    fn end_collective(&self, key: u64, waiter: Option<StreamRef>) -> pinhold_core::Result<()> {
        let id = Id::from(KeyData::from_ffi(key));
        if let Some(stream) = waiter {
            self.hold(self.gpu.driver.resolve(stream)?, |_| [id].into())?;
        }
        self.table().end_collective(id, None);
        Ok(())
    }
}
