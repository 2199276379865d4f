//! The blocks that have been sent to other processes. Each has a peer hold from then until it has
//! neither an owner nor a receiver, and so keeps its pages.

use rustc_hash::FxHashMap;

use crate::device_ipc::SentBlock;

/// How a block goes to another process.
#[derive(Debug, PartialEq, Eq)]
pub enum Export {
    /// By this handle, which is the same until the block is freed, or a sleep or a wake ends its peer hold.
    Handle(Vec<u8>),
    /// By legacy CUDA IPC, if at all. It lies in another allocator's segment, which starts here.
    InSegment(usize),
}

#[derive(Default)]
pub(super) struct Exports {
    /// By their addresses.
    pub owned: FxHashMap<usize, SentBlock>,
    freed: Vec<(usize, SentBlock)>,
}

impl Exports {
    pub fn is_empty(&self) -> bool {
        self.owned.is_empty() && self.freed.is_empty()
    }

    /// Notes that a block has lost its owner. True if it was sent, and its peer hold is over too.
    pub fn free(&mut self, address: usize) -> bool {
        let Some(sent) = self.owned.remove(&address) else {
            return false;
        };
        let is_over = sent.try_end();
        self.freed.extend((!is_over).then_some((address, sent)));
        is_over
    }

    /// The freed blocks whose last receiver has let go or died.
    pub fn take_ended(&mut self) -> Vec<usize> {
        let ended = self.freed.extract_if(.., |(_, sent)| sent.try_end());
        ended.map(|(address, _)| address).collect()
    }
}
