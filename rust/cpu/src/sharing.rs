//! Simulated symmetric memory: real shared pages, and simulated streams that wait on real flags.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use pinhold_core::device::{DeviceDriver, PageHandle};
use pinhold_core::driver::{Content, SharingDriver, Step};
use pinhold_core::driver::{Context, Driver, DriverError, DriverResult, Stream, StreamRef};
use pinhold_os::{Mapping, PageFile};

use crate::driver::handle_of;
use crate::gpu::FIRST_STREAM;
use crate::machine::{Machine, Work};
use crate::{CpuDriver, SimulationError};

impl Machine {
    /// `None` if the step has to wait.
    pub fn step(&self, step: Step) -> Option<Result<(), SimulationError>> {
        let (Step::Write { address, .. } | Step::Await { address, .. }) = step;
        if !address.is_multiple_of(4) || !self.is_usable(address & !7, 8) {
            return Some(Err(SimulationError::Copy("a flag is not in pinned memory")));
        }
        // SAFETY: the word is aligned and mapped, and the machine's lock keeps it so.
        let word = |address: usize| unsafe { AtomicU32::from_ptr(address as *mut u32) };
        match step {
            Step::Write { value, .. } => word(address).store(value, Ordering::Release),
            Step::Await { any_of, .. } => {
                let half = |at| u64::from(word(address & !7 | at).load(Ordering::Acquire));
                if (half(4) << 32 | half(0)) & any_of == 0 {
                    return None;
                }
            }
        }
        Some(Ok(()))
    }
}

impl SharingDriver for CpuDriver {
    fn current_device(&self) -> DriverResult<u32> {
        Ok(0)
    }

    fn uuid(&self, device: u32) -> DriverResult<u128> {
        let missing = || DriverError::new(format!("there is no simulated device {device}"));
        (device < self.device_count())
            .then_some(device.into())
            .ok_or_else(missing)
    }

    fn default_stream(&self, _: u32) -> DriverResult<Option<Stream>> {
        Ok(None)
    }

    fn create_shared_page(&self, device: u32, len: usize) -> DriverResult<PageHandle> {
        let cards = &mut self.machine().cards;
        cards.admit(device, len)?;
        let made = PageFile::sealed(len);
        let (file, all) = made.map_err(|error| DriverError::os("creating a page", &error))?;
        Ok(cards.add_page(device, Some(file), all))
    }

    fn export_page(&self, _: u32, page: &PageHandle) -> DriverResult<OwnedFd> {
        let cards = &self.machine().cards;
        let file = cards.own_file(page.0);
        let file = file.ok_or_else(|| DriverError::new("the page cannot be shared"))?;
        (file.share()).map_err(|error| DriverError::os("exporting a page", &error))
    }

    fn import_page(&self, device: u32, file: OwnedFd, len: usize) -> DriverResult<PageHandle> {
        let checked = PageFile::received(file, len);
        let (file, all) = checked.map_err(|error| DriverError::os("importing a page", &error))?;
        Ok(self.machine().cards.add_page(device, Some(file), all))
    }

    fn register_flags(&self, _: u32, flags: &Mapping) -> DriverResult<()> {
        self.register(flags)
    }

    /// A stream that is not a simulated one has no work, so its steps run at once.
    fn enqueue(&self, stream: Stream, steps: &[Step]) -> DriverResult<()> {
        for &step in steps {
            match handle_of(stream) {
                stream @ FIRST_STREAM.. => self.machine().submit(stream, Work::Step(step)),
                _ => (self.persist(|machine| machine.step(step)))
                    .map_err(|error| DriverError::new(error.to_string()))?,
            }
        }
        Ok(())
    }

    fn store(&self, _: u32, address: usize, content: Content) -> DriverResult<Stream> {
        let bytes = match content {
            Content::Zeros(len) => vec![0; len],
            Content::Words(words) => words.iter().flat_map(|word| word.to_ne_bytes()).collect(),
        };
        let machine = self.machine();
        if !machine.cards.covers(address, bytes.len()) {
            return Err(DriverError::new("the addresses are not device memory"));
        }
        // SAFETY: the range is mapped, and the machine's lock keeps it so.
        unsafe { bytes.as_ptr().copy_to(address as *mut u8, bytes.len()) };
        Ok(StreamRef::default_of(0).in_context(Context(0)))
    }
}
