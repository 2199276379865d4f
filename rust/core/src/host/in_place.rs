//! Pinning memory that others have mapped, and unpinning it once nothing holds it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use pinhold_os::sync::MutexGuard;
use pinhold_os::{HUGE_PAGE, Region, cost_of_pinning, read_in};

use super::allocation::{Block, Extra};
use super::grow::spare_memory;
use super::heap::Heap;
use super::ladder::Need;
use super::ledger::{Anchor, BlockId, Ledger, Standing, Taken};
use crate::driver::{DriverError, DriverResult, RegisterError, Relaxed};
use crate::wait::{Interrupt, Pace};
use crate::{Bytes, Error, Result, Shortage, lock};

/// The turn to pin or unpin in place. Without it, a request could meet a registration that the
/// ledger does not show. It is taken before the ledger's lock.
type Turn<'a> = MutexGuard<'a, ()>;

/// A refusal is an answer, which the ladder does not climb for.
type Attempt<T> = std::result::Result<Result<T>, Shortage>;

impl Heap {
    pub(super) fn pin_in_place(
        self: &Arc<Self>,
        bytes: Range<usize>,
        anchor: Anchor,
        interrupt: Interrupt<'_>,
    ) -> Result<Box<Block>> {
        let (len, mut anchor) = (bytes.len(), Some(anchor));
        let mut attempt = || self.attempt_in_place(bytes.clone(), &mut anchor);
        let (taken, read_only) = match attempt() {
            Ok(answer) => answer,
            Err(_) => self.climb(Need::exactly(len), Pace::new(interrupt), attempt)?,
        }?;
        let mut block = self.block(taken, len);
        block.extra = Some(Box::new(Extra::InPlace {
            read_only,
            _anchor: anchor,
        }));
        Ok(block)
    }

    /// Takes `anchor` if it makes a registration.
    fn attempt_in_place(
        &self,
        bytes: Range<usize>,
        anchor: &mut Option<Anchor>,
    ) -> Attempt<(Taken, bool)> {
        let (len, turn) = (bytes.len(), lock(&self.turn));
        let mut ledger = self.fresh_ledger();
        while ledger.has_ended_sites() {
            let _ = self.unpin_sites(&turn, ledger);
            ledger = self.ledger();
        }
        match ledger.join_site(bytes.clone()) {
            Standing::Nothing => {}
            Standing::Joined { taken, read_only } => return Ok(Ok((taken, read_only))),
            Standing::Overlap(other) => return Ok(Err(overlap(bytes, other))),
        }
        if ledger.owned_at(bytes.start).is_some() {
            return Ok(Err(refused(bytes, PINNED)));
        }
        if ledger.committed().saturating_add(len) > self.settings.limit() {
            return Err(Shortage::Limit);
        }
        ledger.in_flight.begin(len, 0);
        drop(ledger);

        let started = Instant::now();
        let pinned = self.register_in_place(bytes.clone());

        let mut ledger = self.ledger();
        ledger.in_flight.end(len, 0);
        ledger.progress += 1;
        Ok(pinned?.map(|read_only| {
            let anchor = anchor.take().expect("only one attempt succeeds");
            ledger.note_pinned(len, started);
            (ledger.add_site(bytes, read_only, anchor), read_only)
        }))
    }

    /// Pins for writing if that can be done, and says whether it is for reading alone.
    fn register_in_place(&self, bytes: Range<usize>) -> Attempt<bool> {
        if bytes.len() >= HUGE_PAGE {
            let available = spare_memory();
            if bytes.len() > available && cost_of_pinning(bytes.clone()) > available {
                return Err(Shortage::Machine { available });
            }
            read_in(bytes.clone());
        }
        let _relaxed = Relaxed::enter(&*self.driver);
        let register = |read_only| self.driver.register_in_place(bytes.clone(), read_only);
        // Looking a mapping up takes longer than pinning a small one, so it waits for a failure.
        let refusal = match register(false) {
            Ok(()) => return Ok(Ok(false)),
            Err(refusal) => refusal,
        };
        let region = Region::of(bytes.clone());
        let refusal = match refusal {
            RegisterError::Failed(error)
                if !error.out_of_memory && region == Region::SharedReadOnly =>
            {
                match register(true) {
                    Ok(()) => return Ok(Ok(true)),
                    Err(refusal) => refusal,
                }
            }
            refusal => refusal,
        };
        Ok(Err(refused(bytes, &explain(refusal, region)?)))
    }

