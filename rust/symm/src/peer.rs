//! Other endpoints: whether they live, and which of their segments are mapped here.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use pinhold_ipc::fd_passing::{self, Message};
use pinhold_ipc::leases::{LeaseTable, Leases};
use pinhold_ipc::liveness::{Liveness, own_pidfd};
use pinhold_os::sync::{Mutex, lock};
use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::rank_info::RankInfo;
use crate::segment::Segment;

pub(crate) struct Peer {
    pub server: u64,
    pub gpu: u128,
    pub liveness: Arc<Liveness>,
    leases: LeaseTable,
    /// By their leases.
    pub segments: Mutex<FxHashMap<u64, Arc<Segment>>>,
}

impl Peer {
    /// What another endpoint needs to make a peer of this one.
    pub fn handshake(leases: &Leases) -> Result<Message> {
        Ok(Vec::from_iter([leases.share()?].into_iter().chain(own_pidfd())).into())
    }

    pub fn new(info: &RankInfo, handshake: Message) -> Result<Self> {
        let mut files = handshake.files.into_iter();
        let missing = || Error::Team(format!("rank {} sent a malformed message", info.rank));
        Ok(Self {
            server: info.server,
            gpu: info.gpu,
            leases: LeaseTable::open(files.next().ok_or_else(missing)?)?,
            liveness: Arc::new(Liveness::new(files.next())),
            segments: Mutex::default(),
        })
    }

    pub fn fetch(&self, key: u64, pause: impl FnMut() -> Result<()>) -> Result<Option<Message>> {
        fd_passing::fetch(&self.server.to_string(), key, pause)
    }

    /// Asks until the peer offers a descriptor under `key`.
    pub fn wait_for_file(
        &self,
        key: u64,
        mut pause: impl FnMut() -> Result<()>,
    ) -> Result<OwnedFd> {
        loop {
            let message = self.fetch(key, &mut pause)?;
            match message.and_then(|mut message| message.files.pop()) {
                Some(file) => return Ok(file),
                None => pause()?,
            }
        }
    }

    pub fn holds(&self, lease: u64) -> bool {
        self.leases.is_valid(lease) && !self.liveness.is_dead()
    }

    /// Lets go of the segments that their owner has, so that the memory goes back.
    pub fn prune(&self) {
        let is_gone = |&lease: &u64, _: &mut _| !self.holds(lease);
        let gone: Vec<_> = lock(&self.segments).extract_if(is_gone).collect();
        drop(gone);
    }
}
