//! Teams: forming one, and what concerns all of its calls.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, TryLockError};

use pinhold_os::sync::{Mutex, MutexGuard};
use rustc_hash::FxHashSet;

use crate::block_table::{Id, Pairing, Place, Registered};
use crate::control_block::{BarrierId, ControlBlock, Failure, IN_GATHER, Payload, bit};
use crate::endpoint::{Buffer, Endpoint, Reference};
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::membership::{Member, Membership};
use crate::peer::Peer;
use crate::rank_info::gpu_name;
use crate::release::limit_pending_unpins;
use crate::wait::Wait;

/// Names a rendezvous to its team. It keeps nothing alive, and goes stale with its allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub(crate) Id);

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

/// Some ranks of one node, as one of them has it. It is safe to share between threads.
///
/// Dropping it leaves the team, once its queued work is done and its graphs are gone.
pub struct Team {
    pub(crate) membership: Arc<Membership>,
    /// `None` for this member.
    pub(crate) peers: Vec<Option<Arc<Peer>>>,
    /// The leases of this member's segments that every member has mapped. Only the thread that has
    /// the lock may gather.
    known: Mutex<FxHashSet<u64>>,
    /// Last, because it may be what keeps the endpoint.
    pub(crate) reference: Reference,
}

impl Team {
    /// `members` has each one's rank in the rank table. The first makes the control block, and
    /// offers it under `key` until all have joined or it gives up.
    pub(crate) fn form(
        endpoint: &Arc<Endpoint>,
        key: u64,
        members: Vec<(usize, Option<Arc<Peer>>)>,
        wait: &mut Wait,
    ) -> Result<Self> {
        const CALL: &str = "forming a team";
        let (heap, size) = (endpoint.heap()?, members.len());
        let (control, _offered) = match &members[0] {
            (_, None) => {
                let (control, file) = ControlBlock::create(size)?;
                (control, Some(heap.server.offer(key, vec![file].into())))
            }
            (rank, Some(first)) => loop {
                let mut pause = || {
                    if first.liveness.is_dead() {
                        return Err(Error::Team(format!(
                            "{CALL} cannot complete: rank {rank} exited. Leave it out"
                        )));
                    }
                    wait.pause(CALL, || format!("rank {rank}"))
                };
                let control = ControlBlock::open(first.wait_for_file(key, &mut pause)?, size)?;
                // That of an earlier try may still be on offer.
                if control.left() == 0 && control.barrier(BarrierId::Join).state().0 == 0 {
                    break (control, None);
                }
                pause()?;
            },
        };
        let me = members.iter().position(|(_, peer)| peer.is_none());
        let me = me.expect("a team is formed by a member");
        let member = |(rank, peer): &(usize, Option<Arc<Peer>>)| Member {
            rank: *rank,
            liveness: peer.as_ref().map(|peer| peer.liveness.clone()),
        };
        let watched = members.iter().map(member).collect();
        let membership = Arc::new(Membership::new(control, me, watched));
        limit_pending_unpins(heap);
        let registered = Registered::new(&heap.gpu, &membership.control.flags);
        let registered = registered.inspect_err(|_| membership.control.leave(bit(me)))?;
        heap.watchdog.watch_membership(&membership);
        let id = heap.table().add_membership(membership.clone(), registered);
        let team = Self {
            membership,
            peers: members.into_iter().map(|(_, peer)| peer).collect(),
            known: Mutex::default(),
            reference: Reference::new(endpoint, id),
        };
        let joined = team.rejoin(CALL, wait);
        joined.inspect_err(|_| team.membership.control.leave(bit(me)))?;
        Ok(team)
    }

    pub(crate) fn rejoin(&self, call: &str, wait: &mut Wait) -> Result<()> {
        let barrier = self.membership.control.barrier(BarrierId::Join);
        self.membership.wait_at(call, barrier, wait).map(drop)
    }

    #[inline]
    pub(crate) fn heap(&self) -> &Heap {
        &self.reference.endpoint.heap
    }

