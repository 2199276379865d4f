//! Rendezvous: pairing one allocation of each member, and mapping them all.
//!
//! Each member offers a place in a segment, so the members' offsets need not agree. With segments
//! that all have mapped, that is one barrier in shared memory and no system call. Otherwise they
//! fetch the new segments, and use a second barrier to agree that this worked.

use std::sync::Arc;

use pinhold_ipc::fd_passing::Offered;
use pinhold_os::sync::lock;
use rustc_hash::FxHashSet;

use crate::allocate;
use crate::block_table::Place;
use crate::control_block::{BarrierId, Payload, bit, each};
use crate::endpoint::Reference;
use crate::error::{Error, Result};
use crate::membership::{Membership, scope_of};
use crate::offer::{Offer, Part, is_to_keep, payload_to_keep};
use crate::rank_info::gpu_name;
use crate::segment::Segment;
use crate::team::{Handle, Team};
use crate::wait::Wait;

const CALL: &str = "rendezvous";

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
    /// Of the allocation and the signal pad.
    addresses: [usize; 2],
    _offered: Vec<Offered>,
    /// If the rendezvous fails, the pairing ends as any other does.
    reference: Reference,
}

/// The rendezvous that the allocation at `address` has had in this team. This is local.
#[inline]
fn cached(team: &Team, address: usize) -> Result<Option<Paired>> {
    team.check()?;
    let table = team.heap().table();
    let (_, block) = table.block_at(address).ok_or_else(|| unknown(address))?;
    Ok(block.pairing_in(team.reference.id).map(|id| Paired {
        handle: Handle(id),
        place: block.place(),
    }))
}

/// Pairs the allocation at `address` with one of the same size from each member, unless it has
/// been already. Each side also gets a signal pad of `pad` zeros.
///
/// It succeeds on every member or on none, and the team stays usable.
pub fn rendezvous(team: &Team, address: usize, pad: usize, wait: &mut Wait) -> Result<Paired> {
    if let Some(paired) = cached(team, address)? {
        return Ok(paired);
    }
    let mut known = team.lock_barriers(CALL, wait)?;
    if let Some(paired) = cached(team, address)? {
        return Ok(paired);
    }
    pair(team, address, None, pad, &mut known, wait)
}

/// A rendezvous of a part of an allocation, for a caller that caches and divides allocations
/// itself, and so may give each member a different one. It is collective every time. The
/// result's place is what every member has from the start of its part on, and each part must
/// fit in that.
///
/// `previous` is this address's last. It is kept if every member names the same rendezvous, and
/// otherwise goes stale.
pub fn rendezvous_part(
    team: &Team,
    part: Place,
    previous: Option<Handle>,
    pad: usize,
    wait: &mut Wait,
) -> Result<Paired> {
    team.check()?;
    let mut known = team.lock_barriers(CALL, wait)?;
    let if_it_fits = |handle: Handle| {
        let table = team.heap().table();
        let (pairing, _) = table.paired(handle.0, team.reference.id)?;
        (part.size <= pairing.common_size).then_some((handle, pairing.scope, pairing.common_size))
    };
    if let Some((handle, scope, size)) = previous.and_then(if_it_fits) {
        let payload = payload_to_keep(scope);
        let (_, payloads) = team.membership.gather_in_call(CALL, &payload, wait)?;
        if payloads.iter().all(|other| *other == payload) {
            let place = Place { size, ..part };
            return Ok(Paired { handle, place });
        }
    }
    let paired = pair(team, part.address, Some(part.size), pad, &mut known, wait)?;
    previous.inspect(|&previous| team.unpair(previous));
    Ok(paired)
}

