//! Stream holds: blocks that queued work may touch.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::driver::{Capture, Context, Driver, DriverError, DriverResult, Event, Relaxed, Stream};

/// Blocks that share a mark, which was taken after each one's last use.
pub type Blocks<K> = SmallVec<[K; 1]>;

/// A point in a stream's work. Where no event could be recorded, the point is yet to be taken.
pub struct Mark {
    stream: Stream,
    event: Option<Event>,
}

impl Mark {
    /// A mark that [`StreamHolds::unpark`] takes later. The stream must never be destroyed.
    pub fn postponed(stream: Stream) -> Self {
        Self {
            stream,
            event: None,
        }
    }

    /// A mark whose event has been recorded. It is queued and pooled as one of `stream`'s.
    pub fn recorded(stream: Stream, event: Event) -> Self {
        Self {
            stream,
            event: Some(event),
        }
    }

    pub fn is_taken(&self) -> bool {
        self.event.is_some()
    }

    /// Whether the marked work is known to be done.
    pub fn is_reached(&self, driver: &dyn Driver) -> bool {
        let _relaxed = Relaxed::enter(driver);
        self.event
            .as_ref()
            .is_some_and(|event| matches!(driver.event_done(event), Ok(true)))
    }

    /// Marks the work queued on `stream` so far, with `spare` or a new event.
    ///
    /// This needs no lock, which matters because recording blocks when a stream's queue is full.
    pub fn record(driver: &dyn Driver, stream: Stream, spare: Option<Event>) -> Self {
        let _relaxed = Relaxed::enter(driver);
        let eager = || matches!(driver.capture(stream), Ok(Capture::None));
        let mut event = spare.or_else(|| driver.create_event(stream.context()).ok());
        // Asked twice, since another thread may begin a capture in between, and querying a
        // captured event would break it.
        let unusable =
            |event: &mut Event| !(eager() && driver.record_event(event, stream).is_ok() && eager());
        if let Some(event) = event.take_if(unusable) {
            driver.destroy_event(event);
        }
        Self { stream, event }
    }
}

/// A stream hold that waits for its mark, which is taken with no lock held.
#[must_use]
pub struct ToMark<K> {
    blocks: Blocks<K>,
    stream: Stream,
    spare: Option<Event>,
}

impl<K> ToMark<K> {
    /// What to give to [`StreamHolds::finish_marking`].
    pub fn record(self, driver: &dyn Driver) -> (Blocks<K>, Mark) {
        (self.blocks, Mark::record(driver, self.stream, self.spare))
    }
}

/// One stream's events, oldest first. A queue for each keeps a busy stream from hiding another's
/// finished work. Every block waits for its own mark, so the order affects only promptness.
struct Queue<K> {
    stream: Stream,
    events: VecDeque<(Event, Blocks<K>)>,
}

/// The stream holds on blocks that are named by `K`.
pub struct StreamHolds<K> {
    queues: Vec<Queue<K>>,
    /// Blocks whose mark was postponed, or could not be taken because of a capture or a failure.
    parked: FxHashMap<Stream, Blocks<K>>,
    /// Holds that have left as a [`ToMark`] and are not back yet.
    marking: usize,
    spare_events: FxHashMap<Context, Vec<Event>>,
    spare_queue: VecDeque<(Event, Blocks<K>)>,
}

impl<K> Default for StreamHolds<K> {
    fn default() -> Self {
        Self {
            queues: Vec::new(),
            parked: FxHashMap::default(),
            marking: 0,
            spare_events: FxHashMap::default(),
            spare_queue: VecDeque::new(),
        }
    }
}

impl<K: Copy + Eq> StreamHolds<K> {
    /// A pooled event for [`Mark::record`].
    pub fn spare_event(&mut self, stream: Stream) -> Option<Event> {
        self.spare_events.get_mut(&stream.context())?.pop()
    }

    /// Pools the event of a mark that is no longer needed.
    pub fn discard(&mut self, Mark { stream, event }: Mark) {
        self.spare_events
            .entry(stream.context())
            .or_default()
            .extend(event);
    }

