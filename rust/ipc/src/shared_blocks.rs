//! Sharing pages of a [`PageFile`] with other processes, and knowing when all have let go.
//!
//! A shared block has one word in a refcount table in the file. Whoever has the block open has a
//! read lock on that word, through an open file description that only its mapping keeps. So the
//! kernel ends the lock at an unmap, an exec or a death, a fork shares it, and it costs no
//! descriptor. The word counts the handles that are on their way, which no lock covers.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use pinhold_os::{Extent, FileId, FileRange, PageFile, Words, page_size};

/// The most exports at once. Each takes a few of the 65,530 mappings that a process may have.
pub const MOST_EXPORTS: usize = 16_384;

const WORD: usize = size_of::<u64>();
const COUNT_BITS: u32 = 20;
const COUNT: u64 = (1 << COUNT_BITS) - 1;
const LAST_GENERATION: u64 = u64::MAX >> (2 * COUNT_BITS);

/// A block's word. The counts only rise, so an unchanged word means that nothing has happened.
#[derive(Clone, Copy)]
struct State {
    generation: u64,
    sent: u64,
    opened: u64,
}

impl State {
    fn read(word: u64) -> Self {
        Self {
            generation: word >> (2 * COUNT_BITS),
            sent: word >> COUNT_BITS & COUNT,
            opened: word & COUNT,
        }
    }

    fn word(self) -> u64 {
        (self.generation << COUNT_BITS | self.sent & COUNT) << COUNT_BITS | self.opened & COUNT
    }
}

/// How another process of the same user finds a block.
#[derive(Clone, Debug)]
pub struct IpcHandle {
    /// The exporter's.
    pid: u64,
    main_file: FileId,
    /// Where the block's word is in the main file.
    word: u64,
    generation: u64,
    /// Where the bytes are in the pages.
    bytes: Range<usize>,
    pages: Vec<FileRange>,
}

impl IpcHandle {
    /// The handle as numbers, to send.
    pub fn to_numbers(&self) -> Vec<u64> {
        let (start, end) = (self.bytes.start as u64, self.bytes.end as u64);
        let numbers = |file: FileId, a, b| [file.descriptor, file.device, file.inode, a, b];
        let range = |r: &FileRange| numbers(r.file, r.offset, r.len as u64);
        ([self.pid, start, end].into_iter())
            .chain(numbers(self.main_file, self.word, self.generation))
            .chain(self.pages.iter().flat_map(range))
            .collect()
    }

    /// Undoes [`to_numbers`](Self::to_numbers).
    pub fn from_numbers(numbers: &[u64]) -> Option<Self> {
        let (&[pid, start, end], rest) = numbers.split_first_chunk()?;
        let (rows, []) = rest.as_chunks::<5>() else {
            return None;
        };
        let file = |&[descriptor, device, inode, ..]: &[u64; 5]| FileId {
            descriptor,
            device,
            inode,
        };
        let (first @ &[.., word, generation], rows) = rows.split_first()?;
        let range = |row @ &[.., offset, len]: &[u64; 5]| FileRange {
            file: file(row),
            offset,
            len: len as usize,
        };
        Some(Self {
            pid,
            main_file: file(first),
            word,
            generation,
            bytes: start as usize..end as usize,
            pages: rows.iter().map(range).collect(),
        })
    }

    fn word_page(&self) -> FileRange {
        FileRange {
            file: self.main_file,
            offset: self.word - self.word % page_size() as u64,
            len: page_size(),
        }
    }

    /// Whether its ranges in `file` lie inside it, since touching a mapping past the end of its
    /// file is fatal, and its bytes inside its pages.
    fn fits(&self, file: FileId, file_len: u64) -> bool {
        let is_inside =
            |r: &FileRange| r.file != file || r.offset.saturating_add(r.len as u64) <= file_len;
        let (word_page, add) = (self.word_page(), |sum: isize, r: &FileRange| {
            sum.checked_add_unsigned(r.len)
        });
        let mut all = self.pages.iter().chain([&word_page]);
        let len = all.clone().try_fold(0, add);
        all.all(is_inside)
            && self.bytes.start <= self.bytes.end
            && len.is_some_and(|len| self.bytes.end <= len as usize - word_page.len)
    }

    /// A new description of a file of the exporter's. Nothing else is ever opened, since that may
    /// block.
    fn open_file(&self, id: FileId) -> io::Result<Arc<OwnedFd>> {
        let path = format!("/proc/{}/fd/{}", self.pid, id.descriptor);
        let check = |found: fs::Metadata| match (found.dev(), found.ino()) == (id.device, id.inode)
        {
            true if self.fits(id, found.len()) => Ok(()),
            _ => Err(io::Error::from(ErrorKind::NotFound)),
        };
        check(fs::metadata(&path)?)?;
        let file = OpenOptions::new().read(true).write(true).open(&path)?;
        check(file.metadata()?)?;
        Ok(Arc::new(file.into()))
    }
}

