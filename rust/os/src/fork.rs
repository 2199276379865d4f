//! Telling a forked child from its parent.
//!
//! A child inherits locks that other threads held and pages that the parent still uses, so it
//! never looks inside inherited state: it leaks that state and builds its own.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// Identifies a process among its ancestors and descendants, with no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the handler only touches an atomic, which is allowed in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// False in every process forked from this one.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A lazily made value that a forked child sees as unset.
pub struct PerProcess<T> {
    slot: AtomicPtr<(Process, T)>,
    shared_like: PhantomData<std::sync::OnceLock<T>>,
}

impl<T> PerProcess<T> {
    /// An unset value.
    pub const fn new() -> Self {
        Self {
            slot: AtomicPtr::new(ptr::null_mut()),
            shared_like: PhantomData,
        }
    }

    /// The value, if this process has made it.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: a published entry is freed only by `drop`, which excludes this borrow.
        let (process, value) = unsafe { self.slot.load(Ordering::Acquire).as_ref() }?;
        process.is_current().then_some(value)
    }

    /// The value, made by `make` if need be. Racing threads may each call `make`; one value wins.
    pub fn get_or_try_init<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let seen = self.slot.load(Ordering::Acquire);
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let entry = Box::into_raw(Box::new((Process::current(), make()?)));
        let swap = (self.slot).compare_exchange(seen, entry, Ordering::AcqRel, Ordering::Acquire);
        if swap.is_err() {
            // SAFETY: the entry came from `Box::into_raw` above and was never published.
            drop(unsafe { Box::from_raw(entry) });
        }
        Ok(self.get().expect("this process has just published a value"))
    }

    /// [`get_or_try_init`](Self::get_or_try_init) for a `make` that cannot fail.
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let Ok(value) = self.get_or_try_init(|| Ok::<_, std::convert::Infallible>(make()));
        value
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: the entry came from `Box::into_raw`, and nothing borrows it any more.
            drop(unsafe { Box::from_raw(*self.slot.get_mut()) });
        }
    }
}
