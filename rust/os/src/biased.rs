//! A lock that costs its owner no atomic instruction, and its rare visitors a system call.
//!
//! Each side raises its own flag and then reads the other's, which is sound only with a fence
//! between the two steps on both sides. The visitor pays for both: `membarrier` makes every running
//! thread of the process execute one. Where the kernel lacks it, the owner fences for itself.

use std::cell::UnsafeCell;
use std::sync::atomic::{Ordering, compiler_fence, fence};
use std::sync::{Arc, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

use crate::fork::PerProcess;
use crate::sync::atomic::AtomicBool;
use crate::sync::{Mutex, MutexGuard, thread};

/// Aligned so that two owners never share a cache line.
#[repr(align(128))]
struct Shared<T> {
    owner_inside: AtomicBool,
    visitor_waiting: AtomicBool,
    has_membarrier: bool,
    value: UnsafeCell<T>,
    /// Held by a visitor for as long as its flag is raised. An owner that meets one waits here.
    mutex: Mutex<()>,
}

// SAFETY: the protocol lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Shared<T> {}

/// Lowers a flag on every way out, and publishes what was written under it.
struct Raised<'a>(&'a AtomicBool);

impl<'a> Raised<'a> {
    #[inline(always)]
    fn new(flag: &'a AtomicBool) -> Self {
        flag.store(true, Ordering::Relaxed);
        Self(flag)
    }
}

impl Drop for Raised<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

/// The fast side of the lock.
pub struct Owner<T>(Arc<Shared<T>>);

/// The slow side of the lock.
pub struct Visitor<T>(Arc<Shared<T>>);

impl<T> Owner<T> {
    /// Locks `value` in. The first call in a process can take some milliseconds.
    pub fn new(value: T) -> Self {
        static REGISTERED: PerProcess<bool> = PerProcess::new();
        let register = || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Self::with_fences(value, *REGISTERED.get_or_init(register))
    }

    fn with_fences(value: T, has_membarrier: bool) -> Self {
        Self(Arc::new(Shared {
            owner_inside: AtomicBool::new(false),
            visitor_waiting: AtomicBool::new(false),
            has_membarrier,
            value: UnsafeCell::new(value),
            mutex: Mutex::new(()),
        }))
    }

    /// A way in for other threads.
    pub fn visitor(&self) -> Visitor<T> {
        Visitor(self.0.clone())
    }

    /// Whether `visitor` is of this lock.
    pub fn admits(&self, visitor: &Visitor<T>) -> bool {
        Arc::ptr_eq(&self.0, &visitor.0)
    }

    /// Runs `f` on the value. It must not visit this lock.
    #[inline(always)]
    pub fn with<R>(&mut self, f: impl FnOnce(&mut T) -> R) -> R {
        let shared = &*self.0;
        let _inside = loop {
            let inside = Raised::new(&shared.owner_inside);
            if shared.has_membarrier {
                compiler_fence(Ordering::SeqCst);
            } else {
                fence(Ordering::SeqCst);
            }
            if !shared.visitor_waiting.load(Ordering::Acquire) {
                break inside;
            }
            drop(inside);
            wait_for_visitor(&shared.mutex);
        };
        // SAFETY: no visitor was waiting after the flag went up, so any that comes will see it.
        // `&mut self` rules out a second owner.
        f(unsafe { &mut *shared.value.get() })
    }
}

#[cold]
fn wait_for_visitor(mutex: &Mutex<()>) {
    drop(mutex.lock());
}

impl<T> Visitor<T> {
    /// Runs `f` on each value, for one system call in all. Callers must list locks in one order.
    pub fn visit_all(locks: &[Self], mut f: impl FnMut(&mut T)) {
        let requests: Vec<_> = locks.iter().map(Self::request).collect();
        fence(Ordering::SeqCst);
        if locks.iter().any(|lock| lock.0.has_membarrier) {
            membarrier(MembarrierCommand::PrivateExpedited).expect("membarrier was registered");
        }
        for (lock, _request) in locks.iter().zip(requests) {
            while lock.0.owner_inside.load(Ordering::Acquire) {
                thread::yield_now();
            }
            // SAFETY: the owner is outside, and will see the flag before it next goes in. The mutex
            // keeps other visitors out.
            f(unsafe { &mut *lock.0.value.get() });
        }
    }

    /// The flag comes first, so that it is lowered before the mutex is released.
    fn request(&self) -> (Raised<'_>, MutexGuard<'_, ()>) {
        let guard = self.0.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        (Raised::new(&self.0.visitor_waiting), guard)
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn no_update_is_lost_with_either_kind_of_fence() {
        const VISITS: u64 = 20_000;
        let bump = |count: &mut u64| *count = black_box(*count) + 1;
        for mut owner in [Owner::new(0), Owner::with_fences(0, false)] {
            let visitors = [owner.visitor()];
            let own = std::thread::scope(|scope| {
                let visit = || (0..VISITS).for_each(|_| Visitor::visit_all(&visitors, bump));
                let threads = [scope.spawn(visit), scope.spawn(visit)];
                let mut own = 0;
                while !threads.iter().all(|thread| thread.is_finished()) {
                    owner.with(bump);
                    own += 1;
                }
                own
            });
            assert_eq!(owner.with(|count| *count), own + 2 * VISITS);
        }
    }
}
