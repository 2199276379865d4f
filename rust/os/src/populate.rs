//! Faulting a mapping in before it is pinned.
//!
//! The driver would do it one small page at a time under a lock that stalls every launch. Here it
//! runs on several threads, in huge pages, with no lock.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use crate::{HUGE_PAGE, Mapping, PageFile, page_size};

/// Linux 6.1 and later. It works even where shared huge pages are set to `never`.
const MADV_COLLAPSE: c_int = 25;
const MAX_THREADS: usize = 8;
/// Less work than this does not repay starting a thread.
const BYTES_PER_THREAD: usize = 4 << 20;

/// Where new pages come from.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// The preferred NUMA node. Others are used once it is full.
    pub numa_node: Option<u32>,
    /// Whether to try for huge pages.
    pub huge_pages: bool,
}

impl Mapping {
    /// Backs every page with memory. Contents do not change, so pages in use may be among them.
    pub fn populate(&self, placement: Placement) -> io::Result<()> {
        if let Some(node) = placement.numa_node {
            self.prefer_node(node as usize);
        }
        let next = AtomicUsize::new(0);
        let failure = OnceLock::new();
        let work = || {
            while failure.get().is_none() {
                let offset = next.fetch_add(HUGE_PAGE, Ordering::Relaxed);
                if offset >= self.size() {
                    break;
                }
                let len = HUGE_PAGE.min(self.size() - offset);
                let huge = placement.huge_pages && len == HUGE_PAGE && self.collapse(offset);
                if !huge && let Err(error) = self.fault(offset, len) {
                    let _ = failure.set(error);
                }
            }
        };
        let mut threads = (self.size() / BYTES_PER_THREAD).min(MAX_THREADS);
        if threads > 1 {
            threads = threads.min(thread::available_parallelism().map_or(1, usize::from));
        }
        thread::scope(|scope| {
            for _ in 1..threads {
                // If a thread cannot start, the others do its share.
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Best effort: container runtimes often forbid the call.
    fn prefer_node(&self, node: usize) {
        const BITS: usize = c_ulong::BITS as usize;
        let mut mask = vec![0 as c_ulong; node / BITS + 1];
        mask[node / BITS] = 1 << (node % BITS);
        // SAFETY: the range is this mapping's, and the kernel reads one bit less than it is told.
        unsafe {
            libc::syscall(
                libc::SYS_mbind,
                self.address(),
                self.size(),
                libc::MPOL_PREFERRED,
                mask.as_ptr(),
                mask.len() * BITS + 1,
                0,
            );
        }
    }

    /// The kernel collapses only a range that already has a page.
    fn collapse(&self, offset: usize) -> bool {
        self.fault(offset, page_size()).is_ok()
            && self.advise(offset, HUGE_PAGE, MADV_COLLAPSE).is_ok()
    }

    fn fault(&self, offset: usize, len: usize) -> io::Result<()> {
        match self.advise(offset, len, libc::MADV_POPULATE_WRITE) {
            // Before Linux 5.14. On shared memory a read allocates the page too.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                for page in (offset..offset + len).step_by(page_size()) {
                    // SAFETY: the address is inside this mapping, and the value is not used.
                    unsafe { ((self.address() + page) as *const u8).read_volatile() };
                }
                Ok(())
            }
            result => result,
        }
    }

    fn advise(&self, offset: usize, len: usize, advice: c_int) -> io::Result<()> {
        // SAFETY: the range is inside this mapping, and no advice given here changes a byte.
        match unsafe { libc::madvise((self.address() + offset) as *mut c_void, len, advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Whether this kernel gives huge pages to [`Mapping::populate`], found by trying for one.
pub fn huge_pages_work() -> io::Result<bool> {
    let file = PageFile::new()?;
    Ok(file.map(&[file.extend(HUGE_PAGE)?])?.collapse(0))
}
