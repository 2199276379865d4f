//! Keeping other threads' calls off the streams of a capture while it ends.
//!
//! In driver 580, `cuStreamEndCapture` takes the graph from one stream after another, each of which
//! still counts as capturing for a moment. Another thread that then asks for the capture's id, or
//! records an event, follows a null pointer. No other step of a capture has such a race.
//!
//! Those calls are refused, and not made to wait: their threads hold allocators' locks or the GIL,
//! which the thread that ends the capture needs.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pinhold_core::driver::{CaptureStatus, Context, Stream, StreamRef};
use pinhold_os::PerProcess;
use pinhold_os::sync::lock_anyway;

use crate::capture::status_and_graph;

const PAUSE: Duration = Duration::from_micros(10);

/// A capture that a thread is ending.
struct Ending {
    /// The handle of the stream that it began on, which may have been destroyed.
    origin: usize,
    /// An invalidated capture has none.
    graph: Option<usize>,
    thread: ThreadId,
}

impl Ending {
    fn may_include(&self, stream: Stream) -> bool {
        match status_and_graph(stream) {
            Ok((CaptureStatus::None, _)) | Err(_) => false,
            Ok((_, graph)) => graph.is_none() || graph == self.graph,
        }
    }
}

#[derive(Default)]
struct State {
    endings: Vec<Arc<Ending>>,
    /// The stream of each call that is under way. One can block, so the lock is not held for it.
    calls: Vec<Stream>,
}

/// Whether there are `endings`. It has only to be right for a thread that is ending a capture.
static HAS_ENDINGS: AtomicBool = AtomicBool::new(false);

fn state() -> MutexGuard<'static, State> {
    static STATE: PerProcess<Mutex<State>> = PerProcess::new();
    lock_anyway(STATE.get_or_init(Mutex::default))
}

/// Removes the endings that are `over`, and adds the `new` one.
fn update(over: impl Fn(&Arc<Ending>) -> bool, new: Option<Arc<Ending>>) {
    let endings = &mut state().endings;
    endings.retain(|each| !over(each));
    endings.extend(new);
    HAS_ENDINGS.store(!endings.is_empty(), Relaxed);
}

/// While this lives, other threads find the capture blocked, and record no event on its streams.
/// Make it before [`pinhold_core::before_capture_ends`], and drop it once the capture has ended.
pub struct EndingCapture(Arc<Ending>);

impl EndingCapture {
    /// Waits for the calls that are under way on the capture's streams. `None` if `origin` is not
    /// capturing, or is a default handle.
    pub fn new(origin: StreamRef) -> Option<Self> {
        // Any other handle carries its own context.
        let stream =
            (origin.handle() > Stream::PER_THREAD).then(|| origin.in_context(Context(0)))?;
        let (status, graph) = status_and_graph(stream).ok()?;
        if status == CaptureStatus::None {
            return None;
        }
        let ending = Arc::new(Ending {
            origin: origin.handle(),
            graph,
            thread: thread::current().id(),
        });
        // An earlier one is of an attempt that was interrupted, or of a graph that is gone.
        let is_replaced = |earlier: &Arc<Ending>| graph.is_some() && earlier.graph == graph;
        update(is_replaced, Some(ending.clone()));
        while state().calls.iter().any(|&it| ending.may_include(it)) {
            thread::sleep(PAUSE);
        }
        Some(Self(ending))
    }
}

impl Drop for EndingCapture {
    fn drop(&mut self) {
        update(|each| Arc::ptr_eq(each, &self.0), None);
    }
}

/// Makes a call that reads the graph of the stream's capture, unless another thread is ending that.
pub(crate) fn unless_ending<T>(stream: Stream, call: impl FnOnce() -> T) -> Option<T> {
    /// Ends the call's entry.
    struct Call(Stream);

    impl Drop for Call {
        fn drop(&mut self) {
            let calls = &mut state().calls;
            let at = calls.iter().position(|&each| each == self.0);
            at.map(|at| calls.swap_remove(at));
        }
    }

    if !stream.can_capture() {
        return Some(call());
    }
    let mut state = state();
    let refuses = |it: &Arc<Ending>| it.thread != thread::current().id() && it.may_include(stream);
    if state.endings.iter().any(refuses) {
        return None;
    }
    state.calls.push(stream);
    drop(state);
    let _call = Call(stream);
    Some(call())
}

/// If the calling thread was ending a capture on this stream, all its streams have left it by now.
///
/// A later graph may get the handle of one that is destroyed. The allocators ask for the status at
/// the end of the pool's recording, which torch announces before it destroys the graph.
#[inline]
pub(crate) fn note_not_capturing(stream: Stream) {
    #[cold]
    fn end_own(origin: usize) {
        let thread = thread::current().id();
        update(|each| each.origin == origin && each.thread == thread, None);
    }
    if HAS_ENDINGS.load(Relaxed) {
        end_own(stream.handle());
    }
}
