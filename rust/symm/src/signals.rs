//! Barriers and signals, on the host and in stream order.

use pinhold_core::driver::{Step, StreamRef};
use smallvec::SmallVec;

use crate::control_block::{Members, bit, each};
use crate::endpoint::Reference;
use crate::error::{Error, Result};
use crate::flags::{Transition, write};
use crate::membership::SlotKey;
use crate::team::{Handle, Team};
use crate::wait::Wait;
use crate::watchdog::status_for;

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

/// What a member does on a channel. Ranks are the team's.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// Waits for every member's barrier of the same form.
    Barrier,
    /// Signals a member, once it has taken the previous signal.
    Put(usize),
    /// Waits for a member's signal, and takes it.
    Take(usize),
}

/// An operation that has been checked, and has a slot.
struct Prepared {
    slot: usize,
    others: Members,
    /// Keeps a rendezvous, and so its slot.
    pairing: Option<Reference>,
}

impl Operation {
    fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Put(_) => "put_signal",
            Self::Take(_) => "wait_signal",
        }
    }

    /// Does it on the host, which waits. A call that times out has had no effect.
    pub fn perform(self, team: &Team, channel: Channel, wait: &mut Wait) -> Result<()> {
        let (membership, call) = (&team.membership, self.name());
        let prepared = self.prepare(team, channel, wait)?;
        let Some(transition) = self.transition(team, prepared.slot) else {
            let barrier = membership.control.slot_barrier(prepared.slot);
            return membership.wait_at(call, barrier, wait).map(drop);
        };
        while !transition.attempt() {
            if let Err(error) = membership.pause(call, prepared.others, wait) {
                // The other member may have done its part just before it went.
                if !matches!(error, Error::Team(_)) || !transition.attempt() {
                    return Err(error);
                }
                break;
            }
        }
        // A stream that was released writes its flags as if all were well.
        membership.check()
    }

    /// Does it in the order of `stream`, which may be capturing. The timeout counts from when the
    /// stream gets there. If it passes, the team fails.
    pub fn enqueue(
        self,
        team: &Team,
        channel: Channel,
        stream: StreamRef,
        wait: &mut Wait,
    ) -> Result<()> {
        let prepared = self.prepare(team, channel, wait)?;
        let (slot, others) = (prepared.slot, prepared.others);
        let (flags, me) = (&team.membership.control.flags, team.membership.me);
        let transition = self.transition(team, slot);
        // A barrier has its status where this member would signal itself.
        let status = transition.unwrap_or(flags.put(slot, me, me)).status;
        let mut steps = SmallVec::<[Step; 32]>::new();
        steps.push(write(status, status_for(wait.timeout())));
        if let Some(transition) = transition {
            steps.extend(transition.steps());
        } else {
            steps.extend(each(others).flat_map(|to| flags.put(slot, me, to).steps()));
            steps.extend(each(others).flat_map(|from| flags.take(slot, from, me).steps()));
        }
        steps.push(write(status, 0));

        let heap = team.heap();
        let stream = heap.gpu.driver.resolve(stream)?;
        if others != 0 {
            heap.gpu.driver.enqueue(stream, &steps)?;
        }
        let used = std::iter::once(&team.reference).chain(&prepared.pairing);
        heap.hold(stream, |_| used.map(|reference| reference.id).collect())?;
        Ok(())
    }

    fn transition(self, team: &Team, slot: usize) -> Option<Transition<'_>> {
        let (flags, me) = (&team.membership.control.flags, team.membership.me);
        match self {
            Self::Barrier => None,
            Self::Put(to) => Some(flags.put(slot, me, to)),
            Self::Take(from) => Some(flags.take(slot, from, me)),
        }
    }

    fn prepare(self, team: &Team, channel: Channel, wait: &mut Wait) -> Result<Prepared> {
        team.check()?;
        let (membership, call) = (&team.membership, self.name());
        let others = match self {
            Self::Barrier => membership.others(),
            Self::Put(other) | Self::Take(other) if other == membership.me => {
                return Err(Error::Invalid(format!(
                    "{call} was given this member's own rank, {other}: name another member"
                )));
            }
            Self::Put(other) | Self::Take(other) => bit(team.member(other)?),
        };
        // A signal outlives its sender.
        if !matches!(self, Self::Take(_)) {
            membership.expect(call, others)?;
        }
        let (scope, number, pairing) = match channel {
            Channel::Team(number) => (1, number, None),
            Channel::Internal => (2, 0, None),
            Channel::Of(handle, number) => {
                let (reference, scope) =
                    team.reference_pairing(handle, |pairing, _| pairing.scope)?;
                (scope, number, Some(reference))
            }
        };
        let key = SlotKey {
            scope,
            number,
            is_barrier: matches!(self, Self::Barrier),
        };
        Ok(Prepared {
            slot: membership.slot(call, key, wait)?,
            others,
            pairing,
        })
    }
}
