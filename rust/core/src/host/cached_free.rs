//! Freeing a block to a thread's cache. Each function hands the block back if the table must free it.

use std::sync::Arc;

use super::block::BlockId;
use super::block_table::RemoteQueue;
use super::heap::{Block, Heap, with_cache};
use super::owner_state::OwnerState;
use super::remote_frees::RemoteFrees;
use crate::arena::SMALL;
use crate::driver::Stream;

/// `None` if the block must be freed in the table, and otherwise the stream that has used it.
#[inline(always)]
fn use_if_cacheable(block: &Block) -> Option<Option<Stream>> {
    match block.state.get() {
        OwnerState::InTable => None,
        OwnerState::UsedOn(number) => {
            let stream = block.heap.lasting_streams.get(number);
            // Under a green context the handle means a second stream, which one event would miss.
            (block.heap.driver.in_current_context(stream) == stream).then_some(Some(stream))
        }
        _ => Some(None),
    }
}

/// For a small block of this thread's, when its cache has room.
#[inline]
pub(super) fn free_at_once(block: Block) -> Result<(), Block> {
    let is_small = block.capacity <= SMALL;
    let Some(Some(used_on)) = is_small.then(|| use_if_cacheable(&block)) else {
        return Err(block);
    };
    let (heap, mut left) = (Arc::as_ptr(&block.heap), Some(block));
    with_cache(heap, |cache| cache.push(&mut left, used_on));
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
        Some(home) => free_remotely(block, &home).err(),
        None => Some(block),
    };
    match block {
        None => Ok(()),
        Some(block) if block.capacity <= SMALL => free_small(block),
        Some(block) if is_wanted => free_large(block),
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

/// The block is in the cache before its event is recorded, which can take long. So a request that is
/// short finds it, and waits for it.
#[inline]
fn free_large(block: Block) -> Result<(), Block> {
    let Some(used_on) = use_if_cacheable(&block) else {
        return Err(block);
    };
    let held = needs_event(&block, used_on);
    let (heap, mut left) = (Arc::as_ptr(&block.heap), Some(block));
    let spare = with_cache(heap, |cache| cache.push_large(&mut left, used_on)).flatten();
    if let Some((heap, id, stream)) = held.filter(|_| left.is_none()) {
        let mut event = heap.record_event(stream, spare);
        if event.is_none() {
            drop(heap.reported());
        }
        with_cache(&*heap, |cache| cache.large.set_event(id, &mut event));
        heap.discard(event);
    }
    left.map_or(Ok(()), Err)
}

/// The same for the queue of the thread that allocated it.
fn free_remotely(block: Block, home: &RemoteFrees<Block>) -> Result<(), Block> {
    let Some(used_on) = use_if_cacheable(&block) else {
        return Err(block);
    };
    let (held, capacity, mut left) = (needs_event(&block, used_on), block.capacity, Some(block));
    let context = held.as_ref().map(|(_, _, stream)| stream.context());
    let spare = home.push(capacity, context, || {
        let mut block = left.take().expect("it is freed once");
        block.end_ownership(used_on);
        block
    });
    if let Some((heap, id, stream)) = held.filter(|_| left.is_none()) {
        let mut event = heap.record_event(stream, spare);
        if event.is_none() {
            home.hand_over(&mut heap.table.lock());
        }
        home.find(|block| block.set_event(id, &mut event));
        heap.discard(event);
    }
    left.map_or(Ok(()), Err)
}

/// What it takes to give a block its own event once it has left. A small one joins a batch instead.
#[inline]
fn needs_event(block: &Block, used_on: Option<Stream>) -> Option<(Arc<Heap>, BlockId, Stream)> {
    let stream = used_on.filter(|_| block.capacity > SMALL)?;
    Some((block.heap.clone(), block.id, stream))
}