/// With `part`, it pairs that many bytes from `address` on, and otherwise the whole allocation.
fn pair(
    team: &Team,
    address: usize,
    part: Option<usize>,
    pad: usize,
    known: &mut FxHashSet<u64>,
    wait: &mut Wait,
) -> Result<Paired> {
    let (heap, membership) = (team.heap(), &team.membership);
    let ready = get_ready(team, address, part, pad, known, wait);
    let offer = ready.as_ref().map_or(Offer::default(), |ready| ready.offer);
    let mut gathered = membership.gather_in_call(CALL, &offer.to_payload(), wait);
    // Those who proposed to keep a rendezvous now know that they need a new one.
    if (gathered.as_ref()).is_ok_and(|(_, payloads)| payloads.iter().any(is_to_keep)) {
        gathered = membership.gather_in_call(CALL, &offer.to_payload(), wait);
    }
    let (ready, (round, payloads)) = (ready?, gathered?);
    let (offers, size) = agree(membership, &payloads)?;

    // From here on another member may succeed, so its lease counts whatever happens here.
    let peers = team.peers.iter().zip(&offers);
    let holders = peers.filter_map(|(peer, offer)| Some((peer.clone()?, offer.lease)));
    let id = ready.reference.id;
    let mut table = heap.table();
    let pairing = table.pairing_mut(id);
    (pairing.holders, pairing.scope) = (holders.collect(), scope_of(round));
    pairing.common_size = size;
    drop(table);

    let mut mapped = map_sides(team, &ready, &offers, wait);
    if offers.iter().any(|offer| offer.has_new_segment) {
        let confirmed = confirm(membership, mapped.is_ok(), wait);
        mapped = mapped.and(confirmed);
    }
    mapped?;
    if offer.has_new_segment {
        known.extend(offer.parts.map(|part| part.segment));
        known.retain(|&lease| heap.leases.table.is_valid(lease));
    }
    if !heap.table().pair(id, team.reference.id) {
        return Err(Error::Stale);
    }
    let address = ready.addresses[0] + offer.start as usize;
    Ok(Paired {
        handle: Handle(id),
        place: Place { address, size },
    })
}

fn get_ready(
    team: &Team,
    address: usize,
    part: Option<usize>,
    pad_size: usize,
    known: &FxHashSet<u64>,
    wait: &mut Wait,
) -> Result<Ready> {
    let heap = team.heap();
    let lease = heap.issue_lease()?;
    let pad = (pad_size > 0).then(|| allocate::take_pad(heap, pad_size, wait));
    let pad = pad.transpose()?;

    let mut table = heap.table();
    let Some((id, block)) = table.block_at(address) else {
        pad.into_iter().for_each(|pad| table.segments.give(pad));
        return Err(unknown(address));
    };
    let (place, mut new) = (block.place(), Vec::new());
    let spans = [(Some(block.span), block.size), (pad, pad_size)];
    let parts = spans.map(|(span, size)| {
        span.map_or(Part::default(), |span| {
            let own = table.segments.get(span.segment);
            if !known.contains(&own.lease.number) {
                new.push((own.lease.number, own.segment.clone()));
            }
            Part {
                segment: own.lease.number,
                segment_len: own.segment.size() as u64,
                offset: (span.start - own.segment.address) as u64,
                size: size as u64,
            }
        })
    });
    let offer = Offer {
        lease: lease.number,
        has_new_segment: !new.is_empty(),
        parts,
        start: part.map_or(0, |_| address - place.address) as u64,
        len: part.unwrap_or(place.size) as u64,
    };
    let id = table.add_pairing(id, &team.membership, lease, pad, part.is_some());
    drop(table);
    let reference = Reference::new(team.endpoint(), id);

    new.dedup_by_key(|(lease, _)| *lease);
    let export = |(lease, segment): (u64, Arc<Segment>)| {
        Ok(heap
            .server
            .offer(lease, vec![heap.gpu.export_page(&segment.page)?].into()))
    };
    Ok(Ready {
        offer,
        addresses: [place.address, pad.map_or(0, |pad| pad.start)],
        _offered: new.into_iter().map(export).collect::<Result<_>>()?,
        reference,
    })
}

