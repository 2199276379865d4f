//! Which other devices may use a heap's pages.

use super::heap::Heap;
use crate::Result;
use crate::driver::Relaxed;

/// Without NVSwitch, a GPU has no more peers than this. Each grant takes one of them.
const MOST_PEERS: usize = 8;

impl Heap {
    /// Lets another device read and write all of this one's blocks, now and later.
    pub fn grant_peer(&self, peer: u32) -> Result<()> {
        let _relaxed = Relaxed::enter(&*self.driver);
        Ok(self.ledger().grant_peer(peer)?)
    }

    /// Offers each later page to every device that can be a peer. Where they may be too many, only
    /// the peers of `torchs` get it, if there is such a heap to say which ones torch has enabled.
    pub fn offer_to_peers<'a>(&self, torchs: impl FnOnce() -> Option<&'a Self>) {
        self.all_peers.call_once(|| {
            let mut peers = self.driver.peers(self.device);
            if peers.len() > MOST_PEERS {
                let (count, enabled) = (peers.len(), torchs().map(|t| t.ledger().peers.clone()));
                let granted = match enabled {
                    Some(_) => "those that torch has copied to or from",
                    None => "the first, until the driver refuses",
                };
                pinhold_os::warn(format_args!(
                    "{count} GPUs can be peers of GPU {}, which without NVSwitch can have \
                     {MOST_PEERS}. A pool's pages are granted to {granted}. To use them from \
                     another, hide some GPUs with CUDA_VISIBLE_DEVICES",
                    self.device
                ));
                peers = enabled.unwrap_or(peers);
            }
            self.ledger().possible_peers = peers;
        });
    }
}
