//! Sleep and wake: pools give their pages back to the driver, and get new ones at the same addresses.
//!
//! While either is under way a pool serves no request and gives up no page. So the copies need no lock,
//! and a block may be freed meanwhile. [`sleeping_pools`](super::sleeping_pools) has each heap's steps,
//! [`sleeping_pages`] what they do to its block table, and [`backups`] the copies.
//!
//! A sleeping pool keeps its blocks, free ranges and stitches, and only its mappings lose their
//! pages. So addresses, holds and stats need no second form, and a free takes its usual path.
//!
//! A failure loses no bytes, because no page is unmapped until every copy is done, and no backup is
//! dropped until every page is restored.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use pinhold_os::PerProcess;
use pinhold_os::sync::{Mutex, lock};

use super::allocator::DeviceAllocator;
use super::backups::{self, Backup};
use super::heap::Heap;
use super::pool::{Layout, SleepState};
use super::sleeping_pages::{self, Pages, Pools};
use super::sleeping_pools::HeapPools;
use super::spilled_pages::bring_to_device;
use crate::device_ipc::tell_receivers_of_releases;
use crate::driver::SharingDriver;
use crate::pools::PoolMemory;
use crate::{Allocation, Error, HostAllocator, PoolId, Result};

/// The device memory of a process.
pub struct Sleeper<'a> {
    /// The allocator that serves tensors.
    pub allocator: Option<&'a DeviceAllocator>,
    /// One whose named pools supply segments, to that one's pools of the same ids or to another caller.
    pub supplier: &'a DeviceAllocator,
    /// For the copies.
    pub driver: &'a dyn SharingDriver,
}

/// What is to sleep.
pub struct SleepRequest<'a> {
    /// The pools.
    pub wanted: &'a dyn Fn(PoolId) -> bool,
    /// Whether the block of a pool at an address is to wake as zeros.
    pub is_discarded: &'a dyn Fn(PoolId, usize) -> bool,
    /// The live bytes of some supplied segments that another caller has split, by the segments' addresses.
    pub live: &'a HashMap<usize, Vec<Range<usize>>>,
    /// Whether a message for the sent block at an address has yet to be opened. It is asked under the lock
    /// that an export takes, so a block that becomes awaited before its export keeps a valid handle.
    pub is_awaited: &'a dyn Fn(usize) -> bool,
    /// Whether a communicator has registered every pool that has segments.
    pub are_registered: bool,
}

/// Why memory stays on its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kept {
    /// It is in the pages of a block that another process had open, or had yet to open.
    Sent,
    /// A communicator has registered it.
    Registered,
    /// It is from `cudaMalloc`, or from another library's allocator.
    External,
    /// It is in the supplier's default pool, whose callers could not be told that it sleeps.
    EntryPoints,
}

/// What a sleep has done, in bytes.
#[derive(Debug, Default)]
pub struct SleepReport {
    /// Given back to the driver.
    pub released: usize,
    /// Copied to pinned memory.
    pub copied: usize,
    /// Of the wanted pools, and still on a device.
    pub kept: HashMap<Kept, usize>,
}

fn one_at_a_time() -> impl Sized {
    static LOCK: PerProcess<Mutex<()>> = PerProcess::new();
    lock(LOCK.get_or_init(Mutex::default))
}

fn set_state(parts: &[HeapPools], state: SleepState) {
    for part in parts {
        sleeping_pages::set_state(&mut part.locks.table.lock(), &part.pools, state);
    }
}

impl<'a> Sleeper<'a> {
    /// Waits for the devices, copies what could be read to `host`, and releases the pools' pages. After an
    /// error they are awake.
    pub fn sleep(&self, host: &HostAllocator, request: &SleepRequest) -> Result<SleepReport> {
        let _alone = one_at_a_time();
        let before: usize = self.awake_bytes(request).values().sum();
        let mut parts = self.parts(SleepState::Awake, request.wanted);
        let staying = self.staying_pools(request);
        for part in &mut parts {
            let is_supplier = part.is_supplier;
            let stays =
                |&id: &PoolId| staying.contains_key(&id) || is_supplier && id == PoolId::DEFAULT;
            part.pools.retain(|id| !stays(id));
        }
        let backed_up = (parts.iter().try_for_each(HeapPools::stop)).and_then(|()| {
            let sent = Pages::from_iter(parts.iter().flat_map(|part| {
                let mut table = part.locks.processed();
                sleeping_pages::end_idle_exports(&mut table, &part.pools, request.is_awaited);
                sleeping_pages::sent_pages(&table)
            }));
            Ok((sent, self.back_up(&parts, host, request)?))
        });
        let (sent, copied) = backed_up.inspect_err(|_| set_state(&parts, SleepState::Awake))?;
        let unmapped = parts.iter().try_for_each(|part| {
            let mut pages = part.pages(false);
            pages.retain(|page| !sent.contains(page));
            part.unmap(&pages)
        });
        tell_receivers_of_releases();
        if let Err(error) = unmapped {
            return self.restore(&parts).and(Err(error));
        }
        set_state(&parts, SleepState::Asleep);
        (parts.iter()).for_each(|part| part.release_idle(request.wanted));
        let kept = self.awake_bytes(request);
        Ok(SleepReport {
            released: before.saturating_sub(kept.values().sum()),
            copied,
            kept,
        })
    }