/// One process's hold on shared bytes. Its forked children have it too, until they drop it.
pub struct SharedBlock {
    handle: IpcHandle,
    /// The shared pages if they are mapped here, and then the page that has the word.
    words: Words<AtomicU64>,
}

impl SharedBlock {
    fn hold(handle: IpcHandle, pages: &[FileRange]) -> io::Result<Self> {
        let main_file = handle.open_file(handle.main_file)?;
        lock(&main_file, libc::F_OFD_SETLK, libc::F_RDLCK, handle.word)?;
        let open = |id| match id == handle.main_file {
            true => Ok(main_file.clone()),
            false => handle.open_file(id),
        };
        let words = Words::map_ranges(&[pages, &[handle.word_page()]].concat(), open)?;
        Ok(Self { handle, words })
    }

    /// Maps the shared bytes. `NotFound` if their export is over, or their exporter has ended.
    pub fn open(handle: &IpcHandle) -> io::Result<Self> {
        let block = Self::hold(handle.clone(), &handle.pages)?;
        // A handle may be opened again for as long as something else keeps the block.
        let arrived = block.change(|state| State {
            sent: state.sent + u64::from(state.sent == state.opened),
            opened: state.opened + 1,
            ..state
        });
        arrived.then_some(block).ok_or(ErrorKind::NotFound.into())
    }

    /// The addresses of the bytes, for a block from [`open`](Self::open).
    pub fn bytes(&self) -> Range<usize> {
        let start = self.words.mapping().address();
        start + self.handle.bytes.start..start + self.handle.bytes.end
    }

    /// A handle, which holds the block until it is opened.
    pub fn send(&self) -> IpcHandle {
        self.change(|state| State {
            sent: state.sent + 1,
            ..state
        });
        self.handle.clone()
    }

    /// False if the word has gone on to another block.
    fn change(&self, f: impl Fn(State) -> State) -> bool {
        let page = &self.words[self.words.len() - page_size() / WORD..];
        let word = &page[self.handle.word as usize % page_size() / WORD];
        let next = |state: State| (state.generation == self.handle.generation).then(|| f(state));
        (word.fetch_update(SeqCst, SeqCst, |w| next(State::read(w)).map(State::word))).is_ok()
    }
}

/// A shared block, as its exporter knows it.
#[derive(Clone, Copy, Debug)]
pub struct ExportId(usize);

/// Owns the refcount table of one file's shared blocks.
pub struct Exporter {
    file: OwnedFd,
    pid: u64,
    main_file: FileId,
    table: Words<AtomicU64>,
    offset: u64,
    vacant: Vec<ExportId>,
}

impl Exporter {
    /// Adds a refcount table to `file`.
    pub fn new(file: &PageFile) -> io::Result<Self> {
        let extent = file.extend_main_file((MOST_EXPORTS * WORD).next_multiple_of(page_size()))?;
        let (table, file) = (Words::map(file, extent)?, file.share()?);
        // `getpid` would be wrong where /proc is that of another namespace.
        let pid = fs::read_link("/proc/self")?.to_string_lossy().parse();
        let pid = pid.map_err(|_| ErrorKind::Unsupported)?;
        let main_file = FileId::of(&file)?;
        let exporter = Self {
            pid,
            main_file,
            table,
            offset: extent.locate(main_file).offset,
            vacant: (0..MOST_EXPORTS).rev().map(ExportId).collect(),
            file,
        };
        // A sandbox that imitates the kernel may end a lock with its descriptor.
        let trial = exporter.handle(ExportId(0), Vec::new(), 0..0);
        let _trial = SharedBlock::hold(trial, &[])?;
        match exporter.is_open(ExportId(0))? {
            true => Ok(exporter),
            false => Err(no_locks()),
        }
    }

    /// Exports the `bytes` of a row of `pages`, with the exporter's own hold on it.
    /// `QuotaExceeded` past [`MOST_EXPORTS`].
    pub fn export(
        &mut self,
        pages: &[Extent],
        bytes: Range<usize>,
    ) -> io::Result<(ExportId, SharedBlock)> {
        let &id = self.vacant.last().ok_or(ErrorKind::QuotaExceeded)?;
        let start = bytes.start / page_size() * page_size();
        let pages = Extent::cut(pages, start..bytes.end.next_multiple_of(page_size()));
        let pages = pages.iter().map(|e| e.locate(self.main_file)).collect();
        let handle = self.handle(id, pages, bytes.start - start..bytes.end - start);
        let block = SharedBlock::hold(handle, &[])?;
        self.vacant.pop();
        Ok((id, block))
    }