    /// This member's endpoint.
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.reference.endpoint
    }

    /// This member's rank in the team.
    pub fn rank(&self) -> usize {
        self.membership.me
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// The UUID of each member's GPU.
    pub fn gpus(&self) -> Vec<String> {
        let uuid = |peer: &Option<Arc<Peer>>| peer.as_ref().map_or(self.heap().uuid, |p| p.gpu);
        self.peers.iter().map(uuid).map(gpu_name).collect()
    }

    pub(crate) fn member(&self, rank: usize) -> Result<usize> {
        let size = self.size();
        let outside = || format!("a team of {size} has no rank {rank}: give a rank in the team");
        ((rank < size).then_some(rank)).ok_or_else(|| Error::Invalid(outside()))
    }

    /// Fails if a stream of some member was released from a wait, or the team is closed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.endpoint().heap()?;
        self.membership.check()
    }

    /// Whether its members should form it anew.
    pub fn is_unusable(&self) -> bool {
        self.check().is_err() || self.membership.departed() != 0
    }

    /// Fails the team everywhere, because this member has queued only a part of a collective.
    pub fn abort(&self) {
        if self.endpoint().heap().is_ok() {
            let (waiter, absent) = (self.membership.me, bit(self.membership.me));
            self.membership.control.fail(Failure { waiter, absent });
        }
    }

    /// Makes every call fail, those that are waiting on other threads too.
    pub fn close(&self) {
        self.membership.is_closed.store(true, SeqCst);
    }

    /// Every member's `values`, of which each gives the same number, at most 15.
    pub fn gather(&self, call: &str, values: &[u64], wait: &mut Wait) -> Result<Vec<Vec<u64>>> {
        let mut payload = Payload::default();
        let words = payload.get_mut(1..=values.len());
        let words = words.ok_or_else(|| Error::Invalid("too many values to gather".into()))?;
        words.copy_from_slice(values);
        payload[0] = IN_GATHER;
        let _guard = self.lock_barriers(call, wait)?;
        let (_, payloads) = self.membership.gather_in_call(call, &payload, wait)?;
        let values_of = |payload: &Payload| payload[1..=values.len()].to_vec();
        Ok(payloads.iter().map(values_of).collect())
    }

    /// Makes a handle stale, as dropping its allocation would.
    pub fn unpair(&self, Handle(id): Handle) {
        if self.endpoint().heap().is_ok() && self.heap().table().unpair_one(id, self.reference.id) {
            self.heap().release(id);
        }
    }

    /// A reference to the handle's pairing, and something read from it.
    pub(crate) fn reference_pairing<T>(
        &self,
        Handle(id): Handle,
        read: impl FnOnce(&Pairing, usize) -> T,
    ) -> Result<(Reference, T)> {
        self.check()?;
        let mut table = self.heap().table();
        let (pairing, block) = table.paired(id, self.reference.id).ok_or(Error::Stale)?;
        let value = read(pairing, block.size);
        table.reference_pairing(id);
        Ok((Reference::new(self.endpoint(), id), value))
    }

    /// A member's whole side of a rendezvous.
    pub fn view(&self, handle: Handle, rank: usize) -> Result<Buffer> {
        let member = self.member(rank)?;
        let (reference, place) = self.reference_pairing(handle, |pairing, size| {
            let [address, _] = pairing.sides[member];
            Place { address, size }
        })?;
        Ok(Buffer { reference, place })
    }

    /// The address of each member's buffer and signal pad, valid while this member's buffer lives.
    pub fn addresses(&self, handle: Handle) -> Result<Vec<[usize; 2]>> {
        let (_, sides) = self.reference_pairing(handle, |pairing, _| pairing.sides.clone())?;
        Ok(sides)
    }

    pub(crate) fn lock_barriers(
        &self,
        call: &str,
        wait: &mut Wait,
    ) -> Result<MutexGuard<'_, FxHashSet<u64>>> {
        loop {
            self.check()?;
            match self.known.try_lock() {
                Ok(known) => return Ok(known),
                Err(TryLockError::Poisoned(known)) => return Ok(known.into_inner()),
                Err(TryLockError::WouldBlock) => {
                    wait.pause(call, || "another thread's call on this team".into())?;
                }
            }
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if let Ok(heap) = self.endpoint().heap() {
            heap.table().unpair_team(self.reference.id);
        }
    }
}
