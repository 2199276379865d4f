//! A short soak.

use pinhold_suite::{Copier, Soak};

use crate::eventually;

pub fn threads_never_see_each_others_bytes<C: Copier + Sync>() {
    let soak = Soak::<C, 8>::open();
    soak.round(1, 3000, 1);
    soak.round(2, 30_000, 64);
    eventually(|| soak.leftover() == 0);
}