    /// Ends the export, unless a process or a handle holds it. No handle of it opens afterwards.
    pub fn try_end(&mut self, id: ExportId) -> bool {
        // An opener locks and then changes the word, so one of the two steps here sees it.
        let word = self.table[id.0].load(SeqCst);
        let state = State::read(word);
        let next = State {
            generation: state.generation + 1,
            ..state
        };
        let is_over = state.sent == state.opened
            && matches!(self.is_open(id), Ok(false))
            && (self.table[id.0].compare_exchange(word, next.word(), SeqCst, SeqCst)).is_ok();
        if is_over && next.generation < LAST_GENERATION {
            self.vacant.push(id);
        }
        is_over
    }

    fn handle(&self, id: ExportId, pages: Vec<FileRange>, bytes: Range<usize>) -> IpcHandle {
        IpcHandle {
            pid: self.pid,
            main_file: self.main_file,
            word: self.word_of(id),
            generation: State::read(self.table[id.0].load(SeqCst)).generation,
            bytes,
            pages,
        }
    }

    fn word_of(&self, id: ExportId) -> u64 {
        self.offset + (id.0 * WORD) as u64
    }

    fn is_open(&self, id: ExportId) -> io::Result<bool> {
        let word = self.word_of(id);
        Ok(lock(&self.file, libc::F_OFD_GETLK, libc::F_WRLCK, word)? != libc::F_UNLCK)
    }
}

fn no_locks() -> io::Error {
    let why = "this kernel or sandbox lacks open file description locks (F_OFD_SETLK): upgrade it";
    io::Error::new(ErrorKind::Unsupported, why)
}

/// Takes or tests a lock on a word, and returns the kind that the kernel answers with.
fn lock(file: &OwnedFd, command: i32, kind: i32, word: u64) -> io::Result<i32> {
    let mut request = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: word as i64,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut request) } {
        0 => Ok(request.l_type.into()),
        _ => Err(match io::Error::last_os_error() {
            error if error.kind() == ErrorKind::InvalidInput => no_locks(),
            error => error,
        }),
    }
}

#[cfg(test)]
mod tests {
    use pinhold_os::Mapping;

    use super::*;

    /// A block of 100 bytes that straddle two extents.
    fn exported() -> (Exporter, Mapping, ExportId, SharedBlock) {
        let file = PageFile::new().unwrap();
        let pages = [(); 2].map(|()| file.extend(2 * page_size()).unwrap());
        let mut exporter = Exporter::new(&file).unwrap();
        let middle = 2 * page_size();
        let (id, block) = exporter.export(&pages, middle - 50..middle + 50).unwrap();
        (exporter, file.map(&pages).unwrap(), id, block)
    }

    #[test]
    fn an_opened_block_has_the_exporters_bytes() {
        let (_exporter, mapping, _, block) = exported();
        let handle = IpcHandle::from_numbers(&block.send().to_numbers()).unwrap();
        let opened = SharedBlock::open(&handle).unwrap();
        let ours = (mapping.address() + 2 * page_size() - 50) as *mut [u8; 100];
        let pattern = std::array::from_fn(|i| i as u8);
        // SAFETY: both ranges are inside live mappings.
        unsafe {
            ours.write_volatile(pattern);
            let theirs = opened.bytes().start as *const [u8; 100];
            assert_eq!(
                (theirs.read_volatile(), opened.bytes().len()),
                (pattern, 100)
            );
        }
    }

    #[test]
    fn the_exporter_a_handle_and_an_opener_each_hold_a_block() {
        let (mut exporter, _mapping, id, block) = exported();
        assert!(!exporter.try_end(id));
        let handle = block.send();
        drop(block);
        assert!(!exporter.try_end(id));
        let (first, second) = (
            SharedBlock::open(&handle).unwrap(),
            SharedBlock::open(&handle).unwrap(),
        );
        drop(first);
        assert!(!exporter.try_end(id));
        drop(second);
        assert!(exporter.try_end(id));

        let (_, _next) = exporter.export(&[], 0..0).unwrap();
        assert_eq!(
            SharedBlock::open(&handle).err().unwrap().kind(),
            ErrorKind::NotFound
        );
    }

    #[test]
    fn a_damaged_handle_never_maps_past_the_file() {
        let (_exporter, _mapping, _, block) = exported();
        let numbers = block.send().to_numbers();
        for (at, value) in (1..numbers.len()).flat_map(|at| [(at, 1 << 40), (at, u64::MAX)]) {
            let mut damaged = numbers.clone();
            damaged[at] = value;
            assert!(SharedBlock::open(&IpcHandle::from_numbers(&damaged).unwrap()).is_err());
        }
        assert!(IpcHandle::from_numbers(&numbers[1..]).is_none());
    }
}
