//! Finding pinned bytes that change between a captured copy from them and the capture's end.
//!
//! Eager code would have copied the old bytes, and a replay copies the new ones.

use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

use pinhold_os::{read_checked, warn};
use rustc_hash::FxHashMap;

use crate::driver::{Driver, Relaxed, SeenNodes, Stream};
use crate::error::Bytes;

/// Bytes that a captured copy reads, and that changed before the capture ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hazard {
    /// The addresses of the buffer.
    pub buffer: Range<usize>,
    /// The addresses that the copy reads.
    pub read: Range<usize>,
    /// Where the buffer was allocated.
    pub site: Option<Arc<str>>,
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "bytes {} to {} of the pinned buffer of {} at {:#x}, allocated at {}",
            self.read.start - self.buffer.start,
            self.read.end - self.buffer.start,
            Bytes(self.buffer.len()),
            self.buffer.start,
            self.site.as_deref().unwrap_or("an unknown place"),
        )
    }
}

#[derive(Default)]
struct Log {
    seen: SeenNodes,
    /// What would be a hazard, and the digest that its bytes must keep.
    reads: Vec<(Hazard, u64)>,
}

/// The copies of the captures under way, by capture id.
#[derive(Default)]
pub(crate) struct Hazards(FxHashMap<u64, Log>);

impl Hazards {
    /// What the capture's copies read that earlier calls have not returned. torch's `record_event`
    /// gives neither a length nor a direction, so this asks the graph.
    pub fn new_reads(
        &mut self,
        driver: &dyn Driver,
        stream: Stream,
        capture: u64,
    ) -> Vec<Range<usize>> {
        let _relaxed = Relaxed::enter(driver);
        let seen = &mut self.0.entry(capture).or_default().seen;
        driver.captured_reads(stream, seen).unwrap_or_default()
    }

    /// Notes what `suspect.read` holds now.
    pub fn watch(&mut self, capture: u64, suspect: Hazard) {
        let log = self.0.entry(capture).or_default();
        log.reads
            .extend(digest(&suspect.read).map(|digest| (suspect, digest)));
    }

    /// Forgets the capture, and returns its hazards, one for each buffer.
    pub fn take(&mut self, capture: u64) -> Vec<Hazard> {
        let reads = self.0.remove(&capture).unwrap_or_default().reads;
        let changed = |(it, before): (Hazard, u64)| (digest(&it.read)? != before).then_some(it);
        let mut hazards = Vec::from_iter(reads.into_iter().filter_map(changed));
        hazards.sort_by_key(|hazard| hazard.buffer.start);
        hazards.dedup_by_key(|hazard| hazard.buffer.start);
        hazards
    }

    pub fn forget(&mut self, capture: u64) {
        self.0.remove(&capture);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// `None` if the bytes cannot be read. A program's own driver can give any address as pinned memory.
fn digest(range: &Range<usize>) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    let complain = |error: &_| warn(format_args!("the hazard check skips a copy ({error})"));
    read_checked(range.clone(), |part| hasher.write(part))
        .inspect_err(complain)
        .ok()?;
    Some(hasher.finish())
}
