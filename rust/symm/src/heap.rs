//! An endpoint's shared state, and starting and ending the holds in it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use pinhold_core::driver::{Capture, CurrentContext, Driver, Stream, StreamRef};
use pinhold_core::parts::{
    Allocator, AllocatorInfo, Backoff, Budget, Effort, HoldTracker, Keys, LONGEST_WAIT, PoolInfo,
    Reclaim, TableLock, UsageByPool, add_allocator, note_ended,
};
use pinhold_core::{Covers, Detail, Hazard, PoolId};
use pinhold_ipc::fd_passing::{FdServer, Message};
use pinhold_ipc::leases::{Lease, Leases, SLOTS};
use pinhold_os::sync::{Mutex, MutexGuard, lock};
use slotmap::{Key, KeyData};

use crate::block_table::{BlockTable, Id, Ids, usage};
use crate::error::{Error, Result};
use crate::peer::Peer;
use crate::rank_info::{self, RankInfo};
use crate::segment::Gpu;
use crate::watchdog::Watchdog;

/// How often each rank's background thread ends holds.
pub(crate) const PERIOD: Duration = Duration::from_millis(20);
/// After a release, peers get this long to unmap.
const PEER_LAG: Duration = PERIOD.saturating_mul(10);
/// How many control blocks of closed teams may stay pinned until the next trim.
const MOST_PENDING_UNPINS: usize = 16;
/// A fence on idle streams passes within this.
const IDLE_FENCE: Duration = Duration::from_millis(2);

/// What outlives the endpoint, for as long as streams or graphs hold some of its memory.
pub(crate) struct Heap {
    /// First, so that the watchdog still runs while control blocks are unregistered.
    table: TableLock<BlockTable>,
    pub gpu: Gpu,
    pub uuid: u128,
    pub leases: Arc<Leases>,
    pub server: FdServer,
    pub server_name: u64,
    pub watchdog: Watchdog,
    peers: Mutex<Vec<Weak<Peer>>>,
    pub pool: Arc<PoolInfo>,
    pub budget: Budget,
    /// When a segment was last released.
    last_release: Mutex<Option<Instant>>,
    /// Since an allocator outside the budget last waited for them.
    pub has_new_frees: AtomicBool,
    pub is_abandoned: AtomicBool,
}

impl Heap {
    pub fn new(gpu: Gpu) -> Result<Arc<Self>> {
        let (device, uuid) = (gpu.device, gpu.driver.uuid(gpu.device)?);
        let pool = PoolInfo::for_new_allocator("symmetric", Some(device));
        let mut table = BlockTable::new(&gpu, pool.allocator.clone());
        if let Some(stream) = gpu.driver.default_stream(device)? {
            table.fences.include(stream);
        }
        let server_name = rank_info::random()?;
        let taken = || Error::Team("the name of this process's socket is taken: try again".into());
        let server = FdServer::open(&server_name.to_string())?.ok_or_else(taken)?;
        let (leases, watchdog) = (Leases::new()?, Watchdog::start()?);
        let heap = Arc::new_cyclic(|heap: &Weak<Self>| Self {
            table: TableLock::new(table),
            budget: Budget::join(&*gpu.driver, device, heap.clone()),
            gpu,
            uuid,
            leases,
            server,
            server_name,
            watchdog,
            peers: Mutex::default(),
            pool,
            last_release: Mutex::default(),
            has_new_frees: false.into(),
            is_abandoned: false.into(),
        });
        add_allocator(&heap, &heap.pool);
        Ok(heap)
    }