    /// Starts a stream hold on `blocks`.
    pub fn start_marking(&mut self, blocks: Blocks<K>, stream: Stream) -> ToMark<K> {
        self.marking += 1;
        ToMark {
            blocks,
            stream,
            spare: self.spare_event(stream),
        }
    }

    pub fn finish_marking(&mut self, (blocks, mark): (Blocks<K>, Mark)) {
        self.marking -= 1;
        self.add_stream(blocks, mark);
    }

    /// Whether some hold is about to get a mark, and can then be waited for.
    pub fn is_marking(&self) -> bool {
        self.marking > 0
    }

    /// Whether some hold has no event, and waits for an [`unpark`](Self::unpark).
    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    /// Starts again the parked holds whose stream can now take an event.
    pub fn unpark(&mut self, driver: &dyn Driver) -> Vec<ToMark<K>> {
        if self.parked.is_empty() {
            return Vec::new();
        }
        let eager =
            |stream: &Stream, _: &mut _| matches!(driver.capture(*stream), Ok(Capture::None));
        let ready: Vec<_> = self.parked.extract_if(eager).collect();
        ready
            .into_iter()
            .map(|(stream, blocks)| self.start_marking(blocks, stream))
            .collect()
    }

    /// Holds `blocks` until the marked work is done.
    pub fn add_stream(&mut self, blocks: Blocks<K>, Mark { stream, event }: Mark) {
        let Some(event) = event else {
            self.parked.entry(stream).or_default().extend(blocks);
            return;
        };
        let index = self.queues.iter().position(|queue| queue.stream == stream);
        let index = index.unwrap_or_else(|| {
            let events = std::mem::take(&mut self.spare_queue);
            self.queues.push(Queue { stream, events });
            self.queues.len() - 1
        });
        self.queues[index].events.push_back((event, blocks));
    }

    /// Reports each hold that has ended, and never waits. An error hides no other stream's news.
    pub fn poll(&mut self, driver: &dyn Driver, mut ended: impl FnMut(K)) -> DriverResult<()> {
        if self.queues.is_empty() {
            return Ok(());
        }
        let _relaxed = Relaxed::enter(driver);
        let mut failure: Option<DriverError> = None;
        self.queues.retain_mut(|queue| {
            while let Some((event, _)) = queue.events.front() {
                match driver.event_done(event) {
                    Ok(true) => {}
                    Ok(false) => return true,
                    Err(error) => {
                        failure = Some(error);
                        return true;
                    }
                }
                let (event, blocks) = queue.events.pop_front().expect("the front was just read");
                self.spare_events
                    .entry(queue.stream.context())
                    .or_default()
                    .push(event);
                blocks.into_iter().for_each(&mut ended);
            }
            self.spare_queue = std::mem::take(&mut queue.events);
            false
        });
        failure.map_or(Ok(()), Err)
    }

    /// Tells the driver that the host waits for the first `wanted` block of each stream. False if
    /// no event stands for such a block, so that waiting is of no use.
    pub fn will_wait_for(&self, driver: &dyn Driver, wanted: impl Fn(K) -> bool) -> bool {
        let firsts = self.queues.iter().filter_map(|queue| {
            queue
                .events
                .iter()
                .find(|(_, blocks)| blocks.iter().any(|&block| wanted(block)))
        });
        firsts.map(|(event, _)| driver.will_wait_for(event)).count() > 0
    }

    /// A stream that holds `block` with no event to wait for.
    pub fn parked_on(&self, block: K) -> Option<Stream> {
        let (&stream, _) = self
            .parked
            .iter()
            .find(|(_, blocks)| blocks.contains(&block))?;
        Some(stream)
    }

    /// Destroys the pooled events.
    pub fn trim(&mut self, driver: &dyn Driver) {
        let _relaxed = Relaxed::enter(driver);
        for event in self.spare_events.drain().flat_map(|(_, events)| events) {
            driver.destroy_event(event);
        }
    }

    /// Whether no block is held.
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.parked.is_empty()
    }
}
