//! The streams that a device's fences cover, and the old addresses that wait behind them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cache::LastUse;
use super::client::{Client, ClientStream};
use super::mapping::Mapping;
use crate::driver::{CurrentContext, DriverResult, Event, Stream, StreamRef};
use crate::holds::{Fence, Fences, PendingEvent, is_eager};
use crate::vmm::Gpu;

/// With external streams, a fence is an event for the whole context. That would break a capture
/// which nobody announced, so it is recorded only once for this many old addresses. They cost no
/// memory but their page tables.
const UNMAPS_FOR_A_CONTEXT_EVENT: usize = 16 << 10;
/// While this many wait, behind a stream that is stuck, no stitch is evicted.
const MOST_PENDING_UNMAPS: usize = 2 * UNMAPS_FOR_A_CONTEXT_EVENT;
/// So that no one request pays for all that have piled up.
const MOST_UNMAPS_AT_ONCE: usize = 1 << 10;

pub(super) struct DeviceFences {
    gpu: Gpu,
    client: Option<Arc<dyn Client>>,
    pub all: Fences,
    /// This device and its peers, until the client's list of their streams is final.
    unlisted_devices: Vec<u32>,
    /// Of the stitches that were evicted, oldest first.
    old_addresses: VecDeque<(Fence, Mapping)>,
    /// What the streams wait for in the last barrier.
    pub barrier: Option<Event>,
}

impl DeviceFences {
    pub fn new(gpu: Gpu, client: Option<Arc<dyn Client>>) -> Self {
        Self {
            unlisted_devices: vec![gpu.device],
            gpu,
            client,
            all: Fences::default(),
            old_addresses: VecDeque::new(),
            barrier: None,
        }
    }

    /// A stream in the form in which it may be remembered.
    pub fn resolve(&self, stream: StreamRef) -> DriverResult<Stream> {
        let driver = &self.gpu.driver;
        Ok(driver.in_primary_context(driver.resolve(stream)?))
    }

    /// Covers a stream that may use this device's memory. One that is not lasting is not touched:
    /// it may be gone already.
    pub fn include(&mut self, ClientStream { stream, lasting }: ClientStream) -> DriverResult<()> {
        // Such a context has a default stream of its own, and may be destroyed too.
        if self.gpu.driver.current_context(self.gpu.device) == CurrentContext::Secondary {
            self.all.note_external_streams();
        }
        if lasting {
            self.all.include(self.resolve(stream)?);
        } else if !self.all.has_external_streams() {
            // It may be only another name for one of the client's.
            self.include_client_streams();
            if !(self.all.streams().iter()).any(|known| known.handle() == stream.handle()) {
                self.all.note_external_streams();
            }
        }
        Ok(())
    }

    /// Covers the client's streams on another device.
    pub fn include_peer(&mut self, peer: u32) {
        self.unlisted_devices.push(peer);
    }

    /// Asked under the lock, so that no stream is missed which has used a block that is free now.
    fn include_client_streams(&mut self) {
        let Some(client) = &self.client else {
            return;
        };
        let mut streams = Vec::new();
        self.unlisted_devices.retain(|&device| {
            let list = client.streams(device);
            streams.extend(list.streams);
            !list.is_final
        });
        for stream in streams {
            match self.resolve(stream) {
                Ok(stream) => self.all.include(stream),
                Err(_) => self.all.note_external_streams(),
            }
        }
    }

    /// The events to record with no lock held.
    pub fn due_events(&mut self) -> Vec<PendingEvent<Fence>> {
        if self.all.is_due() {
            self.include_client_streams();
        }
        self.all.due_events(&*self.gpu.driver)
    }

    pub fn is_context_event_due(&self) -> bool {
        let oldest_of_enough =
            (self.old_addresses.iter().rev()).nth(UNMAPS_FOR_A_CONTEXT_EVENT - 1);
        self.all.has_external_streams()
            && oldest_of_enough.is_some_and(|&(fence, _)| !self.all.is_recorded(fence))
    }

    /// False if that event would break a capture on `stream` or on a known one, or there is no
    /// room.
    pub fn open_for_context(&mut self, stream: Stream) -> bool {
        self.include_client_streams();
        let streams = self.all.streams().iter().chain([&stream]);
        self.are_eager(streams) && self.all.open_for_context()
    }

    /// In a fixed order. `None` if there may be others, now or later, or if one is capturing.
    pub fn every_stream_if_eager(&mut self) -> Option<Vec<Stream>> {
        self.include_client_streams();
        let are_all = self.unlisted_devices.is_empty() && !self.all.has_external_streams();
        let streams = self.all.streams().iter();
        (are_all && self.are_eager(streams.clone())).then(|| streams.copied().collect())
    }

    fn are_eager<'a>(&self, mut streams: impl Iterator<Item = &'a Stream>) -> bool {
        streams.all(|&stream| is_eager(&*self.gpu.driver, stream))
    }

    /// Whether work that any stream is given from now on comes after that use.
    pub fn is_over(&self, last_use: LastUse) -> bool {
        match last_use {
            LastUse::Unknown | LastUse::BeforeNextBarrier => false,
            LastUse::Before(fence) => self.all.has_passed(fence),
            LastUse::BeforeBarrier => !self.all.has_external_streams(),
            LastUse::BeforeDeviceSync => true,
        }
    }

    /// Destroys the events that are not needed.
    pub fn trim(&mut self) {
        let (driver, _relaxed) = (&*self.gpu.driver, self.gpu.relaxed());
        self.all.events.trim(driver);
        let is_done = |event: &mut Event| matches!(driver.event_done(event), Ok(true));
        (self.barrier.take_if(is_done).into_iter()).for_each(|event| driver.destroy_event(event));
    }

    pub fn has_room_for_old_addresses(&self) -> bool {
        self.old_addresses.len() < MOST_PENDING_UNMAPS
    }

    pub fn add_old_address(&mut self, old: Mapping) {
        self.old_addresses.push_back((self.all.request(), old));
    }

    /// The old addresses whose fence has passed.
    pub fn poll(&mut self) -> Vec<Mapping> {
        self.all.poll(&*self.gpu.driver);
        let oldest = self.old_addresses.iter().take(MOST_UNMAPS_AT_ONCE);
        let passed = oldest.take_while(|&&(fence, _)| self.all.has_passed(fence));
        let passed = self.old_addresses.drain(..passed.count());
        passed.map(|(_, old)| old).collect()
    }

    /// All of them, for a caller that will synchronize the device.
    pub fn take_old_addresses(&mut self) -> impl Iterator<Item = Mapping> {
        self.old_addresses.drain(..).map(|(_, old)| old)
    }
}
