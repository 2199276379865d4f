//! Stream holds: blocks that queued work may touch, each behind an event.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::driver::{
    CaptureStatus, Context, Driver, DriverError, DriverResult, Event, Relaxed, Stream,
};

/// Blocks that share an event, which comes after each one's last use.
pub type Keys<K> = SmallVec<[K; 1]>;

/// The streams that hold a block which was recorded on `stream` and is being freed. torch records
/// its event now, so a default handle also means the stream of the freeing thread's context.
pub(crate) fn streams_at_free(driver: &dyn Driver, stream: Stream) -> impl Iterator<Item = Stream> {
    let current = Some(driver.in_current_context(stream)).filter(|&current| current != stream);
    std::iter::once(stream).chain(current)
}

/// Whether work that is queued on the stream now would run. Any thread may ask.
#[inline]
pub(crate) fn is_eager(driver: &dyn Driver, stream: Stream) -> bool {
    matches!(driver.capture_status(stream), Ok(CaptureStatus::None))
}

/// Whether it would become a node of a graph. Any thread may ask.
pub fn is_capturing(driver: &dyn Driver, stream: Stream) -> bool {
    matches!(driver.capture_status(stream), Ok(CaptureStatus::Active))
}

/// A point in a stream's work.
pub(crate) struct StreamEvent {
    pub stream: Stream,
    pub event: Option<Event>,
    /// Higher for an event that was recorded later.
    order: u64,
    /// The work before it is known to be done, and any event is only a spare.
    pub has_passed: bool,
}

impl StreamEvent {
    /// A point that is yet to be taken.
    pub fn deferred(stream: Stream) -> Self {
        Self {
            stream,
            event: None,
            order: 0,
            has_passed: false,
        }
    }

    pub fn passed(stream: Stream, spare: Option<Event>) -> Self {
        Self {
            event: spare,
            has_passed: true,
            ..Self::deferred(stream)
        }
    }

    #[inline]
    pub fn is_deferred(&self) -> bool {
        self.event.is_none() && !self.has_passed
    }

    /// Of an event that has just been recorded.
    pub fn recorded(stream: Stream, event: Event) -> Self {
        static RECORDED: AtomicU64 = AtomicU64::new(0);
        Self {
            event: Some(event),
            order: RECORDED.fetch_add(1, Ordering::Relaxed),
            ..Self::deferred(stream)
        }
    }

    /// Records `spare` or a new event behind the work queued on `stream` so far. It is deferred if
    /// the stream is capturing, or the driver fails.
    ///
    /// This needs no lock, which matters because recording blocks when a stream's queue is full.
    pub fn record(driver: &dyn Driver, stream: Stream, spare: Option<Event>) -> Self {
        let _relaxed = Relaxed::enter(driver);
        let eager = || is_eager(driver, stream);
        let Some(event) = spare.or_else(|| driver.create_event(stream.context()).ok()) else {
            return Self::deferred(stream);
        };
        let (mut is_recorded, mut is_captured) = (false, false);
        driver.unless_capture_is_ending(Some(stream), &mut || {
            is_recorded = eager() && driver.record_event(&event, stream).is_ok();
            // Another thread may have begun a capture in between.
            is_captured = is_recorded && stream.can_capture() && !eager();
        });
        match (is_recorded, is_captured) {
            (true, false) => return Self::recorded(stream, event),
            // It is left alone for good. A query would break the capture, and CUDA crashes if it is
            // destroyed just as that ends.
            (true, true) => {}
            (false, _) => driver.destroy_event(event),
        }
        // Its context is a guess if it was resolved in an invalidated capture.
        let again = (stream.name().filter(|_| eager())).and_then(|it| driver.resolve(it).ok());
        match again {
            Some(again) if again != stream => Self::record(driver, again, None),
            _ => Self::deferred(stream),
        }
    }

