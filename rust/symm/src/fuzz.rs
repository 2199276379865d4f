//! What a damaged peer might send.

use fastrand::Rng;

/// Mostly near zero or a power of two, where checks go wrong.
pub(crate) fn word(rng: &mut Rng) -> u64 {
    let power = 1u64.unbounded_shl(rng.u32(..=64));
    match rng.u8(..4) {
        0 => rng.u64(..),
        1 => power.wrapping_sub(rng.u64(..3) << rng.u32(..=21)),
        2 => power,
        _ => rng.u64(..3),
    }
}
