//! The process's one table of pools, and the calls that concern every allocator.
//!
//! The table owns nothing, and only a pool's first allocation takes its lock.

use std::sync::{Arc, PoisonError, Weak};

use pinhold_os::PerProcess;
use pinhold_os::sync::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Detail, Entry, Figures, Home, PoolId, PoolReport};
use crate::device::Segment;
use crate::driver::{Driver, StreamRef};
use crate::wait::Background;
use crate::{Covers, Error, Hazard, Result};

/// An allocator that has started, whatever its kind of memory.
#[doc(hidden)]
pub trait Books: Send + Sync {
    fn home(&self) -> &Home;
    /// The figures of each pool that has an account, after a [`catch_up`]. It never blocks on the
    /// GPU.
    fn figures(&self, detail: Detail) -> FxHashMap<PoolId, Figures>;
    /// The driver, if [`reclaim`](Self::reclaim) has anything to do.
    fn reclaim_may_call(&self) -> Option<&dyn Driver> {
        None
    }
    /// Makes the driver calls that end holds and can block, such as recording events and unpinning.
    fn reclaim(&self) {}
    /// Hears that the pool's last use has ended.
    fn settle(&self, pool: PoolId);
    /// Takes a named pool's idle memory back, and returns how much.
    fn trim_pool(&self, pool: PoolId) -> Result<usize>;
    fn record(&self, address: usize, stream: StreamRef, covers: Covers) -> Result<bool>;
    fn before_capture_ends(&self, stream: StreamRef) -> Vec<Hazard>;
    fn after_capture_fails(&self);
    /// Starts a collective's holds on what `address` needs, and names them.
    fn hold_for_collective(&self, address: usize) -> Keys;
    /// Ends one. The collective is done, or `after` is ordered behind it. After an error it stays.
    fn end_collective(&self, key: u64, after: Option<StreamRef>) -> Result<()>;
    /// Only device memory has them.
    fn segments(&self) -> Vec<Segment> {
        Vec::new()
    }
}

#[doc(hidden)]
pub type Keys = SmallVec<[u64; 1]>;

/// Each key starts with the serial number of an allocator's home.
#[derive(Default)]
struct Table {
    pools: FxHashMap<(u64, PoolId), Weak<Entry>>,
    /// The last open pool of each name.
    names: FxHashMap<(u64, String), Weak<Entry>>,
    rows_after_pruning: usize,
    books: Vec<(u64, Weak<dyn Books>)>,
}

impl Table {
    fn pools(&self) -> impl Iterator<Item = Arc<Entry>> {
        self.pools.values().filter_map(Weak::upgrade)
    }

    fn rows(&self) -> usize {
        self.pools.len() + self.names.len()
    }

    fn add(&mut self, pool: &Arc<Entry>) {
        // Only once the table has doubled, so that adding takes constant time on average.
        if self.rows() > 2 * self.rows_after_pruning {
            self.pools.retain(|_, row| row.strong_count() > 0);
            self.names.retain(|_, row| row.strong_count() > 0);
            self.rows_after_pruning = self.rows();
        }
        let (home, row) = (pool.home.serial, Arc::downgrade(pool));
        if !pool.is_closed() {
            self.names.insert((home, pool.name.clone()), row.clone());
        }
        self.pools.insert((home, pool.id), row);
    }
}

fn table() -> MutexGuard<'static, Table> {
    static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();
    TABLE
        .get_or_init(Mutex::default)
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
}

/// Lists a pool, once however often it is called. A forked child lists what it uses again.
#[doc(hidden)]
pub fn add_pool(pool: &Arc<Entry>) {
    table().add(pool);
}

/// Lists a new pool, unless its allocator has an open one of that name.
pub(super) fn add_named_pool(pool: &Arc<Entry>) -> Result<()> {
    let mut table = table();
    let namesake = table.names.get(&(pool.home.serial, pool.name.clone()));
    if (namesake.and_then(Weak::upgrade)).is_some_and(|other| !other.is_closed()) {
        return Err(Error::PoolNameTaken(pool.name.clone()));
    }
    table.add(pool);
    Ok(())
}

