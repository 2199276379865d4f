//! Runs of pages in a file.

use std::ops::Range;

use crate::memfd::{FileId, FileRange};

/// A run of pages in a [`PageFile`](crate::PageFile).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The file that it is in, unless that is the main one.
    pub(crate) file: Option<FileId>,
    pub(crate) offset: u64,
    /// Length in bytes.
    pub len: usize,
}

impl Extent {
    pub(crate) fn new(file: Option<FileId>, offset: u64, len: usize) -> Self {
        Self { file, offset, len }
    }

    /// The first `len` bytes, a multiple of the page size, and the rest.
    pub fn split_at(self, len: usize) -> (Self, Self) {
        assert!(len <= self.len, "an extent was split past its end");
        let rest = Self {
            offset: self.offset + len as u64,
            len: self.len - len,
            ..self
        };
        (Self { len, ..self }, rest)
    }

    /// Where it is, given the main file of its [`PageFile`](crate::PageFile).
    pub fn locate(self, main_file: FileId) -> FileRange {
        let (file, offset, len) = (self.file.unwrap_or(main_file), self.offset, self.len);
        FileRange { file, offset, len }
    }

    /// The parts of a row of extents that lie in `range` of the row.
    pub fn cut(row: &[Self], range: Range<usize>) -> Vec<Self> {
        let mut at = 0;
        let part = |extent: &Self| {
            let [start, end] = [range.start, range.end].map(|n| n.clamp(at, at + extent.len) - at);
            at += extent.len;
            extent.split_at(end).0.split_at(start).1
        };
        row.iter().map(part).filter(|part| part.len > 0).collect()
    }
}
