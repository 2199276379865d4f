//! An endpoint's shared state, and starting and ending the holds in it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Instant;

use pinhold_core::driver::{Capture, CurrentContext, Stream, StreamRef};
use pinhold_core::parts::{Budget, HoldTracker, PoolInfo, TableLock, add_allocator, note_ended};
use pinhold_ipc::fd_passing::{FdServer, Message};
use pinhold_ipc::leases::{Lease, Leases, SLOTS};
use pinhold_os::sync::{Mutex, MutexGuard, lock};

use crate::block_table::{BlockTable, Id, Ids};
use crate::error::{Error, Result};
use crate::peer::Peer;
use crate::rank_info::RankInfo;
use crate::segment::Gpu;
use crate::watchdog::Watchdog;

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
    pub last_release: Mutex<Option<Instant>>,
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
        let server_name = pinhold_ipc::socket::random()?;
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
    pub fn poll_streams(&self) {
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
        let mut table = self.table();
        let capture = self.gpu.driver.capture(stream)?;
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
}

impl Drop for Heap {
    fn drop(&mut self) {
        let mut table = self.table();
        note_ended(&self.pool, &table.segments.stats);
        table.fences.events.trim(&*self.gpu.driver);
        table.holders.streams.trim(&*self.gpu.driver);
    }
}
