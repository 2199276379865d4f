//! Giving memory back: for a trim, and for the other allocators of the GPU.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use pinhold_core::parts::{Backoff, Effort, LONGEST_WAIT, MOST_ROUNDS, Reclaim};
use pinhold_os::sync::{MutexGuard, lock};

use crate::block_table::BlockTable;
use crate::error::Result;
use crate::heap::Heap;

/// How often each rank's background thread ends holds.
pub(crate) const PERIOD: Duration = Duration::from_millis(20);
/// After a release, peers get this long to unmap. The memory is back only once all have, and
/// nothing says when that is.
const PEER_LAG: Duration = PERIOD.saturating_mul(10);
/// How many control blocks of closed teams may stay pinned until the next trim.
const MOST_PENDING_UNPINS: usize = 16;
/// A fence on idle streams passes within this.
const IDLE_FENCE: Duration = Duration::from_millis(2);
/// Another allocator's miss waits only if this share of the free memory would come.
const WORTHWHILE_SHARE: usize = 8;
/// For less, it leaves this much cached.
const SMALL_CACHE: usize = 64 << 20;
/// A stream may wait for a rank that waits for this one's next call.
const BRIEF_WAIT: Duration = Duration::from_secs(1);

/// Gives the segments that are wholly free back, and returns their bytes.
pub(crate) fn release_idle_segments(heap: &Heap) -> usize {
    let idle = heap.table().segments.take_idle();
    if !idle.is_empty() {
        *lock(&heap.last_release) = Some(Instant::now());
    }
    idle.iter().map(|own| own.segment.size()).sum()
}

/// The same with what has ended freed first, and the span for signal pads.
fn release_all_idle(heap: &Heap) -> usize {
    heap.poll();
    heap.table().segments.replace_zeroed(None);
    release_idle_segments(heap)
}

pub(crate) fn trim(heap: &Heap) -> usize {
    let released = release_all_idle(heap);
    unpin_control_blocks(heap.table());
    released
}

/// Waits for the streams that hold freed memory, for at most `longest`, or else a little for
/// the peers. False if neither is of use. The background thread may then have just ended the last
/// hold, so callers look once more.
pub(crate) fn wait_for_holds(heap: &Heap, longest: Duration) -> bool {
    let (mut never, mut has_waited) = (|| false, false);
    let mut backoff = Backoff::new(&mut never);
    while backoff.waited() < longest && heap.table().will_wait() {
        let _ = backoff.pause();
        heap.poll_streams();
        has_waited = true;
    }
    if has_waited {
        return backoff.waited() < longest;
    }
    let awaits_peers = heap.table().awaits_peers() || peers_may_unmap(heap);
    if awaits_peers {
        thread::sleep(PERIOD);
    }
    awaits_peers
}

fn peers_may_unmap(heap: &Heap) -> bool {
    let is_recent = lock(&heap.last_release).is_some_and(|last| last.elapsed() < PEER_LAG);
    is_recent && !heap.peers().is_empty()
}

/// Unpinning waits for all running work, so it is put off while any is known.
pub(crate) fn limit_pending_unpins(heap: &Heap) {
    if heap.table().pending_unpins.len() <= MOST_PENDING_UNPINS {
        return;
    }
    let fence = heap.table().fences.request();
    heap.poll_streams();
    thread::sleep(IDLE_FENCE);
    heap.poll_streams();
    let table = heap.table();
    if table.fences.has_passed(fence) && table.holders.streams.is_empty() {
        unpin_control_blocks(table);
    }
}

/// It waits for running kernels, so it gives the lock up first.
fn unpin_control_blocks(mut table: MutexGuard<'_, BlockTable>) {
    let flags = std::mem::take(&mut table.pending_unpins);
    drop(table);
    drop(flags);
}

/// torch's own allocator calls its free-memory callbacks at every miss, and does not give the size.
/// So this goes by how much it could release.
pub(crate) fn for_other_allocator(heap: &Heap) -> Result<()> {
    let _relaxed = heap.gpu.relaxed();
    let releasable = heap.table().releasable_bytes();
    let free = || heap.gpu.driver.memory(heap.gpu.device).map(|it| it.free);
    if releasable == 0 || releasable < free()? / WORTHWHILE_SHARE {
        if releasable > SMALL_CACHE {
            release_all_idle(heap);
        }
        return Ok(());
    }
    let (goal, started) = (free()? + releasable, Instant::now());
    let has_released = heap.release_idle(Effort::NoWait);
    let mut may_wait = heap.has_new_frees.swap(false, SeqCst) || has_released;
    for _ in 0..MOST_ROUNDS {
        if !may_wait || heap.table().is_capturing() || free()? >= goal {
            break;
        }
        may_wait = wait_for_holds(heap, BRIEF_WAIT.saturating_sub(started.elapsed()));
        heap.release_idle(Effort::NoWait);
    }
    Ok(())
}

impl Reclaim for Heap {
    /// Every free has waited for a fence, so a segment that is wholly free can go at once.
    fn release_idle(&self, effort: Effort) -> bool {
        let is_releasable = self.table().releasable_bytes() > 0;
        let release = || is_releasable && release_all_idle(self) > 0;
        release()
            || effort == Effort::MaySync
                && (is_releasable || peers_may_unmap(self))
                && (wait_for_holds(self, LONGEST_WAIT) || release())
    }
}
