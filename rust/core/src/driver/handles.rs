//! A driver's names for streams, contexts, events and captures.

use std::collections::HashSet;

/// A stream as its user names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamRef {
    handle: usize,
    device: Option<u32>,
}

impl StreamRef {
    /// `device` says whose default stream a default handle means; `None` is the current device.
    ///
    /// # Safety
    /// `handle` must be a default handle or a live stream of the driver that it is given to, for
    /// as long as this value is used, or as much longer as [`Covers`](crate::Covers) says. A `cpu` driver accepts any handle.
    #[allow(unsafe_code)]
    pub unsafe fn new(handle: usize, device: Option<u32>) -> Self {
        Self { handle, device }
    }

    /// A device's default stream.
    #[doc(hidden)]
    pub fn default_of(device: u32) -> Self {
        let (handle, device) = (0, Some(device));
        Self { handle, device }
    }

    /// The driver's handle.
    pub fn handle(self) -> usize {
        self.handle
    }

    /// The device, where the user gave one.
    pub fn device(self) -> Option<u32> {
        self.device
    }

    pub(crate) fn can_capture(self) -> bool {
        can_capture(self.handle)
    }

    /// Fixes the stream's context, so that it means the same on every thread.
    pub fn in_context(self, context: Context) -> Stream {
        Stream {
            handle: self.handle,
            context,
        }
    }
}

/// A stream together with its context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    handle: usize,
    context: Context,
}

impl Stream {
    /// The handle of the calling thread's own default stream, and the greatest default handle.
    pub const PER_THREAD: usize = 2;

    /// The driver's handle.
    pub fn handle(self) -> usize {
        self.handle
    }

    #[doc(hidden)]
    pub fn can_capture(self) -> bool {
        can_capture(self.handle)
    }

    /// The stream that a default handle means in `context`. Any other handle carries its own.
    #[doc(hidden)]
    pub fn as_seen_from(self, context: Context) -> Self {
        match self.handle {
            ..=Self::PER_THREAD => Self { context, ..self },
            _ => self,
        }
    }

    /// What to resolve it from again, unless it is a default stream.
    pub(crate) fn name(self) -> Option<StreamRef> {
        let (handle, device) = (self.handle, None);
        (handle > Self::PER_THREAD).then_some(StreamRef { handle, device })
    }

    /// The context that the stream's events must come from.
    pub fn context(self) -> Context {
        self.context
    }
}

/// False for the default stream that all threads share.
#[inline]
fn can_capture(handle: usize) -> bool {
    handle >= Stream::PER_THREAD
}

/// A driver's context handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context(pub usize);

/// A driver's event handle.
#[derive(Debug, PartialEq, Eq)]
pub struct Event(pub usize);

/// What becomes of work queued on a stream now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capture {
    /// It runs.
    None,
    /// It joins the graph of the capture with this id.
    Active(u64),
    /// It is dropped, because the stream's capture has failed.
    Broken,
    /// It would break a capture: another stream's, if this is a default stream, or one that another
    /// thread is ending.
    Blocked,
}

impl Capture {
    /// The id of an active capture.
    pub fn id(self) -> Option<u64> {
        match self {
            Self::Active(id) => Some(id),
            _ => None,
        }
    }
}

/// A [`Capture`] without its id.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureStatus {
    None,
    Active,
    Broken,
    Blocked,
}

/// The nodes of a graph that have been looked at, by the driver's handles.
pub type SeenNodes = HashSet<usize>;

/// A thread's capture mode, in the driver's own encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CaptureMode(pub u32);

impl CaptureMode {
    /// The mode in which a thread's calls break no capture.
    pub const RELAXED: Self = Self(2);
}
