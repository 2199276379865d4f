//! Simulated device memory: real pages at real addresses, which the host can read and write too.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};

use pinhold_core::device::{CurrentContext, DeviceDriver, GRANULE, Memory, PageHandle};
use pinhold_core::driver::{DriverError, DriverResult, Event, Stream};
use pinhold_os::{Extent, PageFile, Reservation};

use crate::CpuDriver;
use crate::driver::{event_state, handle_of};
use crate::machine::{CONTEXT, EventState, Faults, PRIMARY};

/// The calls for device memory that can be counted and made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum DeviceCall {
    ReserveAddresses,
    CreatePage,
    Map,
    Grant,
    Unmap,
    Drain,
}

struct Page {
    device: u32,
    /// Its own, if it is shared between processes.
    file: Option<PageFile>,
    extent: Extent,
    /// Its handle and its mappings.
    users: usize,
}

struct Mapped {
    page: u64,
    len: usize,
    granted: Vec<u32>,
}

pub(crate) struct Cards {
    count: u32,
    bytes_each: usize,
    file: Option<PageFile>,
    pages: HashMap<u64, Page>,
    last_page: u64,
    reserved: BTreeMap<usize, Reservation>,
    mapped: BTreeMap<usize, Mapped>,
    faults: [Faults; DeviceCall::Drain as usize + 1],
}

impl Default for Cards {
    fn default() -> Self {
        Self {
            count: 2,
            bytes_each: 16 << 30,
            file: None,
            pages: HashMap::new(),
            last_page: 0,
            reserved: BTreeMap::new(),
            mapped: BTreeMap::new(),
            faults: Default::default(),
        }
    }
}

/// The nearest reservation, which refuses addresses that are not its own.
fn reservation_at(
    all: &mut BTreeMap<usize, Reservation>,
    address: usize,
) -> DriverResult<&mut Reservation> {
    let nearest = all.range_mut(..=address).next_back();
    Ok(nearest
        .ok_or_else(|| invalid("the addresses are not reserved"))?
        .1)
}

fn invalid(why: &str) -> DriverError {
    DriverError::new(why)
}

impl Cards {
    /// Whether a device's own work could touch all of the bytes.
    pub fn covers(&self, mut address: usize, len: usize) -> bool {
        let end = address + len;
        while address < end {
            match self.mapping_at(address) {
                Some((start, at)) if at.granted.contains(&self.pages[&at.page].device) => {
                    address = start + at.len;
                }
                _ => return false,
            }
        }
        true
    }

    fn mapping_at(&self, address: usize) -> Option<(usize, &Mapped)> {
        let (&start, mapped) = self.mapped.range(..=address).next_back()?;
        (address < start + mapped.len).then_some((start, mapped))
    }

    fn has_mappings_in(&self, address: usize, len: usize) -> bool {
        self.mapping_at(address).is_some() || self.mapped.range(address..address + len).count() > 0
    }

    fn enter(&mut self, call: DeviceCall) -> DriverResult<()> {
        self.faults[call as usize].count(call, call == DeviceCall::CreatePage)
    }

    fn memory(&self, device: u32) -> Memory {
        let pages = self.pages.values().filter(|page| page.device == device);
        let used = pages.map(|page| page.extent.len).sum();
        Memory {
            free: self.bytes_each.saturating_sub(used),
            total: self.bytes_each,
        }
    }

    fn let_go(&mut self, id: u64) {
        let page = self.pages.get_mut(&id).expect("a page was released twice");
        page.users -= 1;
        if page.users == 0 {
            if let (None, Some(file)) = (&page.file, &self.file) {
                let _ = file.discard(page.extent);
            }
            self.pages.remove(&id);
        }
    }

    /// Counts a call that creates a page, and fails it if the device would.
    pub fn admit(&mut self, device: u32, len: usize) -> DriverResult<()> {
        self.enter(DeviceCall::CreatePage)?;
        if len == 0 || !len.is_multiple_of(GRANULE) {
            return Err(invalid("a page is a multiple of 2 MiB"));
        }
        if len > self.memory(device).free {
            return Err(DriverError {
                out_of_memory: true,
                message: "the simulated device is full".into(),
            });
        }
        Ok(())
    }

    pub fn add_page(&mut self, device: u32, file: Option<PageFile>, extent: Extent) -> PageHandle {
        let page = Page {
            device,
            file,
            extent,
            users: 1,
        };
        self.last_page += 1;
        self.pages.insert(self.last_page, page);
        PageHandle(self.last_page)
    }

    pub fn own_file(&self, page: u64) -> Option<&PageFile> {
        self.pages[&page].file.as_ref()
    }
}

#[doc(hidden)]
impl CpuDriver {
    /// Gives the machine `count` devices of `bytes_each`. It starts with two of 16 GiB.
    pub fn set_devices(&self, count: u32, bytes_each: usize) {
        let cards = &mut self.machine().cards;
        (cards.count, cards.bytes_each) = (count, bytes_each);
    }

    /// How often `call` has been made.
    pub fn device_calls(&self, call: DeviceCall) -> usize {
        self.machine().cards.faults[call as usize].calls
    }

    /// Lets `after` more of `call` succeed, and then fails `times` of them.
    pub fn fail_device(&self, call: DeviceCall, after: usize, times: usize) {
        self.machine().cards.faults[call as usize].arm(after, times);
    }

    /// Whether `device` may use the device memory at `address`.
    pub fn can_access(&self, device: u32, address: usize) -> bool {
        let cards = &self.machine().cards;
        (cards.mapping_at(address)).is_some_and(|(_, at)| at.granted.contains(&device))
    }

    /// The number of reservations, pages and mappings that have not been given back.
    pub fn live_device_objects(&self) -> [usize; 3] {
        let cards = &self.machine().cards;
        [cards.reserved.len(), cards.pages.len(), cards.mapped.len()]
    }
}

