//! Anonymous files, and a file for each extent where the kernel cannot punch holes, as in gVisor.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::process::{Resource, getrlimit};

use crate::sync::lock_anyway;

/// Extents' files take at most one in this many of the process's descriptors.
const DESCRIPTOR_SHARE: u64 = 2;

static EXTENT_FILES: AtomicU64 = AtomicU64::new(0);

pub(crate) fn create() -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    Ok(rustix::fs::memfd_create("pinhold", flags)?)
}

pub(crate) fn size(file: &OwnedFd) -> io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}

pub(crate) fn grow(file: &OwnedFd, len: u64) -> io::Result<()> {
    // The kernel answers a file past this limit with a fatal signal.
    match getrlimit(Resource::Fsize).current {
        Some(most) if len > most => Err(io::ErrorKind::FileTooLarge.into()),
        _ => Ok(rustix::fs::ftruncate(file, len)?),
    }
}

pub(crate) fn punch_hole(file: &OwnedFd, offset: u64, len: usize) -> io::Result<()> {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::fs::fallocate(file, punch, offset, len as u64)?)
}

/// An open file, as another process finds it under `/proc` and checks that it is the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct FileId {
    pub descriptor: u64,
    pub device: u64,
    pub inode: u64,
}

/// Some pages of a file, as they are described to another process.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct FileRange {
    pub file: FileId,
    pub offset: u64,
    pub len: usize,
}

impl FileId {
    /// Valid while this descriptor is open.
    pub fn of(file: &OwnedFd) -> io::Result<Self> {
        let found = rustix::fs::fstat(file)?;
        Ok(Self {
            descriptor: file.as_raw_fd() as u64,
            device: found.st_dev,
            inode: found.st_ino,
        })
    }
}

/// One of the descriptors that extents' files may take.
#[derive(Debug)]
struct Quota;

impl Quota {
    fn take() -> io::Result<Self> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = limit / DESCRIPTOR_SHARE;
        match EXTENT_FILES.fetch_update(Relaxed, Relaxed, |n| (n < most).then_some(n + 1)) {
            Ok(_) => Ok(Self),
            Err(taken) => Err(io::Error::other(format!(
                "this kernel cannot punch holes, so each run of pages takes a descriptor, and they \
                 have {taken} of the process's {limit}: raise ulimit -n"
            ))),
        }
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        EXTENT_FILES.fetch_sub(1, Relaxed);
    }
}

/// Files that have one extent each.
#[derive(Debug, Default)]
pub(crate) struct ExtentFiles(Mutex<HashMap<FileId, (Arc<OwnedFd>, Quota)>>);

impl ExtentFiles {
    pub fn add(&self, len: usize) -> io::Result<FileId> {
        let (quota, file) = (Quota::take()?, create()?);
        grow(&file, len as u64)?;
        let id = FileId::of(&file)?;
        lock_anyway(&self.0).insert(id, (Arc::new(file), quota));
        Ok(id)
    }

    pub fn get(&self, id: FileId) -> io::Result<Arc<OwnedFd>> {
        let file = lock_anyway(&self.0).get(&id).map(|(file, _)| file.clone());
        Ok(file.ok_or(io::ErrorKind::NotFound)?)
    }

    /// Frees the file's memory, and closes it.
    pub fn discard(&self, id: FileId) -> io::Result<()> {
        let removed = lock_anyway(&self.0).remove(&id);
        let (file, _quota) = removed.ok_or(io::ErrorKind::NotFound)?;
        let len = size(&file)?;
        // Closing alone would leave the memory to a forked child, which has the file too.
        rustix::fs::ftruncate(&file, 0)?;
        // That child then reads zeros, as from a hole. Past the end it would get SIGBUS.
        let _ = grow(&file, len);
        Ok(())
    }
}
