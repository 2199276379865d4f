//! Shared memory as atomic words, which other processes and GPUs may write at any time.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::extent::Extent;
use crate::mapping::Mapping;
use crate::memfd::{FileId, FileRange};
use crate::pages::PageFile;

/// An atomic integer.
///
/// # Safety
/// Any bits are a value of the type, and it is changed only through shared references.
pub unsafe trait Word {}
// SAFETY: it is an atomic integer.
unsafe impl Word for AtomicU32 {}
// SAFETY: as above.
unsafe impl Word for AtomicU64 {}

/// A mapping, as a slice of `W`.
pub struct Words<W>(Mapping, PhantomData<W>);

impl<W: Word> Words<W> {
    /// Maps `extent`. The mapping needs no descriptor, so `file` may then be dropped.
    pub fn map(file: &PageFile, extent: Extent) -> io::Result<Self> {
        file.map(&[extent]).map(Self::over)
    }

    /// Maps `row` end to end, with each file as `open` gives it.
    pub fn map_ranges(
        row: &[FileRange],
        open: impl Fn(FileId) -> io::Result<Arc<OwnedFd>>,
    ) -> io::Result<Self> {
        let extent = |range: &FileRange| Extent::new(Some(range.file), range.offset, range.len);
        let extents: Vec<_> = row.iter().map(extent).collect();
        let file_of = |extent: Extent| open(extent.file.expect("a range names its file"));
        Mapping::of_row(&extents, file_of).map(Self::over)
    }

    fn over(mut mapping: Mapping) -> Self {
        mapping.holds_atomics = true;
        Self(mapping, PhantomData)
    }

    /// The mapping, for a driver to register.
    pub fn mapping(&self) -> &Mapping {
        &self.0
    }
}

impl<W: Word> Deref for Words<W> {
    type Target = [W];

    #[inline]
    fn deref(&self) -> &[W] {
        let (first, count) = (self.0.address() as *const W, self.0.size() / size_of::<W>());
        // SAFETY: the mapping is aligned, readable and writable, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(first, count) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::page_size;

    #[test]
    fn only_a_sealed_file_of_the_stated_size_is_received() {
        let len = 2 * page_size();
        let (file, all) = PageFile::sealed(len).unwrap();
        Words::<AtomicU32>::map(&file, all).unwrap()[page_size() / 4].store(7, Relaxed);
        let (theirs, all) = PageFile::received(file.share().unwrap(), len).unwrap();
        let second = Words::<AtomicU32>::map(&theirs, all.split_at(page_size()).1).unwrap();
        assert_eq!((second.len(), second[0].load(Relaxed)), (len / 8, 7));

        assert!(PageFile::received(file.share().unwrap(), 2 * len).is_err());
        let unsealed = PageFile::new().unwrap();
        unsealed.extend(len).unwrap();
        assert!(PageFile::received(unsealed.share().unwrap(), len).is_err());
    }
}
