//! Pages in an anonymous file, which can be mapped in any order and at several addresses.
//!
//! Shared file pages also keep `fork` cheap: the kernel copies neither them nor their page tables.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::fs::SealFlags;
use rustix::param::page_size;

use crate::extent::Extent;
use crate::mapping::{HUGE_PAGE, Mapping, Reservation};
use crate::memfd::{self, ExtentFiles};
use crate::sync::lock_anyway;

/// A sparse file in memory. Offsets are never reused, so a stale mapping never sees new data.
#[derive(Debug)]
pub struct PageFile {
    file: Arc<OwnedFd>,
    end: Mutex<u64>,
    /// Where extents go if no hole can be punched in the main file.
    extent_files: Option<ExtentFiles>,
}

impl PageFile {
    /// An empty file, which is on no file system and goes with its last user.
    pub fn new() -> io::Result<Self> {
        let mut this = Self::opened(memfd::create()?);
        if memfd::punch_hole(&this.file, 0, page_size()).is_err() {
            this.extent_files = Some(ExtentFiles::default());
        }
        Ok(this)
    }

    /// A file of `len` zeros whose size never changes, to [`share`](Self::share).
    pub fn sealed(len: usize) -> io::Result<(Self, Extent)> {
        let this = Self::opened(memfd::create()?);
        let all = this.extend(len)?;
        rustix::fs::fcntl_add_seals(&this.file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok((this, all))
    }

    /// Another process's [`sealed`](Self::sealed) file. Any other is refused, because touching a
    /// mapping past the end of its file is fatal.
    pub fn received(file: OwnedFd, len: usize) -> io::Result<(Self, Extent)> {
        let seals = rustix::fs::fcntl_get_seals(&file).unwrap_or(SealFlags::empty());
        if !seals.contains(SealFlags::SHRINK) || memfd::size(&file)? != len as u64 {
            let why = format!("the file is not sealed shared memory of {len} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        let this = Self {
            end: Mutex::new(len as u64),
            ..Self::opened(file)
        };
        Ok((this, Extent::new(None, 0, len)))
    }

    /// Only a new file may be extended.
    fn opened(file: OwnedFd) -> Self {
        Self {
            file: Arc::new(file),
            end: Mutex::new(0),
            extent_files: None,
        }
    }

    /// A descriptor to send to another process.
    pub fn share(&self) -> io::Result<OwnedFd> {
        self.file.try_clone()
    }

    /// Adds `len` bytes, a multiple of the page size. They take no memory until touched.
    pub fn extend(&self, len: usize) -> io::Result<Extent> {
        match &self.extent_files {
            Some(files) => Ok(Extent::new(Some(files.add(len)?), 0, len)),
            None => self.extend_main_file(len),
        }
    }

    /// [`extend`](Self::extend), always in the file that [`share`](Self::share) gives.
    pub fn extend_main_file(&self, len: usize) -> io::Result<Extent> {
        let mut end = lock_anyway(&self.end);
        let offset = end.next_multiple_of(HUGE_PAGE as u64);
        memfd::grow(&self.file, offset.saturating_add(len as u64))?;
        *end = offset + len as u64;
        Ok(Extent::new(None, offset, len))
    }

    /// Whether [`discard`](Self::discard) takes a part of an extent too.
    #[inline]
    pub fn can_discard_parts(&self) -> bool {
        self.extent_files.is_none()
    }

    /// Gives the memory of an extent from [`extend`](Self::extend) back to the OS, even while a
    /// forked child still maps it.
    pub fn discard(&self, extent: Extent) -> io::Result<()> {
        match extent.file {
            Some(id) => self.extent_files()?.discard(id),
            None => memfd::punch_hole(&self.file, extent.offset, extent.len),
        }
    }

    fn extent_files(&self) -> io::Result<&ExtentFiles> {
        Ok(self.extent_files.as_ref().ok_or(io::ErrorKind::NotFound)?)
    }

    fn file_of(&self, extent: Extent) -> io::Result<Arc<OwnedFd>> {
        match extent.file {
            Some(id) => self.extent_files()?.get(id),
            None => Ok(self.file.clone()),
        }
    }

    /// Maps `extents` end to end at a new address.
    pub fn map(&self, extents: &[Extent]) -> io::Result<Mapping> {
        Mapping::of_row(extents, |extent| self.file_of(extent))
    }

    /// Maps `extent` at `address`, in place of whatever `into` had there.
    pub fn map_into(
        &self,
        into: &mut Reservation,
        address: usize,
        extent: Extent,
    ) -> io::Result<()> {
        into.map_file(address, &*self.file_of(extent)?, extent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Placement, populate};

    fn byte(mapping: &Mapping, offset: usize) -> *mut u8 {
        (mapping.address() + offset) as *mut u8
    }

    fn backed(file: &PageFile) -> usize {
        rustix::fs::fstat(&file.file).unwrap().st_blocks as usize * 512
    }

    #[test]
    fn two_mappings_share_pages_in_any_order() {
        let file = PageFile::new().unwrap();
        let (a, b) = (
            file.extend(HUGE_PAGE).unwrap(),
            file.extend(page_size()).unwrap(),
        );
        let (first, second) = (file.map(&[a, b]).unwrap(), file.map(&[b, a]).unwrap());
        // SAFETY: both offsets are inside live mappings.
        unsafe {
            byte(&first, HUGE_PAGE).write_volatile(7);
            first.forget_residency();
            assert_eq!(byte(&second, 0).read_volatile(), 7);
            assert_eq!(byte(&first, HUGE_PAGE).read_volatile(), 7);
        }
    }

    #[test]
    fn populating_keeps_contents_and_discarding_frees_memory() {
        for huge_pages in [true, false] {
            let file = PageFile::new().unwrap();
            let extent = file.extend(9 * HUGE_PAGE + page_size()).unwrap();
            let mapping = file.map(&[extent]).unwrap();
            // SAFETY: the offset is inside a live mapping.
            unsafe { byte(&mapping, HUGE_PAGE).write_volatile(9) };
            let placement = Placement {
                numa_node: Some(0),
                huge_pages,
                lock: false,
            };
            populate(&mapping, placement).unwrap();
            assert!(backed(&file) >= extent.len);
            // SAFETY: as above.
            assert_eq!(unsafe { byte(&mapping, HUGE_PAGE).read_volatile() }, 9);
            file.discard(extent).unwrap();
            assert!(backed(&file) < HUGE_PAGE);
        }
    }

    #[test]
    fn an_extent_is_mapped_only_if_its_file_has_all_of_it() {
        let (small, mut extent) = PageFile::sealed(page_size()).unwrap();
        let (_large, of_another_file) = PageFile::sealed(HUGE_PAGE).unwrap();
        assert!(small.map(&[of_another_file]).is_err());
        for len in [2 * page_size(), usize::MAX / 2 + 1, usize::MAX] {
            extent.len = len;
            assert!(small.map(&[extent]).is_err());
            assert!(small.map(&[extent, extent]).is_err());
        }
    }

    #[test]
    fn a_length_that_overflows_is_refused() {
        assert!(Reservation::new(usize::MAX - page_size()).is_err());
        let file = PageFile::new().unwrap();
        let first = file.extend(HUGE_PAGE).unwrap();
        assert!(file.extend(usize::MAX - page_size()).is_err());
        assert!(file.map(&[first]).is_ok());
    }
}