    /// Gives the `wanted` pools that sleep new pages, with their contents. After an error all still sleep.
    pub fn wake(&self, wanted: &dyn Fn(PoolId) -> bool) -> Result<()> {
        let _alone = one_at_a_time();
        let parts = self.parts(SleepState::Asleep, wanted);
        set_state(&parts, SleepState::Changing);
        self.restore(&parts)
    }

    /// Brings spilled blocks to their devices, as far as those have room. `is_awaited` is as for a sleep.
    pub fn end_spills(&self, is_awaited: &dyn Fn(usize) -> bool) -> Result<()> {
        let _alone = one_at_a_time();
        (self.heaps())
            .try_for_each(|(heap, _)| bring_to_device(&heap.locks, self.driver, is_awaited))
    }

    /// Whether a pool refuses requests on some device.
    pub fn is_asleep(&self, pool: PoolId) -> bool {
        (self.heaps()).any(|(heap, _)| heap.table().check_awake(pool).is_err())
    }

    /// The copy of some sleeping bytes, and where they start in it.
    pub fn backup(&self, bytes: Range<usize>) -> Option<(Arc<Allocation>, usize)> {
        (self.heaps()).find_map(|(heap, _)| heap.table().backups.find(bytes.clone()))
    }

    /// Each with whether it is the supplier's. Those come last, so that they refuse no request that the others
    /// would still make.
    fn heaps(&self) -> impl Iterator<Item = (&'a Heap, bool)> {
        let own = self.allocator.into_iter().flat_map(DeviceAllocator::heaps);
        (own.map(|heap| (heap, false))).chain(self.supplier.heaps().map(|heap| (heap, true)))
    }

