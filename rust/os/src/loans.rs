//! Lending pages of a [`PageFile`] to other processes, and knowing when all have let go.
//!
//! A loan has one word on a board in the file. Whoever has the loan open has a read lock on that
//! word, through an open file description that only its mapping keeps. So the kernel ends the lock
//! at an unmap, an exec or a death, a fork shares it, and it costs no descriptor. The word counts
//! the tickets that are on their way, which no lock covers.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::memfd::FileId;
use crate::{Extent, Mapping, PageFile, Words, page_size};

/// The most loans at once. Each takes a few of the 65,530 mappings that a process may have.
pub const MOST_LOANS: usize = 16_384;

const WORD: usize = size_of::<u64>();
const COUNT_BITS: u32 = 20;
const COUNT: u64 = (1 << COUNT_BITS) - 1;
const LAST_GENERATION: u64 = u64::MAX >> (2 * COUNT_BITS);

/// A loan's word. The counts only rise, so an unchanged word means that nothing has happened.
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

/// How another process of the same user finds a loan.
#[derive(Clone, Debug)]
pub struct Ticket {
    /// The lender's.
    pid: u64,
    main_file: FileId,
    /// Where the loan's word is in the main file.
    word: u64,
    generation: u64,
    /// Where the bytes are in the pages.
    bytes: Range<usize>,
    pages: Vec<Extent>,
}

impl Ticket {
    /// The ticket as numbers, to send.
    pub fn to_numbers(&self) -> Vec<u64> {
        let (start, end) = (self.bytes.start as u64, self.bytes.end as u64);
        let numbers = |file: FileId, a, b| [file.descriptor, file.device, file.inode, a, b];
        let extent = |e: &Extent| numbers(self.file_of(e), e.offset, e.len as u64);
        ([self.pid, start, end].into_iter())
            .chain(numbers(self.main_file, self.word, self.generation))
            .chain(self.pages.iter().flat_map(extent))
            .collect()
    }

    /// Undoes [`to_numbers`](Self::to_numbers).
    pub fn from_numbers(numbers: &[u64]) -> Option<Self> {
        let (&[pid, start, end], rest) = numbers.split_first_chunk()?;
        let (rows, []) = rest.as_chunks() else {
            return None;
        };
        let mut rows = rows.iter().map(|&[descriptor, device, inode, a, b]| {
            (
                FileId {
                    descriptor,
                    device,
                    inode,
                },
                a,
                b,
            )
        });
        let (main_file, word, generation) = rows.next()?;
        let extent = |(file, offset, len)| Extent::new(Some(file), offset, len as usize);
        Some(Self {
            pid,
            main_file,
            word,
            generation,
            bytes: start as usize..end as usize,
            pages: rows.map(extent).collect(),
        })
    }

    fn file_of(&self, extent: &Extent) -> FileId {
        extent.file.unwrap_or(self.main_file)
    }

    fn word_page(&self) -> Extent {
        Extent::new(
            None,
            self.word - self.word % page_size() as u64,
            page_size(),
        )
    }

    /// Whether its extents in `file` lie inside it, since touching a mapping past the end of its
    /// file is fatal, and its bytes inside its pages.
    fn fits(&self, file: FileId, file_len: u64) -> bool {
        let is_inside = |e: &Extent| {
            self.file_of(e) != file || e.offset.saturating_add(e.len as u64) <= file_len
        };
        let len = (self.pages.iter()).try_fold(0, |sum: isize, e| sum.checked_add_unsigned(e.len));
        self.pages.iter().chain([&self.word_page()]).all(is_inside)
            && self.bytes.start <= self.bytes.end
            && len.is_some_and(|len| self.bytes.end <= len as usize)
    }

    /// A new description of a file of the lender's. Nothing else is ever opened, since that may
    /// block.
    fn open_file(&self, id: FileId) -> io::Result<OwnedFd> {
        let path = format!("/proc/{}/fd/{}", self.pid, id.descriptor);
        let check = |found: fs::Metadata| match (found.dev(), found.ino()) == (id.device, id.inode)
        {
            true if self.fits(id, found.len()) => Ok(()),
            _ => Err(io::Error::from(ErrorKind::NotFound)),
        };
        check(fs::metadata(&path)?)?;
        let file = OpenOptions::new().read(true).write(true).open(&path)?;
        check(file.metadata()?)?;
        Ok(file.into())
    }
}

