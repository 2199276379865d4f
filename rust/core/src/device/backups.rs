//! What sleeping memory is to hold when it wakes, and the copies that make and restore that.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use pinhold_os::sync::lock_anyway;

use crate::driver::{Content, DriverResult, Relaxed, SharingDriver, Stream};
use crate::{Allocation, HostAllocator, PoolId, Result};

/// Pinning takes longer than copying. The driver registers one range at a time, so meanwhile the
/// other threads' pages are faulted in.
const PINNING_THREADS: usize = 4;

/// Of some device bytes. Each block has its own, so that a free gives it back and `get_cpu_backup`
/// needs no copy.
#[derive(Clone)]
pub(super) struct Backup {
    pub device: u32,
    pub pool: PoolId,
    /// The address of the block that they are in. `None` for a free range of a graph's pool.
    pub block: Option<usize>,
    pub bytes: Range<usize>,
    /// `None` if they are to be zeros.
    pub copy: Option<Arc<Allocation>>,
}

/// A block table's, by their first addresses. The host allocator neither waits nor calls back as it
/// frees one, so that may be done under the table's lock.
#[derive(Default)]
pub(super) struct Backups(pub BTreeMap<usize, Backup>);

impl Backups {
    /// The copy of some bytes, and where they start in it.
    pub fn find(&self, bytes: Range<usize>) -> Option<(Arc<Allocation>, usize)> {
        let (start, backup) = self.0.range(..=bytes.start).next_back()?;
        let copy = backup
            .copy
            .clone()
            .filter(|_| bytes.end <= backup.bytes.end);
        Some((copy?, bytes.start - start))
    }

    /// Drops those that start in some bytes.
    pub fn end(&mut self, bytes: Range<usize>) {
        for start in Vec::from_iter(self.0.range(bytes).map(|(&start, _)| start)) {
            self.0.remove(&start);
        }
    }
}

/// Work on the driver's own streams.
struct Queue<'a> {
    driver: &'a dyn SharingDriver,
    streams: Mutex<Vec<Stream>>,
}

impl<'a> Queue<'a> {
    fn new(driver: &'a dyn SharingDriver) -> Self {
        let streams = Mutex::default();
        Self { driver, streams }
    }

    fn note(&self, stream: Stream) {
        let mut streams = lock_anyway(&self.streams);
        if !streams.contains(&stream) {
            streams.push(stream);
        }
    }

    /// If that fails, work may still use the copies, so they are never freed.
    fn wait<'b>(&self, backups: impl Iterator<Item = &'b Backup>) -> DriverResult<()> {
        let (_relaxed, streams) = (Relaxed::enter(self.driver), lock_anyway(&self.streams));
        let waited = streams.iter().try_for_each(|&it| self.driver.finish(it));
        waited.inspect_err(|_| backups.for_each(|backup| std::mem::forget(backup.copy.clone())))
    }
}

/// Gives each backup its copy, and pins the next while one is copied. No work may be writing the bytes.
#[allow(unsafe_code)]
pub(super) fn copy_out(
    driver: &dyn SharingDriver,
    host: &HostAllocator,
    backups: &mut [&mut Backup],
) -> Result<()> {
    // So that the next sleep finds a free range for each where this one has put it.
    backups.sort_by_key(|backup| Reverse(backup.bytes.len()));
    let (queue, failure) = (Queue::new(driver), OnceLock::new());
    let copy = |backup: &mut Backup| -> Result<()> {
        let (from, len) = (backup.bytes.start, backup.bytes.len());
        let to = backup.copy.insert(Arc::new(host.allocate(len)?)).as_ptr();
        // SAFETY: nobody else has the allocation, which has `len` bytes and outlasts the copy.
        queue.note(unsafe { driver.copy(backup.device, to as usize, from, len) }?);
        Ok(())
    };
    let waiting = Mutex::new(backups.iter_mut());
    let next = || {
        lock_anyway(&waiting)
            .next()
            .filter(|_| failure.get().is_none())
    };
    let work = || {
        let _relaxed = Relaxed::enter(driver);
        if let Err(error) = std::iter::from_fn(next).try_for_each(|backup| copy(backup)) {
            let _ = failure.set(error);
        }
    };
    thread::scope(|scope| {
        for _ in 0..PINNING_THREADS {
            let _ = (thread::Builder::new().name("pinhold-sleep".into())).spawn_scoped(scope, work);
        }
    });
    // Only if none has started, since this thread's requests may be routed to a named pool.
    work();
    queue.wait(backups.iter().map(|backup| &**backup))?;
    failure.into_inner().map_or(Ok(()), Err)
}

/// Writes each backup's bytes, which must be mapped.
#[allow(unsafe_code)]
pub(super) fn copy_in(driver: &dyn SharingDriver, backups: &[Backup]) -> Result<()> {
    let (_relaxed, queue) = (Relaxed::enter(driver), Queue::new(driver));
    let queued: DriverResult<()> = backups.iter().try_for_each(|backup| {
        let (device, to, len) = (backup.device, backup.bytes.start, backup.bytes.len());
        queue.note(match &backup.copy {
            // SAFETY: the allocation has `len` bytes and outlasts the copy, which writes device memory.
            Some(from) => unsafe { driver.copy(device, to, from.as_ptr() as usize, len) }?,
            None => driver.store(device, to, Content::Zeros(len))?,
        });
        Ok(())
    });
    queue.wait(backups.iter())?;
    Ok(queued?)
}
