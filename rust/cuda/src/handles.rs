//! The events, pages and contexts that CUDA has given out.
//!
//! Safe code can make any number into a handle, and CUDA follows one as a pointer. So each is
//! looked up here first.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, MutexGuard};

use cudarc::driver::sys::{CUcontext, CUevent};
use pinhold_core::driver::{Context, DriverError, DriverResult};
use pinhold_os::PerProcess;
use pinhold_os::sync::lock_anyway;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::symbols::raw_call;

pub(crate) static EVENTS: Handles = Handles::new("an event", |event| {
    // SAFETY: CUDA gave the handle, and nothing uses it any more.
    let _ = unsafe { raw_call!(cuEventDestroy_v2(event as CUevent)) };
});
pub(crate) static PAGES: Handles = Handles::new("a page", |page| {
    // SAFETY: as above.
    let _ = unsafe { raw_call!(cuMemRelease(page as u64)) };
});
/// A context is its owner's to destroy.
static CONTEXTS: Handles = Handles::new("a context", drop);
/// So that threads on different GPUs seldom meet at a lock.
const SHARDS: usize = 64;

thread_local! {
/// The last that this thread has noted, which spares most calls the lock.
static LAST_CONTEXT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// A handle, which is given back to CUDA once it has been removed and no call uses it.
pub(crate) struct Live(pub usize, fn(usize));

impl Drop for Live {
    fn drop(&mut self) {
        self.1(self.0);
    }
}

/// CUDA counts references to a page, and may give one handle for two imports.
type Table = FxHashMap<usize, SmallVec<[Arc<Live>; 1]>>;

pub(crate) struct Handles {
    kind: &'static str,
    destroy: fn(usize),
    live: PerProcess<[Mutex<Table>; SHARDS]>,
}

impl Handles {
    const fn new(kind: &'static str, destroy: fn(usize)) -> Self {
        let live = PerProcess::new();
        Self {
            kind,
            destroy,
            live,
        }
    }

    fn live(&self, handle: usize) -> MutexGuard<'_, Table> {
        let shards = (self.live).get_or_init(|| std::array::from_fn(|_| Mutex::default()));
        lock_anyway(&shards[FxBuildHasher.hash_one(handle) as usize % SHARDS])
    }

    /// Takes over a handle that CUDA has just given.
    pub fn add(&self, handle: usize) -> usize {
        let live = Arc::new(Live(handle, self.destroy));
        self.live(handle).entry(handle).or_default().push(live);
        handle
    }

    pub fn get(&self, handle: usize) -> DriverResult<Arc<Live>> {
        let live = self.live(handle).get(&handle).map(|all| all[0].clone());
        live.ok_or_else(|| self.unknown(handle))
    }

    pub fn remove(&self, handle: usize) -> DriverResult<()> {
        let mut live = self.live(handle);
        let mut all = live.remove(&handle).ok_or_else(|| self.unknown(handle))?;
        let _removed = all.pop();
        live.extend((!all.is_empty()).then_some((handle, all)));
        drop(live);
        Ok(())
    }

    #[cold]
    fn unknown(&self, handle: usize) -> DriverError {
        DriverError::new(format!("{handle:#x} is not {} from CUDA", self.kind))
    }
}

/// Notes a context that CUDA has just named.
#[inline]
pub(crate) fn known_context(context: CUcontext) -> Context {
    let handle = context as usize;
    if LAST_CONTEXT.replace(Some(handle)) != Some(handle) && CONTEXTS.get(handle).is_err() {
        CONTEXTS.add(handle);
    }
    Context(handle)
}

pub(crate) fn checked_context(context: Context) -> DriverResult<CUcontext> {
    if LAST_CONTEXT.get() != Some(context.0) {
        LAST_CONTEXT.set(Some(CONTEXTS.get(context.0)?.0));
    }
    Ok(context.0 as CUcontext)
}
