//! What a new segment is to be made of.

use super::page_map::Offsets;

/// The pages of a new segment: `before`, any new ones, `after`.
#[derive(Default)]
pub(super) struct Layout {
    pub before: Vec<Offsets>,
    pub after: Vec<Offsets>,
    /// The free bytes among them that the request counts on.
    pub free: Vec<Offsets>,
    /// Whether it becomes their home.
    pub is_join: bool,
    /// The fewest new bytes that serve the request.
    pub needed: usize,
    /// The new bytes to take if there is room.
    pub wanted: usize,
}

impl Layout {
    pub fn old_pages(&self) -> impl Iterator<Item = Offsets> {
        self.before.iter().chain(&self.after).copied()
    }

    pub fn old_bytes(&self) -> usize {
        self.old_pages().map(|pages| pages.len).sum()
    }
}
