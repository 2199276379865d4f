//! What the allocators of one GPU share: its memory, and the rule that none synchronizes the device
//! during another's capture.
//!
//! A process has up to three on a device: torch's, the C entry points' and symmetric memory's. Each
//! keeps its own limit and its own way to retry, and asks here before it fails.
//!
//! One limit and one retry would not do: torch must count a `mem_pool` segment once, and the peers
//! of symmetric memory unmap late. A limit is no shortage of the device, so reaching one takes
//! nothing from the others.
//!
//! The host has no budget: one allocator serves torch, and others share only the machine with it.

use std::sync::{Arc, TryLockError, Weak};
use std::time::Duration;

use pinhold_os::PerProcess;
use pinhold_os::sync::{Mutex, MutexGuard, RwLock, lock, sleep};

use crate::driver::DeviceDriver;

/// Other threads may take what is released, and other processes unmap late. This ends the retries.
pub const MOST_ROUNDS: usize = 12;
const POLL: Duration = Duration::from_micros(100);

/// What releasing memory may cost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// No wait for the GPU, so it is safe in a capture.
    NoWait,
    /// It may wait for the device, and so behind another rank's barrier. It is the last resort.
    MaySync,
}

/// An allocator, as the others on its GPU see it. None of their locks is held in a call.
pub trait Reclaim: Send + Sync {
    /// Gives idle memory back to the driver. False if there is none, and none on its way back.
    fn release_idle(&self, effort: Effort) -> bool;
    /// Whether a capture that was announced to it is under way.
    fn is_capturing(&self) -> bool {
        false
    }
}

#[derive(Default)]
struct Shared {
    /// Held across a device sync or an event for the context, which could break a capture, and
    /// while a capture is announced.
    capture_lock: Mutex<()>,
    /// The same for the frees of a `MemPool`'s own allocator. They may need the GIL or come back to
    /// pinhold, so only a capture waits for them.
    external_frees: RwLock<()>,
    /// No other lock is taken under this one.
    members: Mutex<Vec<Weak<dyn Reclaim>>>,
}

/// One allocator's place among those of its GPU.
pub struct Budget {
    shared: Arc<Shared>,
    member: Option<Weak<dyn Reclaim>>,
}

impl Budget {
    pub fn join(driver: &dyn DeviceDriver, device: u32, member: Weak<dyn Reclaim>) -> Self {
        let mut budget = Self::of(driver, device);
        lock(&budget.shared.members).push(member.clone());
        budget.member = Some(member);
        budget
    }

    /// That of any GPU, with no place in it.
    pub(crate) fn of(driver: &dyn DeviceDriver, device: u32) -> Self {
        type Row = ((usize, u32), Weak<Shared>);
        static GPUS: PerProcess<Mutex<Vec<Row>>> = PerProcess::new();
        let mut gpus = lock(GPUS.get_or_init(Mutex::default));
        let gpu = (driver.id(), device);
        gpus.retain(|(_, shared)| shared.strong_count() > 0);
        let known = (gpus.iter()).find_map(|(id, shared)| shared.upgrade().filter(|_| *id == gpu));
        let shared = known.unwrap_or_else(|| {
            let shared = Arc::default();
            gpus.push((gpu, Arc::downgrade(&shared)));
            shared
        });
        Self {
            shared,
            member: None,
        }
    }

    /// Has the other allocators release idle memory and calls `attempt`, until that gives an answer
    /// or they have no more. The caller must hold none of its own locks: releasing may call a
    /// `MemPool`'s allocator, which may need the GIL or come back to the caller.
    pub fn retry<T>(&self, effort: Effort, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        let release = |_: &usize| {
            let others = self.members().filter(|member| !self.is_own(member));
            let others = others.filter_map(|other| other.upgrade());
            others.filter(|other| other.release_idle(effort)).count() > 0
        };
        (0..MOST_ROUNDS).take_while(release).find_map(|_| attempt())
    }

    /// Whether any allocator of the GPU knows of a capture. The answer lasts while the
    /// [capture lock](Self::lock_captures) is held.
    pub(crate) fn is_capturing(&self) -> bool {
        (self.members()).any(|member| member.upgrade().is_some_and(|each| each.is_capturing()))
    }

    /// Keeps captures from being announced. It comes before every lock of a block table.
    pub(crate) fn lock_captures(&self) -> MutexGuard<'_, ()> {
        lock(&self.shared.capture_lock)
    }

    pub(crate) fn try_lock_captures(&self) -> Option<MutexGuard<'_, ()>> {
        self.shared.capture_lock.try_lock().ok()
    }

    /// Lets the capture lock go, and still keeps captures out for as long as the result lives.
    pub(crate) fn for_external_frees(&self, capture_lock: MutexGuard<'_, ()>) -> impl Sized {
        let no_capture = self.shared.external_frees.read();
        drop(capture_lock);
        no_capture
    }

    /// Keeps releases out while a capture is announced. An external free may come back for the
    /// capture lock, so that is not kept while one is waited for.
    pub(crate) fn exclude_releases(&self) -> impl Sized {
        loop {
            let capture_lock = self.lock_captures();
            match self.shared.external_frees.try_write() {
                Err(TryLockError::WouldBlock) => drop(capture_lock),
                no_free => return (capture_lock, no_free),
            }
            sleep(POLL);
        }
    }

    fn is_own(&self, member: &Weak<dyn Reclaim>) -> bool {
        self.member.as_ref().is_some_and(|own| own.ptr_eq(member))
    }

    fn members(&self) -> impl Iterator<Item = Weak<dyn Reclaim>> {
        lock(&self.shared.members).clone().into_iter()
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        lock(&self.shared.members).retain(|member| !self.is_own(member));
    }
}
