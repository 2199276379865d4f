//! A team's board: the shared memory on which its members meet. No outsider has it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use pinhold_os::{Extent, PageFile, Words, page_size};

use crate::Result;
use crate::error::Doing;
use crate::flags::{Flags, LANES};

/// The most ranks in a team.
pub const MOST_MEMBERS: usize = 32;
const NOTE_WORDS: usize = 16;

/// What a member brings to a meeting.
pub(crate) type Note = [u64; NOTE_WORDS];
/// Some members, with a bit for each.
pub(crate) type Members = u32;

/// The meetings that are not a channel's.
#[derive(Clone, Copy)]
pub(crate) enum Room {
    Join,
    Gather,
    Confirm,
}

// Where things are, in words. Those that are written often have a cache line each.
const LINE: usize = 8;
const FAILURE: usize = 0;
const LEFT: usize = 1;
const LANE_LOCK: usize = 2;
const ROOMS: usize = LINE;
const NOTES: usize = ROOMS + 3 * LINE;
const LANE_KEYS: usize = NOTES + 3 * 2 * MOST_MEMBERS * NOTE_WORDS;
const LANE_MEETINGS: usize = LANE_KEYS + LANES;
const WORDS: usize = LANE_MEETINGS + LANES;

pub(crate) struct Board {
    words: Words<AtomicU64>,
    pub flags: Arc<Flags>,
}

/// Why a team has failed: the stream of `waiter` waited for `absent` in vain, or, if that is
/// the waiter itself, it broke off a collective. `absent` is never empty.
#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub waiter: usize,
    pub absent: Members,
}

/// A round number, and the members that have arrived in that round. The last to arrive starts the
/// next, and until then any can withdraw. So a round happens for every member or for none.
#[derive(Clone, Copy)]
pub(crate) struct Meeting<'a>(&'a AtomicU64);

impl Meeting<'_> {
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

impl Board {
    fn word_bytes() -> usize {
        (8 * WORDS).next_multiple_of(page_size())
    }

    /// A new board, and a descriptor for the other members.
    pub fn create(members: usize) -> Result<(Self, OwnedFd)> {
        let made = PageFile::sealed(Self::word_bytes() + Flags::bytes(members));
        let made =
            made.and_then(|(file, all)| Ok((Self::map(&file, all, members)?, file.share()?)));
        made.doing("making a team's board")
    }

    pub fn open(file: OwnedFd, members: usize) -> Result<Self> {
        let checked = PageFile::received(file, Self::word_bytes() + Flags::bytes(members));
        let mapped = checked.and_then(|(file, all)| Self::map(&file, all, members));
        mapped.doing("mapping a team's board")
    }

    fn map(file: &PageFile, all: Extent, members: usize) -> std::io::Result<Self> {
        let (words, flags) = all.split_at(Self::word_bytes());
        Ok(Self {
            words: Words::map(file, words)?,
            flags: Arc::new(Flags {
                words: Words::map(file, flags)?,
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

    pub fn meeting(&self, room: Room) -> Meeting<'_> {
        Meeting(&self.words[ROOMS + LINE * room as usize])
    }

    /// Rounds take turns at two sets of notes, so a quick member cannot overwrite one that a slow
    /// member has yet to read.
    pub fn note(&self, room: Room, round: u32, member: usize) -> &[AtomicU64] {
        let set = 2 * room as usize + round as usize % 2;
        &self.words[NOTES + NOTE_WORDS * (set * MOST_MEMBERS + member)..][..NOTE_WORDS]
    }

    pub fn lane_meeting(&self, lane: usize) -> Meeting<'_> {
        Meeting(&self.words[LANE_MEETINGS + lane])
    }

    /// The lane of `key`, which is not 0. The first member to ask chooses it. `Err` if another is
    /// choosing, and `None` if every lane is in use.
    pub fn claim_lane(&self, key: u64) -> std::result::Result<Option<usize>, ()> {
        let (lock, keys) = (&self.words[LANE_LOCK], &self.words[LANE_KEYS..][..LANES]);
        lock.compare_exchange(0, 1, SeqCst, SeqCst).map_err(drop)?;
        let find = |wanted| keys.iter().position(|key| key.load(SeqCst) == wanted);
        let lane = find(key).or_else(|| {
            let lane = find(0)?;
            self.flags.reset(lane);
            keys[lane].store(key, SeqCst);
            Some(lane)
        });
        lock.store(0, SeqCst);
        Ok(lane)
    }

    /// Frees the lane, unless another member has. No member may use `key` any more.
    pub fn free_lane(&self, lane: usize, key: u64) {
        let _ = self.words[LANE_KEYS + lane].compare_exchange(key, 0, SeqCst, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::seat::{Member, Purpose, Seat};
    use crate::{Error, Wait, fuzz};

    #[test]
    fn a_call_on_a_scribbled_board_ends_with_a_result_or_a_teams_error() {
        let (mut rng, mut outcomes) = (fastrand::Rng::with_seed(1), [0; 2]);
        for _ in 0..300 {
            let size = [1, 2, 3, MOST_MEMBERS][rng.usize(..4)];
            let (board, _) = Board::create(size).unwrap();
            for word in &board.words[..WORDS] {
                word.store(fuzz::word(&mut rng) * rng.u64(..2), SeqCst);
            }
            let members = (0..size).map(|rank| Member { rank, life: None });
            let seat = Seat::new(board, rng.usize(..size), members.collect());
            let mut never = || false;
            let wait = &mut Wait::new(Duration::from_micros(100), &mut never);
            let purpose = Purpose {
                scope: 1,
                number: rng.u16(..),
                is_barrier: true,
            };
            let met = seat.gather("a call", Room::Gather, &Note::default(), wait);
            let lane = seat.lane("a call", purpose, wait);
            for result in [
                met.map(|(_, notes)| notes.len() == size),
                lane.map(|l| l < LANES),
            ] {
                outcomes[usize::from(result.is_ok())] += 1;
                assert!(matches!(result, Ok(true) | Err(Error::Team(_))));
            }
        }
        assert!(outcomes[0] > 0 && outcomes[1] > 0);
    }
}