    fn parts(&self, state: SleepState, wanted: &dyn Fn(PoolId) -> bool) -> Vec<HeapPools<'a>> {
        let part = |(heap, is_supplier): (&'a Heap, bool)| {
            let (locks, table) = (&heap.locks, heap.table());
            let pools = table.pools.iter().filter(|pool| pool.memory.sleep == state);
            let pools = pools.map(|pool| pool.info.id).filter(|&id| wanted(id));
            HeapPools {
                heap,
                locks,
                is_supplier,
                pools: pools.collect(),
            }
        };
        self.heaps().map(part).collect()
    }

    /// The pools that never sleep.
    fn staying_pools(&self, request: &SleepRequest) -> HashMap<PoolId, Kept> {
        let mut staying = HashMap::new();
        for (heap, is_supplier) in self.heaps() {
            for pool in heap.table().pools.iter() {
                // A communicator hears of no pages.
                let is_listed = request.are_registered || pool.memory.is_listed_for_nccl;
                if pool.registrations > 0 || is_listed && pool.memory.layout != Layout::Pages {
                    staying.insert(pool.info.id, Kept::Registered);
                } else if pool.memory.is_external() {
                    staying.insert(pool.info.id, Kept::External);
                } else if is_supplier && staying.get(&pool.info.id) == Some(&Kept::External) {
                    staying.remove(&pool.info.id);
                }
            }
        }
        staying
    }

    /// What the `wanted` pools have on the devices, by why it would stay if they had just been put to sleep.
    fn awake_bytes(&self, request: &SleepRequest) -> HashMap<Kept, usize> {
        let wanted = request.wanted;
        // A supplied segment is in two heaps, and the supplier's entry wins.
        let (staying, mut pages) = (self.staying_pools(request), HashMap::new());
        for (heap, is_supplier) in self.heaps() {
            let table = heap.table();
            for cache in table.caches.values().filter(|it| wanted(it.key.pool)) {
                let reason = match staying.get(&cache.key.pool) {
                    Some(&reason) => reason,
                    None if cache.key.is_legacy => Kept::External,
                    None if is_supplier && cache.key.pool == PoolId::DEFAULT => Kept::EntryPoints,
                    None => Kept::Sent,
                };
                for page in (cache.pages.values()).filter(|it| !it.is_asleep && !it.is_on_host) {
                    pages.insert(page.extent.start, (reason, page.extent.len));
                }
            }
            if is_supplier && wanted(PoolId::DEFAULT) {
                pages.retain(|start, (reason, _)| {
                    *reason != Kept::External || !table.blocks.contains_key(start)
                });
            }
        }
        let mut bytes = HashMap::new();
        (pages.into_values()).for_each(|(reason, len)| *bytes.entry(reason).or_default() += len);
        bytes
    }

    /// Gives each block table its backups, and returns the bytes that it has copied.
    fn back_up(
        &self,
        parts: &[HeapPools],
        host: &HostAllocator,
        request: &SleepRequest,
    ) -> Result<usize> {
        let split_here = parts.iter().filter(|part| !part.is_supplier);
        let split_here = Pools::from_iter(split_here.flat_map(|part| part.pools.iter().copied()));
        let mut plans = Vec::from_iter(parts.iter().map(|part| {
            let mut plan = sleeping_pages::plan_backups(&mut part.locks.table.lock(), &part.pools);
            plan.retain(|backup| !(part.is_supplier && split_here.contains(&backup.pool)));
            Vec::from_iter(plan.into_iter().flat_map(|it| live_parts(it, request)))
        }));
        let is_copied = |it: &&mut Backup| !(request.is_discarded)(it.pool, it.bytes.start);
        let mut copied = Vec::from_iter(plans.iter_mut().flatten().filter(is_copied));
        let bytes = copied.iter().map(|backup| backup.bytes.len()).sum();
        let pinned = host.stats().reserved_bytes.current;
        if let Err(error) = backups::copy_out(self.driver, host, &mut copied) {
            drop(plans);
            if host.stats().reserved_bytes.current > pinned {
                let _ = host.trim();
            }
            return Err(match error {
                Error::OutOfMemory(cause) => Error::SleepOutOfMemory(bytes, cause),
                other => other,
            });
        }
        for (part, plan) in parts.iter().zip(plans) {
            let mut table = part.locks.table.lock();
            (table.backups.0).extend(plan.into_iter().map(|backup| (backup.bytes.start, backup)));
            table.end_needless_backups();
        }
        Ok(bytes)
    }

    /// Leaves changing pools awake, or after an error asleep.
    fn restore(&self, parts: &[HeapPools]) -> Result<()> {
        let asleep = Vec::from_iter(parts.iter().map(|part| part.pages(true)));
        let unmap = || (parts.iter().zip(&asleep)).for_each(|(part, pages)| _ = part.unmap(pages));
        let map = || {
            (parts.iter()).try_for_each(|part| part.check_room(parts))?;
            let mapped = parts.iter().try_for_each(|part| part.map(parts));
            mapped.inspect_err(|_| unmap())
        };
        let mapped = match map() {
            Err(Error::DeviceOutOfMemory(_)) => {
                // Their own idle pages may go too.
                set_state(parts, SleepState::Asleep);
                parts.iter().for_each(HeapPools::make_room);
                set_state(parts, SleepState::Changing);
                map()
            }
            other => other,
        };
        let backups = Vec::from_iter(parts.iter().flat_map(HeapPools::backups));
        let restored =
            mapped.and_then(|()| backups::copy_in(self.driver, &backups).inspect_err(|_| unmap()));
        restored.inspect_err(|_| set_state(parts, SleepState::Asleep))?;
        for part in parts {
            let mut table = part.locks.table.lock();
            (table.backups.0).retain(|_, backup| !part.pools.contains(&backup.pool));
            sleeping_pages::set_state(&mut table, &part.pools, SleepState::Awake);
        }
        Ok(())
    }
}

fn live_parts(whole: Backup, request: &SleepRequest) -> Vec<Backup> {
    let Some(live) = request.live.get(&whole.bytes.start) else {
        return vec![whole];
    };
    let within = |it: &Range<usize>| it.start.max(whole.bytes.start)..it.end.min(whole.bytes.end);
    let live = live.iter().map(within).filter(|bytes| !bytes.is_empty());
    Vec::from_iter(live.map(|bytes| Backup {
        bytes,
        ..whole.clone()
    }))
}
