//! Routing by stream: the time between a pool's `begin` and its `end`.
//!
//! torch announces a capture with `begin`, just before it starts. If the capture fails, `end` may
//! never come, and the filter then points into a graph that is gone. So a capture's filter is never
//! called. It would accept the streams that are in the capture, and the driver can tell those, and
//! can tell when the capture is over.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::scope::Route;
use super::{Detour, Entry, next_serial};
use crate::driver::{Capture, Driver, Relaxed, Stream, StreamRef};
use crate::holds::Graph;

/// Says which requests go to a pool. Neither method may call an allocator.
pub trait Filter: Send {
    /// The stream that the calling thread queues its work on, if it has one.
    ///
    /// The stream that this returns during [`begin_pool`](crate::HostAllocator::begin_pool) must
    /// live until the recording is over.
    fn current_stream(&self) -> Option<StreamRef>;
    /// Whether the calling thread's request goes to the pool. Asked only where the recording began
    /// on a stream that cannot capture, or on none.
    fn accepts(&self) -> bool;
}

/// A capture that `begin` announced.
struct Announced {
    origin: Stream,
    thread: ThreadId,
    /// Whether `origin` was capturing already. torch ends and begins again around the body of a
    /// conditional node, which is captured under another id.
    resumed: bool,
    /// Known once a thread in the capture has called the allocator.
    id: Option<u64>,
}

/// What a look at a recording found.
#[derive(PartialEq, Eq)]
pub(crate) enum News {
    None,
    /// The capture is under way on this stream, and the calling thread may watch its graph.
    Started(Graph, Stream),
    /// The capture is over, and there has been no `end`.
    Over,
}

/// How well a recording fits the calling thread's request.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    /// The thread is in some capture, which may be the body of a conditional node.
    Loose,
    Exact,
}

pub(crate) struct Recording {
    pub route: Route,
    filter: Box<dyn Filter>,
    announced: Option<Announced>,
    _detour: Detour,
}

/// The calling thread's stream, if it is one that can capture. Resolving another would make a
/// context for a thread that has used no GPU.
fn capturable(driver: &dyn Driver, filter: &dyn Filter) -> Option<Stream> {
    let stream = filter.current_stream().filter(|s| s.can_capture())?;
    driver.resolve(stream).ok()
}

impl Recording {
    pub fn new(driver: &dyn Driver, pool: Arc<Entry>, filter: Box<dyn Filter>) -> Self {
        let announced = capturable(driver, &*filter).map(|origin| Announced {
            origin,
            thread: thread::current().id(),
            resumed: matches!(driver.capture(origin), Ok(Capture::Active(_))),
            id: None,
        });
        Self {
            _detour: Detour::new(&pool.home, Detour::RECORDING),
            route: Route {
                pool,
                serial: next_serial(),
            },
            filter,
            announced,
        }
    }

    /// The graph that it records, if it is a capture's.
    pub fn graph(&self) -> Option<Graph> {
        let graph = Graph::Announced(self.route.pool.id, self.route.serial);
        self.announced.as_ref().map(|_| graph)
    }

    /// The graph, if no thread has been able to watch it.
    pub fn unwatched_graph(&self) -> Option<Graph> {
        self.graph().filter(|_| self.capture_id().is_none())
    }

    pub fn is_resumed(&self) -> bool {
        self.announced.as_ref().is_some_and(|a| a.resumed)
    }

    /// Whether this was announced on the stream that `later` is about to capture on.
    pub fn is_displaced_by(&self, later: &Self) -> bool {
        matches!((&self.announced, &later.announced),
            (Some(old), Some(new)) if old.origin == new.origin && !new.resumed)
    }

    /// Asks the driver how the capture is going.
    pub fn review(&mut self, driver: &dyn Driver) -> News {
        let (Some(graph), Some(announced)) = (self.graph(), &self.announced) else {
            return News::None;
        };
        match (driver.capture(announced.origin), announced.id) {
            (Ok(Capture::Active(now)), Some(id)) if now != id => News::Over,
            (Ok(Capture::None), Some(_)) => News::Over,
            // The thread that announced it starts it before it does anything else.
            (Ok(Capture::None), None) if announced.thread == thread::current().id() => News::Over,
            // Only a thread in the capture can be sure that the graph is not being destroyed.
            (Ok(Capture::Active(id)), None) => match self.current_capture(driver) {
                Some((stream, current)) if current == id => {
                    self.announced.iter_mut().for_each(|a| a.id = Some(id));
                    News::Started(graph, stream)
                }
                _ => News::None,
            },
            _ => News::None,
        }
    }

    pub fn fit(&self, driver: &dyn Driver) -> Option<Fit> {
        let Some(announced) = &self.announced else {
            return self.filter.accepts().then_some(Fit::Exact);
        };
        match self.current_capture(driver)? {
            (_, id) if Some(id) == announced.id => Some(Fit::Exact),
            _ => announced.resumed.then_some(Fit::Loose),
        }
    }

    /// How many nodes the graph has, if the calling thread is in its capture. A block that sees no
    /// change in this during its life is one that no replay can touch.
    pub fn nodes(&self, driver: &dyn Driver) -> Option<usize> {
        let id = self.capture_id()?;
        let (stream, _) = self.current_capture(driver).filter(|&(_, now)| now == id)?;
        let _relaxed = Relaxed::enter(driver);
        driver.captured_nodes(stream).ok()
    }

    fn capture_id(&self) -> Option<u64> {
        self.announced.as_ref()?.id
    }

    fn current_capture(&self, driver: &dyn Driver) -> Option<(Stream, u64)> {
        let stream = capturable(driver, &*self.filter)?;
        Some((stream, driver.capture(stream).ok()?.id()?))
    }
}
