//! What keeps a block from reuse, and when that ends.
//!
//! Each hold is reported as ended exactly once. Whatever goes wrong, a hold stays rather than ends
//! early.

mod collective;
#[doc(hidden)]
mod fences;
#[doc(hidden)]
mod graphs;
#[doc(hidden)]
mod streams;

pub use self::collective::Collective;
pub(crate) use self::collective::sweep_stranded;
pub use self::fences::{Fence, Fences};
pub use self::graphs::{Graph, GraphHolds};
pub use self::streams::{Blocks, Mark, StreamHolds, ToMark};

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
    /// A [`Collective`] has not been waited for.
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

/// Bytes, by the hold that they count under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally([usize; Hold::Collective as usize + 1]);

impl Tally {
    pub fn of(&self, hold: Hold) -> usize {
        self.0[hold as usize]
    }

    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }

    /// Moves `len` bytes from one hold to another. `None` is outside the tally.
    pub fn shift(&mut self, len: usize, from: Option<Hold>, to: Option<Hold>) {
        if let Some(from) = from {
            self.0[from as usize] -= len;
        }
        if let Some(to) = to {
            self.0[to as usize] += len;
        }
    }
}
