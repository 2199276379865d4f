//! Freeing a block to a thread's cache. Each function hands the block back if the table must free it.

use std::sync::Arc;

use super::block::BlockId;
use super::block_table::RemoteQueue;
use super::heap::{Block, Heap, with_cache};
use super::owner_state::{OwnerState, StreamNumber};
use super::remote_frees::RemoteFrees;
use crate::arena::SMALL;
use crate::driver::Stream;

#[derive(Clone, Copy)]
struct Use {
    stream: Stream,
    number: StreamNumber,
}

/// `None` if the block must be freed in the table, and otherwise the stream that has used it.
#[inline(always)]
fn use_if_cacheable(block: &Block) -> Option<Option<Use>> {
    match block.state.get() {
        OwnerState::InTable => None,
        OwnerState::UsedOn(number) => {
            let stream = block.heap.lasting_streams.get(number).stream;
            // Under a green context the handle means a second stream, which one event would miss.
            let is_one = block.heap.driver.in_current_context(stream) == stream;
            is_one.then_some(Some(Use { stream, number }))
        }
        _ => Some(None),
    }
}

/// For a small block of this thread's, when its cache has room.
#[inline]
pub(super) fn free_at_once(block: Block) -> Result<(), Block> {
    let is_small = block.capacity <= SMALL;
    let Some(Some(used)) = is_small.then(|| use_if_cacheable(&block)) else {
        return Err(block);
    };
    let (heap, mut left) = (Arc::as_ptr(&block.heap), Some(block));
    with_cache(heap, |cache| {
        cache.push(&mut left, used.map(|it| it.stream))
    });
    left.map_or(Ok(()), Err)
}

/// For any block.
#[inline]
pub(super) fn free(block: Block) -> Result<(), Block> {
    if block.capacity > SMALL && block.home.is_none() {
        return Err(block);
    }
    let Some((is_own, is_wanted)) = (block.heap)
        .with_started_cache(|cache| (cache.is_home_of(&block), cache.large.wants(block.capacity)))
    else {
        return Err(block);
    };
    let block = match block.home.as_ref().filter(|_| !is_own).cloned() {
        Some(home) => free_and_record(block, Some(&home)).err(),
        None => Some(block),
    };
    match block {
        None => Ok(()),
        Some(block) if block.capacity <= SMALL => free_small(block),
        Some(block) if is_wanted => free_and_record(block, None),
        Some(block) => Err(block),
    }
}

/// Makes the block this thread's, and empties its cache if that is full. Emptying all of it drops sizes
/// that are no longer in use, and takes the table's lock once for many frees.
fn free_small(mut block: Block) -> Result<(), Block> {
    if use_if_cacheable(&block).is_none() {
        return Err(block);
    }
    block.home = with_cache(&*block.heap, |cache| {
        if !cache.has_room(block.capacity) {
            cache.flush(&mut block.heap.table.lock());
        }
        cache.remote.clone()
    });
    free_at_once(block)
}

/// Frees a block to another thread's `queue`, or else as this thread's last large one. It is there before its
/// event is recorded, which can take long. So a request that is short finds it, and waits for it.
#[inline(always)]
fn free_and_record(block: Block, queue: Option<&RemoteFrees<Block>>) -> Result<(), Block> {
    let Some(used) = use_if_cacheable(&block) else {
        return Err(block);
    };
    let (held, used_on) = (needs_event(&block, used), used.map(|it| it.stream));
    let (heap, capacity, mut left) = (Arc::as_ptr(&block.heap), block.capacity, Some(block));
    let spare = match queue {
        None => with_cache(heap, |cache| cache.push_large(&mut left, used_on)).flatten(),
        Some(queue) => queue.push(
            capacity,
            held.as_ref().map(|it| it.2.stream.context()),
            || {
                let mut block = left.take().expect("it is freed once");
                block.end_ownership(used_on);
                block
            },
        ),
    };
    if let Some((heap, id, used)) = held.filter(|_| left.is_none()) {
        let mut event = heap.record_at_free(used.number, spare);
        // Only the table records an event that was put off.
        match (queue, &event) {
            (None, None) => drop(heap.reported()),
            (Some(queue), None) => queue.hand_over(&mut heap.table.lock()),
            (None, _) => _ = with_cache(&*heap, |cache| cache.large.set_event(id, &mut event)),
            (Some(queue), _) => queue.find(|block| block.set_event(id, &mut event)),
        }
        heap.discard(event);
    }
    left.map_or(Ok(()), Err)
}

/// What it takes to give a block its own event once it has left. A small one joins a batch instead.
#[inline]
fn needs_event(block: &Block, used: Option<Use>) -> Option<(Arc<Heap>, BlockId, Use)> {
    let used = used.filter(|_| block.capacity > SMALL)?;
    Some((block.heap.clone(), block.id, used))
}
