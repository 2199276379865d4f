//! The events, pages and contexts that CUDA has given out.
//!
//! Safe code can make any number into a handle, and CUDA follows one as a pointer. So each is
//! looked up here first.

use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{CUcontext, CUevent};
use pinhold_core::driver::{Context, DriverError, DriverResult, Event};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::sharded::Sharded;
use crate::symbols::raw_call;

static EVENTS: Handles = Handles::new("an event", |event| {
    // SAFETY: CUDA gave the handle, and nothing uses it any more.
    let _ = unsafe { raw_call!(cuEventDestroy_v2(event as CUevent)) };
});
pub(crate) static PAGES: Handles = Handles::new("a page", |page| {
    // SAFETY: as above.
    let _ = unsafe { raw_call!(cuMemRelease(page as u64)) };
});
/// Few processes have more contexts, and finding one here takes no lock.
static FIRST_CONTEXTS: [OnceLock<Context>; 32] = [const { OnceLock::new() }; 32];
/// The rest. A context is its owner's to destroy.
static CONTEXTS: Handles = Handles::new("a context", drop);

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
    live: Sharded<Table>,
}

impl Handles {
    const fn new(kind: &'static str, destroy: fn(usize)) -> Self {
        let live = Sharded::new();
        Self {
            kind,
            destroy,
            live,
        }
    }

    /// Takes over a handle that CUDA has just given.
    pub fn add(&self, handle: usize) -> usize {
        let live = Arc::new(Live(handle, self.destroy));
        self.live.lock(handle).entry(handle).or_default().push(live);
        handle
    }

    pub fn get(&self, handle: usize) -> DriverResult<Arc<Live>> {
        let live = self
            .live
            .lock(handle)
            .get(&handle)
            .map(|all| all[0].clone());
        live.ok_or_else(|| self.unknown(handle))
    }

    pub fn remove(&self, handle: usize) -> DriverResult<()> {
        let mut live = self.live.lock(handle);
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

/// Whether a driver looks its events up, or its maker has vouched for them.
#[derive(Clone, Copy)]
pub(crate) enum Events {
    Checked,
    Unchecked,
}

impl Events {
    pub fn add(self, event: CUevent) -> Event {
        match self {
            Self::Checked => Event(EVENTS.add(event as usize)),
            Self::Unchecked => Event(event as usize),
        }
    }

    /// The handle, and what keeps it valid.
    #[inline(always)]
    pub fn get(self, event: &Event) -> DriverResult<(CUevent, Option<Arc<Live>>)> {
        match self {
            Self::Checked => Ok((event.0 as CUevent, Some(EVENTS.get(event.0)?))),
            Self::Unchecked => Ok((event.0 as CUevent, None)),
        }
    }

    pub fn destroy(self, event: Event) {
        match self {
            Self::Checked => _ = EVENTS.remove(event.0),
            Self::Unchecked => (EVENTS.destroy)(event.0),
        }
    }
}

/// Notes a context that CUDA has just named.
#[inline]
pub(crate) fn known_context(context: Context) -> Context {
    let is_it = |slot: &OnceLock<Context>| *slot.get_or_init(|| context) == context;
    if !FIRST_CONTEXTS.iter().any(is_it) && CONTEXTS.get(context.0).is_err() {
        CONTEXTS.add(context.0);
    }
    context
}

#[inline]
pub(crate) fn checked_context(context: Context) -> DriverResult<CUcontext> {
    if !(FIRST_CONTEXTS.iter()).any(|slot| slot.get() == Some(&context)) {
        CONTEXTS.get(context.0)?;
    }
    Ok(context.0 as CUcontext)
}
