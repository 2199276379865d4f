//! The thread that notices deaths, and gives streams' waits their deadline.
//!
//! A stream that waits can block any driver call, on any thread. So this one never calls the
//! driver, takes no lock that is held around a call, and owns nothing whose drop would make one.

use std::convert::Infallible;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pinhold_core::lock;
use pinhold_os::sync::Mutex;
use rustc_hash::FxHashMap;

use crate::Result;
use crate::board::{Failure, Members};
use crate::error::Doing;
use crate::peer::Life;
use crate::seat::{Seat, bit, each};

const PERIOD: Duration = Duration::from_millis(25);
/// A member may do its part and exit. A stream that waits for one that is gone gets this long to
/// find that part done.
const GRACE: Duration = Duration::from_millis(500);
/// The watchdog adds this to a stream's status. A new wait writes the status without it, which
/// tells one long wait from many short ones.
const SEEN: u32 = 1 << 31;

/// The status of a stream that has begun a wait.
pub(crate) fn status_for(timeout: Duration) -> u32 {
    timeout.as_millis().clamp(1, (SEEN - 1).into()) as u32
}

struct Watched {
    seat: Weak<Seat>,
    /// When each wait was first seen, by the address of its status.
    since: FxHashMap<usize, Instant>,
}

#[derive(Default)]
struct Charges {
    lives: Vec<Weak<Life>>,
    seats: Vec<Watched>,
}

pub(crate) struct Watchdog {
    charges: Arc<Mutex<Charges>>,
    /// Dropping the sender ends the thread.
    running: Option<(Sender<Infallible>, JoinHandle<()>)>,
}

impl Watchdog {
    pub fn start() -> Result<Self> {
        let (charges, (stop, stopped)) = (Arc::<Mutex<Charges>>::default(), channel());
        let its_charges = charges.clone();
        let run = move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                let Charges { lives, seats } = &mut *lock(&its_charges);
                lives.retain(|life| life.upgrade().map(|life| life.look()).is_some());
                seats.retain_mut(Watched::look);
            }
        };
        let thread = thread::Builder::new().name("pinhold-watch".into());
        let running = Some((stop, thread.spawn(run).doing("starting a thread")?));
        Ok(Self { charges, running })
    }

    pub fn watch_life(&self, life: &Arc<Life>) {
        lock(&self.charges).lives.push(Arc::downgrade(life));
    }

    pub fn watch_seat(&self, seat: &Arc<Seat>) {
        lock(&self.charges).seats.push(Watched {
            seat: Arc::downgrade(seat),
            since: FxHashMap::default(),
        });
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Watched {
    /// False once there is nothing more to watch.
    fn look(&mut self) -> bool {
        let Some(seat) = self.seat.upgrade() else {
            return false;
        };
        if let Some(absent) = self.find_hopeless(&seat) {
            let waiter = seat.me;
            seat.board.fail(Failure { waiter, absent });
        }
        // The failure comes first, so that whoever is released finds it. Every member poisons,
        // since the one that failed the team may die before it has.
        let has_failed = seat.board.failure().is_some();
        if has_failed {
            seat.board.flags.poison();
        }
        !has_failed
    }

    /// The members for which one of this member's streams has waited too long.
    fn find_hopeless(&mut self, seat: &Seat) -> Option<Members> {
        let (flags, me, gone) = (&seat.board.flags, seat.me, seat.gone());
        let (earlier, now) = (std::mem::take(&mut self.since), Instant::now());
        let mut is_hopeless = |word: &AtomicU32, awaited: Members| {
            let (status, address) = (word.load(SeqCst), word.as_ptr() as usize);
            if status == 0 {
                return false;
            }
            let since = earlier.get(&address).filter(|_| status & SEEN != 0);
            let since = *since.unwrap_or(&now);
            let _ = word.compare_exchange(status, status | SEEN, SeqCst, SeqCst);
            self.since.insert(address, since);
            let timeout = Duration::from_millis((status & !SEEN).into());
            now - since >= timeout || awaited & gone != 0 && now - since >= GRACE
        };
        seat.lanes().iter().find_map(|(purpose, &lane)| {
            if !purpose.is_barrier {
                let is_absent = |&other: &usize| {
                    is_hopeless(flags.cell(lane, me, other).sending, bit(other))
                        || is_hopeless(flags.cell(lane, other, me).receiving, bit(other))
                };
                return each(seat.others()).find(is_absent).map(bit);
            }
            let status = |member| flags.cell(lane, member, member).sending;
            is_hopeless(status(me), seat.others()).then(|| {
                let outside = each(seat.others()).filter(|&m| status(m).load(SeqCst) == 0);
                match outside.map(bit).sum::<Members>() | gone {
                    0 => seat.all(),
                    absent => absent,
                }
            })
        })
    }
}
