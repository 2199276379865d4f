//! Allocating, which is local: from the arena, then from what has ended, then from a new segment.

use std::sync::Arc;
use std::time::Duration;

use pinhold_core::device::GRANULE;
use pinhold_core::driver::DriverError;
use pinhold_core::parts::{GRAIN, PAGE, capacity_for};
use pinhold_core::{Bytes, Detail, history};

use crate::endpoint::{Claim, Core};
use crate::ledger::{Own, Room};
use crate::upkeep::PERIOD;
use crate::{Endpoint, Error, Lent, Place, Result, Wait};
use pinhold_core::driver::Content;

/// A segment for small blocks is half of what is reserved, within these bounds.
const SHARED_SEGMENT: [usize; 2] = [8 << 20, 64 << 20];
/// Zeroing waits for the GPU, so it is done for this many bytes of signal pads at once.
const PAD_STOCK: usize = 512 << 10;
/// When the device is full, peers get this many of their periods to let go and to unmap.
const RETRIES: u32 = 10;

impl Endpoint {
    /// Bytes with arbitrary contents, aligned to 256. It waits for no other rank.
    pub fn allocate(self: &Arc<Self>, size: usize) -> Result<Lent> {
        self.allocate_block(size, true)
    }

    /// The same for pinhold's own use, which does not count as active.
    pub fn allocate_internal(self: &Arc<Self>, size: usize) -> Result<Lent> {
        self.allocate_block(size, false)
    }

    /// An internal allocation that has `words` when this returns, even in a capture.
    pub fn constant(self: &Arc<Self>, words: &[u64], wait: &mut Wait) -> Result<Lent> {
        let allocation = self.allocate_internal(size_of_val(words))?;
        (self.core).store(allocation.place.address, Content::Words(words), wait)?;
        Ok(allocation)
    }

    fn allocate_block(self: &Arc<Self>, size: usize, is_active: bool) -> Result<Lent> {
        let core = self.core()?;
        let room = core.take(size)?;
        let id = core.ledger().add_block(room, size, is_active);
        let address = room.start;
        history::note_allocated(&core.pool.home, address, size);
        Ok(Lent {
            claim: Claim::new(self, id),
            place: Place { address, size },
        })
    }
}

impl Core {
    fn take(&self, size: usize) -> Result<Room> {
        let capacity = capacity_for(size);
        let take = || self.ledger().segments.take(capacity);
        if let Some(room) = take() {
            return Ok(room);
        }
        let mut retries = 0;
        loop {
            self.reclaim();
            if let Some(room) = take() {
                return Ok(room);
            }
            let error = match self.grow(capacity) {
                Ok(room) => return Ok(room),
                Err(Error::Core(pinhold_core::Error::Driver(error))) if error.out_of_memory => {
                    error
                }
                Err(error) => return Err(error),
            };
            retries += 1;
            if retries > RETRIES || capacity > self.device_bytes()? {
                return Err(self.out_of_memory(size, &error));
            }
            std::thread::sleep(PERIOD + Duration::from_millis(5));
        }
    }

    fn device_bytes(&self) -> Result<usize> {
        let _relaxed = self.gpu.relaxed();
        Ok(self.gpu.driver.memory(self.gpu.device)?.total)
    }

    /// Idle segments are too small for the request, and the new one will serve their sizes too.
    /// So they go first, and sizes that keep rising leave no trail.
    fn grow(&self, capacity: usize) -> Result<Room> {
        if capacity > self.device_bytes()? {
            let mut error = DriverError::new("the request is larger than the device");
            error.out_of_memory = true;
            return Err(error.into());
        }
        let idle = self.ledger().segments.take_idle();
        drop(idle);
        let [least, most] = SHARED_SEGMENT;
        let shared = (self.ledger().segments.reserved() / 2).clamp(least, most);
        let len = if capacity > shared / 4 {
            capacity
        } else {
            shared
        };
        let own = Own {
            ticket: self.tickets.issue()?,
            segment: Arc::new(self.gpu.create(len.next_multiple_of(GRANULE))?),
        };
        Ok(self.ledger().segments.add(own, capacity))
    }

    fn out_of_memory(&self, size: usize, cause: &DriverError) -> Error {
        let stats = self.ledger().report(Detail::Totals).stats;
        let message = format!(
            "pinhold is out of symmetric memory on device {}: requested {}, owned {}, held {} by \
             peers and {} by streams, graphs and collectives, reserved {} ({cause}). Free symmetric buffers on \
             every member, or call torch.cuda.empty_cache()",
            self.gpu.device,
            Bytes(size),
            Bytes(stats.requested_bytes),
            Bytes(stats.peer_held_bytes),
            Bytes(stats.held_bytes() - stats.peer_held_bytes),
            Bytes(stats.reserved_bytes.current as usize),
        );
        pinhold_core::Error::DeviceOutOfMemory(message).into()
    }

    /// Writes device memory, and waits until that is done. After an error the write may still be
    /// under way, so every later free waits for it.
    fn store(&self, address: usize, content: Content, wait: &mut Wait) -> Result<()> {
        let (_relaxed, driver) = (self.gpu.relaxed(), &self.gpu.driver);
        let stream = driver.store(self.gpu.device, address, content)?;
        while !driver.is_idle(stream)? {
            let paused = wait.pause("a write to symmetric memory", || "this rank's GPU".into());
            paused.inspect_err(|_| self.ledger().fences.include(stream))?;
        }
        Ok(())
    }

    /// A signal pad of at least `size` bytes that are zero.
    pub fn take_pad(&self, size: usize, wait: &mut Wait) -> Result<Room> {
        let len = capacity_for(size).min(size.saturating_add(GRAIN - 1) / GRAIN * GRAIN);
        if let Some(pad) = self.ledger().segments.take_pad(len) {
            return Ok(pad);
        }
        let stock = self.take(len.max(PAD_STOCK).next_multiple_of(PAGE))?;
        if let Err(error) = self.store(stock.start, Content::Zeros(stock.len), wait) {
            let id = self.ledger().add_block(stock, stock.len, false);
            self.let_go(id);
            return Err(error);
        }
        let segments = &mut self.ledger().segments;
        segments.restock_pads(Some(stock));
        Ok(segments.take_pad(len).expect("the stock has room"))
    }
}
