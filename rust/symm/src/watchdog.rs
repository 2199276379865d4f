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

use pinhold_ipc::Doing;
use pinhold_ipc::liveness::Liveness;
use pinhold_os::sync::{Mutex, lock};
use rustc_hash::FxHashMap;

use crate::control_block::{Failure, Members, bit, each};
use crate::error::Result;
use crate::membership::Membership;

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
    membership: Weak<Membership>,
    /// When each wait was first seen, by the address of its status.
    since: FxHashMap<usize, Instant>,
}

#[derive(Default)]
struct Watchlist {
    processes: Vec<Weak<Liveness>>,
    teams: Vec<Watched>,
}

pub(crate) struct Watchdog {
    watchlist: Arc<Mutex<Watchlist>>,
    /// Dropping the sender ends the thread.
    running: Option<(Sender<Infallible>, JoinHandle<()>)>,
}

impl Watchdog {
    pub fn start() -> Result<Self> {
        let (watchlist, (stop, stopped)) = (Arc::<Mutex<Watchlist>>::default(), channel());
        let its_watchlist = watchlist.clone();
        let run = move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                let Watchlist { processes, teams } = &mut *lock(&its_watchlist);
                processes.retain(|each| each.upgrade().inspect(|each| each.poll()).is_some());
                teams.retain_mut(Watched::poll);
            }
        };
        let thread = thread::Builder::new().name("pinhold-watch".into());
        let running = Some((stop, thread.spawn(run).doing("starting a thread")?));
        Ok(Self { watchlist, running })
    }

    pub fn watch_liveness(&self, liveness: &Arc<Liveness>) {
        let liveness = Arc::downgrade(liveness);
        lock(&self.watchlist).processes.push(liveness);
    }

    pub fn watch_membership(&self, membership: &Arc<Membership>) {
        lock(&self.watchlist).teams.push(Watched {
            membership: Arc::downgrade(membership),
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
    fn poll(&mut self) -> bool {
        let Some(membership) = self.membership.upgrade() else {
            return false;
        };
        if let Some(absent) = self.find_overdue(&membership) {
            let waiter = membership.me;
            membership.control.fail(Failure { waiter, absent });
        }
        // The failure comes first, so that whoever is released finds it. Every member poisons,
        // since the one that failed the team may die before it has.
        let has_failed = membership.control.failure().is_some();
        if has_failed {
            membership.control.flags.poison();
        }
        !has_failed
    }

    /// The members for which one of this member's streams has waited too long.
    fn find_overdue(&mut self, membership: &Membership) -> Option<Members> {
        let (flags, me, gone) = (&membership.control.flags, membership.me, membership.gone());
        let (earlier, now) = (std::mem::take(&mut self.since), Instant::now());
        let mut is_overdue = |word: &AtomicU32, awaited: Members| {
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
        membership.slots().iter().find_map(|(key, &slot)| {
            if !key.is_barrier {
                let is_absent = |&other: &usize| {
                    is_overdue(flags.put(slot, me, other).status, bit(other))
                        || is_overdue(flags.take(slot, other, me).status, bit(other))
                };
                return each(membership.others()).find(is_absent).map(bit);
            }
            let status = |member| flags.put(slot, member, member).status;
            is_overdue(status(me), membership.others()).then(|| {
                match membership.select(|m| m != me && status(m).load(SeqCst) == 0) | gone {
                    0 => membership.all(),
                    absent => absent,
                }
            })
        })
    }
}
