//! Barriers and signals, on the host and in stream order.

use std::sync::atomic::Ordering::SeqCst;

use pinhold_core::driver::StreamRef;
use smallvec::SmallVec;

use crate::board::Members;
use crate::endpoint::Claim;
use crate::flags::{Cell, EMPTY, FULL, write};
use crate::seat::{Purpose, bit, each};
use crate::watchdog::status_for;
use crate::{Channel, Error, Result, Team, Wait};
use pinhold_core::driver::Step;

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

impl Operation {
    fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Put(_) => "put_signal",
            Self::Take(_) => "wait_signal",
        }
    }
}

/// An operation that has been checked, and has a lane.
struct Prepared {
    lane: usize,
    others: Members,
    /// Keeps a rendezvous, and so its lane.
    pairing: Option<Claim>,
}

impl Team {
    /// Does it on the host, which waits. A call that times out has had no effect.
    pub fn perform(&self, operation: Operation, channel: Channel, wait: &mut Wait) -> Result<()> {
        let (seat, call) = (&self.seat, operation.name());
        let prepared = self.prepare(operation, channel, wait)?;
        let Some((cell, from, to)) = self.signal(operation, prepared.lane) else {
            let meeting = seat.board.lane_meeting(prepared.lane);
            return seat.meet(call, meeting, wait).map(drop);
        };
        let turn = || cell.flag.compare_exchange(from, to, SeqCst, SeqCst).is_ok();
        while !turn() {
            if let Err(error) = seat.pause(call, prepared.others, wait) {
                // The other member may have done its part just before it went.
                if !matches!(error, Error::Team(_)) || !turn() {
                    return Err(error);
                }
                break;
            }
        }
        // A stream that was released writes its flags as if all were well.
        seat.check()
    }

    /// Does it in the order of `stream`, which may be capturing. The timeout counts from when the
    /// stream gets there. If it passes, the team fails.
    pub fn enqueue(
        &self,
        operation: Operation,
        channel: Channel,
        stream: StreamRef,
        wait: &mut Wait,
    ) -> Result<()> {
        let Prepared {
            lane,
            others,
            pairing,
        } = self.prepare(operation, channel, wait)?;
        let (flags, me) = (&self.seat.board.flags, self.seat.me);
        let status = match operation {
            Operation::Barrier => flags.cell(lane, me, me).sending,
            Operation::Put(to) => flags.cell(lane, me, to).sending,
            Operation::Take(from) => flags.cell(lane, from, me).receiving,
        };
        let mut steps = SmallVec::<[Step; 32]>::new();
        steps.push(write(status, status_for(wait.timeout())));
        if let Some((cell, from, to)) = self.signal(operation, lane) {
            steps.extend(cell.turn(from, to));
        } else {
            steps.extend(each(others).flat_map(|to| flags.cell(lane, me, to).turn(EMPTY, FULL)));
            steps.extend(each(others).flat_map(|of| flags.cell(lane, of, me).turn(FULL, EMPTY)));
        }
        steps.push(write(status, 0));

        let core = self.core();
        let stream = core.gpu.driver.resolve(stream)?;
        if others != 0 {
            core.gpu.driver.enqueue(stream, &steps)?;
        }
        let used = [Some(&self.claim), pairing.as_ref()].into_iter().flatten();
        core.hold_for(stream, used.map(|claim| claim.id).collect())
    }

    /// A signal's cell, and what its flag is turned from and to.
    fn signal(&self, operation: Operation, lane: usize) -> Option<(Cell<'_>, u32, u32)> {
        let (flags, me) = (&self.seat.board.flags, self.seat.me);
        match operation {
            Operation::Barrier => None,
            Operation::Put(to) => Some((flags.cell(lane, me, to), EMPTY, FULL)),
            Operation::Take(from) => Some((flags.cell(lane, from, me), FULL, EMPTY)),
        }
    }

    fn prepare(&self, operation: Operation, channel: Channel, wait: &mut Wait) -> Result<Prepared> {
        self.check()?;
        let (seat, call) = (&self.seat, operation.name());
        let others = match operation {
            Operation::Barrier => seat.others(),
            Operation::Put(other) | Operation::Take(other) if other == seat.me => {
                return Err(Error::Invalid(format!(
                    "{call} was given this member's own rank, {other}: name another member"
                )));
            }
            Operation::Put(other) | Operation::Take(other) => bit(self.member(other)?),
        };
        // A signal outlives its sender.
        if !matches!(operation, Operation::Take(_)) {
            seat.expect(call, others)?;
        }
        let (scope, number, pairing) = match channel {
            Channel::Team(number) => (1, number, None),
            Channel::Internal => (2, 0, None),
            Channel::Of(handle, number) => {
                let (claim, scope) = self.claim_pairing(handle, |pairing, _| pairing.scope)?;
                (scope, number, Some(claim))
            }
        };
        let purpose = Purpose {
            scope,
            number,
            is_barrier: matches!(operation, Operation::Barrier),
        };
        Ok(Prepared {
            lane: seat.lane(call, purpose, wait)?,
            others,
            pairing,
        })
    }
}
