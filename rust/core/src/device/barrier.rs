//! A barrier: every stream waits, on the GPU, for the work that the others have been given.
//!
//! Idle pages and recorded blocks can then be reused as if a fence had passed, and the CPU goes on
//! queueing work. A stream may be waiting for work that has yet to be queued on another, so a barrier
//! can hang whatever a device sync can. It is used only where stock torch would synchronize.

use super::block_table::BlockTable;
use super::cache::{CacheId, LastUse};
use super::locks::Locks;
use super::reuse::{Reuse, reusable_caches};
use crate::Result;
use crate::budget::Budget;
use crate::driver::{Driver, DriverResult, Event, Stream};
use crate::holds::{HoldTracker, StreamEvent};
use crate::wait::Backoff;

/// Queues one, with the calling thread's `stream` as the first to wait. False if some stream cannot
/// take part. The thread must be relaxed.
pub(super) fn order_streams(locks: &Locks, stream: Stream) -> bool {
    let _capture_lock = locks.budget.lock_captures();
    let peers = locks.table.lock().peers.required.clone();
    let budget_of = |&peer| Budget::of(&*locks.gpu.driver, peer);
    let budgets = Vec::from_iter(peers.iter().map(budget_of));
    // Their streams take part too. A wait for their locks could deadlock with a peer's own barrier.
    let peer_locks: Option<Vec<_>> = budgets.iter().map(Budget::try_lock_captures).collect();
    if peer_locks.is_none() || (budgets.iter().chain([&locks.budget])).any(Budget::is_capturing) {
        return false;
    }
    let mut table = locks.table.lock();
    let are_peers_locked = table.peers.required == peers;
    let Some(streams) = (table.fences.every_stream_if_eager()).filter(|_| are_peers_locked) else {
        return false;
    };
    let held = (table.holders.streams).take_recorded(|stream| streams.contains(&stream));
    let caches = begin(&mut table);
    drop(table);

    let driver = locks.table.driver();
    let queued = driver
        .create_event(stream.context())
        .ok()
        .and_then(|event| {
            if queue(driver, stream, &streams, &event).is_ok() {
                return Some(event);
            }
            driver.destroy_event(event);
            None
        });

    let mut table = locks.table.lock();
    // A stream that has come to be known meanwhile has not waited.
    let is_ordered = queued.is_some() && table.fences.every_stream_if_eager() == Some(streams);
    if let Some(earlier) = queued.and_then(|event| table.fences.barrier.replace(event)) {
        driver.destroy_event(earlier);
    }
    let last_use = match is_ordered {
        true => LastUse::BeforeBarrier,
        false => LastUse::Unknown,
    };
    end(&mut table, caches, last_use);
    for (stream, blocks) in held {
        match is_ordered {
            true => (blocks.iter()).for_each(|&at| table.update(at, |holds| holds.streams -= 1)),
            false => (table.holders.streams).add(blocks, StreamEvent::deferred(stream)),
        }
    }
    is_ordered
}

/// Waits for the device, after which idle pages can be reused as after a barrier. The capture lock must
/// be held, with no capture under way.
pub(super) fn synchronize(locks: &Locks) -> Result<()> {
    let caches = begin(&mut locks.table.lock());
    let synced = locks.device_sync();
    let last_use = match synced {
        Ok(()) => LastUse::BeforeDeviceSync,
        Err(_) => LastUse::Unknown,
    };
    end(&mut locks.table.lock(), caches, last_use);
    synced
}

/// The same with no lock held. False in a capture, or if it fails.
pub(super) fn try_to_synchronize(locks: &Locks) -> bool {
    let _capture_lock = locks.budget.lock_captures();
    !locks.budget.is_capturing() && synchronize(locks).is_ok()
}

/// The caches whose pages it is for. The capture lock keeps two from overlapping.
fn begin(table: &mut BlockTable) -> Vec<CacheId> {
    let caches = reusable_caches(table, |_| true).into_iter();
    let caches = caches.filter_map(|(id, reuse)| (reuse == Reuse::AfterFence).then_some(id));
    let caches = Vec::from_iter(caches);
    (caches.iter()).for_each(|&id| table.caches[id].begin_barrier());
    caches
}

fn end(table: &mut BlockTable, caches: Vec<CacheId>, last_use: LastUse) {
    for id in caches {
        (table.caches.get_mut(id).into_iter()).for_each(|cache| cache.end_barrier(last_use));
    }
}

/// `first` waits for all the others, and then each waits for `done`, an event on it.
fn queue(driver: &dyn Driver, first: Stream, all: &[Stream], done: &Event) -> DriverResult<()> {
    let others = all.iter().filter(|&&other| other != first);
    for &other in others.clone() {
        let event = driver.create_event(other.context())?;
        let joined =
            (driver.record_event(&event, other)).and_then(|()| driver.wait_event(first, &event));
        driver.destroy_event(event);
        joined?;
    }
    driver.record_event(done, first)?;
    others
        .copied()
        .try_for_each(|other| driver.wait_event(other, done))
}

/// Waits until the last barrier has passed, for a stream or a device that took no part in it.
pub(super) fn wait_for_last(locks: &Locks) -> Result<()> {
    let (driver, mut never) = (locks.table.driver(), || false);
    let (_relaxed, mut backoff) = (locks.gpu.relaxed(), Backoff::new(&mut never));
    loop {
        match &locks.table.lock().fences.barrier {
            Some(event) if !driver.event_done(event)? => driver.will_wait_for(event),
            _ => return Ok(()),
        }
        backoff.pause()?;
    }
}