/// The offers, and the bytes that every side has. Every member reads the same payloads, and so
/// comes to the same result.
fn agree(membership: &Membership, payloads: &[Payload]) -> Result<(Vec<Offer>, usize)> {
    let offers: Vec<_> = payloads.iter().map(Offer::from_payload).collect();
    check_step(membership, "offer a buffer", |member| {
        offers[member].is_none()
    })?;
    let offers: Vec<_> = offers.into_iter().flatten().collect();
    let common_size = offers.iter().map(Offer::available).min().unwrap_or(0);
    let lens: Vec<_> = offers.iter().map(|offer| offer.len).collect();
    let pads: Vec<_> = offers.iter().map(|offer| offer.parts[1].size).collect();
    let least_pad = pads.iter().copied().min().unwrap_or(0);
    for (name, sizes, most) in [
        ("buffers", lens, common_size),
        ("signal pads", pads, least_pad),
    ] {
        if sizes.iter().any(|&size| size > most) {
            let line = |m| format!("{} has {} bytes", membership.name(bit(m)), sizes[m]);
            let lines: Vec<_> = each(membership.all()).map(line).collect();
            return Err(Error::Team(format!(
                "{CALL} needs {name} of one size, but {}. Allocate the same size on every member",
                lines.join(", ")
            )));
        }
    }
    Ok((offers, common_size as usize))
}

fn check_step(membership: &Membership, step: &str, failed: impl Fn(usize) -> bool) -> Result<()> {
    let members = membership.select(failed);
    if members == 0 {
        return Ok(());
    }
    Err(Error::Team(format!(
        "{CALL} failed, because {} could not {step}: see the error there",
        membership.name(members)
    )))
}

fn map_sides(team: &Team, ready: &Ready, offers: &[Offer], wait: &mut Wait) -> Result<()> {
    let mut sides = vec![ready.addresses; offers.len()];
    let mut mapped = Vec::new();
    for member in each(team.membership.others()) {
        for (address, part) in sides[member].iter_mut().zip(offers[member].parts) {
            if part.segment != 0 {
                let segment = segment_of(team, member, part, wait)?;
                *address = segment.address + part.offset as usize;
                mapped.push(segment);
            }
        }
    }
    for ([buffer, _], offer) in sides.iter_mut().zip(offers) {
        *buffer += offer.start as usize;
    }
    let mut table = team.heap().table();
    let pairing = table.pairing_mut(ready.reference.id);
    (pairing.sides, pairing.mapped) = (sides, mapped);
    Ok(())
}

fn segment_of(team: &Team, member: usize, part: Part, wait: &mut Wait) -> Result<Arc<Segment>> {
    let peer = team.peers[member].as_ref().expect("another member");
    let name = || team.membership.name(bit(member));
    let len = part.segment_len as usize;
    let known = lock(&peer.segments).get(&part.segment).cloned();
    if let Some(segment) = known {
        let malformed = || Error::Team(format!("{} sent a malformed offer", name()));
        return (Some(segment).filter(|it| it.size() == len)).ok_or_else(malformed);
    }
    let pause = || team.membership.pause(CALL, bit(member), wait);
    let file = peer.wait_for_file(part.segment, pause)?;
    let page = team.heap().gpu.import_page(file, len);
    let segment = page.and_then(Segment::map).map_err(|error| {
        Error::Team(format!(
            "the memory of {} on {} cannot be mapped on {}: {error}. The two GPUs need peer \
             access, which `nvidia-smi topo -p2p r` shows",
            name(),
            gpu_name(peer.gpu),
            gpu_name(team.heap().uuid)
        ))
    })?;
    lock(&peer.segments).insert(part.segment, segment.clone());
    Ok(segment)
}

fn confirm(membership: &Membership, has_mapped: bool, wait: &mut Wait) -> Result<()> {
    let mut payload = Payload::default();
    payload[0] = has_mapped.into();
    let (_, payloads) = membership.gather(CALL, BarrierId::Confirm, &payload, wait)?;
    let has_failed = |member: usize| payloads[member][0] == 0;
    check_step(membership, "map the others' buffers", has_failed)
}

#[cold]
fn unknown(address: usize) -> Error {
    Error::Invalid(format!(
        "the memory at {address:#x} is not a live symmetric allocation of this rank: give one from \
         allocate() or empty(), or a view of one"
    ))
}
