//! One member's place at a board: meeting the others, and naming those who do not come.
//!
//! Nothing here calls the driver, or waits with a lock held, because the watchdog shares it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use pinhold_core::lock;
use pinhold_os::sync::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::board::{Board, Failure, Meeting, Members, Note, Room};
use crate::error::ranks;
use crate::flags::LANES;
use crate::peer::Life;
use crate::{Error, Handle, Result, Wait};

/// Keeps barriers and signals apart from those on every other channel.
#[derive(Clone, Copy, Debug)]
pub enum Channel {
    /// One of the team's.
    Team(u16),
    /// One of a rendezvous, as torch has them.
    Of(Handle, u16),
    /// The one for pinhold's own collectives.
    Internal,
}

/// What a lane is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Purpose {
    /// 1 for the team, 2 for pinhold, and otherwise [`scope_of`] a rendezvous.
    pub scope: u64,
    pub number: u16,
    pub is_barrier: bool,
}

/// Every member knows a rendezvous by the round in which it happened.
pub(crate) fn scope_of(round: u32) -> u64 {
    1 << 32 | u64::from(round)
}

impl Purpose {
    fn key(self) -> u64 {
        self.scope << 17 | u64::from(self.number) << 1 | u64::from(self.is_barrier)
    }
}

pub(crate) struct Member {
    /// In the roster. Messages use this one.
    pub rank: usize,
    /// `None` for this member.
    pub life: Option<Arc<Life>>,
}

pub(crate) struct Seat {
    pub board: Board,
    pub me: usize,
    pub members: Vec<Member>,
    pub is_closed: AtomicBool,
    lanes: Mutex<FxHashMap<Purpose, usize>>,
}

pub(crate) fn bit(member: usize) -> Members {
    1 << member
}

pub(crate) fn each(members: Members) -> impl Iterator<Item = usize> {
    (0..Members::BITS as usize).filter(move |&member| members & bit(member) != 0)
}

impl Seat {
    pub fn new(board: Board, me: usize, members: Vec<Member>) -> Self {
        Self {
            board,
            me,
            members,
            is_closed: false.into(),
            lanes: Mutex::default(),
        }
    }

    pub fn all(&self) -> Members {
        Members::MAX >> (Members::BITS as usize - self.members.len())
    }

    pub fn others(&self) -> Members {
        self.all() & !bit(self.me)
    }

    pub fn name(&self, members: Members) -> String {
        ranks(each(members & self.all()).map(|member| self.members[member].rank))
    }

    fn dead(&self) -> Members {
        let is_dead = |&m: &usize| (self.members[m].life.as_ref()).is_some_and(|l| l.is_over());
        each(self.all()).filter(is_dead).map(bit).sum()
    }

    /// The members that will never come again.
    pub fn gone(&self) -> Members {
        (self.dead() | self.board.left()) & self.others()
    }

    /// The members that have left, and could form another team.
    pub fn leavers(&self) -> Members {
        self.gone() & !self.dead()
    }

    /// Says of each of `absent` why it is. One who left may only have given up on another.
    fn explain(&self, absent: Members) -> String {
        let (dead, gone) = (self.dead(), self.gone());
        let causes = [
            (absent & dead, "exited"),
            (absent & !gone, "did not arrive"),
            (absent & gone & !dead, "left the team"),
        ];
        let causes = causes.iter().filter(|&&(members, _)| members != 0);
        let causes = causes.map(|&(members, cause)| format!("{} {cause}", self.name(members)));
        causes.collect::<Vec<_>>().join("; ")
    }

