//! Faulting a mapping in before it is pinned.
//!
//! The driver would do it one small page at a time under a lock that stalls every launch. Here it
//! runs on several threads, in huge pages, with no lock.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use rustix::param::page_size;

use crate::mapping::{HUGE_PAGE, Mapping};
use crate::pages::PageFile;

/// Linux 6.1 and later. It works even where shared huge pages are set to `never`.
const MADV_COLLAPSE: c_int = 25;
const MAX_THREADS: usize = 8;
/// Less work than this does not repay starting a thread.
const BYTES_PER_THREAD: usize = 4 << 20;

/// Where new pages come from.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// The preferred NUMA node, unless the thread has a policy. Others are used once it is full.
    pub numa_node: Option<u32>,
    /// Whether to try for huge pages.
    pub huge_pages: bool,
    /// Whether to lock them in memory, as far as `ulimit -l` allows.
    pub lock: bool,
}

/// Backs every page with memory. Contents do not change, so pages in use may be among them.
pub fn populate(mapping: &Mapping, placement: Placement) -> io::Result<()> {
    if let Some(node) = placement.numa_node.filter(|_| !thread_has_policy()) {
        prefer_node(mapping, node as usize);
    }
    let next = AtomicUsize::new(0);
    let failure = OnceLock::new();
    let work = || {
        while failure.get().is_none() {
            let offset = next.fetch_add(HUGE_PAGE, Ordering::Relaxed);
            if offset >= mapping.size() {
                break;
            }
            let len = HUGE_PAGE.min(mapping.size() - offset);
            let huge = placement.huge_pages && len == HUGE_PAGE && collapse(mapping, offset);
            if !huge && let Err(error) = fault(mapping, offset, len) {
                let _ = failure.set(error);
            }
        }
    };
    let mut threads = (mapping.size() / BYTES_PER_THREAD).min(MAX_THREADS);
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
    failure.into_inner().map_or(Ok(()), Err)?;
    if placement.lock {
        // SAFETY: the range is the mapping's. Unmapping it ends the lock.
        let _ = unsafe { rustix::mm::mlock(mapping.address() as *mut c_void, mapping.size()) };
    }
    Ok(())
}

/// Best effort: container runtimes often forbid the call.
fn prefer_node(mapping: &Mapping, node: usize) {
    const BITS: usize = c_ulong::BITS as usize;
    let mut mask = vec![0 as c_ulong; node / BITS + 1];
    mask[node / BITS] = 1 << (node % BITS);
    // SAFETY: the range is the mapping's, and the kernel reads one bit less than it is told.
    unsafe {
        libc::syscall(
            libc::SYS_mbind,
            mapping.address(),
            mapping.size(),
            libc::MPOL_PREFERRED,
            mask.as_ptr(),
            mask.len() * BITS + 1,
            0,
        );
    }
}

/// The kernel collapses only a range that already has a page, and onto that page's node.
fn collapse(mapping: &Mapping, offset: usize) -> bool {
    fault(mapping, offset + first_touch(offset), page_size()).is_ok()
        && advise(mapping, offset, HUGE_PAGE, MADV_COLLAPSE).is_ok()
}

fn fault(mapping: &Mapping, offset: usize, len: usize) -> io::Result<()> {
    match advise(mapping, offset, len, libc::MADV_POPULATE_WRITE) {
        // Before Linux 5.14. On shared memory a read allocates the page too.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            for page in (offset..offset + len).step_by(page_size()) {
                // SAFETY: the address is inside the mapping, and the value is not used.
                unsafe { ((mapping.address() + page) as *const u8).read_volatile() };
            }
            Ok(())
        }
        result => result,
    }
}

fn advise(mapping: &Mapping, offset: usize, len: usize, advice: c_int) -> io::Result<()> {
    // SAFETY: the range is inside the mapping, and no advice given here changes a byte.
    match unsafe { libc::madvise((mapping.address() + offset) as *mut c_void, len, advice) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Where to touch the huge page at `offset` first. An interleave policy picks a node by the page's
/// index, so the same place in each would put them all on one node.
fn first_touch(offset: usize) -> usize {
    offset / HUGE_PAGE * page_size() % HUGE_PAGE
}

/// Whether a NUMA policy is set, as by `numactl`. A mapping's own would override it.
fn thread_has_policy() -> bool {
    let (mut mode, none) = (libc::MPOL_DEFAULT, 0 as c_ulong);
    // SAFETY: the pointer is to a live local, which a failed call leaves as it is.
    unsafe { libc::syscall(libc::SYS_get_mempolicy, &mut mode, none, none, none, none) };
    mode != libc::MPOL_DEFAULT
}

/// Whether this kernel gives huge pages to [`populate`], found by trying for one.
pub fn huge_pages_work() -> io::Result<bool> {
    let file = PageFile::new()?;
    Ok(collapse(&file.map(&[file.extend(HUGE_PAGE)?])?, 0))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn populated(len: usize, lock: bool) -> Mapping {
        let (file, all) = PageFile::sealed(len).unwrap();
        let mapping = file.map(&[all]).unwrap();
        let placement = Placement {
            numa_node: Some(0),
            huge_pages: true,
            lock,
        };
        populate(&mapping, placement).unwrap();
        mapping
    }

    /// One of the kernel's tables of mappings, from the row of `mapping` on.
    fn rows(table: &str, mapping: &Mapping) -> String {
        let all = format!(
            "\n{}",
            fs::read_to_string(format!("/proc/thread-self/{table}")).unwrap()
        );
        let (_, rest) = all
            .split_once(&format!("\n{:x}", mapping.address()))
            .unwrap();
        rest.into()
    }

    #[test]
    fn the_threads_numa_policy_outranks_the_preferred_node() {
        for (mode, nodes, policy) in [
            (libc::MPOL_BIND, 1 as c_ulong, "bind:0"),
            (libc::MPOL_INTERLEAVE, 1, "interleave:0"),
            (libc::MPOL_DEFAULT, 0, "prefer:0"),
        ] {
            // SAFETY: the kernel reads one word of the mask.
            if unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &nodes, 2 as c_ulong) } != 0 {
                return eprintln!("skipped: NUMA policies are forbidden here");
            }
            let row = rows("numa_maps", &populated(HUGE_PAGE, false));
            assert_eq!(row.split_whitespace().next(), Some(policy));
        }
    }

    #[test]
    fn interleaved_huge_pages_take_turns_among_the_nodes() {
        for nodes in [2, 4, 8] {
            let node = |offset| (offset + first_touch(offset)) / page_size() % nodes;
            assert!((0..1000).all(|n| node(n * HUGE_PAGE) == n % nodes));
        }
    }

    #[test]
    fn pages_are_locked_only_if_that_is_asked_for() {
        for lock in [true, false] {
            let rows = rows("smaps", &populated(page_size(), lock));
            let flags = rows
                .lines()
                .find(|row| row.starts_with("VmFlags:"))
                .unwrap();
            assert_eq!(flags.split(' ').any(|flag| flag == "lo"), lock);
        }
    }
}
