//! What each member brings to a rendezvous, and the checks on what the others have brought.

use pinhold_core::device::GRANULE;
use pinhold_core::parts::GRAIN;

use crate::board::Note;
use crate::team::IN_RENDEZVOUS;

/// The word of a note that names an earlier rendezvous, in place of an offer.
const SCOPE: usize = 13;

/// A note that proposes to keep the rendezvous of this scope.
pub(crate) fn note_to_keep(scope: u64) -> Note {
    let mut note = Note::default();
    (note[0], note[SCOPE]) = (IN_RENDEZVOUS, scope);
    note
}

pub(crate) fn is_to_keep(note: &Note) -> bool {
    note[SCOPE] != 0
}

/// Bytes in a member's segment.
#[derive(Clone, Copy, Default)]
pub(crate) struct Part {
    /// The segment's ticket, or 0 for a signal pad that was not asked for.
    pub segment: u64,
    pub segment_len: u64,
    pub offset: u64,
    pub size: u64,
}

/// What a member brings. One that could not get ready brings the default, so that none waits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offer {
    pub ticket: u64,
    pub has_new_segment: bool,
    /// The buffer, and the signal pad.
    pub parts: [Part; 2],
    /// Where in the buffer the member's side starts, and how much of it the member has asked for.
    pub start: u64,
    pub len: u64,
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
    /// The bytes from the start of the side to the end of the buffer.
    pub fn room(&self) -> u64 {
        self.parts[0].size - self.start
    }

    pub fn to_note(self) -> Note {
        let mut note = Note::default();
        note[..3].copy_from_slice(&[IN_RENDEZVOUS, self.ticket, self.has_new_segment.into()]);
        let parts = self
            .parts
            .map(|p| [p.segment, p.segment_len, p.offset, p.size]);
        note[3..11].copy_from_slice(parts.as_flattened());
        (note[11], note[12]) = (self.start, self.len);
        note
    }

    /// `None` unless the member is ready, and each part lies within its segment.
    pub fn from_note(note: &Note) -> Option<Self> {
        let parts = [3, 7].map(|at| Part {
            segment: note[at],
            segment_len: note[at + 1],
            offset: note[at + 2],
            size: note[at + 3],
        });
        let [buffer, pad] = parts;
        let has_no_pad = pad.segment == 0 && pad.size == 0;
        let pad_is_sound = has_no_pad || pad.segment != 0 && pad.is_sound();
        let start = note[11];
        let buffer_is_sound =
            buffer.segment != 0 && buffer.is_sound() && start < buffer.size.max(1);
        (buffer_is_sound && pad_is_sound).then_some(Self {
            ticket: note[1],
            has_new_segment: note[2] != 0,
            parts,
            start,
            len: note[12],
        })
    }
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
        let start = part.size;
        assert!(Offer::from_note(&Offer { start, ..offer }.to_note()).is_none());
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
            note[11] = 0;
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
