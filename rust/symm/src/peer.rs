//! Other endpoints: whether they live, and which of their segments are mapped here.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pinhold_core::lock;
use pinhold_os::sync::Mutex;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::card::Card;
use crate::post::Parcel;
use crate::segment::Segment;
use crate::tickets::{Table, Tickets};
use crate::{Error, Result};

/// Whether a process lives. A socket would not tell, because forked workers keep it open.
pub(crate) struct Life {
    /// Missing where the kernel has none. Then only deadlines notice a death.
    pidfd: Option<OwnedFd>,
    is_over: AtomicBool,
}

impl Life {
    /// As of the last [`look`](Self::look).
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Acquire)
    }

    pub fn look(&self) {
        let Some(pidfd) = self.pidfd.as_ref().filter(|_| !self.is_over()) else {
            return;
        };
        let mut watched = [PollFd::new(pidfd, PollFlags::IN)];
        let _ = poll(&mut watched, Some(&Timespec::default()));
        if watched[0].revents().contains(PollFlags::IN) {
            self.is_over.store(true, Ordering::Release);
        }
    }
}

pub(crate) struct Peer {
    pub post: u64,
    pub gpu: u128,
    pub life: Arc<Life>,
    tickets: Table,
    /// By their tickets.
    pub segments: Mutex<FxHashMap<u64, Arc<Segment>>>,
}

impl Peer {
    /// What another endpoint needs to make a peer of this one. A process sends its own pidfd,
    /// because its number may mean another process there, or by then.
    pub fn introduction(tickets: &Tickets) -> Result<Parcel> {
        let mut files = vec![tickets.share()?];
        files.extend(pidfd_open(getpid(), PidfdFlags::empty()));
        Ok(Parcel {
            files,
            ..Parcel::default()
        })
    }

    pub fn new(card: &Card, introduction: Parcel) -> Result<Self> {
        let mut files = introduction.files.into_iter();
        let missing = || Error::Team(format!("rank {} sent a malformed message", card.rank));
        Ok(Self {
            post: card.post,
            gpu: card.gpu,
            tickets: Table::open(files.next().ok_or_else(missing)?)?,
            life: Arc::new(Life {
                pidfd: files.next(),
                is_over: false.into(),
            }),
            segments: Mutex::default(),
        })
    }

    pub fn holds(&self, ticket: u64) -> bool {
        self.tickets.is_valid(ticket) && !self.life.is_over()
    }

    /// Lets go of the segments that their owner has, so that the memory goes back.
    pub fn prune(&self) {
        let is_gone = |&ticket: &u64, _: &mut _| !self.holds(ticket);
        let gone: Vec<_> = lock(&self.segments).extract_if(is_gone).collect();
        drop(gone);
    }
}
