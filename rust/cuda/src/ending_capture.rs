//! Keeping other threads' calls off the streams of a capture while it ends.
//!
//! In driver 580, `cuStreamEndCapture` takes the graph from one stream after another, each of which
//! still counts as capturing for a moment. Another thread that then asks for the capture's id, or
//! records an event, follows a null pointer. The start of a capture, a join and a new node have no such
//! race. An invalidation has it for events, but nobody announces one. Destroying an event of the capture
//! as it ends makes the ending thread crash.
//!
//! Those calls are refused, and not made to wait: their threads hold allocators' locks or the GIL,
//! which the thread that ends the capture needs.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pinhold_core::driver::{CaptureStatus, Context, Stream, StreamRef};
use pinhold_os::PerProcess;
use pinhold_os::sync::lock_anyway;
use smallvec::SmallVec;

use crate::capture::status_and_graph;
use crate::sharded::Sharded;

const PAUSE: Duration = Duration::from_micros(10);

/// A capture that a thread is ending.
struct Ending {
    origin: Stream,
    /// An invalidated capture has none.
    graph: Option<usize>,
    thread: ThreadId,
}

impl Ending {
    fn is_the_callers(&self) -> bool {
        self.thread == thread::current().id()
    }

    /// `None` stands for every stream.
    fn may_include(&self, stream: Option<Stream>) -> bool {
        stream.is_none_or(|stream| match status_and_graph(stream) {
            Ok((CaptureStatus::None, _)) | Err(_) => false,
            Ok((_, graph)) => graph.is_none() || graph == self.graph,
        })
    }
}

/// The stream of each call that is under way. One can block, so no lock is held for it.
type Calls = SmallVec<[Option<Stream>; 4]>;

static CALLS: Sharded<Calls> = Sharded::new();
/// How many guards live. A new one counts itself before it takes each lock of `CALLS`, so a call
/// either is waited for or sees the count.
static GUARDS: AtomicUsize = AtomicUsize::new(0);

fn calls_on(stream: Option<Stream>) -> MutexGuard<'static, Calls> {
    CALLS.lock(stream.map_or(0, Stream::handle))
}

/// This lock comes after those of `CALLS`.
fn endings() -> MutexGuard<'static, Vec<Arc<Ending>>> {
    static ALL: PerProcess<Mutex<Vec<Arc<Ending>>>> = PerProcess::new();
    lock_anyway(ALL.get_or_init(Mutex::default))
}

/// `None` for a default handle. Any other carries its own context.
fn created(stream: StreamRef) -> Option<Stream> {
    (stream.handle() > Stream::PER_THREAD).then(|| stream.in_context(Context(0)))
}

/// While this lives, other threads find the capture blocked, and put off the events of their holds.
/// Make it before [`pinhold_core::before_capture_ends`], and drop it once the capture has ended.
///
/// It knows the capture by its graph's handle, which a later graph may get if this outlives its own.
/// [`after_recording_ends`](Self::after_recording_ends) and
/// [`after_capture_begins`](Self::after_capture_begins) keep the two apart.
pub struct EndingCapture(Arc<Ending>);

impl EndingCapture {
    /// Waits for the calls that are under way on the capture's streams. `origin` must outlive the
    /// result, which is `None` if it is not capturing or is a default handle.
    pub fn new(origin: StreamRef) -> Option<Self> {
        let origin = created(origin)?;
        let (status, graph) = status_and_graph(origin).ok()?;
        if status == CaptureStatus::None {
            return None;
        }
        let ending = Arc::new(Ending {
            origin,
            graph,
            thread: thread::current().id(),
        });
        endings().push(ending.clone());
        GUARDS.fetch_add(1, Relaxed);
        while CALLS.any(|calls| calls.iter().any(|&it| ending.may_include(it))) {
            thread::sleep(PAUSE);
        }
        Some(Self(ending))
    }

    /// Forgets the captures that the calling thread has ended. After one that succeeds, torch ends
    /// its pool's recording before it destroys the graph, and a bridge then calls this.
    pub fn after_recording_ends() {
        let is_going_on =
            |it: &Arc<Ending>| !it.is_the_callers() || it.may_include(Some(it.origin));
        endings().retain(is_going_on);
    }

    /// Forgets an earlier capture whose graph had the same handle. `cuStreamEndCapture` destroys the
    /// graph of one that fails.
    pub fn after_capture_begins(origin: StreamRef) {
        if let Some(Ok((_, graph @ Some(_)))) = created(origin).map(status_and_graph) {
            endings().retain(|each| each.graph != graph);
        }
    }
}

impl Drop for EndingCapture {
    fn drop(&mut self) {
        endings().retain(|each| !Arc::ptr_eq(each, &self.0));
        GUARDS.fetch_sub(1, Relaxed);
    }
}

/// Makes a call that touches the stream's capture, or with `None` any, unless another thread is ending it.
pub(crate) fn unless_ending<T>(stream: Option<Stream>, call: impl FnOnce() -> T) -> Option<T> {
    /// Ends the call's entry.
    struct Call(Option<Stream>);

    impl Drop for Call {
        fn drop(&mut self) {
            let calls = &mut calls_on(self.0);
            let at = calls.iter().position(|&each| each == self.0);
            at.map(|at| calls.swap_remove(at));
        }
    }

    if stream.is_some_and(|stream| !stream.can_capture()) {
        return Some(call());
    }
    let mut calls = calls_on(stream);
    let refuses = |it: &Arc<Ending>| !it.is_the_callers() && it.may_include(stream);
    if GUARDS.load(Relaxed) > 0 && endings().iter().any(refuses) {
        return None;
    }
    calls.push(stream);
    drop(calls);
    let _call = Call(stream);
    Some(call())
}
