//! A team's control block: the shared memory on which its members meet. No outsider has it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use pinhold_ipc::Doing;
use pinhold_os::{PageFile, Words, page_size};

use crate::error::Result;
use crate::flags::{Flags, SLOTS};

/// The most ranks in a team.
pub const MOST_MEMBERS: usize = 32;
const PAYLOAD_WORDS: usize = 16;

/// What a member brings to a barrier.
pub(crate) type Payload = [u64; PAYLOAD_WORDS];
/// Some members, with a bit for each.
pub(crate) type Members = u32;

/// The first word of a payload in [`BarrierId::Gather`]: which call the member is in.
pub(crate) const IN_RENDEZVOUS: u64 = 1;
pub(crate) const IN_GATHER: u64 = 2;

pub(crate) fn bit(member: usize) -> Members {
    1 << member
}

pub(crate) fn each(members: Members) -> impl Iterator<Item = usize> {
    (0..Members::BITS as usize).filter(move |&member| members & bit(member) != 0)
}

/// The barriers that are not a channel's.
#[derive(Clone, Copy)]
pub(crate) enum BarrierId {
    Join,
    Gather,
    Confirm,
}

// Where things are, in words. Those that are written often have a cache line each.
const LINE: usize = 8;
const FAILURE: usize = 0;
const LEFT: usize = 1;
const SLOT_LOCK: usize = 2;
const BARRIERS: usize = LINE;
const PAYLOADS: usize = BARRIERS + 3 * LINE;
const SLOT_KEYS: usize = PAYLOADS + 3 * 2 * MOST_MEMBERS * PAYLOAD_WORDS;
const SLOT_BARRIERS: usize = SLOT_KEYS + SLOTS;
const WORDS: usize = SLOT_BARRIERS + SLOTS;

pub(crate) struct ControlBlock {
    words: Words<AtomicU64>,
    pub flags: Arc<Flags>,
}

/// Why a team has failed: the stream of `waiter` waited for `absent` in vain, or, if that is
/// the waiter itself, it aborted a collective. `absent` is never empty.
#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub waiter: usize,
    pub absent: Members,
}

/// A round number, and the members that have arrived in that round. The last to arrive starts the
/// next, and until then any can withdraw. So a round happens for every member or for none.
#[derive(Clone, Copy)]
pub(crate) struct Barrier<'a>(&'a AtomicU64);

impl Barrier<'_> {
    pub fn state(self) -> (u32, Members) {
        let word = self.0.load(SeqCst);
        ((word >> 32) as u32, word as Members)
    }

    /// The round that `member` is now in. `None` if another of its threads is in it.
    pub fn arrive(self, member: Members, all: Members) -> Option<u32> {
        let step = |word: u64| match word as Members {
            arrived if arrived & member != 0 => None,
            arrived if arrived | member == all => Some(((word >> 32) + 1) << 32),
            _ => Some(word | u64::from(member)),
        };
        let before = self.0.fetch_update(SeqCst, SeqCst, step).ok()?;
        Some((before >> 32) as u32)
    }

    /// False if the round has happened.
    pub fn withdraw(self, member: Members, round: u32) -> bool {
        let step = |word: u64| ((word >> 32) as u32 == round).then(|| word & !u64::from(member));
        self.0.fetch_update(SeqCst, SeqCst, step).is_ok()
    }
}

impl ControlBlock {
    fn word_bytes() -> usize {
        (8 * WORDS).next_multiple_of(page_size())
    }

    /// A new control block, and a descriptor for the other members.
    pub fn create(members: usize) -> Result<(Self, OwnedFd)> {
        const STEP: &str = "making a team's control block";
        let (file, _) = PageFile::sealed(Self::word_bytes() + Flags::bytes(members)).doing(STEP)?;
        let share = || file.share().doing(STEP);
        Ok((Self::open(share()?, members)?, share()?))
    }

    pub fn open(file: OwnedFd, members: usize) -> Result<Self> {
        const STEP: &str = "mapping a team's control block";
        let len = Self::word_bytes() + Flags::bytes(members);
        let (file, all) = PageFile::received(file, len).doing(STEP)?;
        let (words, flags) = all.split_at(Self::word_bytes());
        Ok(Self {
            words: Words::map(&file, words).doing(STEP)?,
            flags: Arc::new(Flags {
                words: Words::map(&file, flags).doing(STEP)?,
                members,
            }),
        })
    }

    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        let word = self.words[FAILURE].load(SeqCst);
        (word != 0).then(|| Failure {
            waiter: (word >> 32) as usize % self.flags.members,
            absent: word as Members,
        })
    }

    /// The first failure stands.
    pub fn fail(&self, Failure { waiter, absent }: Failure) {
        let word = (waiter as u64) << 32 | u64::from(absent);
        let _ = self.words[FAILURE].compare_exchange(0, word, SeqCst, SeqCst);
    }

    pub fn left(&self) -> Members {
        self.words[LEFT].load(SeqCst) as Members
    }

    pub fn leave(&self, member: Members) {
        self.words[LEFT].fetch_or(member.into(), SeqCst);
    }

    pub fn barrier(&self, id: BarrierId) -> Barrier<'_> {
        Barrier(&self.words[BARRIERS + LINE * id as usize])
    }

    /// Rounds take turns at two sets of payloads, so a quick member cannot overwrite one that a
    /// slow member has yet to read.
    pub fn payload(&self, id: BarrierId, round: u32, member: usize) -> &[AtomicU64] {
        let set = 2 * id as usize + round as usize % 2;
        &self.words[PAYLOADS + PAYLOAD_WORDS * (set * MOST_MEMBERS + member)..][..PAYLOAD_WORDS]
    }

    pub fn slot_barrier(&self, slot: usize) -> Barrier<'_> {
        Barrier(&self.words[SLOT_BARRIERS + slot])
    }

    /// The signal slot of `key`, which is not 0. The first member to ask chooses it. `Err` if
    /// another is choosing, and `None` if every slot is in use.
    pub fn assign_slot(&self, key: u64) -> std::result::Result<Option<usize>, ()> {
        let (lock, keys) = (&self.words[SLOT_LOCK], &self.words[SLOT_KEYS..][..SLOTS]);
        lock.compare_exchange(0, 1, SeqCst, SeqCst).map_err(drop)?;
        let find = |wanted| keys.iter().position(|key| key.load(SeqCst) == wanted);
        let slot = find(key).or_else(|| {
            let slot = find(0)?;
            self.flags.reset(slot);
            keys[slot].store(key, SeqCst);
            Some(slot)
        });
        lock.store(0, SeqCst);
        Ok(slot)
    }

    /// Frees the slot, unless another member has. No member may use `key` any more.
    pub fn free_slot(&self, slot: usize, key: u64) {
        let _ = self.words[SLOT_KEYS + slot].compare_exchange(key, 0, SeqCst, SeqCst);
    }

    #[cfg(test)]
    pub fn words(&self) -> &[AtomicU64] {
        &self.words[..WORDS]
    }
}
