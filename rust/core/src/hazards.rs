//! Finding pinned bytes that change between a captured copy from them and the capture's end.
//!
//! Eager code would have copied the old bytes, and a replay copies the new ones.

use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::Bytes;
use crate::driver::{Driver, Relaxed, SeenNodes, Stream};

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
    ///
    /// # Safety
    /// Those bytes stay mapped until the capture is taken or forgotten.
    #[allow(unsafe_code)]
    pub unsafe fn watch(&mut self, capture: u64, suspect: Hazard) {
        // SAFETY: by this function's contract.
        let digest = unsafe { digest(&suspect.read) };
        let log = self.0.entry(capture).or_default();
        log.reads.push((suspect, digest));
    }

    /// Forgets the capture, and returns its hazards, one for each buffer.
    #[allow(unsafe_code)]
    pub fn take(&mut self, capture: u64) -> Vec<Hazard> {
        let reads = self.0.remove(&capture).unwrap_or_default().reads;
        let mut hazards: Vec<_> = reads
            .into_iter()
            // SAFETY: by the contract of `watch`.
            .filter(|(suspect, before)| unsafe { digest(&suspect.read) } != *before)
            .map(|(hazard, _)| hazard)
            .collect();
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

/// # Safety
/// The bytes are mapped.
#[allow(unsafe_code)]
unsafe fn digest(range: &Range<usize>) -> u64 {
    let (mut hasher, mut chunk) = (DefaultHasher::new(), [0; 4096]);
    for start in range.clone().step_by(chunk.len()) {
        let part = &mut chunk[..4096.min(range.end - start)];
        // SAFETY: the bytes are mapped. They are copied and never borrowed, since their owner may
        // be writing them.
        unsafe { part.as_mut_ptr().copy_from(start as *const u8, part.len()) };
        hasher.write(part);
    }
    hasher.finish()
}
