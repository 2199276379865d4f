//! One member's side of a control block: waiting at barriers, and naming those who do not come.
//!
//! Nothing here calls the driver, or waits with a lock held, because the watchdog shares it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use pinhold_ipc::liveness::Liveness;
use pinhold_os::sync::{Mutex, MutexGuard, lock};
use rustc_hash::FxHashMap;

use crate::control_block::{
    Barrier, BarrierId, ControlBlock, Failure, Members, Payload, bit, each,
};
use crate::error::{Error, Result, ranks};
use crate::flags::SLOTS;
use crate::wait::Wait;

/// What a signal slot is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SlotKey {
    /// 1 for the team, 2 for pinhold, and otherwise [`scope_of`] a rendezvous.
    pub scope: u64,
    pub number: u16,
    pub is_barrier: bool,
}

/// Every member knows a rendezvous by the round in which it happened.
pub(crate) fn scope_of(round: u32) -> u64 {
    1 << 32 | u64::from(round)
}

impl SlotKey {
    fn to_word(self) -> u64 {
        self.scope << 17 | u64::from(self.number) << 1 | u64::from(self.is_barrier)
    }
}

pub(crate) struct Member {
    /// In the rank table. Messages use this one.
    pub rank: usize,
    /// `None` for this member.
    pub liveness: Option<Arc<Liveness>>,
}

pub(crate) struct Membership {
    pub control: ControlBlock,
    pub me: usize,
    pub members: Vec<Member>,
    pub is_closed: AtomicBool,
    slots: Mutex<FxHashMap<SlotKey, usize>>,
}

impl Membership {
    pub fn new(control: ControlBlock, me: usize, members: Vec<Member>) -> Self {
        Self {
            control,
            me,
            members,
            is_closed: false.into(),
            slots: Mutex::default(),
        }
    }

    pub fn all(&self) -> Members {
        Members::MAX >> (Members::BITS as usize - self.members.len())
    }

    pub fn others(&self) -> Members {
        self.all() & !bit(self.me)
    }

    pub fn select(&self, is_chosen: impl Fn(usize) -> bool) -> Members {
        each(self.all()).filter(|&m| is_chosen(m)).map(bit).sum()
    }

    pub fn name(&self, members: Members) -> String {
        ranks(each(members & self.all()).map(|member| self.members[member].rank))
    }

    fn dead(&self) -> Members {
        self.select(|m| (self.members[m].liveness.as_ref()).is_some_and(|l| l.is_dead()))
    }

    /// The members that will never come again.
    pub fn gone(&self) -> Members {
        (self.dead() | self.control.left()) & self.others()
    }

    /// The members that have left, and could form another team.
    pub fn departed(&self) -> Members {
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
        (self.control.failure()).map_or(Ok(()), |failure| Err(self.failed(failure)))
    }

