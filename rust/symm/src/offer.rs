//! What each member brings to a rendezvous, and the checks on what the others have brought.

use pinhold_core::driver::GRANULE;
use pinhold_core::parts::GRAIN;

use crate::control_block::{IN_RENDEZVOUS, Payload};

/// The word of a payload that names an earlier rendezvous, in place of an offer.
const SCOPE: usize = 13;

/// A payload that proposes to keep the rendezvous of this scope.
pub(crate) fn payload_to_keep(scope: u64) -> Payload {
    let mut payload = Payload::default();
    (payload[0], payload[SCOPE]) = (IN_RENDEZVOUS, scope);
    payload
}

pub(crate) fn is_to_keep(payload: &Payload) -> bool {
    payload[SCOPE] != 0
}

/// Bytes in a member's segment.
#[derive(Clone, Copy, Default)]
pub(crate) struct Part {
    /// The segment's lease, or 0 for a signal pad that was not asked for.
    pub segment: u64,
    pub segment_len: u64,
    pub offset: u64,
    pub size: u64,
}

/// What a member brings. One that could not get ready brings the default, so that none waits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offer {
    pub lease: u64,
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
    pub fn available(&self) -> u64 {
        self.parts[0].size - self.start
    }

    pub fn to_payload(self) -> Payload {
        let mut payload = Payload::default();
        payload[..3].copy_from_slice(&[IN_RENDEZVOUS, self.lease, self.has_new_segment.into()]);
        let parts = self
            .parts
            .map(|p| [p.segment, p.segment_len, p.offset, p.size]);
        payload[3..11].copy_from_slice(parts.as_flattened());
        (payload[11], payload[12]) = (self.start, self.len);
        payload
    }

    /// `None` unless the member is ready, and each part lies within its segment.
    pub fn from_payload(payload: &Payload) -> Option<Self> {
        let parts = [3, 7].map(|at| Part {
            segment: payload[at],
            segment_len: payload[at + 1],
            offset: payload[at + 2],
            size: payload[at + 3],
        });
        let [buffer, pad] = parts;
        let has_no_pad = pad.segment == 0 && pad.size == 0;
        let pad_is_sound = has_no_pad || pad.segment != 0 && pad.is_sound();
        let start = payload[11];
        let buffer_is_sound =
            buffer.segment != 0 && buffer.is_sound() && start < buffer.size.max(1);
        (buffer_is_sound && pad_is_sound).then_some(Self {
            lease: payload[1],
            has_new_segment: payload[2] != 0,
            parts,
            start,
            len: payload[12],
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
        assert!(Offer::from_payload(&offer.to_payload()).is_some());
        assert!(Offer::from_payload(&Offer::default().to_payload()).is_none());
        let start = part.size;
        assert!(Offer::from_payload(&Offer { start, ..offer }.to_payload()).is_none());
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
                let mut payload = offer.to_payload();
                payload[first + field] = value;
                assert!(
                    Offer::from_payload(&payload).is_none(),
                    "{first} {field} {value}"
                );
            }
        }
    }

    #[test]
    fn a_random_offer_is_refused_or_lies_in_its_segments() {
        let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..200_000 {
            let mut payload: Payload = std::array::from_fn(|_| crate::fuzz::word(&mut rng));
            if rng.bool() {
                (payload[7], payload[10]) = (0, 0);
            }
            payload[11] = 0;
            let parts = Offer::from_payload(&payload)
                .into_iter()
                .flat_map(|o| o.parts);
            for part in parts.filter(|part| part.segment != 0) {
                let end = u128::from(part.offset) + u128::from(part.size);
                assert!(end <= part.segment_len.into() && part.offset < part.segment_len);
                accepted += 1;
            }
        }
        assert!(accepted > 100);
    }
}