    /// Ends one owner's claim. What nothing holds is unpinned now, and the rest by the upkeep.
    pub(super) fn leave_site(self: &Arc<Self>, id: BlockId) {
        let to_mark = self.ledger().leave_site(&*self.driver, id);
        self.mark(to_mark);
        let _ = self.unpin_ended_sites();
        self.wake_upkeep();
    }

    pub(super) fn unpin_ended_sites(&self) -> DriverResult<()> {
        if !self.ledger().has_leaving_sites() {
            return Ok(());
        }
        // Another thread may have the turn for long, so it is not taken only to look.
        if !self.fresh_ledger().has_sites_to_unpin() {
            return Ok(());
        }
        self.unpin_sites(&lock(&self.turn), self.ledger())
    }

    /// Goes on past a failure, and returns the first.
    fn unpin_sites(&self, _: &Turn<'_>, mut ledger: MutexGuard<'_, Ledger>) -> DriverResult<()> {
        let (sites, bytes) = ledger.take_ended_sites();
        let count = sites.len();
        if count == 0 {
            return Ok(());
        }
        ledger.in_flight.begin(0, bytes);
        drop(ledger);

        let (started, relaxed) = (Instant::now(), Relaxed::enter(&*self.driver));
        let mut result = Ok(());
        for site in sites {
            // If the driver still claims these addresses, nothing else may get them.
            let unpinned = self.driver.unregister_in_place(site.bytes.start);
            result = result.and(unpinned.inspect_err(|_| std::mem::forget(site.anchor)));
        }
        drop(relaxed);

        let mut ledger = self.ledger();
        ledger.in_flight.end(0, bytes);
        ledger.sites_unpinned();
        ledger.note_unpinned(bytes, count, started);
        result
    }
}

const PINNED: &str = "some or all of them are pinned already, by an allocator or another library. \
                      Pinned memory needs no registering";

/// Why some bytes cannot be pinned, unless it is a shortage.
fn explain(refusal: RegisterError, region: Region) -> std::result::Result<String, Shortage> {
    let RegisterError::Failed(error) = refusal else {
        return Ok(PINNED.into());
    };
    Ok(match region {
        _ if error.out_of_memory => return Err(Shortage::Driver(error)),
        Region::Absent => "some of them are not mapped for reading".into(),
        Region::PrivateReadOnly => "they are in a private read-only mapping, which CUDA cannot \
                                    pin. Map the file as shared, as mmap.ACCESS_READ does"
            .into(),
        Region::Shared => format!(
            "{error}. Linux does not pin a file on disk for writing: map it read-only, or keep it \
             in /dev/shm"
        ),
        Region::SharedReadOnly => {
            format!("{error}. They are read-only, which not every GPU supports: copy them")
        }
        Region::Unknown(errno) => {
            let cause = std::io::Error::from_raw_os_error(errno);
            let unread = DriverError::os("reading /proc/self/maps", &cause);
            return Err(Shortage::Driver(DriverError::new(format!(
                "{error}, and {unread}"
            ))));
        }
        Region::Private => return Err(Shortage::Driver(error)),
    })
}

fn overlap(bytes: Range<usize>, other: Range<usize>) -> Error {
    let why = format!(
        "they reach past the {} at {:#x}, which are registered or still held, and a copy cannot \
         cross two registrations. Register the whole first, and then any of its parts",
        Bytes(other.len()),
        other.start
    );
    refused(bytes, &why)
}

fn refused(bytes: Range<usize>, why: &str) -> Error {
    let (len, start) = (Bytes(bytes.len()), bytes.start);
    Error::CannotRegister(format!(
        "cannot pin the {len} at {start:#x} in place: {why}"
    ))
}
