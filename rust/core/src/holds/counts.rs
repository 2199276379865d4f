//! Counting a block's holds, and bytes by what holds them.

use crate::types::Hold;

/// How many holds of each kind a block has. Its bytes may be reused once all are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holds {
    pub owners: u32,
    pub graphs: u32,
    pub collectives: u32,
    pub peers: u32,
    pub streams: u32,
}

impl Holds {
    pub const NONE: Self = Self {
        owners: 0,
        graphs: 0,
        collectives: 0,
        peers: 0,
        streams: 0,
    };
    /// Those of a new block.
    pub const OWNER: Self = Self {
        owners: 1,
        ..Self::NONE
    };

    pub fn is_empty(self) -> bool {
        self.primary().is_none()
    }

    #[inline]
    pub fn is_owned(self) -> bool {
        self.owners > 0
    }

    /// The kinds that it has, the longest first. So a block counts under a stream only if a wait
    /// would free it.
    #[inline]
    pub fn kinds(self) -> impl Iterator<Item = Hold> + Clone {
        let all = [
            (Hold::Owner, self.owners),
            (Hold::Graph, self.graphs),
            (Hold::Collective, self.collectives),
            (Hold::Peer, self.peers),
            (Hold::Stream, self.streams),
        ];
        (all.into_iter()).filter_map(|(hold, count)| (count > 0).then_some(hold))
    }

    /// The hold that the block's bytes count under.
    #[inline]
    pub fn primary(self) -> Option<Hold> {
        self.kinds().next()
    }
}

/// Bytes, by their primary hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct BytesByHold {
    by_primary: [usize; Hold::Collective as usize + 1],
    /// Those that a collective holds, whatever else does.
    pub in_flight: usize,
}

impl BytesByHold {
    pub fn of(&self, hold: Hold) -> usize {
        self.by_primary[hold as usize]
    }

    pub fn total(&self) -> usize {
        self.by_primary.iter().sum()
    }

    /// Counts a change in what holds `len` bytes.
    #[inline]
    pub fn shift(&mut self, len: usize, from: Holds, to: Holds) {
        if let Some(from) = from.primary() {
            self.by_primary[from as usize] -= len;
        }
        if let Some(to) = to.primary() {
            self.by_primary[to as usize] += len;
        }
        self.in_flight += usize::from(to.collectives > 0) * len;
        self.in_flight -= usize::from(from.collectives > 0) * len;
    }
}