/// One process's hold on a loan. Its forked children have it too, until they drop it.
pub struct Loan {
    ticket: Ticket,
    /// The lent pages if they are mapped here, and then the page that has the word.
    words: Words<AtomicU64>,
}

impl Loan {
    fn hold(ticket: Ticket, pages: &[Extent]) -> io::Result<Self> {
        let main_file = ticket.open_file(ticket.main_file)?;
        lock(&main_file, libc::F_OFD_SETLK, libc::F_RDLCK, ticket.word)?;
        let map = |mapping: &Mapping, address, extent| match ticket.file_of(&extent) {
            id if id == ticket.main_file => mapping.map_file(address, &main_file, extent),
            id => mapping.map_file(address, &ticket.open_file(id)?, extent),
        };
        let words = Words::over(Mapping::of_row(
            &[pages, &[ticket.word_page()]].concat(),
            map,
        )?);
        Ok(Self { ticket, words })
    }

    /// Maps the lent bytes. `NotFound` if they have been taken back, or their lender has ended.
    pub fn open(ticket: &Ticket) -> io::Result<Self> {
        let loan = Self::hold(ticket.clone(), &ticket.pages)?;
        // A ticket may be opened again for as long as something else keeps the loan.
        let arrived = loan.change(|state| State {
            sent: state.sent + u64::from(state.sent == state.opened),
            opened: state.opened + 1,
            ..state
        });
        arrived.then_some(loan).ok_or(ErrorKind::NotFound.into())
    }

    /// The addresses of the bytes, for a loan from [`open`](Self::open).
    pub fn bytes(&self) -> Range<usize> {
        let start = self.words.mapping().address();
        start + self.ticket.bytes.start..start + self.ticket.bytes.end
    }

    /// A ticket, which holds the loan until it is opened.
    pub fn send(&self) -> Ticket {
        self.change(|state| State {
            sent: state.sent + 1,
            ..state
        });
        self.ticket.clone()
    }

    /// False if the word has gone on to another loan.
    fn change(&self, f: impl Fn(State) -> State) -> bool {
        let page = &self.words[self.words.len() - page_size() / WORD..];
        let word = &page[self.ticket.word as usize % page_size() / WORD];
        let next = |state: State| (state.generation == self.ticket.generation).then(|| f(state));
        (word.fetch_update(SeqCst, SeqCst, |w| next(State::read(w)).map(State::word))).is_ok()
    }
}

/// A loan, as its lender knows it.
#[derive(Clone, Copy, Debug)]
pub struct LoanId(usize);

/// The board of one file's loans.
pub struct Lender {
    file: OwnedFd,
    pid: u64,
    main_file: FileId,
    board: Words<AtomicU64>,
    offset: u64,
    vacant: Vec<LoanId>,
}

impl Lender {
    /// Adds a board to `file`.
    pub fn new(file: &PageFile) -> io::Result<Self> {
        let extent = file.extend_main_file((MOST_LOANS * WORD).next_multiple_of(page_size()))?;
        let (board, file) = (Words::map(file, extent)?, file.share()?);
        // `getpid` would be wrong where /proc is that of another namespace.
        let pid = fs::read_link("/proc/self")?.to_string_lossy().parse();
        let pid = pid.map_err(|_| ErrorKind::Unsupported)?;
        let lender = Self {
            pid,
            main_file: FileId::of(&file)?,
            board,
            offset: extent.offset,
            vacant: (0..MOST_LOANS).rev().map(LoanId).collect(),
            file,
        };
        // A sandbox that imitates the kernel may end a lock with its descriptor.
        let trial = lender.ticket(LoanId(0), Vec::new(), 0..0);
        let _trial = Loan::hold(trial, &[])?;
        match lender.is_open(LoanId(0))? {
            true => Ok(lender),
            false => Err(no_locks()),
        }
    }

