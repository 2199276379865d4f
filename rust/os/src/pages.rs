//! Pages in an anonymous file, which can be mapped in any order and at several addresses.
//!
//! Shared file pages also keep `fork` cheap: the kernel copies neither them nor their page tables.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

pub use rustix::param::page_size;

/// The size of a huge page. Extents and mappings start at multiples of it.
pub const HUGE_PAGE: usize = 2 << 20;

/// A run of pages in a [`PageFile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub(crate) offset: u64,
    /// Length in bytes.
    pub len: usize,
}

impl Extent {
    /// The first `len` bytes, a multiple of the page size, and the rest.
    pub fn split_at(self, len: usize) -> (Self, Self) {
        assert!(len <= self.len, "an extent was split past its end");
        let rest = Self {
            offset: self.offset + len as u64,
            len: self.len - len,
        };
        (Self { len, ..self }, rest)
    }

    /// The parts of a row of extents that lie in `range` of the row.
    pub(crate) fn cut(row: &[Self], range: Range<usize>) -> Vec<Self> {
        let mut at = 0;
        let part = |extent: &Self| {
            let [start, end] = [range.start, range.end].map(|n| n.clamp(at, at + extent.len) - at);
            at += extent.len;
            extent.split_at(end).0.split_at(start).1
        };
        row.iter().map(part).filter(|part| part.len > 0).collect()
    }
}

/// A sparse file in memory. Offsets are never reused, so a stale mapping never sees new data.
#[derive(Debug)]
pub struct PageFile {
    pub(crate) file: OwnedFd,
    end: Mutex<u64>,
}

impl PageFile {
    /// An empty file, which is on no file system and goes with its last user.
    pub fn new() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        Ok(Self::opened(rustix::fs::memfd_create("pinhold", flags)?))
    }

    /// A file of `len` zeros whose size never changes, to [`share`](Self::share).
    pub fn sealed(len: usize) -> io::Result<(Self, Extent)> {
        let this = Self::new()?;
        let all = this.extend(len)?;
        rustix::fs::fcntl_add_seals(&this.file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok((this, all))
    }

    /// Another process's [`sealed`](Self::sealed) file. Any other is refused, because touching a
    /// mapping past the end of its file is fatal.
    pub fn received(file: OwnedFd, len: usize) -> io::Result<(Self, Extent)> {
        let seals = rustix::fs::fcntl_get_seals(&file).unwrap_or(SealFlags::empty());
        if !seals.contains(SealFlags::SHRINK) || rustix::fs::fstat(&file)?.st_size != len as i64 {
            let why = format!("the file is not sealed shared memory of {len} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        let end = Mutex::new(len as u64);
        Ok((Self { file, end }, Extent { offset: 0, len }))
    }

    /// Only a new file may be extended.
    pub(crate) fn opened(file: OwnedFd) -> Self {
        let end = Mutex::new(0);
        Self { file, end }
    }

    /// A descriptor to send to another process.
    pub fn share(&self) -> io::Result<OwnedFd> {
        self.file.try_clone()
    }

    /// Adds `len` bytes, a multiple of the page size. They take no memory until touched.
    pub fn extend(&self, len: usize) -> io::Result<Extent> {
        let mut end = self.end.lock().unwrap_or_else(PoisonError::into_inner);
        let offset = end.next_multiple_of(HUGE_PAGE as u64);
        let new_end = offset + len as u64;
        // The kernel answers a file past this limit with a fatal signal.
        if getrlimit(Resource::Fsize)
            .current
            .is_some_and(|most| new_end > most)
        {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        rustix::fs::ftruncate(&self.file, new_end)?;
        *end = new_end;
        Ok(Extent { offset, len })
    }

    /// Gives the extent's memory back to the OS, even while a forked child still maps it.
    pub fn discard(&self, extent: Extent) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(
            &self.file,
            punch,
            extent.offset,
            extent.len as u64,
        )?)
    }

    /// Maps `extents` end to end at a new address.
    pub fn map(&self, extents: &[Extent]) -> io::Result<Mapping> {
        let mapping = Mapping::reserve(extents.iter().map(|extent| extent.len).sum())?;
        let mut address = mapping.address();
        for extent in extents {
            self.map_into(&mapping, address, *extent)?;
            address += extent.len;
        }
        Ok(mapping)
    }

    /// Maps `extent` at `address`, in place of whatever `mapping` had there.
    pub fn map_into(&self, mapping: &Mapping, address: usize, extent: Extent) -> io::Result<()> {
        // SAFETY: the target lies inside the reservation that `mapping` owns.
        unsafe {
            mm::mmap(
                mapping.part(address, extent.len)?,
                extent.len,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED | MapFlags::FIXED,
                &self.file,
                extent.offset,
            )
            .map_err(mapping_error)?;
        }
        Ok(())
    }
}

fn mapping_error(errno: rustix::io::Errno) -> io::Error {
    match errno {
        rustix::io::Errno::AGAIN => io::Error::new(
            io::ErrorKind::OutOfMemory,
            "the process locks all its memory (mlockall), and is at its limit (ulimit -l)",
        ),
        errno => errno.into(),
    }
}

/// A range of addresses over pages of a [`PageFile`], unmapped on drop.
#[derive(Debug)]
pub struct Mapping {
    reservation: usize,
    len: usize,
}

impl Mapping {
    /// Inaccessible addresses.
    pub fn reserve(len: usize) -> io::Result<Self> {
        // The slack aligns the start, and leaves an inaccessible gap between any two mappings.
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len + HUGE_PAGE, ProtFlags::empty(), flags)
                .map_err(mapping_error)?
        };
        Ok(Self {
            reservation: start as usize,
            len,
        })
    }

    /// Makes some of its addresses inaccessible again.
    pub fn clear(&self, address: usize, len: usize) -> io::Result<()> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: the target lies inside the reservation that `self` owns.
        unsafe { mm::mmap_anonymous(self.part(address, len)?, len, ProtFlags::empty(), flags)? };
        Ok(())
    }

    fn part(&self, address: usize, len: usize) -> io::Result<*mut c_void> {
        let offset = address.checked_sub(self.address());
        match offset.and_then(|offset| offset.checked_add(len)) {
            Some(end) if end <= self.len => Ok(address as *mut c_void),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    /// The first address.
    pub fn address(&self) -> usize {
        self.reservation.next_multiple_of(HUGE_PAGE)
    }

    /// Length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Drops this mapping's page-table entries, so that pages which another mapping now serves
    /// count once in the resident size. The contents stay, and reappear on access.
    pub fn forget_residency(&self) {
        // SAFETY: on a shared file mapping this advice changes no byte.
        let _ = unsafe {
            mm::madvise(
                self.address() as *mut c_void,
                self.len,
                Advice::LinuxDontNeed,
            )
        };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is exactly the reservation that `self` owns.
        let _ = unsafe { mm::munmap(self.reservation as *mut c_void, self.len + HUGE_PAGE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Placement;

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
            };
            mapping.populate(placement).unwrap();
            assert!(backed(&file) >= extent.len);
            // SAFETY: as above.
            assert_eq!(unsafe { byte(&mapping, HUGE_PAGE).read_volatile() }, 9);
            file.discard(extent).unwrap();
            assert!(backed(&file) < HUGE_PAGE);
        }
    }
}