    /// Whether the work before it is known to be done.
    pub fn is_complete(&self, driver: &dyn Driver) -> bool {
        if self.has_passed {
            return true;
        }
        let _relaxed = Relaxed::enter(driver);
        (self.event.as_ref()).is_some_and(|event| matches!(driver.event_done(event), Ok(true)))
    }
}

/// A stream hold whose event is yet to be recorded, by the thread that started it.
#[must_use]
pub struct PendingEvent<K> {
    keys: Keys<K>,
    stream: Stream,
    spare: Option<Event>,
}

impl<K> PendingEvent<K> {
    /// What to give to [`StreamHolds::finish`].
    pub(super) fn record(self, driver: &dyn Driver) -> (Keys<K>, StreamEvent) {
        let event = StreamEvent::record(driver, self.stream, self.spare);
        (self.keys, event)
    }
}

/// An event, and the blocks that wait for it.
struct Queued<K> {
    event: Event,
    order: u64,
    keys: Keys<K>,
}

/// One stream's events, oldest first. A queue for each keeps a busy stream from hiding another's
/// finished work. Every block waits for its own event, so the order affects only promptness.
struct EventQueue<K> {
    stream: Stream,
    events: VecDeque<Queued<K>>,
}

/// The stream holds on blocks that are named by `K`.
pub struct StreamHolds<K> {
    queues: Vec<EventQueue<K>>,
    /// Blocks whose event was put off, or could not be recorded because of a capture or a failure.
    deferred: FxHashMap<Stream, Keys<K>>,
    /// How many holds have left as a [`PendingEvent`] and are not back yet.
    pending: usize,
    spare_events: FxHashMap<Context, Vec<Event>>,
    spare_queue: VecDeque<Queued<K>>,
}

impl<K> Default for StreamHolds<K> {
    fn default() -> Self {
        Self {
            queues: Vec::new(),
            deferred: FxHashMap::default(),
            pending: 0,
            spare_events: FxHashMap::default(),
            spare_queue: VecDeque::new(),
        }
    }
}

impl<K: Copy + Eq> StreamHolds<K> {
    /// A pooled event for [`StreamEvent::record`].
    pub(crate) fn spare_event(&mut self, stream: Stream) -> Option<Event> {
        self.spare_events.get_mut(&stream.context())?.pop()
    }

    /// Pools an event that is no longer needed.
    pub(crate) fn discard(&mut self, StreamEvent { stream, event, .. }: StreamEvent) {
        (self.spare_events.entry(stream.context()).or_default()).extend(event);
    }

    pub(super) fn begin(&mut self, keys: Keys<K>, stream: Stream) -> PendingEvent<K> {
        self.pending += 1;
        PendingEvent {
            keys,
            stream,
            spare: self.spare_event(stream),
        }
    }

    pub(super) fn finish(&mut self, (keys, event): (Keys<K>, StreamEvent)) {
        self.pending -= 1;
        self.add(keys, event);
    }

    /// Whether some hold is about to get its event, and can then be waited for.
    pub fn has_pending(&self) -> bool {
        self.pending > 0
    }

    pub(crate) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Begins again the deferred holds whose stream can now take an event.
    pub(super) fn resume_deferred(&mut self, driver: &dyn Driver) -> Vec<PendingEvent<K>> {
        if self.deferred.is_empty() {
            return Vec::new();
        }
        let eager = |stream: &Stream, _: &mut _| is_eager(driver, *stream);
        let ready: Vec<_> = self.deferred.extract_if(eager).collect();
        let begin = |(stream, keys)| self.begin(keys, stream);
        ready.into_iter().map(begin).collect()
    }

    /// Holds blocks until the event is complete. A deferred event's stream must outlive the hold.
    pub(crate) fn add(&mut self, keys: Keys<K>, recorded: StreamEvent) {
        let StreamEvent {
            stream,
            event,
            order,
            has_passed,
        } = recorded;
        debug_assert!(!has_passed, "a spare event says nothing of this stream");
        let Some(event) = event else {
            return self.deferred.entry(stream).or_default().extend(keys);
        };
        let queue = self.queues.iter().position(|queue| queue.stream == stream);
        let index = queue.unwrap_or_else(|| {
            let events = std::mem::take(&mut self.spare_queue);
            self.queues.push(EventQueue { stream, events });
            self.queues.len() - 1
        });
        let (events, new) = (
            &mut self.queues[index].events,
            Queued { event, order, keys },
        );
        match events.back() {
            // A thread's cache has kept it for a while.
            Some(last) if last.order > order => {
                events.insert(events.partition_point(|it| it.order < order), new)
            }
            _ => events.push_back(new),
        }
    }

