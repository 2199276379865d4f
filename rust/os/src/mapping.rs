//! Ranges of addresses, and what is mapped at them.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fs, io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::extent::Extent;
use crate::fork::PerProcess;
use crate::memfd;

/// The size of a huge page. Extents and mappings start at multiples of it.
pub const HUGE_PAGE: usize = 2 << 20;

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

/// A range of addresses, which are inaccessible until pages are mapped there. Unmapped on drop.
#[derive(Debug)]
pub struct Reservation {
    /// The kernel's address, which is not aligned.
    base: usize,
    len: usize,
}

impl Reservation {
    /// `len` addresses, from a multiple of [`HUGE_PAGE`].
    pub fn new(len: usize) -> io::Result<Self> {
        // The slack aligns the start, and leaves an inaccessible gap between any two mappings.
        let with_slack = len.saturating_add(HUGE_PAGE);
        let (access, flags) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), with_slack, access, flags) };
        let base = base.map_err(mapping_error)? as usize;
        Ok(Self { base, len })
    }

    /// Maps `extent` of `file`, in place of whatever was at `address`.
    pub(crate) fn map_file(
        &mut self,
        address: usize,
        file: &OwnedFd,
        extent: Extent,
    ) -> io::Result<()> {
        // The kernel would map past the end of the file, and touching that is fatal.
        if extent.offset.saturating_add(extent.len as u64) > memfd::size(file)? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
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
    pub fn clear(&mut self, address: usize, len: usize) -> io::Result<()> {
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
        self.base.next_multiple_of(HUGE_PAGE)
    }

    /// Length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this is exactly the range that `self` owns.
        let _ = unsafe { mm::munmap(self.base as *mut c_void, self.len + HUGE_PAGE) };
    }
}

/// Addresses that all have pages of a [`PageFile`](crate::PageFile), to read and write. They keep
/// those pages until the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Mapping {
    addresses: Arc<Reservation>,
    pub(crate) holds_atomics: bool,
}

impl Mapping {
    /// Maps `extents` end to end, each from the file that `file_of` gives.
    pub(crate) fn of_row(
        extents: &[Extent],
        file_of: impl Fn(Extent) -> io::Result<Arc<OwnedFd>>,
    ) -> io::Result<Self> {
        let lens = extents.iter().map(|extent| extent.len);
        let mut addresses = Reservation::new(lens.fold(0, usize::saturating_add))?;
        let mut address = addresses.address();
        for &extent in extents {
            addresses.map_file(address, &*file_of(extent)?, extent)?;
            address += extent.len;
        }
        Ok(Self {
            addresses: Arc::new(addresses),
            holds_atomics: false,
        })
    }

    /// The first address.
    #[inline]
    pub fn address(&self) -> usize {
        self.addresses.address()
    }

    /// Length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.addresses.len
    }

    /// Whether it is that of [`Words`](crate::Words), so that any other access could be a data race.
    pub fn holds_atomics(&self) -> bool {
        self.holds_atomics
    }

    /// Drops this mapping's page-table entries, so that pages which another mapping now serves
    /// count once in the resident size. The contents stay, and reappear on access.
    pub fn forget_residency(&self) {
        self.forget_residency_of(self.address(), self.size());
    }

    /// The same for some of its pages.
    #[doc(hidden)]
    pub fn forget_residency_of(&self, address: usize, len: usize) {
        if let Ok(start) = self.addresses.part(address, len) {
            // SAFETY: the range is inside a shared file mapping, where this advice changes no byte.
            let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontNeed) };
        }
    }
}