    #[inline]
    pub fn table(&self) -> MutexGuard<'_, BlockTable> {
        self.table.lock()
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        lock(&self.peers).iter().filter_map(Weak::upgrade).collect()
    }

    /// One peer stands for an endpoint in every rank table, so that its segments are mapped once.
    pub fn add_peer(&self, info: &RankInfo, handshake: Message) -> Result<Arc<Peer>> {
        if let Some(known) = (self.peers().into_iter()).find(|peer| peer.server == info.server) {
            return Ok(known);
        }
        let peer = Arc::new(Peer::new(info, handshake)?);
        self.watchdog.watch_liveness(&peer.liveness);
        let mut peers = lock(&self.peers);
        peers.retain(|peer| peer.strong_count() > 0);
        peers.push(Arc::downgrade(&peer));
        Ok(peer)
    }

    pub fn issue_lease(&self) -> Result<Lease> {
        let full = || format!("a process can have {SLOTS} live rendezvous: free some buffers");
        self.leases.issue().ok_or_else(|| Error::Invalid(full()))
    }

    pub fn release(&self, id: Id) {
        self.hold_for_current_context(id);
        let is_urgent = self.table().release(id);
        if is_urgent {
            self.has_new_frees.store(true, SeqCst);
            self.poll_streams();
        }
    }

    /// A green context has a default stream of its own, which no fence covers.
    fn hold_for_current_context(&self, id: Id) {
        let (driver, device) = (&self.gpu.driver, self.gpu.device);
        if driver.current_context(device) == CurrentContext::Secondary
            && let Ok(stream) = driver.resolve(StreamRef::default_of(device))
        {
            let _ = self.hold(stream, |table| {
                let place = table.place_of_block(id);
                place.map_or_else(|| [id].into(), |place| table.users_of(place.address))
            });
        }
    }

    /// Fences what has been dropped, and ends the holds of streams and graphs that are over.
    fn poll_streams(&self) {
        let mut table = self.table.record_deferred(self.table());
        let fence = table.due_events();
        let mut table = (self.table).record_in(table, fence, |table| &mut table.fences.events);
        table.poll_fences();
        // A hold whose event cannot be queried stays.
        let _ = table.poll();
    }

    /// Ends every hold that is over. It never waits.
    pub fn poll(&self) {
        self.poll_streams();
        self.table().poll_peers();
        self.peers().iter().for_each(|peer| peer.prune());
    }

    pub fn record_at(&self, address: usize, stream: StreamRef) -> pinhold_core::Result<bool> {
        if self.table().users_of(address).is_empty() {
            return Ok(false);
        }
        let stream = self.gpu.driver.resolve(stream)?;
        self.hold(stream, |table| table.users_of(address))
    }

    /// Holds what `choose` finds for the work queued on `stream` so far, or for the graph that it
    /// is capturing. False if it finds nothing.
    pub fn hold(
        &self,
        stream: Stream,
        choose: impl FnOnce(&BlockTable) -> Ids,
    ) -> pinhold_core::Result<bool> {
        let capture = self.gpu.driver.capture(stream)?;
        let mut table = self.table();
        let ids = choose(&table);
        if ids.is_empty() {
            return Ok(false);
        }
        match capture {
            Capture::Active(capture) => {
                (ids.into_iter()).for_each(|id| table.hold_for_capture(id, stream, capture));
            }
            Capture::None | Capture::Blocked if !table.will_fence(stream, &ids) => {
                let pending = table.hold_for_stream(ids, stream);
                self.table.record(table, [pending]);
            }
            _ => {}
        }
        Ok(true)
    }

    /// Gives the segments that are wholly free back, and returns their bytes.
    pub fn release_idle_segments(&self) -> usize {
        let idle = self.table().segments.take_idle();
        if !idle.is_empty() {
            *lock(&self.last_release) = Some(Instant::now());
        }
        idle.iter().map(|own| own.segment.size()).sum()
    }

    /// The same with what has ended freed first, and the span for signal pads.
    fn release_all_idle(&self) -> usize {
        self.poll();
        self.table().segments.replace_zeroed(None);
        self.release_idle_segments()
    }

    pub fn trim(&self) -> usize {
        let released = self.release_all_idle();
        unpin_control_blocks(self.table());
        released
    }

    /// Waits for the streams that hold freed memory, for at most `longest`, or else a little for
    /// the peers. False if neither is of use.
    pub fn wait_for_holds(&self, longest: Duration) -> bool {
        let (mut never, mut has_waited) = (|| false, false);
        let mut backoff = Backoff::new(&mut never);
        while backoff.waited() < longest && self.table().will_wait() {
            let _ = backoff.pause();
            self.poll_streams();
            has_waited = true;
        }
        if has_waited {
            return backoff.waited() < longest;
        }
        let awaits_peers = self.table().awaits_peers() || self.peers_may_unmap();
        if awaits_peers {
            thread::sleep(PERIOD);
        }
        awaits_peers
    }

    fn peers_may_unmap(&self) -> bool {
        let is_recent = lock(&self.last_release).is_some_and(|last| last.elapsed() < PEER_LAG);
        is_recent && !self.peers().is_empty()
    }

    /// Unpinning waits for all running work, so it is put off while any is known.
    pub fn limit_pending_unpins(&self) {
        if self.table().pending_unpins.len() <= MOST_PENDING_UNPINS {
            return;
        }
        let fence = self.table().fences.request();
        self.poll_streams();
        thread::sleep(IDLE_FENCE);
        self.poll_streams();
        let table = self.table();
        if table.fences.has_passed(fence) && table.holders.streams.is_empty() {
            unpin_control_blocks(table);
        }
    }
}

/// It waits for running kernels, so it gives the lock up first.
fn unpin_control_blocks(mut table: MutexGuard<'_, BlockTable>) {
    let flags = std::mem::take(&mut table.pending_unpins);
    drop(table);
    drop(flags);
}

impl Reclaim for Heap {
    /// Every free has waited for a fence, so a segment that is wholly free can go at once.
    fn release_idle(&self, effort: Effort) -> bool {
        let is_releasable = self.table().releasable_bytes() > 0;
        is_releasable && self.release_all_idle() > 0
            || effort == Effort::MaySync
                && (is_releasable || self.peers_may_unmap())
                && self.wait_for_holds(LONGEST_WAIT)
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
        Some(self.table.driver())
    }

    fn process_events(&self) {
        self.peers().iter().for_each(|peer| peer.liveness.poll());
        self.poll();
    }

    fn trim_pool(&self, _: PoolId) -> pinhold_core::Result<usize> {
        Ok(self.trim())
    }

    /// Holds until the free are torch's, for its pinned memory.
    fn record(&self, address: usize, on: StreamRef, covers: Covers) -> pinhold_core::Result<bool> {
        Ok(matches!(covers, Covers::Queued | Covers::Captured) && self.record_at(address, on)?)
    }

    /// Nothing tells which addresses a graph's kernels use, so it holds all that they could have.
    fn before_capture_ends(&self, stream: StreamRef) -> Vec<Hazard> {
        if let Ok(stream) = self.gpu.driver.resolve(stream)
            && let Ok(Capture::Active(_)) = self.gpu.driver.capture(stream)
        {
            let _ = self.hold(stream, |table| table.reachable_by_capture());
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

impl Drop for Heap {
    fn drop(&mut self) {
        let mut table = self.table();
        note_ended(&self.pool, &table.segments.stats);
        table.fences.events.trim(&*self.gpu.driver);
        table.holders.streams.trim(&*self.gpu.driver);
    }
}
