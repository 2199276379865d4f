//! Rendezvous: pairing one allocation of each member, and mapping them all.
//!
//! Each member offers a place in a segment, so the members' offsets need not agree. With segments
//! that all have mapped, that is one meeting in shared memory and no system call. Otherwise they
//! fetch the new segments, and meet again to agree that this worked.

use std::sync::Arc;

use pinhold_core::lock;
use rustc_hash::FxHashSet;

use crate::board::{Members, Note, Room};
use crate::card::gpu_name;
use crate::endpoint::Claim;
use crate::ledger::{Id, Pairing};
use crate::offer::{Offer, Part, is_to_keep, note_to_keep};
use crate::post::{self, Offered, Parcel};
use crate::seat::{bit, each, scope_of};
use crate::segment::Segment;
use crate::{Error, Lent, Place, Result, Team, Wait};

const CALL: &str = "rendezvous";

/// Names a rendezvous to its team. It keeps nothing alive, and goes stale with its allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(Id);

impl Handle {
    /// As a number, which no other handle of the endpoint has.
    pub fn to_bits(self) -> u64 {
        slotmap::Key::data(&self.0).as_ffi()
    }

    /// Undoes [`to_bits`](Self::to_bits). Any other number gives a stale handle.
    pub fn from_bits(bits: u64) -> Self {
        Self(slotmap::KeyData::from_ffi(bits).into())
    }
}

/// The result of a rendezvous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paired {
    /// Its name.
    pub handle: Handle,
    /// This member's side: its whole allocation, unless it has paired a part.
    pub place: Place,
}

/// This member's part in a rendezvous that is under way.
struct Ready {
    offer: Offer,
    place: Place,
    pad_address: usize,
    _offered: Vec<Offered>,
    /// If the rendezvous fails, the pairing ends as any other does.
    claim: Claim,
}

impl Team {
    /// The rendezvous that the allocation at `address` has had in this team. This is local.
    #[inline]
    fn cached(&self, address: usize) -> Result<Option<Paired>> {
        self.check()?;
        let ledger = self.core().ledger();
        let (_, block) = ledger.block_at(address).ok_or_else(|| unknown(address))?;
        Ok(block.pairing_in(self.claim.id).map(|id| Paired {
            handle: Handle(id),
            place: block.place(),
        }))
    }

    /// Pairs the allocation at `address` with one of the same size from each member, unless it has
    /// been already. Each side also gets a signal pad of `pad` zeros.
    ///
    /// It succeeds on every member or on none, and the team stays usable.
    pub fn rendezvous(&self, address: usize, pad: usize, wait: &mut Wait) -> Result<Paired> {
        if let Some(paired) = self.cached(address)? {
            return Ok(paired);
        }
        let mut known = self.turn(CALL, wait)?;
        if let Some(paired) = self.cached(address)? {
            return Ok(paired);
        }
        self.pair(address, None, pad, &mut known, wait)
    }

    /// A rendezvous of a part of an allocation, for a caller that caches and divides allocations
    /// itself, and so may give each member a different one. It is collective every time. The
    /// result's place is what every member has from the start of its part on, and each part must
    /// fit in that.
    ///
    /// `previous` is this address's last. It is kept if every member names the same rendezvous, and
    /// otherwise goes stale.
    pub fn rendezvous_part(
        &self,
        part: Place,
        previous: Option<Handle>,
        pad: usize,
        wait: &mut Wait,
    ) -> Result<Paired> {
        self.check()?;
        let mut known = self.turn(CALL, wait)?;
        let if_it_fits = |handle: Handle| {
            let ledger = self.core().ledger();
            let (pairing, _) = ledger.paired(handle.0, self.claim.id)?;
            (part.size <= pairing.room).then_some((handle, pairing.scope, pairing.room))
        };
        if let Some((handle, scope, size)) = previous.and_then(if_it_fits) {
            let note = note_to_keep(scope);
            let (_, notes) = self.gather_notes(CALL, &note, wait)?;
            if notes.iter().all(|other| *other == note) {
                let place = Place { size, ..part };
                return Ok(Paired { handle, place });
            }
        }
        let paired = self.pair(part.address, Some(part.size), pad, &mut known, wait)?;
        previous.inspect(|&previous| self.unpair(previous));
        Ok(paired)
    }

    /// Makes a handle stale, as dropping its allocation would.
    pub fn unpair(&self, Handle(id): Handle) {
        if self.endpoint().core().is_ok() && self.core().ledger().unpair_one(id, self.claim.id) {
            self.core().let_go(id);
        }
    }