pub(crate) fn find_pool(home: &Home, id: PoolId) -> Option<Arc<Entry>> {
    table().pools.get(&(home.serial, id))?.upgrade()
}

#[doc(hidden)]
pub fn add_books(home: &Home, books: Weak<dyn Books>) {
    let all = &mut table().books;
    all.retain(|(_, books)| books.strong_count() > 0);
    all.push((home.serial, books));
}

/// The books of one allocator, or of all. The last reference to some books unpins their memory, so
/// each is taken only at its turn, with the table's lock let go.
fn books(home: Option<&Home>) -> impl Iterator<Item = Arc<dyn Books>> {
    let mut rows = table().books.clone();
    rows.retain(|(serial, _)| home.is_none_or(|home| home.serial == *serial));
    rows.into_iter().filter_map(|(_, books)| books.upgrade())
}

pub(crate) fn all_books() -> impl Iterator<Item = Arc<dyn Books>> {
    books(None)
}

pub(super) fn books_of(home: &Home) -> impl Iterator<Item = Arc<dyn Books>> {
    books(Some(home))
}

/// To be called before figures are read, so that they leave out the holds whose work is done.
/// That can block on the GPU, and figures must not, so another thread does it.
#[doc(hidden)]
pub fn catch_up(books: Arc<dyn Books>) {
    static RECLAIMER: Background = Background::new("pinhold-reclaim");
    match books.reclaim_may_call().map(Driver::can_block) {
        Some(true) => RECLAIMER.run_briefly(move || books.reclaim()),
        Some(false) => books.reclaim(),
        None => {}
    }
}

pub(super) fn figures_of(books: Arc<dyn Books>, detail: Detail) -> FxHashMap<PoolId, Figures> {
    catch_up(books.clone());
    books.figures(detail)
}

/// Every pool of every allocator in this process, each allocator's default pool first.
pub fn pools(detail: Detail) -> Vec<PoolReport> {
    reports(None, detail)
}

/// The segments of each allocator, by its serial number.
#[doc(hidden)]
pub fn device_segments() -> Vec<(u64, Vec<Segment>)> {
    (all_books().map(|books| (books.home().serial, books.segments()))).collect()
}

/// The pools of one allocator, or of all.
pub(crate) fn reports(home: Option<&Home>, detail: Detail) -> Vec<PoolReport> {
    // First, because reclaiming may end some pools.
    let mut figures: FxHashMap<_, _> = books(home)
        .map(|books| (books.home().serial, figures_of(books, detail)))
        .collect();
    let is_wanted = |pool: &Arc<Entry>| home.is_none_or(|home| home.serial == pool.home.serial);
    let mut pools: Vec<_> = table().pools().filter(is_wanted).collect();
    pools.sort_by_key(|pool| (pool.home.serial, pool.id.1, pool.id.0));
    let report = |pool: Arc<Entry>| {
        let figures = figures.get_mut(&pool.home.serial);
        let figures = figures.and_then(|figures| figures.remove(&pool.id));
        (figures.is_some() || pool.uses() > 0)
            .then(|| PoolReport::new(&pool, figures.unwrap_or_default()))
    };
    pools.into_iter().filter_map(report).collect()
}

/// [`record_stream`](crate::HostAllocator::record_stream) in whichever allocator of this process
/// owns `address`. False if none does.
pub fn record_anywhere(address: usize, stream: StreamRef, covers: Covers) -> Result<bool> {
    for books in all_books() {
        if books.record(address, stream, covers)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// To be called just before `stream`'s capture is ended, on the thread that ends it. Returns the
/// capture's hazards, in the allocators that [look for them](crate::HostAllocator::check_hazards).
///
/// It also lets an announced capture that never called its allocator be watched like any other.
pub fn before_capture_ends(stream: StreamRef) -> Vec<Hazard> {
    all_books()
        .flat_map(|books| books.before_capture_ends(stream))
        .collect()
}

/// To be called on the thread whose capture has failed. Otherwise the failure is noticed later.
pub fn after_capture_fails() {
    all_books().for_each(|books| books.after_capture_fails());
}
