//! An endpoint: one process's symmetric memory on one device, and what owns parts of it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use pinhold_core::driver::StreamRef;
use pinhold_core::parts::{Books, Entry, Home, add_books, add_pool, catch_up};
use pinhold_core::{Detail, Stats, lock};
use pinhold_os::Process;
use pinhold_os::sync::{Mutex, MutexGuard};

use crate::card::{self, Card};
use crate::ledger::{Id, Ledger};
use crate::peer::Peer;
use crate::post::{Parcel, Post};
use crate::segment::Gpu;
use crate::tickets::Tickets;
use crate::watchdog::Watchdog;
use crate::{Error, Result, upkeep};
use pinhold_core::driver::SharingDriver;

/// What outlives the endpoint, for as long as streams or graphs hold some of its memory.
pub(crate) struct Core {
    /// First, so that the watchdog still runs while boards are unregistered.
    ledger: Mutex<Ledger>,
    pub gpu: Gpu,
    pub uuid: u128,
    pub tickets: Arc<Tickets>,
    pub post: Post,
    pub post_name: u64,
    pub watchdog: Watchdog,
    peers: Mutex<Vec<Weak<Peer>>>,
    pub pool: Arc<Entry>,
    pub is_abandoned: AtomicBool,
}

/// One process's symmetric memory on one device. Allocations, views and teams keep it alive, so
/// any drop order is safe.
pub struct Endpoint {
    pub(crate) core: Arc<Core>,
    process: Process,
    janitor: Option<JoinHandle<()>>,
    has_included_streams: AtomicBool,
}

/// Some bytes, at their address in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The first byte.
    pub address: usize,
    /// Their number.
    pub size: usize,
}

/// One claim on a lease in the ledger, given up on drop.
pub(crate) struct Claim {
    pub endpoint: Arc<Endpoint>,
    pub id: Id,
}

/// An allocation, or a view of a member's side of a rendezvous.
///
/// An allocation is the one owner of its memory: dropping it frees that, whatever handles exist.
/// While a view lives, no side is reused or unmapped.
pub struct Lent {
    pub(crate) claim: Claim,
    /// Its bytes.
    pub place: Place,
}

impl Lent {
    /// The endpoint in which its address is valid.
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.claim.endpoint
    }
}

impl Claim {
    /// Takes over a claim that the ledger has counted.
    pub fn new(endpoint: &Arc<Endpoint>, id: Id) -> Self {
        let endpoint = endpoint.clone();
        Self { endpoint, id }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Ok(core) = self.endpoint.core() {
            core.let_go(self.id);
        }
    }
}

impl Endpoint {
    /// Starts the device's context, and three threads. It takes no device memory yet.
    pub fn open(driver: Arc<dyn SharingDriver>, device: u32) -> Result<Arc<Self>> {
        let gpu = Gpu { driver, device };
        let (uuid, mut ledger) = (gpu.driver.uuid(device)?, Ledger::default());
        if let Some(stream) = gpu.driver.default_stream(device)? {
            ledger.fences.include(stream);
        }
        let post_name = card::random()?;
        let taken = || Error::Team("the name of this process's socket is taken: try again".into());
        let home = Home::new("symmetric", Some(device));
        let core = Arc::new(Core {
            ledger: Mutex::new(ledger),
            gpu,
            uuid,
            tickets: Tickets::new()?,
            post: Post::open(&post_name.to_string())?.ok_or_else(taken)?,
            post_name,
            watchdog: Watchdog::start()?,
            peers: Mutex::default(),
            pool: Entry::default_of(&home),
            is_abandoned: false.into(),
        });
        add_pool(&core.pool);
        add_books(&home, Arc::downgrade(&core) as Weak<dyn Books>);
        Ok(Arc::new(Self {
            janitor: Some(upkeep::start_janitor(core.clone())?),
            core,
            process: Process::current(),
            has_included_streams: false.into(),
        }))
    }

    /// A forked child has none of the threads, and must not speak for its parent.
    #[inline]
    pub(crate) fn core(&self) -> Result<&Core> {
        if !self.process.is_current() {
            return Err(Error::Inherited);
        }
        Ok(&self.core)
    }

    /// `"cuda"` or `"cpu"`.
    pub fn backend(&self) -> &'static str {
        self.core.gpu.driver.name()
    }

    /// The device's ordinal in this process.
    pub fn device(&self) -> u32 {
        self.core.gpu.device
    }

    /// Makes every later free wait for the work on `streams`, which must never be destroyed.
    pub fn include_streams(&self, streams: &[StreamRef]) -> Result<()> {
        let core = self.core()?;
        for &stream in streams {
            let driver = &core.gpu.driver;
            let stream = driver.in_primary_context(driver.resolve(stream)?);
            core.ledger().fences.include(stream);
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
        Ok(self.core()?.record_at(address, stream)?)
    }

    /// The number of live allocations, without pinhold's own.
    pub fn active_allocations(&self) -> Result<usize> {
        Ok(self.core()?.ledger().active)
    }

    /// Its figures, with what has ended reclaimed first.
    pub fn stats(&self) -> Result<Stats> {
        let core = self.core()?;
        catch_up(self.core.clone());
        Ok(core.ledger().report(Detail::Totals).stats)
    }

    /// Gives idle segments back, and returns their bytes. If a team has been closed, this also
    /// unpins its board, which waits for running kernels.
    pub fn trim(&self) -> Result<usize> {
        Ok(self.core()?.trim())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let janitor = self.janitor.take().expect("a janitor until drop");
        match self.core() {
            Ok(core) => upkeep::dismiss_janitor(core, janitor),
            // Its reference to the core is never dropped either.
            Err(_) => std::mem::forget(janitor),
        }
    }
}

impl Core {
    #[inline]
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        lock(&self.peers).iter().filter_map(Weak::upgrade).collect()
    }

    /// One peer stands for an endpoint in every roster, so that its segments are mapped once.
    pub fn befriend(&self, card: &Card, introduction: Parcel) -> Result<Arc<Peer>> {
        if let Some(known) = (self.peers().into_iter()).find(|peer| peer.post == card.post) {
            return Ok(known);
        }
        let peer = Arc::new(Peer::new(card, introduction)?);
        self.watchdog.watch_life(&peer.life);
        let mut peers = lock(&self.peers);
        peers.retain(|peer| peer.strong_count() > 0);
        peers.push(Arc::downgrade(&peer));
        Ok(peer)
    }
}