    /// With `part`, it pairs that many bytes from `address` on, and otherwise the whole allocation.
    fn pair(
        &self,
        address: usize,
        part: Option<usize>,
        pad: usize,
        known: &mut FxHashSet<u64>,
        wait: &mut Wait,
    ) -> Result<Paired> {
        let ready = self.get_ready(address, part, pad, known, wait);
        let offer = ready.as_ref().map_or(Offer::default(), |ready| ready.offer);
        let mut gathered = self.gather_notes(CALL, &offer.to_note(), wait);
        // Those who proposed to keep a rendezvous now know that they need a new one.
        if (gathered.as_ref()).is_ok_and(|(_, notes)| notes.iter().any(is_to_keep)) {
            gathered = self.gather_notes(CALL, &offer.to_note(), wait);
        }
        let (ready, (round, notes)) = (ready?, gathered?);
        let (offers, size) = self.agree(&notes)?;

        // From here on another member may succeed, so its ticket counts whatever happens here.
        let peers = self.peers.iter().zip(&offers);
        let holders = peers.filter_map(|(peer, offer)| Some((peer.clone()?, offer.ticket)));
        self.amend(&ready, |pairing| {
            (pairing.holders, pairing.scope) = (holders.collect(), scope_of(round));
            pairing.room = size;
        });
        let mut mapped = self.map_sides(&ready, &offers, wait);
        if offers.iter().any(|offer| offer.has_new_segment) {
            let confirmed = self.confirm(mapped.is_ok(), wait);
            mapped = mapped.and(confirmed);
        }
        mapped?;
        if offer.has_new_segment {
            known.extend(offer.parts.map(|part| part.segment));
            known.retain(|&ticket| self.core().tickets.table.is_valid(ticket));
        }
        if !self.core().ledger().pair(ready.claim.id, self.claim.id) {
            return Err(Error::Stale);
        }
        let address = ready.place.address + offer.start as usize;
        Ok(Paired {
            handle: Handle(ready.claim.id),
            place: Place { address, size },
        })
    }

    fn amend(&self, ready: &Ready, change: impl FnOnce(&mut Pairing)) {
        change(self.core().ledger().pairing_mut(ready.claim.id));
    }

    fn get_ready(
        &self,
        address: usize,
        part: Option<usize>,
        pad_size: usize,
        known: &FxHashSet<u64>,
        wait: &mut Wait,
    ) -> Result<Ready> {
        let core = self.core();
        let ticket = core.tickets.issue()?;
        let pad = (pad_size > 0).then(|| core.take_pad(pad_size, wait));
        let pad = pad.transpose()?;

        let mut ledger = core.ledger();
        let Some((id, block)) = ledger.block_at(address) else {
            pad.into_iter().for_each(|pad| ledger.segments.give(pad));
            return Err(unknown(address));
        };
        let (place, mut new) = (block.place(), Vec::new());
        let rooms = [(Some(block.room), block.size), (pad, pad_size)];
        let parts = rooms.map(|(room, size)| {
            room.map_or(Part::default(), |room| {
                let own = ledger.segments.get(room.segment);
                if !known.contains(&own.ticket.number) {
                    new.push((own.ticket.number, own.segment.clone()));
                }
                Part {
                    segment: own.ticket.number,
                    segment_len: own.segment.len as u64,
                    offset: (room.start - own.segment.address) as u64,
                    size: size as u64,
                }
            })
        });
        let offer = Offer {
            ticket: ticket.number,
            has_new_segment: !new.is_empty(),
            parts,
            start: part.map_or(0, |_| address - place.address) as u64,
            len: part.unwrap_or(place.size) as u64,
        };
        let id = ledger.add_pairing(id, &self.seat, ticket, pad, part.is_some());
        drop(ledger);
        let claim = Claim::new(self.endpoint(), id);

        new.dedup_by_key(|(ticket, _)| *ticket);
        let export = |(ticket, segment): (u64, Arc<Segment>)| {
            let parcel = Parcel {
                files: vec![segment.export()?],
                ..Parcel::default()
            };
            Ok(core.post.offer(ticket, parcel))
        };
        Ok(Ready {
            offer,
            place,
            pad_address: pad.map_or(0, |pad| pad.start),
            _offered: new.into_iter().map(export).collect::<Result<_>>()?,
            claim,
        })
    }

    /// The offers, and the bytes that every side has. Every member reads the same notes, and so
    /// comes to the same result.
    fn agree(&self, notes: &[Note]) -> Result<(Vec<Offer>, usize)> {
        let offers: Vec<_> = notes.iter().map(Offer::from_note).collect();
        let unready = each(self.seat.all()).filter(|&member| offers[member].is_none());
        self.blame(unready.map(bit).sum(), "offer a buffer")?;
        let offers: Vec<_> = offers.into_iter().flatten().collect();
        let room = offers.iter().map(Offer::room).min().unwrap_or(0);
        let least_pad = offers
            .iter()
            .map(|offer| offer.parts[1].size)
            .min()
            .unwrap_or(0);
        for (kind, (name, most)) in [("buffers", room), ("signal pads", least_pad)]
            .into_iter()
            .enumerate()
        {
            let size = |member: usize| [offers[member].len, offers[member].parts[1].size][kind];
            if (0..offers.len()).any(|member| size(member) > most) {
                let line = |m| format!("{} has {} bytes", self.seat.name(bit(m)), size(m));
                let lines: Vec<_> = each(self.seat.all()).map(line).collect();
                return Err(Error::Team(format!(
                    "{CALL} needs {name} of one size, but {}. Allocate the same size on every member",
                    lines.join(", ")
                )));
            }
        }
        Ok((offers, room as usize))
    }

