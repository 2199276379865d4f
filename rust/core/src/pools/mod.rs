//! Pools: separate accounts of an allocator's memory, and which one a request goes to.
//!
//! The [`registry`] lists every pool of the process. A thread's [`scope`] or a [`recording`] routes
//! requests to one, and its allocator keeps its [`accounts`]. None of this knows what kind of
//! memory the pools have.

pub(crate) mod accounts;
pub(crate) mod captures;
pub(crate) mod ended;
mod handle;
pub(crate) mod recording;
pub(crate) mod registry;
mod report;
pub(crate) mod scope;
pub(crate) mod tenure;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

pub use self::handle::Pool;
pub use self::recording::Filter;
#[doc(hidden)]
pub use self::report::Figures;
pub use self::report::{BlockReport, Detail, PoolReport};
pub use self::scope::Scope;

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

/// Orders scopes and recordings, so that the innermost can win.
pub(crate) fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// The allocator that some pools are of. It exists before the driver starts, and in forked children.
#[doc(hidden)]
pub struct Home {
    /// The kind of memory.
    pub kind: &'static str,
    /// Whose memory it is, unless it is the host's.
    pub device: Option<u32>,
    pub serial: u64,
    /// The sum of the live [`Detour`]s, so that one load clears the hot path.
    detours: AtomicU64,
}

impl Home {
    pub fn new(kind: &'static str, device: Option<u32>) -> Arc<Self> {
        Arc::new(Self {
            kind,
            device,
            serial: next_serial(),
            detours: 0.into(),
        })
    }

    #[inline]
    pub fn has_detours(&self) -> bool {
        self.detours.load(Relaxed) != 0
    }

    pub fn has_recordings(&self) -> bool {
        self.detours.load(Relaxed) >= Detour::RECORDING
    }
}

/// While this lives, the allocator asks of each request where it goes.
pub(crate) struct Detour(Arc<Home>, u64);

impl Detour {
    pub const OTHER: u64 = 1;
    /// Counted apart, because only recordings cost other threads a lock.
    pub const RECORDING: u64 = 1 << 32;

    pub fn new(home: &Arc<Home>, weight: u64) -> Self {
        home.detours.fetch_add(weight, Relaxed);
        Self(home.clone(), weight)
    }
}

impl Drop for Detour {
    fn drop(&mut self) {
        self.0.detours.fetch_sub(self.1, Relaxed);
    }
}

/// A pool's row in the registry. It lives as long as a handle, a route or an account refers to it.
#[doc(hidden)]
pub struct Entry {
    pub home: Arc<Home>,
    pub id: PoolId,
    pub role: Role,
    pub name: String,
    limit: AtomicUsize,
    /// One for a handle, each scope, and each `begin` that has had no `release`.
    uses: AtomicUsize,
    closed: AtomicBool,
}

impl Entry {
    pub fn default_of(home: &Arc<Home>) -> Arc<Self> {
        Self::new(home, PoolId::DEFAULT, Role::Default, "default".into())
    }

    pub fn for_graphs(home: &Arc<Home>, id: PoolId) -> Arc<Self> {
        Self::new(home, id, Role::Graph, format!("graph {id}"))
    }

    /// A pool that torch's user has made. torch counts its uses.
    pub fn for_torch(home: &Arc<Home>, id: PoolId) -> Arc<Self> {
        let entry = Self::new(home, id, Role::Named, format!("MemPool {id}"));
        entry.uses.store(0, SeqCst);
        entry
    }

    fn new(home: &Arc<Home>, id: PoolId, role: Role, name: String) -> Arc<Self> {
        Arc::new(Self {
            home: home.clone(),
            id,
            role,
            name,
            limit: usize::MAX.into(),
            uses: usize::from(role != Role::Graph).into(),
            closed: false.into(),
        })
    }

    /// `usize::MAX` where there is none.
    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn limit_if_set(&self) -> Option<usize> {
        Some(self.limit()).filter(|&limit| limit != usize::MAX)
    }

    pub fn set_limit(&self, limit: Option<usize>) {
        self.limit.store(limit.unwrap_or(usize::MAX), Relaxed);
    }

    pub fn check_open(&self) -> crate::Result<()> {
        if self.is_closed() {
            return Err(crate::Error::PoolClosed(self.name.clone()));
        }
        Ok(())
    }

    fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub fn uses(&self) -> usize {
        self.uses.load(SeqCst)
    }

    /// Ends a handle's or a scope's use. Takes the allocator's lock if it was the last.
    fn end_use(&self) {
        if self.uses.fetch_sub(1, SeqCst) == 1 {
            registry::books_of(&self.home).for_each(|books| books.settle(self.id));
        }
    }
}
