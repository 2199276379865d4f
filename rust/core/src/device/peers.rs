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
                match torchs() {
                    Some(torchs) => peers = torchs.ledger().peers.clone(),
                    None => pinhold_os::warn(format_args!(
                        "GPU {} offers a pool's pages to {} other GPUs, and without NVSwitch only \
                         the first {MOST_PEERS} can then be its peers. To copy to another, use \
                         install(device=True), or hide some GPUs with CUDA_VISIBLE_DEVICES",
                        self.device,
                        peers.len()
                    )),
                }
            }
            self.ledger().possible_peers = peers;
        });
    }
}
