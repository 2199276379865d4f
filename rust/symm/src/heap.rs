//! An endpoint's shared state, and starting and ending the holds in it.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use pinhold_core::device::CurrentContext;
use pinhold_core::driver::{Capture, Stream, StreamRef};
use pinhold_core::parts::{Entry, Home, add_pool, note_ended};
use pinhold_core::{history, lock};
use pinhold_ipc::fd_passing::{FdServer, Message};
use pinhold_ipc::leases::{Lease, Leases, SLOTS};
use pinhold_os::sync::{Mutex, MutexGuard};

use crate::block_table::{BlockTable, Id, Ids, Place};
use crate::error::{Error, Result};
use crate::peer::Peer;
use crate::rank_info::{self, RankInfo};
use crate::segment::Gpu;
use crate::watchdog::Watchdog;

/// How many control blocks of closed teams may stay pinned until the next trim.
const MOST_PENDING_UNPINS: usize = 16;
/// A fence on idle streams passes within this.
const IDLE_FENCE: Duration = Duration::from_millis(2);

/// What outlives the endpoint, for as long as streams or graphs hold some of its memory.
pub(crate) struct Heap {
    /// First, so that the watchdog still runs while control blocks are unregistered.
    table: Mutex<BlockTable>,
    pub gpu: Gpu,
    pub uuid: u128,
    pub leases: Arc<Leases>,
    pub server: FdServer,
    pub server_name: u64,
    pub watchdog: Watchdog,
    peers: Mutex<Vec<Weak<Peer>>>,
    pub pool: Arc<Entry>,
    pub is_abandoned: AtomicBool,
}

impl Heap {
    pub fn new(gpu: Gpu) -> Result<Arc<Self>> {
        let device = gpu.device;
        let (uuid, mut table) = (gpu.driver.uuid(device)?, BlockTable::default());
        if let Some(stream) = gpu.driver.default_stream(device)? {
            table.fences.include(stream);
        }
        let server_name = rank_info::random()?;
        let taken = || Error::Team("the name of this process's socket is taken: try again".into());
        let heap = Arc::new(Self {
            table: Mutex::new(table),
            gpu,
            uuid,
            leases: Leases::new()?,
            server: FdServer::open(&server_name.to_string())?.ok_or_else(taken)?,
            server_name,
            watchdog: Watchdog::start()?,
            peers: Mutex::default(),
            pool: Entry::default_of(&Home::new("symmetric", Some(device))),
            is_abandoned: false.into(),
        });
        add_pool(&heap.pool);
        Ok(heap)
    }

    #[inline]
    pub fn table(&self) -> MutexGuard<'_, BlockTable> {
        lock(&self.table)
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
        let mut table = self.table();
        if history::is_on()
            && let Some(Place { address, size }) = table.place_of_block(id)
        {
            history::note_gone(&self.pool.home, address, size);
        }
        let is_urgent = table.release(id, &*self.gpu.driver);
        drop(table);
        if is_urgent {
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
        let driver = &*self.gpu.driver;
        let (fences, holds) = self.table().start_marking(driver);
        let fences: Vec<_> = fences.into_iter().map(|f| f.record(driver)).collect();
        let holds: Vec<_> = holds.into_iter().map(|h| h.record(driver)).collect();
        let mut table = self.table();
        (fences.into_iter()).for_each(|mark| table.fences.holds.finish_marking(mark));
        (holds.into_iter()).for_each(|mark| table.streams.finish_marking(mark));
        table.poll_streams(driver);
    }

    /// Ends every hold that is over. It never waits.
    pub fn reclaim(&self) {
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
        let driver = &*self.gpu.driver;
        let capture = driver.capture(stream)?;
        let mut table = self.table();
        let ids = choose(&table);
        let found = !ids.is_empty();
        match capture {
            Capture::Active(capture) => table.hold_for_graph(driver, stream, capture, &ids),
            Capture::Broken => {}
            Capture::None | Capture::Blocked => {
                if let Some(hold) = table.hold_for_stream(stream, ids) {
                    drop(table);
                    let mark = hold.record(driver);
                    self.table().streams.finish_marking(mark);
                }
            }
        }
        Ok(found)
    }

    pub fn trim(&self) -> usize {
        self.reclaim();
        let mut table = self.table();
        table.segments.replace_zeroed(None);
        let idle = table.segments.take_idle();
        unpin_control_blocks(table);
        idle.iter().map(|own| own.segment.len).sum()
    }

    /// Unpinning waits for all running work, so it is put off while any is known.
    pub fn limit_pending_unpins(&self) {
        if self.table().pending_unpins.len() <= MOST_PENDING_UNPINS {
            return;
        }
        let fence = self.table().fences.ahead();
        self.poll_streams();
        thread::sleep(IDLE_FENCE);
        self.poll_streams();
        let table = self.table();
        if table.fences.has_passed(fence) && table.streams.is_empty() {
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

impl Drop for Heap {
    fn drop(&mut self) {
        let mut table = self.table();
        note_ended(&self.pool, &table.segments.stats);
        table.fences.holds.trim(&*self.gpu.driver);
        table.streams.trim(&*self.gpu.driver);
    }
}