    /// Reports each hold that has ended, and never waits. An error on one stream hides no other's.
    pub(super) fn poll(
        &mut self,
        driver: &dyn Driver,
        mut ended: impl FnMut(K),
    ) -> DriverResult<()> {
        if self.queues.is_empty() {
            return Ok(());
        }
        let _relaxed = Relaxed::enter(driver);
        let mut failure: Option<DriverError> = None;
        self.queues.retain_mut(|queue| {
            while let Some(Queued { event, .. }) = queue.events.front() {
                match driver.event_done(event) {
                    Ok(true) => {}
                    Ok(false) => return true,
                    Err(error) => {
                        failure = Some(error);
                        return true;
                    }
                }
                let Queued { event, keys, .. } =
                    queue.events.pop_front().expect("the front was just read");
                (self.spare_events.entry(queue.stream.context()).or_default()).push(event);
                keys.into_iter().for_each(&mut ended);
            }
            self.spare_queue = std::mem::take(&mut queue.events);
            false
        });
        failure.map_or(Ok(()), Err)
    }

    /// Tells the driver that the host waits for the first `wanted` block of each stream. False if
    /// no event stands for such a block, so that waiting is of no use.
    pub fn will_wait_for(&self, driver: &dyn Driver, wanted: impl Fn(K) -> bool) -> bool {
        let is_wanted = |it: &&Queued<K>| it.keys.iter().any(|&key| wanted(key));
        let firsts = (self.queues.iter()).filter_map(|queue| queue.events.iter().find(is_wanted));
        firsts.map(|it| driver.will_wait_for(&it.event)).count() > 0
    }

    /// Takes away the holds that have an event on the `wanted` streams. The caller ends each, or
    /// adds it again.
    pub(crate) fn take_recorded(
        &mut self,
        wanted: impl Fn(Stream) -> bool,
    ) -> Vec<(Stream, Keys<K>)> {
        let mut taken = Vec::new();
        for EventQueue { stream, events } in self.queues.extract_if(.., |q| wanted(q.stream)) {
            for Queued { event, keys, .. } in events {
                (self.spare_events.entry(stream.context()).or_default()).push(event);
                taken.push((stream, keys));
            }
        }
        taken
    }

    /// Each hold that has no event to wait for.
    pub(crate) fn deferred(&self) -> impl Iterator<Item = (Stream, K)> {
        (self.deferred.iter())
            .flat_map(|(&stream, keys)| keys.iter().map(move |&key| (stream, key)))
    }

    /// A stream that holds the block in that way.
    pub(crate) fn deferred_on(&self, key: K) -> Option<Stream> {
        self.deferred()
            .find_map(|(stream, held)| (held == key).then_some(stream))
    }

    /// Forgets one such hold, which the caller ends.
    pub(crate) fn remove_deferred(&mut self, key: K, stream: Stream) {
        let keys = self.deferred.get_mut(&stream).expect("a deferred hold");
        keys.remove(
            keys.iter()
                .position(|&held| held == key)
                .expect("a deferred hold"),
        );
        if keys.is_empty() {
            self.deferred.remove(&stream);
        }
    }

    /// Destroys the pooled events.
    pub fn trim(&mut self, driver: &dyn Driver) {
        let _relaxed = Relaxed::enter(driver);
        for event in self.spare_events.drain().flat_map(|(_, events)| events) {
            driver.destroy_event(event);
        }
    }

    /// Whether no block waits for an event.
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.deferred.is_empty()
    }
}
