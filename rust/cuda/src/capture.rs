//! Asking the driver about a stream's capture.
//!
//! Any thread may ask for the status or for the graph's handle at any time. The rest is read from the
//! graph, so [the capture must not be ending](crate::ending_capture).

use std::ptr;

use cudarc::driver::sys::{CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureStatus};
use pinhold_core::driver::{Capture, CaptureStatus, DriverError, DriverResult, Stream};

use crate::library::check;
use crate::stream::with_stream;
use crate::symbols::raw_call;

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

#[inline]
pub(crate) fn status(stream: Stream) -> DriverResult<CaptureStatus> {
    // SAFETY: the stream is live by `StreamRef`'s contract, and the pointer is to a live local.
    status_by("cuStreamIsCapturing", stream, |handle, status| unsafe {
        raw_call!(cuStreamIsCapturing(handle, status))
    })
}

/// The status and the graph. The driver fills in whichever of the rest are given.
fn info(
    stream: Stream,
    id: Option<&mut u64>,
    dependencies: Option<(&mut *const CUgraphNode, &mut usize)>,
) -> DriverResult<(CaptureStatus, CUgraph)> {
    fn or_null<T>(output: Option<&mut T>) -> *mut T {
        output.map_or(ptr::null_mut(), ptr::from_mut)
    }
    let (mut graph, (nodes, len)) = (ptr::null_mut(), dependencies.unzip());
    let (id, nodes, len) = (or_null(id), or_null(nodes), or_null(len));
    // SAFETY: the stream is live by `StreamRef`'s contract, and each pointer is null or live.
    let status = status_by("cuStreamGetCaptureInfo", stream, |handle, status| unsafe {
        raw_call!(cuStreamGetCaptureInfo_v2(
            handle, status, id, &mut graph, nodes, len
        ))
    })?;
    Ok((status, graph))
}

fn active_graph((status, graph): (CaptureStatus, CUgraph)) -> DriverResult<CUgraph> {
    let is_active = status == CaptureStatus::Active;
    (is_active.then_some(graph)).ok_or_else(|| DriverError::new("the stream is not capturing"))
}

/// The status, and the handle of an active capture's graph, only to be compared with another. A
/// stream that is joining or leaving the capture may have none.
pub(crate) fn status_and_graph(stream: Stream) -> DriverResult<(CaptureStatus, Option<usize>)> {
    let (status, graph) = info(stream, None, None)?;
    let has_graph = status == CaptureStatus::Active && !graph.is_null();
    Ok((status, has_graph.then_some(graph as usize)))
}

/// `id` counts only for an active one.
#[inline]
pub(crate) fn with_id(status: CaptureStatus, id: u64) -> Capture {
    match status {
        CaptureStatus::None => Capture::None,
        CaptureStatus::Active => Capture::Active(id),
        CaptureStatus::Broken => Capture::Broken,
        CaptureStatus::Blocked => Capture::Blocked,
    }
}

pub(crate) fn status_and_id(stream: Stream) -> DriverResult<Capture> {
    let mut id = 0;
    let (status, _) = info(stream, Some(&mut id), None)?;
    Ok(with_id(status, id))
}

/// The graph, and the id of its capture, which the caller has found active under an allocator's lock.
pub(crate) fn captured_graph(stream: Stream) -> DriverResult<(CUgraph, u64)> {
    let mut id = 0;
    Ok((active_graph(info(stream, Some(&mut id), None)?)?, id))
}

/// What the next node on a stream would depend on.
///
/// # Safety
/// The calling thread is in the stream's capture, if it has one.
pub(crate) unsafe fn dependencies(stream: Stream) -> DriverResult<Vec<CUgraphNode>> {
    let (mut nodes, mut len) = (ptr::null(), 0);
    active_graph(info(stream, None, Some((&mut nodes, &mut len)))?)?;
    // SAFETY: the driver's list lasts until the next call on the stream.
    Ok((0..len).map(|index| unsafe { *nodes.add(index) }).collect())
}
