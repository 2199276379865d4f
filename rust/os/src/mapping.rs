//! Ranges of addresses, and what is mapped at them.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::{fs, io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Extent, HUGE_PAGE, PerProcess};

/// Whether `coredump_filter` asks for shared mappings of files, which by default it does not. Linux
/// would dump a memfd as anonymous memory: idle pages too, and joined ones once for each mapping.
fn dumps_shared_files() -> bool {
    const FILE_BACKED_SHARED: u32 = 1 << 3;
    static ANSWER: PerProcess<bool> = PerProcess::new();
    *ANSWER.get_or_init(|| {
        let filter = fs::read_to_string("/proc/self/coredump_filter").unwrap_or_default();
        u32::from_str_radix(filter.trim(), 16).is_ok_and(|bits| bits & FILE_BACKED_SHARED != 0)
    })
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

/// A range of addresses over pages of a [`PageFile`](crate::PageFile), unmapped on drop.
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

    /// Addresses for `extents` end to end, each of which `map` is to map at the address it is given.
    pub(crate) fn of_row(
        extents: &[Extent],
        map: impl Fn(&Self, usize, Extent) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mapping = Self::reserve(extents.iter().map(|extent| extent.len).sum())?;
        let mut address = mapping.address();
        for &extent in extents {
            map(&mapping, address, extent)?;
            address += extent.len;
        }
        Ok(mapping)
    }

    /// Maps `extent`, which is in `file`, in place of whatever was at `address`.
    pub(crate) fn map_file(
        &self,
        address: usize,
        file: &OwnedFd,
        extent: Extent,
    ) -> io::Result<()> {
        let (start, len) = (self.part(address, extent.len)?, extent.len);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the target lies inside the reservation that `self` owns, and the advice changes
        // no byte.
        unsafe {
            mm::mmap(start, len, access, flags, file, extent.offset).map_err(mapping_error)?;
            if !dumps_shared_files() {
                let _ = mm::madvise(start, len, Advice::LinuxDontDump);
            }
        }
        Ok(())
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
