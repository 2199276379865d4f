//! Teams: forming one, and what concerns all of its calls.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, TryLockError};

use pinhold_os::sync::{Mutex, MutexGuard};
use rustc_hash::FxHashSet;

use crate::board::{Board, Failure, Note, Room};
use crate::card::gpu_name;
use crate::endpoint::{Claim, Core};
use crate::ledger::Registered;
use crate::peer::Peer;
use crate::post::{self, Parcel};
use crate::seat::{Member, Seat, bit, each};
use crate::{Endpoint, Error, Result, Wait};

/// The first word of a note in [`Room::Gather`]: which call the member is in.
pub(crate) const IN_RENDEZVOUS: u64 = 1;
const IN_GATHER: u64 = 2;

/// Some ranks of one node, as one of them has it. It is safe to share between threads.
///
/// Dropping it leaves the team, once its queued work is done and its graphs are gone.
pub struct Team {
    pub(crate) seat: Arc<Seat>,
    /// `None` for this member.
    pub(crate) peers: Vec<Option<Arc<Peer>>>,
    /// The tickets of this member's segments that every member has mapped. Holding the lock is a
    /// thread's turn in the rooms.
    known: Mutex<FxHashSet<u64>>,
    /// Last, because it may be what keeps the endpoint.
    pub(crate) claim: Claim,
}

impl Team {
    /// `members` has each one's rank in the roster. The first makes the board, and offers it under
    /// `key` until all have joined or it gives up.
    pub(crate) fn form(
        endpoint: &Arc<Endpoint>,
        key: u64,
        members: Vec<(usize, Option<Arc<Peer>>)>,
        wait: &mut Wait,
    ) -> Result<Self> {
        const CALL: &str = "forming a team";
        let core = endpoint.core()?;
        let (board, _offered) = match &members[0] {
            (_, None) => {
                let (board, file) = Board::create(members.len())?;
                let parcel = Parcel {
                    files: vec![file],
                    ..Parcel::default()
                };
                (board, Some(core.post.offer(key, parcel)))
            }
            (rank, Some(first)) => loop {
                let mut pause = || {
                    if first.life.is_over() {
                        return Err(Error::Team(format!(
                            "{CALL} cannot complete: rank {rank} exited. Leave it out"
                        )));
                    }
                    wait.pause(CALL, || format!("rank {rank}"))
                };
                let parcel = post::fetch(&first.post.to_string(), key, &mut pause)?;
                if let Some(file) = parcel.and_then(|mut parcel| parcel.files.pop()) {
                    // That of an earlier try may still be on offer.
                    let board = Board::open(file, members.len())?;
                    if board.left() == 0 && board.meeting(Room::Join).state().0 == 0 {
                        break (board, None);
                    }
                }
                pause()?;
            },
        };
        let me = members.iter().position(|(_, peer)| peer.is_none());
        let me = me.expect("a team is formed by a member");
        let member = |(rank, peer): &(usize, Option<Arc<Peer>>)| Member {
            rank: *rank,
            life: peer.as_ref().map(|peer| peer.life.clone()),
        };
        let seat = Arc::new(Seat::new(board, me, members.iter().map(member).collect()));
        core.limit_spent_boards();
        let registered = Registered::new(&core.gpu, &seat.board.flags);
        let registered = registered.inspect_err(|_| seat.board.leave(bit(me)))?;
        core.watchdog.watch_seat(&seat);
        let id = core.ledger().add_seat(seat.clone(), registered);
        let team = Self {
            seat,
            peers: members.into_iter().map(|(_, peer)| peer).collect(),
            known: Mutex::default(),
            claim: Claim::new(endpoint, id),
        };
        let joined = team.rejoin(CALL, wait);
        joined.inspect_err(|_| team.seat.board.leave(bit(me)))?;
        Ok(team)
    }

    pub(crate) fn rejoin(&self, call: &str, wait: &mut Wait) -> Result<()> {
        let meeting = self.seat.board.meeting(Room::Join);
        self.seat.meet(call, meeting, wait).map(drop)
    }

    #[inline]
    pub(crate) fn core(&self) -> &Core {
        &self.claim.endpoint.core
    }

    /// This member's endpoint.
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.claim.endpoint
    }

    /// This member's rank in the team.
    pub fn rank(&self) -> usize {
        self.seat.me
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// The UUID of each member's GPU.
    pub fn gpus(&self) -> Vec<String> {
        let uuid = |peer: &Option<Arc<Peer>>| peer.as_ref().map_or(self.core().uuid, |p| p.gpu);
        self.peers.iter().map(uuid).map(gpu_name).collect()
    }

    pub(crate) fn member(&self, rank: usize) -> Result<usize> {
        let size = self.size();
        let outside = || format!("a team of {size} has no rank {rank}: give a rank in the team");
        (rank < size)
            .then_some(rank)
            .ok_or_else(|| Error::Invalid(outside()))
    }

    /// Fails if a stream of some member was released from a wait, or the team is closed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.endpoint().core()?;
        self.seat.check()
    }

    /// Whether its members should form it anew.
    pub fn is_spent(&self) -> bool {
        self.check().is_err() || self.seat.leavers() != 0
    }

    /// Fails the team everywhere, because this member has queued only a part of a collective.
    pub fn break_off(&self) {
        if self.endpoint().core().is_ok() {
            let (waiter, absent) = (self.seat.me, bit(self.seat.me));
            self.seat.board.fail(Failure { waiter, absent });
        }
    }

    /// Makes every call fail, those that are waiting on other threads too.
    pub fn close(&self) {
        self.seat.is_closed.store(true, SeqCst);
    }

    /// Every member's `values`, of which each gives the same number, at most 15.
    pub fn gather(&self, call: &str, values: &[u64], wait: &mut Wait) -> Result<Vec<Vec<u64>>> {
        let mut note = Note::default();
        let room = note.get_mut(1..=values.len());
        let room = room.ok_or_else(|| Error::Invalid("too many values to gather".into()))?;
        room.copy_from_slice(values);
        note[0] = IN_GATHER;
        let _turn = self.turn(call, wait)?;
        let (_, notes) = self.gather_notes(call, &note, wait)?;
        Ok((notes.iter().map(|note| note[1..=values.len()].to_vec())).collect())
    }

    pub(crate) fn turn(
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

    /// The round and every member's note, if all are in the same kind of call.
    pub(crate) fn gather_notes(
        &self,
        call: &str,
        note: &Note,
        wait: &mut Wait,
    ) -> Result<(u32, Vec<Note>)> {
        let (round, notes) = self.seat.gather(call, Room::Gather, note, wait)?;
        let elsewhere = each(self.seat.all()).filter(|&member| notes[member][0] != note[0]);
        match elsewhere.map(bit).sum() {
            0 => Ok((round, notes)),
            elsewhere => Err(Error::Team(format!(
                "{call} met another kind of call on {}: make the same calls in the same order",
                self.seat.name(elsewhere)
            ))),
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if let Ok(core) = self.endpoint().core() {
            core.ledger().unpair_team(self.claim.id);
        }
    }
}
