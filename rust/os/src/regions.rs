//! What the kernel knows of addresses that someone else has mapped.

use std::ffi::c_void;
use std::fs;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::param::page_size;

/// How some addresses are mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// Some are not mapped, or cannot be read.
    Absent,
    /// All can be written, and no write reaches a file that others see.
    Private,
    /// All can be written, and some are shared.
    Shared,
    /// All are shared, and some cannot be written.
    SharedReadOnly,
    /// Some cannot be written, and some are private.
    PrivateReadOnly,
    /// The kernel's table could not be read, for this `errno`.
    Unknown(i32),
}

impl Region {
    /// Looks `range` up, in time that grows with the process's mappings.
    pub fn of(range: Range<usize>) -> Self {
        match fs::read("/proc/self/maps") {
            Ok(maps) => Self::in_table(&String::from_utf8_lossy(&maps), range),
            Err(error) => Self::Unknown(error.raw_os_error().unwrap_or(libc::EIO)),
        }
    }

    fn in_table(maps: &str, mut range: Range<usize>) -> Self {
        let (mut read_only, mut private, mut shared) = (false, false, false);
        for (mapped, rights) in maps.lines().filter_map(parse_row) {
            if !range.is_empty() && mapped.contains(&range.start) && rights.contains('r') {
                read_only |= !rights.contains('w');
                private |= rights.contains('p');
                shared |= rights.contains('s');
                range.start = mapped.end;
            }
        }
        match (range.is_empty(), read_only) {
            (false, _) => Self::Absent,
            (_, false) if shared => Self::Shared,
            (_, false) => Self::Private,
            (_, true) if private => Self::PrivateReadOnly,
            (_, true) => Self::SharedReadOnly,
        }
    }
}

fn parse_row(row: &str) -> Option<(Range<usize>, &str)> {
    let mut columns = row.split(' ');
    let (start, end) = columns.next()?.split_once('-')?;
    let number = |text| usize::from_str_radix(text, 16).ok();
    Some((number(start)?..number(end)?, columns.next()?))
}

fn whole_pages(range: Range<usize>) -> (*mut c_void, usize) {
    let start = range.start / page_size() * page_size();
    (start as *mut c_void, range.end - start)
}

/// The memory that pinning `range` would take. 0 if that cannot be told.
pub fn cost_of_pinning(range: Range<usize>) -> usize {
    match Region::of(range.clone()) {
        Region::Private => not_own(range).unwrap_or(0),
        _ => unbacked(range),
    }
}

/// The bytes of a private range that a write would copy or allocate: pages of a file, pages that a
/// fork shares, and those that have at most been read.
fn not_own(range: Range<usize>) -> io::Result<usize> {
    const OF_A_FILE: u64 = 1 << 61;
    const PRESENT_AND_EXCLUSIVE: u64 = 1 << 63 | 1 << 56;
    let pages = range.start / page_size()..range.end.div_ceil(page_size());
    let (mut entry, mut count) = ([0; 8], 0);
    let mut table = BufReader::with_capacity(1 << 16, fs::File::open("/proc/self/pagemap")?);
    table.seek(SeekFrom::Start((pages.start * entry.len()) as u64))?;
    for _ in pages {
        table.read_exact(&mut entry)?;
        let flags = u64::from_ne_bytes(entry) & (PRESENT_AND_EXCLUSIVE | OF_A_FILE);
        count += usize::from(flags != PRESENT_AND_EXCLUSIVE);
    }
    Ok(count * page_size())
}

/// The bytes of `range` that have no memory behind them yet.
fn unbacked(range: Range<usize>) -> usize {
    const STEP: usize = 1 << 30;
    let mut pages = Vec::new();
    let mut count = |start: usize| {
        let (start, len) = whole_pages(start..range.end.min(start.saturating_add(STEP)));
        pages.resize(len.div_ceil(page_size()), 0u8);
        // SAFETY: the kernel checks the addresses, and writes one byte for each page.
        let is_told = unsafe { libc::mincore(start, len, pages.as_mut_ptr()) } == 0;
        is_told.then(|| pages.iter().filter(|&&page| page & 1 == 0).count() * page_size())
    };
    range.clone().step_by(STEP).map_while(&mut count).sum()
}

