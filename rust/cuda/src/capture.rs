//! Asking about a stream's capture, which another thread may be ending.
//!
//! In driver 580, asking for the id during another thread's `cuStreamEndCapture` follows a null
//! pointer, and so does recording an event. Asking for the status or for the graph's handle is safe.
//! This module takes the pointer to be the graph's, set to null before the streams leave the capture.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::{CUgraph, CUresult, CUstream, CUstreamCaptureStatus};
use pinhold_core::driver::{
    Capture, CaptureStatus, Context, DriverError, DriverResult, Stream, StreamRef,
};
use pinhold_os::PerProcess;

use crate::library::check;
use crate::stream::with_stream;
use crate::symbols::raw_call;

/// A capture that a thread is ending.
struct Ending {
    origin: Stream,
    thread: ThreadId,
    /// `origin` has left it, and may have begun another. Its branches may still be leaving.
    is_over: AtomicBool,
}

/// How many [`endings`] there are, so that most calls take no lock.
static ENDING_COUNT: AtomicUsize = AtomicUsize::new(0);

fn endings() -> &'static RwLock<Vec<Arc<Ending>>> {
    static ALL: PerProcess<RwLock<Vec<Arc<Ending>>>> = PerProcess::new();
    ALL.get_or_init(RwLock::default)
}

/// While this lives, other threads find the capture [`Capture::Blocked`], and leave its graph alone.
/// Make it before [`pinhold_core::before_capture_ends`], and drop it once the capture has ended.
pub struct EndingCapture(Arc<Ending>);

impl EndingCapture {
    /// `origin` must outlive the result. `None` for a default handle, which means another stream to
    /// other threads.
    pub fn new(origin: StreamRef) -> Option<Self> {
        (origin.handle() > Stream::PER_THREAD).then(|| {
            let ending = Arc::new(Ending {
                // Such a handle carries its own context.
                origin: origin.in_context(Context(0)),
                thread: thread::current().id(),
                is_over: AtomicBool::new(false),
            });
            (endings().write().unwrap_or_else(PoisonError::into_inner)).push(ending.clone());
            ENDING_COUNT.fetch_add(1, SeqCst);
            Self(ending)
        })
    }
}

impl Drop for EndingCapture {
    fn drop(&mut self) {
        let mut all = endings().write().unwrap_or_else(PoisonError::into_inner);
        all.retain(|each| !Arc::ptr_eq(each, &self.0));
        ENDING_COUNT.fetch_sub(1, SeqCst);
    }
}

/// The status that `call` gives for a stream's handle.
#[inline]
fn status_by(
    name: &str,
    stream: Stream,
    call: impl FnOnce(CUstream, &mut CUstreamCaptureStatus) -> CUresult,
) -> DriverResult<CaptureStatus> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let result = with_stream(stream, |handle| Ok(call(handle, &mut status)))?;
    if result == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT {
        return Ok(CaptureStatus::Blocked);
    }
    check(name, result)?;
    Ok(match status {
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => CaptureStatus::None,
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => CaptureStatus::Active,
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED => CaptureStatus::Broken,
    })
}

/// The status, and the graph if it is active.
fn info(stream: Stream, id: Option<&mut u64>) -> DriverResult<(CaptureStatus, CUgraph)> {
    let (id, mut graph) = (id.map_or(ptr::null_mut(), ptr::from_mut), ptr::null_mut());
    let (nodes, len) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the stream is live by `StreamRef`'s contract, and each pointer is null or live.
    let status = status_by("cuStreamGetCaptureInfo", stream, |handle, status| unsafe {
        raw_call!(cuStreamGetCaptureInfo_v2(
            handle, status, id, &mut graph, nodes, len
        ))
    })?;
    Ok((status, graph))
}

/// The allocators ask this as torch announces a capture, so an earlier one is known to be over by then.
#[inline]
pub(crate) fn status(stream: Stream) -> DriverResult<CaptureStatus> {
    let status = is_capturing(stream)?;
    if status == CaptureStatus::None && ENDING_COUNT.load(SeqCst) > 0 {
        note_capture_over(stream);
    }
    Ok(status)
}

#[cold]
fn note_capture_over(stream: Stream) {
    let endings = endings().read().unwrap_or_else(PoisonError::into_inner);
    for ending in endings
        .iter()
        .filter(|it| it.origin.handle() == stream.handle())
    {
        // It may be of a capture that began after the caller asked.
        if matches!(is_capturing(stream), Ok(CaptureStatus::None)) {
            ending.is_over.store(true, SeqCst);
        }
    }
}

#[inline]
fn is_capturing(stream: Stream) -> DriverResult<CaptureStatus> {
    // SAFETY: the stream is live by `StreamRef`'s contract, and the pointer is to a live local.
    status_by("cuStreamIsCapturing", stream, |handle, status| unsafe {
        raw_call!(cuStreamIsCapturing(handle, status))
    })
}

/// The graph of an active capture, only to be compared with another.
pub(crate) fn graph_of(stream: Stream) -> Option<CUgraph> {
    match info(stream, None) {
        Ok((CaptureStatus::Active, graph)) if !graph.is_null() => Some(graph),
        _ => None,
    }
}

#[inline]
pub(crate) fn state(stream: Stream) -> DriverResult<Capture> {
    // This is the cheaper call, and nearly always the only one.
    let (status, id) = match status(stream)? {
        CaptureStatus::Active => status_and_id(stream)?,
        other => (other, 0),
    };
    Ok(match status {
        CaptureStatus::None => Capture::None,
        CaptureStatus::Active => Capture::Active(id),
        CaptureStatus::Broken => Capture::Broken,
        CaptureStatus::Blocked => Capture::Blocked,
    })
}

fn status_and_id(stream: Stream) -> DriverResult<(CaptureStatus, u64)> {
    let endings = endings().read().unwrap_or_else(PoisonError::into_inner);
    let may_be_in = |ending: &Arc<Ending>| {
        ending.thread != thread::current().id() && {
            // In this order, a graph that is gone from the origin is gone from its branches too.
            let its = graph_of(ending.origin).filter(|_| !ending.is_over.load(SeqCst));
            graph_of(stream).is_none_or(|graph| Some(graph) == its)
        }
    };
    if endings.iter().any(may_be_in) {
        return Ok((CaptureStatus::Blocked, 0));
    }
    let mut id = 0;
    Ok((info(stream, Some(&mut id))?.0, id))
}

/// The graph, and the id of its capture, which the caller has found active under an allocator's lock.
pub(crate) fn captured_graph(stream: Stream) -> DriverResult<(CUgraph, u64)> {
    let mut id = 0;
    match info(stream, Some(&mut id))? {
        (CaptureStatus::Active, graph) => Ok((graph, id)),
        _ => Err(DriverError::new("the stream is not capturing")),
    }
}