impl DeviceDriver for CpuDriver {
    fn device_count(&self) -> u32 {
        self.machine().cards.count
    }

    fn memory(&self, device: u32) -> DriverResult<Memory> {
        Ok(self.machine().cards.memory(device))
    }

    fn current_context(&self, _: u32) -> CurrentContext {
        match CONTEXT.with(Cell::get) {
            PRIMARY => CurrentContext::Primary,
            _ => CurrentContext::Secondary,
        }
    }

    fn peers(&self, device: u32) -> Vec<u32> {
        (0..self.device_count()).filter(|&p| p != device).collect()
    }

    fn reserve_addresses(&self, len: usize) -> DriverResult<usize> {
        let cards = &mut self.machine().cards;
        cards.enter(DeviceCall::ReserveAddresses)?;
        let all = Reservation::new(len).map_err(|e| DriverError::os("reserving addresses", &e))?;
        let address = all.address();
        cards.reserved.insert(address, all);
        Ok(address)
    }

    fn free_addresses(&self, address: usize, len: usize) -> DriverResult<()> {
        let cards = &mut self.machine().cards;
        let is_whole = cards
            .reserved
            .get(&address)
            .is_some_and(|all| all.size() == len);
        if !is_whole || cards.has_mappings_in(address, len) {
            return Err(invalid("this is not one vacant reservation"));
        }
        cards.reserved.remove(&address);
        Ok(())
    }

    fn create_page(&self, device: u32, len: usize) -> DriverResult<PageHandle> {
        let cards = &mut self.machine().cards;
        cards.admit(device, len)?;
        let failed = |error| DriverError::os("creating a page", &error);
        let file = cards
            .file
            .take()
            .map_or_else(PageFile::new, Ok)
            .map_err(failed)?;
        let extent = cards.file.insert(file).extend(len).map_err(failed)?;
        Ok(cards.add_page(device, None, extent))
    }

    fn release_page(&self, page: PageHandle) -> DriverResult<()> {
        self.machine().cards.let_go(page.0);
        Ok(())
    }

    fn map(&self, page: &PageHandle, address: usize, len: usize) -> DriverResult<()> {
        let cards = &mut self.machine().cards;
        cards.enter(DeviceCall::Map)?;
        let (page, extent) = (page.0, cards.pages[&page.0].extent);
        if len != extent.len || cards.has_mappings_in(address, len) {
            return Err(invalid("a page is mapped whole, at vacant addresses"));
        }
        let file = cards.pages[&page].file.as_ref().or(cards.file.as_ref());
        let file = file.expect("the file of a page");
        let mapped = file.map_into(
            reservation_at(&mut cards.reserved, address)?,
            address,
            extent,
        );
        mapped.map_err(|error| DriverError::os("mapping a page", &error))?;
        cards.pages.entry(page).and_modify(|page| page.users += 1);
        let granted = Vec::new();
        cards.mapped.insert(address, Mapped { page, len, granted });
        Ok(())
    }

    fn grant(&self, device: u32, address: usize, len: usize) -> DriverResult<()> {
        let cards = &mut self.machine().cards;
        cards.enter(DeviceCall::Grant)?;
        let mapped = cards.mapped.get_mut(&address);
        let mapped = mapped.filter(|mapped| mapped.len == len && device < cards.count);
        let granted = mapped.map(|mapped| mapped.granted.push(device));
        granted.ok_or_else(|| invalid("there is no such mapping or device"))
    }

    fn unmap(&self, address: usize, len: usize) -> DriverResult<()> {
        self.wait_until_unblocked();
        let cards = &mut self.machine().cards;
        cards.enter(DeviceCall::Unmap)?;
        let mapped = cards
            .mapped
            .get(&address)
            .filter(|mapped| mapped.len == len);
        let page = mapped
            .ok_or_else(|| invalid("there is no such mapping"))?
            .page;
        let cleared = reservation_at(&mut cards.reserved, address)?.clear(address, len);
        cleared.map_err(|error| DriverError::os("unmapping a page", &error))?;
        cards.mapped.remove(&address);
        cards.let_go(page);
        Ok(())
    }

    fn is_idle(&self, stream: Stream) -> DriverResult<bool> {
        let mut machine = self.machine();
        machine.forbid_unless_relaxed("a stream query")?;
        let Some(state) = machine.streams.get(&handle_of(stream)) else {
            return Ok(true);
        };
        let Some(capture) = state.capture else {
            return Ok(state.queue.is_empty());
        };
        machine.break_capture(capture);
        Err(invalid("a capturing stream cannot be queried"))
    }

    fn record_context_event(&self, _: u32, event: &Event) -> DriverResult<()> {
        let machine = &mut *self.machine();
        machine.forbid_in_a_capture("an event for the context")?;
        let ends = machine.streams.iter();
        let ends = ends.map(|(&stream, state)| (stream, state.done + state.queue.len()));
        *event_state(machine, event) = EventState::AfterAll(ends.collect());
        Ok(())
    }

    /// Simulated streams belong to no device, so this runs them all. It spares no capture, as on a
    /// device that is full.
    fn device_sync(&self, _: u32) -> DriverResult<()> {
        let mut machine = self.machine();
        machine.cards.enter(DeviceCall::Drain)?;
        machine.forbid_in_a_capture("a drain")?;
        drop(machine);
        self.wait_until_unblocked();
        self.persist(|machine| {
            let streams: Vec<_> = machine.streams.keys().copied().collect();
            let waiting = streams.iter().filter(|&&s| !machine.advance(s, usize::MAX));
            (waiting.count() == 0).then_some(())
        });
        Ok(())
    }
}