/// Reads a mapped file's pages in, as far as it can. The driver would do it under a lock that
/// stalls every launch.
pub fn read_in(range: Range<usize>) {
    if unbacked(range.clone()) == 0 {
        return;
    }
    let (start, len) = whole_pages(range);
    // SAFETY: the kernel checks the addresses, and this advice changes no byte.
    unsafe { libc::madvise(start, len, libc::MADV_POPULATE_READ) };
}

/// Gives `each` the bytes of `range`, a part at a time. The kernel copies them, so their owner may
/// be writing them, and an address that cannot be read is an error.
pub fn read_checked(range: Range<usize>, mut each: impl FnMut(&[u8])) -> io::Result<()> {
    let (mut reader, writer) = io::pipe()?;
    let mut chunk = vec![0; rustix::pipe::fcntl_getpipe_size(&writer).unwrap_or(libc::PIPE_BUF)];
    for start in range.clone().step_by(chunk.len()) {
        let len = chunk.len().min(range.end - start);
        // SAFETY: the kernel checks the addresses, and only reads them.
        if unsafe { libc::write(writer.as_raw_fd(), start as *const c_void, len) } != len as isize {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        reader.read_exact(&mut chunk[..len])?;
        each(&chunk[..len]);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

    use super::*;
    use crate::{HUGE_PAGE, PageFile};

    #[test]
    fn a_range_is_judged_by_all_of_its_mappings() {
        let maps = "1000-2000 rw-p 0 00:00 0\n2000-3000 rw-s 0 00:01 7 /a b\n\
                    3000-4000 r--s 0 fe:00 8 /c\n4000-5000 r--p 0 fe:00 8 /c\n\
                    5000-6000 ---p 0 00:00 0\n7000-8000 rw-p 0 00:00 0\n";
        for (range, region) in [
            (0x1010..0x2000, Region::Private),
            (0x1010..0x2001, Region::Shared),
            (0x2fff..0x4000, Region::SharedReadOnly),
            (0x3000..0x4001, Region::PrivateReadOnly),
            (0x4000..0x5001, Region::Absent),
            (0x7000..0x8001, Region::Absent),
        ] {
            assert_eq!(Region::in_table(maps, range), region);
        }
    }

    #[test]
    fn a_checked_read_gives_the_bytes_or_fails() {
        let (bytes, mut read) = (Vec::from_iter((0..10_000).map(|n| n as u8)), Vec::new());
        let start = bytes.as_ptr() as usize;
        read_checked(start..start + bytes.len(), |part| {
            read.extend_from_slice(part)
        })
        .unwrap();
        assert_eq!(read, bytes);

        let (file, all) = PageFile::sealed(page_size()).unwrap();
        let mapping = file.map(&[all]).unwrap();
        let end = mapping.address() + mapping.size();
        for range in [8..16, end - 1..end + 1, usize::MAX - 8..usize::MAX] {
            assert!(read_checked(range, |_| {}).is_err());
        }
    }

    #[test]
    fn private_pages_cost_memory_until_they_are_written() {
        let (len, access) = (32 * HUGE_PAGE, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address.
        let bytes = unsafe { mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        let bytes = bytes.unwrap().cast::<u8>();
        let start = (bytes as usize).next_multiple_of(HUGE_PAGE);
        let middle = start + HUGE_PAGE..start + 29 * HUGE_PAGE;
        read_in(middle.clone());
        assert_eq!(cost_of_pinning(middle.clone()), middle.len());
        // SAFETY: they are mapped, and are this test's alone.
        unsafe { bytes.write_bytes(1, len) };
        assert_eq!(cost_of_pinning(middle), 0);
    }

    #[test]
    fn pages_are_unbacked_until_they_are_read_in() {
        let (file, all) = PageFile::sealed(2 * HUGE_PAGE).unwrap();
        let mapping = file.map(&[all]).unwrap();
        let start = mapping.address();
        assert_eq!(Region::of(start..start + all.len), Region::Shared);
        assert_eq!(unbacked(start + 1..start + all.len), all.len);
        read_in(start + 1..start + HUGE_PAGE);
        assert_eq!(unbacked(start + 1..start + all.len), HUGE_PAGE);
    }
}
