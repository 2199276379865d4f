//! Rendezvous: pairing one allocation of each member, and mapping them all.
//!
//! Each member offers a place in a segment, so the members' offsets need not agree. With segments
//! that all have mapped, that is one meeting in shared memory and no system call. Otherwise they
//! fetch the new segments, and meet again to agree that this worked.

use std::sync::Arc;

use pinhold_core::device::GRANULE;
use pinhold_core::lock;
use pinhold_core::parts::GRAIN;
use rustc_hash::FxHashSet;

use crate::board::{Members, Note, Room};
use crate::card::gpu_name;
use crate::endpoint::Claim;
use crate::ledger::{Id, Pairing};
use crate::post::{self, Offered, Parcel};
use crate::seat::{bit, each, scope_of};
use crate::segment::Segment;
use crate::team::IN_RENDEZVOUS;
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
    /// This member's whole allocation.
    pub place: Place,
}

/// Bytes in a member's segment.
#[derive(Clone, Copy, Default)]
struct Part {
    /// The segment's ticket, or 0 for a signal pad that was not asked for.
    segment: u64,
    segment_len: u64,
    offset: u64,
    size: u64,
}

/// What a member brings. One that could not get ready brings the default, so that none waits.
#[derive(Clone, Copy, Default)]
struct Offer {
    ticket: u64,
    has_new_segment: bool,
    /// The buffer, and the signal pad.
    parts: [Part; 2],
}

impl Part {
    fn is_sound(&self) -> bool {
        let end = self.offset.checked_add(self.size.max(1));
        end.is_some_and(|end| end <= self.segment_len)
            && self.offset.is_multiple_of(GRAIN as u64)
            && self.segment_len.is_multiple_of(GRANULE as u64)
            && self.segment_len < 1 << 48
    }
}

impl Offer {
    fn to_note(self) -> Note {
        let mut note = Note::default();
        note[..3].copy_from_slice(&[IN_RENDEZVOUS, self.ticket, self.has_new_segment.into()]);
        let parts = self
            .parts
            .map(|p| [p.segment, p.segment_len, p.offset, p.size]);
        note[3..11].copy_from_slice(parts.as_flattened());
        note
    }

    /// `None` unless the member is ready, and each part lies within its segment.
    fn from_note(note: &Note) -> Option<Self> {
        let parts = [3, 7].map(|at| Part {
            segment: note[at],
            segment_len: note[at + 1],
            offset: note[at + 2],
            size: note[at + 3],
        });
        let [buffer, pad] = parts;
        let has_no_pad = pad.segment == 0 && pad.size == 0;
        let pad_is_sound = has_no_pad || pad.segment != 0 && pad.is_sound();
        (buffer.segment != 0 && buffer.is_sound() && pad_is_sound).then_some(Self {
            ticket: note[1],
            has_new_segment: note[2] != 0,
            parts,
        })
    }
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
        let ready = self.get_ready(address, pad, &known, wait);
        let offer = ready.as_ref().map_or(Offer::default(), |ready| ready.offer);
        let gathered = self.gather_notes(CALL, &offer.to_note(), wait);
        let (ready, (round, notes)) = (ready?, gathered?);
        let offers = self.agree(&notes)?;

        // From here on another member may succeed, so its ticket counts whatever happens here.
        let peers = self.peers.iter().zip(&offers);
        let holders = peers.filter_map(|(peer, offer)| Some((peer.clone()?, offer.ticket)));
        self.amend(&ready, |pairing| {
            (pairing.holders, pairing.scope) = (holders.collect(), scope_of(round));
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
        Ok(Paired {
            handle: Handle(ready.claim.id),
            place: ready.place,
        })
    }

    fn amend(&self, ready: &Ready, change: impl FnOnce(&mut Pairing)) {
        change(self.core().ledger().pairing_mut(ready.claim.id));
    }

    fn get_ready(
        &self,
        address: usize,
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
        };
        let id = ledger.add_pairing(id, &self.seat, ticket, pad);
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

    /// Every member reads the same notes, and so comes to the same result.
    fn agree(&self, notes: &[Note]) -> Result<Vec<Offer>> {
        let offers: Vec<_> = notes.iter().map(Offer::from_note).collect();
        let unready = each(self.seat.all()).filter(|&member| offers[member].is_none());
        self.blame(unready.map(bit).sum(), "offer a buffer")?;
        let offers: Vec<_> = offers.into_iter().flatten().collect();
        for (part, name) in ["buffers", "signal pads"].into_iter().enumerate() {
            let size = |member: usize| offers[member].parts[part].size;
            if (1..offers.len()).any(|member| size(member) != size(0)) {
                let line = |m| format!("{} has {} bytes", self.seat.name(bit(m)), size(m));
                let lines: Vec<_> = each(self.seat.all()).map(line).collect();
                return Err(Error::Team(format!(
                    "{CALL} needs {name} of one size, but {}. Allocate the same size on every member",
                    lines.join(", ")
                )));
            }
        }
        Ok(offers)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_that_leaves_its_segment_is_refused() {
        let part = Part {
            segment: 9,
            segment_len: GRANULE as u64,
            offset: 512,
            size: GRANULE as u64 - 512,
        };
        let offer = Offer {
            parts: [part; 2],
            ..Offer::default()
        };
        assert!(Offer::from_note(&offer.to_note()).is_some());
        assert!(Offer::from_note(&Offer::default().to_note()).is_none());
        for first in [3, 7] {
            for (field, value) in [
                (0, 0),
                (1, 4096),
                (1, 1 << 62),
                (2, 768),
                (2, 8),
                (2, u64::MAX - 255),
                (3, u64::MAX),
            ] {
                let mut note = offer.to_note();
                note[first + field] = value;
                assert!(Offer::from_note(&note).is_none(), "{first} {field} {value}");
            }
        }
    }

    #[test]
    fn a_random_offer_is_refused_or_lies_in_its_segments() {
        let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..200_000 {
            let mut note: Note = std::array::from_fn(|_| crate::fuzz::word(&mut rng));
            if rng.bool() {
                (note[7], note[10]) = (0, 0);
            }
            let parts = Offer::from_note(&note).into_iter().flat_map(|o| o.parts);
            for part in parts.filter(|part| part.segment != 0) {
                let end = u128::from(part.offset) + u128::from(part.size);
                assert!(end <= part.segment_len.into() && part.offset < part.segment_len);
                accepted += 1;
            }
        }
        assert!(accepted > 100);
    }
}
