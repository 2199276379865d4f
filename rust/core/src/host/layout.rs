//! What a new segment is to be made of.

use super::page_map::Offsets;

/// Which old bytes a new segment becomes the home of.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// All of them.
    Join,
    /// None.
    #[default]
    Stitch,
    /// Those that are free: the end of a page, in which its first block begins.
    AfterRounding,
}

/// The pages of a new segment: `before`, any new ones, `after`.
#[derive(Default)]
pub(super) struct Layout {
    pub before: Vec<Offsets>,
    pub after: Vec<Offsets>,
    /// The free bytes among them that the request counts on.
    pub free: Vec<Offsets>,
    pub kind: Kind,
    /// The fewest new bytes that serve the request.
    pub needed: usize,
    /// The new bytes to take if there is room.
    pub wanted: usize,
}

impl Layout {
    pub fn old_pages(&self) -> impl Iterator<Item = Offsets> {
        self.before.iter().chain(&self.after).copied()
    }

    /// The bytes whose home it becomes.
    pub fn moved(&self) -> Vec<Offsets> {
        match self.kind {
            Kind::Join => self.old_pages().collect(),
            Kind::Stitch => Vec::new(),
            Kind::AfterRounding => self.free.clone(),
        }
    }

    pub fn old_bytes(&self) -> usize {
        self.old_pages().map(|pages| pages.len).sum()
    }
}