    /// Starts a loan of the `bytes` of a row of `pages`, with the lender's own hold on it.
    /// `QuotaExceeded` past [`MOST_LOANS`].
    pub fn lend(&mut self, pages: &[Extent], bytes: Range<usize>) -> io::Result<(LoanId, Loan)> {
        let &id = self.vacant.last().ok_or(ErrorKind::QuotaExceeded)?;
        let start = bytes.start / page_size() * page_size();
        let pages = Extent::cut(pages, start..bytes.end.next_multiple_of(page_size()));
        let ticket = self.ticket(id, pages, bytes.start - start..bytes.end - start);
        let loan = Loan::hold(ticket, &[])?;
        self.vacant.pop();
        Ok((id, loan))
    }

    /// Ends the loan, unless a process or a ticket holds it. No ticket of it opens afterwards.
    pub fn take_back(&mut self, id: LoanId) -> bool {
        // An opener locks and then changes the word, so one of the two steps here sees it.
        let word = self.board[id.0].load(SeqCst);
        let state = State::read(word);
        let next = State {
            generation: state.generation + 1,
            ..state
        };
        let is_over = state.sent == state.opened
            && matches!(self.is_open(id), Ok(false))
            && (self.board[id.0].compare_exchange(word, next.word(), SeqCst, SeqCst)).is_ok();
        if is_over && next.generation < LAST_GENERATION {
            self.vacant.push(id);
        }
        is_over
    }

    fn ticket(&self, id: LoanId, pages: Vec<Extent>, bytes: Range<usize>) -> Ticket {
        Ticket {
            pid: self.pid,
            main_file: self.main_file,
            word: self.word_of(id),
            generation: State::read(self.board[id.0].load(SeqCst)).generation,
            bytes,
            pages,
        }
    }

    fn word_of(&self, id: LoanId) -> u64 {
        self.offset + (id.0 * WORD) as u64
    }

    fn is_open(&self, id: LoanId) -> io::Result<bool> {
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
    use super::*;

    /// A loan of 100 bytes that straddle two extents.
    fn lent() -> (Lender, Mapping, LoanId, Loan) {
        let file = PageFile::new().unwrap();
        let pages = [(); 2].map(|()| file.extend(2 * page_size()).unwrap());
        let mut lender = Lender::new(&file).unwrap();
        let middle = 2 * page_size();
        let (id, loan) = lender.lend(&pages, middle - 50..middle + 50).unwrap();
        (lender, file.map(&pages).unwrap(), id, loan)
    }

    #[test]
    fn an_opened_loan_has_the_lenders_bytes() {
        let (_lender, mapping, _, loan) = lent();
        let ticket = Ticket::from_numbers(&loan.send().to_numbers()).unwrap();
        let opened = Loan::open(&ticket).unwrap();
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
    fn the_lender_a_ticket_and_an_opener_each_hold_a_loan() {
        let (mut lender, _mapping, id, loan) = lent();
        assert!(!lender.take_back(id));
        let ticket = loan.send();
        drop(loan);
        assert!(!lender.take_back(id));
        let (first, second) = (Loan::open(&ticket).unwrap(), Loan::open(&ticket).unwrap());
        drop(first);
        assert!(!lender.take_back(id));
        drop(second);
        assert!(lender.take_back(id));

        let (_, _next) = lender.lend(&[], 0..0).unwrap();
        assert_eq!(
            Loan::open(&ticket).err().unwrap().kind(),
            ErrorKind::NotFound
        );
    }

    #[test]
    fn a_damaged_ticket_never_maps_past_the_file() {
        let (_lender, _mapping, _, loan) = lent();
        let numbers = loan.send().to_numbers();
        for (at, value) in (1..numbers.len()).flat_map(|at| [(at, 1 << 40), (at, u64::MAX)]) {
            let mut damaged = numbers.clone();
            damaged[at] = value;
            assert!(Loan::open(&Ticket::from_numbers(&damaged).unwrap()).is_err());
        }
        assert!(Ticket::from_numbers(&numbers[1..]).is_none());
    }
}
