//! Starting and ending holds. A janitor thread ends them while the program is busy or asleep,
//! because other ranks' memory depends on that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pinhold_core::device::CurrentContext;
use pinhold_core::driver::{Capture, Stream, StreamRef};
use pinhold_core::history;
use pinhold_core::parts::note_ended;
use pinhold_os::unless_exiting;

use crate::endpoint::Core;
use crate::error::Doing;
use crate::ledger::{Id, Ids};
use crate::{Place, Result};

pub(crate) const PERIOD: Duration = Duration::from_millis(20);
/// How many boards of closed teams may stay pinned until the next trim.
const MOST_SPENT_BOARDS: usize = 16;
/// A fence on idle streams passes within this.
const IDLE_FENCE: Duration = Duration::from_millis(2);

pub(crate) fn start_janitor(core: Arc<Core>) -> Result<JoinHandle<()>> {
    let run = move || {
        let mut core = Some(core);
        while core.is_some() {
            thread::park_timeout(PERIOD);
            // The last reference unmaps and unpins, so that too must come before the exit.
            if unless_exiting(|| drop(core.take_if(|core| core.tend()))).is_none() {
                return std::mem::forget(core);
            }
        }
    };
    let thread = thread::Builder::new().name("pinhold-janitor".into());
    thread.spawn(run).doing("starting a thread")
}

/// Ends the janitor now if nothing is held. Otherwise it stays until then.
pub(crate) fn dismiss_janitor(core: &Core, janitor: JoinHandle<()>) {
    core.is_abandoned.store(true, SeqCst);
    if core.tend() {
        janitor.thread().unpark();
        let _ = janitor.join();
    }
}

impl Core {
    /// Reclaims, and says whether the janitor's work is over.
    fn tend(&self) -> bool {
        self.reclaim();
        self.is_abandoned.load(SeqCst) && self.ledger().is_quiet()
    }

    pub fn let_go(&self, id: Id) {
        self.hold_for_current_context(id);
        let mut ledger = self.ledger();
        if history::is_on()
            && let Some(Place { address, size }) = ledger.place_of_block(id)
        {
            history::note_gone(&self.pool.home, address, size);
        }
        let is_urgent = ledger.let_go(id, &*self.gpu.driver);
        drop(ledger);
        if is_urgent {
            self.follow_streams();
        }
    }

    /// A green context has a default stream of its own, which no fence covers.
    fn hold_for_current_context(&self, id: Id) {
        let (driver, device) = (&self.gpu.driver, self.gpu.device);
        if driver.current_context(device) == CurrentContext::Secondary
            && let Ok(stream) = driver.resolve(StreamRef::default_of(device))
        {
            let _ = self.hold(stream, |ledger| {
                let place = ledger.place_of_block(id);
                place.map_or_else(|| [id].into(), |place| ledger.users_of(place.address))
            });
        }
    }

    /// Fences what has been dropped, and ends the holds of streams and graphs that are over.
    fn follow_streams(&self) {
        let driver = &*self.gpu.driver;
        let (fences, holds) = self.ledger().start_marking(driver);
        let fences: Vec<_> = fences.into_iter().map(|f| f.record(driver)).collect();
        let holds: Vec<_> = holds.into_iter().map(|h| h.record(driver)).collect();
        let mut ledger = self.ledger();
        (fences.into_iter()).for_each(|mark| ledger.fences.holds.finish_marking(mark));
        (holds.into_iter()).for_each(|mark| ledger.streams.finish_marking(mark));
        ledger.poll_streams(driver);
    }

    /// Ends every hold that is over. It never waits.
    pub fn reclaim(&self) {
        self.follow_streams();
        self.ledger().poll_peers();
        self.peers().iter().for_each(|peer| peer.prune());
    }

    /// Holds leases for the work queued on `stream` so far, or for the graph it is capturing.
    pub fn hold_for(&self, stream: Stream, ids: Ids) -> Result<()> {
        Ok(self.hold(stream, |_| ids).map(drop)?)
    }

    pub fn record_at(&self, address: usize, stream: StreamRef) -> pinhold_core::Result<bool> {
        if self.ledger().users_of(address).is_empty() {
            return Ok(false);
        }
        let stream = self.gpu.driver.resolve(stream)?;
        self.hold(stream, |ledger| ledger.users_of(address))
    }

    /// False if `choose` finds nothing.
    pub fn hold(
        &self,
        stream: Stream,
        choose: impl FnOnce(&crate::ledger::Ledger) -> Ids,
    ) -> pinhold_core::Result<bool> {
        let driver = &*self.gpu.driver;
        let capture = driver.capture(stream)?;
        let mut ledger = self.ledger();
        let ids = choose(&ledger);
        let found = !ids.is_empty();
        match capture {
            Capture::Active(capture) => ledger.hold_for_graph(driver, stream, capture, &ids),
            Capture::Broken => {}
            Capture::None | Capture::Blocked => {
                if let Some(hold) = ledger.hold_for_stream(stream, ids) {
                    drop(ledger);
                    let mark = hold.record(driver);
                    self.ledger().streams.finish_marking(mark);
                }
            }
        }
        Ok(found)
    }

    pub fn trim(&self) -> usize {
        self.reclaim();
        let mut ledger = self.ledger();
        ledger.segments.restock_pads(None);
        let (idle, boards) = (
            ledger.segments.take_idle(),
            std::mem::take(&mut ledger.spent_boards),
        );
        drop(ledger);
        drop(boards);
        idle.iter().map(|own| own.segment.len).sum()
    }

    /// Unpinning waits for all running work, so it is put off while any is known.
    pub fn limit_spent_boards(&self) {
        if self.ledger().spent_boards.len() <= MOST_SPENT_BOARDS {
            return;
        }
        let fence = self.ledger().fences.ahead();
        self.follow_streams();
        thread::sleep(IDLE_FENCE);
        self.follow_streams();
        let mut ledger = self.ledger();
        if ledger.fences.has_passed(fence) && ledger.streams.is_empty() {
            let boards = std::mem::take(&mut ledger.spent_boards);
            drop(ledger);
            drop(boards);
        }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        let mut ledger = self.ledger();
        note_ended(&self.pool, &ledger.segments.stats);
        ledger.fences.holds.trim(&*self.gpu.driver);
        ledger.streams.trim(&*self.gpu.driver);
    }
}