    /// Fails if the team is closed here, or has failed anywhere.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_closed.load(SeqCst) {
            return Err(Error::Closed);
        }
        (self.board.failure()).map_or(Ok(()), |failure| Err(self.failed(failure)))
    }

    #[cold]
    fn failed(&self, Failure { waiter, absent }: Failure) -> Error {
        let name = self.name(bit(waiter));
        let cause = match (absent == bit(waiter), self.dead()) {
            (false, _) => format!(
                "a stream of {name} waited in vain ({})",
                self.explain(absent)
            ),
            (true, 0) => format!("an error broke off a collective on {name}"),
            (true, dead) => self.explain(dead),
        };
        Error::Team(format!(
            "the team of {} has failed: {cause}. Its streams were released from their waits, so GPU \
             work since then may have read incomplete data. Form a new team of the ranks that remain",
            self.name(self.all()),
        ))
    }

    /// [`check`](Self::check), which also fails if one of `awaited` will never come.
    pub fn expect(&self, call: &str, awaited: Members) -> Result<()> {
        self.check()?;
        if awaited & self.gone() == 0 {
            return Ok(());
        }
        Err(Error::Team(format!(
            "{call} in the team of {} cannot complete: {}. Form a new team of the ranks that remain",
            self.name(self.all()),
            self.explain(awaited),
        )))
    }

    pub fn pause(&self, call: &str, awaited: Members, wait: &mut Wait) -> Result<()> {
        self.expect(call, awaited)?;
        wait.pause(call, || self.name(awaited))
    }

    /// Returns the round once every member has arrived. After an error this one never was there.
    pub fn meet(&self, call: &str, meeting: Meeting, wait: &mut Wait) -> Result<u32> {
        self.check()?;
        let (me, all) = (bit(self.me), self.all());
        let round = loop {
            match meeting.arrive(me, all) {
                Some(round) => break round,
                None => self.pause(call, all & !meeting.state().1, wait)?,
            }
        };
        loop {
            let (now, arrived) = meeting.state();
            if now != round {
                return Ok(round);
            }
            if let Err(error) = self.pause(call, all & !arrived, wait)
                && meeting.withdraw(me, round)
            {
                return Err(error);
            }
        }
    }

    /// Meets, and returns the round and every member's note. One thread at a time may be in a room.
    pub fn gather(
        &self,
        call: &str,
        room: Room,
        note: &Note,
        wait: &mut Wait,
    ) -> Result<(u32, Vec<Note>)> {
        let meeting = self.board.meeting(room);
        let own = self.board.note(room, meeting.state().0, self.me);
        (own.iter().zip(note)).for_each(|(word, &value)| word.store(value, SeqCst));
        let round = self.meet(call, meeting, wait)?;
        let read = |member| {
            let words = self.board.note(room, round, member);
            std::array::from_fn(|i| words[i].load(SeqCst))
        };
        Ok((round, each(self.all()).map(read).collect()))
    }

    /// The lanes that this member has used.
    pub fn lanes(&self) -> MutexGuard<'_, FxHashMap<Purpose, usize>> {
        lock(&self.lanes)
    }

    pub fn lane(&self, call: &str, purpose: Purpose, wait: &mut Wait) -> Result<usize> {
        if let Some(&lane) = self.lanes().get(&purpose) {
            return Ok(lane);
        }
        let claimed = loop {
            match self.board.claim_lane(purpose.key()) {
                Ok(claimed) => break claimed,
                // Not `self.pause`: a member that has finished and gone is no fault here.
                Err(()) => wait.pause(call, || self.name(self.others()))?,
            }
        };
        let lane = claimed.ok_or_else(|| {
            Error::Invalid(format!(
                "a team can have {LANES} channels in use, with barriers and signals counted apart: \
                 use fewer, or free the tensors whose handles have used some"
            ))
        })?;
        self.lanes().insert(purpose, lane);
        Ok(lane)
    }

    /// Frees the lanes of a rendezvous of which every member has let go.
    pub fn free_lanes(&self, scope: u64) {
        for (purpose, lane) in self.lanes().extract_if(|purpose, _| purpose.scope == scope) {
            self.board.free_lane(lane, purpose.key());
        }
    }
}
