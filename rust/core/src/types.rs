//! The plain values that every layer uses.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Names allocators, and orders scopes and recordings so that the innermost can win.
pub(crate) fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// A pool's id within its allocator, in the form of torch's `MempoolId_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct PoolId(pub u64, pub u64);

impl PoolId {
    /// The pool that serves what is routed nowhere else.
    pub const DEFAULT: Self = Self(0, 0);

    /// In the form of torch's user-made ids, which count up from 1, and out of their reach.
    pub(crate) fn unused() -> Self {
        Self(0, 1 << 62 | next_serial())
    }
}

impl fmt::Display for PoolId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}, {})", self.0, self.1)
    }
}

/// How a pool came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// With its allocator.
    Default,
    /// By [`create_pool`](crate::HostAllocator::create_pool), or as a `MemPool` of torch.
    Named,
    /// By [`begin_pool`](crate::HostAllocator::begin_pool), as the private pool of some graphs.
    Graph,
}

impl Role {
    /// Its name, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Named => "named",
            Self::Graph => "graph",
        }
    }
}

/// Which of a stream's work a hold is for. On a capturing stream each means the whole graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Covers {
    /// The work queued so far. The stream may be destroyed afterwards.
    Queued,
    /// All work queued until the block is freed, as torch's `record_event` promises. The stream
    /// must live until then.
    UntilFree,
    /// The same, for a stream that is never destroyed. This is the cheapest, since the event can
    /// be put off and shared with other blocks.
    UntilFreeOnLastingStream,
    /// No eager work.
    Captured,
}

/// The kinds of hold. A block that has several counts under the first of its
/// [`holds`](crate::BlockReport::holds).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hold {
    /// It has not been freed.
    Owner,
    /// A graph can still replay, or the private pool that it is in is still in use.
    Graph,
    /// Work on a stream is not known to be done.
    Stream,
    /// Its pool is registered with a communicator.
    Registration,
    /// A member of a team has not let go of its side of a rendezvous, or another process has a
    /// shared allocation open.
    Peer,
    /// A [`Collective`](crate::Collective) has not been waited for.
    Collective,
}

impl Hold {
    /// Its name, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::Graph => "graph",
            Self::Stream => "stream",
            Self::Registration => "registration",
            Self::Peer => "peer",
            Self::Collective => "collective",
        }
    }
}