    fn blame(&self, members: Members, step: &str) -> Result<()> {
        if members == 0 {
            return Ok(());
        }
        Err(Error::Team(format!(
            "{CALL} failed, because {} could not {step}: see the error there",
            self.seat.name(members)
        )))
    }

    fn map_sides(&self, ready: &Ready, offers: &[Offer], wait: &mut Wait) -> Result<()> {
        let mut sides = vec![[ready.place.address, ready.pad_address]; offers.len()];
        let mut mapped = Vec::new();
        for member in each(self.seat.others()) {
            for (address, part) in sides[member].iter_mut().zip(offers[member].parts) {
                if part.segment != 0 {
                    let segment = self.segment_of(member, part, wait)?;
                    *address = segment.address + part.offset as usize;
                    mapped.push(segment);
                }
            }
        }
        for ([buffer, _], offer) in sides.iter_mut().zip(offers) {
            *buffer += offer.start as usize;
        }
        self.amend(ready, |pairing| {
            (pairing.sides, pairing.mapped) = (sides, mapped);
        });
        Ok(())
    }

    fn segment_of(&self, member: usize, part: Part, wait: &mut Wait) -> Result<Arc<Segment>> {
        let peer = self.peers[member].as_ref().expect("another member");
        let (name, len) = (|| self.seat.name(bit(member)), part.segment_len as usize);
        let known = lock(&peer.segments).get(&part.segment).cloned();
        if let Some(segment) = known {
            let malformed = || Error::Team(format!("{} sent a malformed offer", name()));
            return (segment.len == len)
                .then_some(segment)
                .ok_or_else(malformed);
        }
        let file = loop {
            let mut pause = || self.seat.pause(CALL, bit(member), wait);
            let parcel = post::fetch(&peer.post.to_string(), part.segment, &mut pause)?;
            match parcel.and_then(|mut parcel| parcel.files.pop()) {
                Some(file) => break file,
                None => pause()?,
            }
        };
        let segment = self.core().gpu.import(file, len).map_err(|error| {
            Error::Team(format!(
                "the memory of {} on {} cannot be mapped on {}: {error}. The two GPUs need peer \
                 access, which `nvidia-smi topo -p2p r` shows",
                name(),
                gpu_name(peer.gpu),
                gpu_name(self.core().uuid)
            ))
        })?;
        let segment = Arc::new(segment);
        lock(&peer.segments).insert(part.segment, segment.clone());
        Ok(segment)
    }

    fn confirm(&self, has_mapped: bool, wait: &mut Wait) -> Result<()> {
        let mut note = Note::default();
        note[0] = has_mapped.into();
        let (_, notes) = self.seat.gather(CALL, Room::Confirm, &note, wait)?;
        let failed = each(self.seat.all()).filter(|&member| notes[member][0] == 0);
        self.blame(failed.map(bit).sum(), "map the others' buffers")
    }

    /// A claim on the handle's pairing, and something read from it.
    pub(crate) fn claim_pairing<T>(
        &self,
        Handle(id): Handle,
        read: impl FnOnce(&Pairing, usize) -> T,
    ) -> Result<(Claim, T)> {
        self.check()?;
        let mut ledger = self.core().ledger();
        let (pairing, block) = ledger.paired(id, self.claim.id).ok_or(Error::Stale)?;
        let value = read(pairing, block.size);
        ledger.claim_pairing(id);
        Ok((Claim::new(self.endpoint(), id), value))
    }

    /// A member's whole side of a rendezvous.
    pub fn view(&self, handle: Handle, rank: usize) -> Result<Lent> {
        let member = self.member(rank)?;
        let (claim, place) = self.claim_pairing(handle, |pairing, size| {
            let [address, _] = pairing.sides[member];
            Place { address, size }
        })?;
        Ok(Lent { claim, place })
    }

    /// The address of each member's buffer and signal pad, valid while this member's buffer lives.
    pub fn addresses(&self, handle: Handle) -> Result<Vec<[usize; 2]>> {
        Ok(self
            .claim_pairing(handle, |pairing, _| pairing.sides.clone())?
            .1)
    }
}

#[cold]
fn unknown(address: usize) -> Error {
    Error::Invalid(format!(
        "the memory at {address:#x} is not a live symmetric allocation of this rank: give one from \
         allocate() or empty(), or a view of one"
    ))
}