    #[cold]
    fn failed(&self, Failure { waiter, absent }: Failure) -> Error {
        // Another member's watchdog may have seen a death before this one's has.
        (self.members.iter().flat_map(|member| &member.liveness)).for_each(|each| each.poll());
        let (name, why) = (self.name(bit(waiter)), self.explain(absent));
        let cause = match (absent == bit(waiter), self.dead()) {
            (false, _) => format!("a stream of {name} waited in vain ({why})"),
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
    pub fn wait_at(&self, call: &str, barrier: Barrier, wait: &mut Wait) -> Result<u32> {
        self.check()?;
        let (me, all) = (bit(self.me), self.all());
        let round = loop {
            match barrier.arrive(me, all) {
                Some(round) => break round,
                None => self.pause(call, all & !barrier.state().1, wait)?,
            }
        };
        loop {
            let (now, arrived) = barrier.state();
            if now != round {
                return Ok(round);
            }
            if let Err(error) = self.pause(call, all & !arrived, wait)
                && barrier.withdraw(me, round)
            {
                return Err(error);
            }
        }
    }

    /// Waits at a barrier, and returns the round and every member's payload. One thread at a time
    /// may be at each.
    pub fn gather(
        &self,
        call: &str,
        id: BarrierId,
        payload: &Payload,
        wait: &mut Wait,
    ) -> Result<(u32, Vec<Payload>)> {
        let barrier = self.control.barrier(id);
        let own = self.control.payload(id, barrier.state().0, self.me);
        (own.iter().zip(payload)).for_each(|(word, &value)| word.store(value, SeqCst));
        let round = self.wait_at(call, barrier, wait)?;
        let read = |member| {
            let words = self.control.payload(id, round, member);
            std::array::from_fn(|i| words[i].load(SeqCst))
        };
        Ok((round, each(self.all()).map(read).collect()))
    }

    /// The round and every member's payload, if all are in the same kind of call.
    pub fn gather_in_call(
        &self,
        call: &str,
        payload: &Payload,
        wait: &mut Wait,
    ) -> Result<(u32, Vec<Payload>)> {
        let (round, payloads) = self.gather(call, BarrierId::Gather, payload, wait)?;
        match self.select(|member| payloads[member][0] != payload[0]) {
            0 => Ok((round, payloads)),
            elsewhere => Err(Error::Team(format!(
                "{call} met another kind of call on {}: make the same calls in the same order",
                self.name(elsewhere)
            ))),
        }
    }

    /// The slots that this member has used.
    pub fn slots(&self) -> MutexGuard<'_, FxHashMap<SlotKey, usize>> {
        lock(&self.slots)
    }

    pub fn slot(&self, call: &str, key: SlotKey, wait: &mut Wait) -> Result<usize> {
        if let Some(&slot) = self.slots().get(&key) {
            return Ok(slot);
        }
        let assigned = loop {
            match self.control.assign_slot(key.to_word()) {
                Ok(assigned) => break assigned,
                // Not `self.pause`: a member that has finished and gone is no fault here.
                Err(()) => wait.pause(call, || self.name(self.others()))?,
            }
        };
        let slot = assigned.ok_or_else(|| {
            Error::Invalid(format!(
                "a team can have {SLOTS} channels in use, with barriers and signals counted apart: \
                 use fewer, or free the tensors whose handles have used some"
            ))
        })?;
        self.slots().insert(key, slot);
        Ok(slot)
    }

    /// Frees the slots of a rendezvous of which every member has let go.
    pub fn free_slots(&self, scope: u64) {
        for (key, slot) in self.slots().extract_if(|key, _| key.scope == scope) {
            self.control.free_slot(slot, key.to_word());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::control_block::MOST_MEMBERS;
    use crate::fuzz;

    #[test]
    fn a_call_on_a_corrupt_control_block_ends_with_a_result_or_a_teams_error() {
        let (mut rng, mut outcomes) = (fastrand::Rng::with_seed(1), [0; 2]);
        for _ in 0..300 {
            let size = [1, 2, 3, MOST_MEMBERS][rng.usize(..4)];
            let (control, _) = ControlBlock::create(size).unwrap();
            for word in control.words() {
                word.store(fuzz::word(&mut rng) * rng.u64(..2), SeqCst);
            }
            let members = (0..size).map(|rank| Member {
                rank,
                liveness: None,
            });
            let membership = Membership::new(control, rng.usize(..size), members.collect());
            let mut never = || false;
            let wait = &mut Wait::new(Duration::from_micros(100), &mut never);
            let key = SlotKey {
                scope: 1,
                number: rng.u16(..),
                is_barrier: true,
            };
            let gathered =
                membership.gather("a call", BarrierId::Gather, &Payload::default(), wait);
            let slot = membership.slot("a call", key, wait);
            for result in [
                gathered.map(|(_, payloads)| payloads.len() == size),
                slot.map(|l| l < SLOTS),
            ] {
                outcomes[usize::from(result.is_ok())] += 1;
                assert!(matches!(result, Ok(true) | Err(Error::Team(_))));
            }
        }
        assert!(outcomes[0] > 0 && outcomes[1] > 0);
    }
}
