//! Routing by stream: the time between a pool's `begin` and its `end`.
//!
//! torch announces a capture with `begin`, just before it starts. If the capture fails, `end` may
//! never come, as in torch 2.11, and the filter then points into a graph that is gone. So a graph's
//! filter is never called. It would accept the streams that are in the capture, and the driver can
//! tell those, and can tell when the capture is over.

use std::sync::Arc;

use pinhold_os::sync::thread::{self, ThreadId};

use super::scope::Route;
use crate::driver::{Capture, CaptureStatus, Driver, Relaxed, Stream, StreamRef};
use crate::holds::{Graph, is_capturing};
use crate::info::{PoolInfo, RoutingFlag};
use crate::types::next_serial;

/// The driver counts a graph's nodes one by one. It is asked to while there are this few, or while
/// that costs less than pinning the block that it may save.
const FEW_NODES: usize = 128;
const BYTES_WORTH_A_NODE: usize = 128;

/// Says which requests go to a pool. No method may call an allocator.
pub trait Filter: Send {
    /// Whether it stands for a capture that is about to start on the current stream.
    fn announces_capture(&self) -> bool;
    /// Whether a `begin` that resumes a capture will have a `release` of its own.
    fn releases_each_begin(&self) -> bool {
        false
    }
    /// The stream that the calling thread queues its work on, if it has one.
    ///
    /// The stream that an outermost capture is announced on must live until the recording is over.
    fn current_stream(&self) -> Option<StreamRef>;
    /// Whether the calling thread's request goes to the pool. Not asked of one that has announced
    /// a capture.
    fn accepts(&self) -> bool;
}

/// A capture that `begin` announced.
struct Announced {
    origin: Stream,
    thread: ThreadId,
    /// Whether `origin` was capturing already. torch ends and begins again around the body of a
    /// conditional node, which is captured under another id.
    resumed: bool,
    /// The stream that the outermost capture began on. Only it is asked about: `origin` may be that
    /// of a node's body, which torch 2.13 destroys before `end`.
    outermost: Stream,
    /// For a resumed one, the capture that the announcing thread made its first request in. That
    /// tells a node's body from those that other threads are capturing.
    body: Option<u64>,
    /// Known once a thread in the capture has called the allocator.
    id: Option<u64>,
    /// The handle of its graph, which is watched from then on.
    graph_handle: Option<u64>,
    /// The last count of the graph's nodes.
    nodes: usize,
}

impl Announced {
    fn is_the_callers(&self) -> bool {
        self.thread == thread::current().id()
    }

    /// To any other thread, the handle of a per-thread stream means another stream.
    fn outermost_here(&self) -> Option<Stream> {
        let is_shared = self.outermost.handle() != Stream::PER_THREAD;
        (is_shared || self.is_the_callers()).then_some(self.outermost)
    }
}

/// What a look at a recording found.
#[derive(PartialEq, Eq)]
pub(crate) enum Progress {
    Unchanged,
    /// The capture is under way on this stream, and the calling thread may watch its graph.
    Started(Graph, Stream),
    /// The capture is over, and there has been no `end`.
    Over,
}

/// How well a recording fits the calling thread's request.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    /// The thread is in some capture, which may be this one or the body of a conditional node.
    Loose,
    /// It is in the capture that the announcing thread went on in.
    Body,
    Exact,
}

pub(crate) struct Recording {
    pub route: Route,
    filter: Box<dyn Filter>,
    announced: Option<Announced>,
    _routing: RoutingFlag,
}

/// The calling thread's stream, if it is one that can capture. Resolving another would make a
/// context for a thread that has used no GPU.
fn capturable(driver: &dyn Driver, filter: &dyn Filter) -> Option<Stream> {
    let stream = filter.current_stream().filter(|s| s.can_capture())?;
    driver.resolve(stream).ok()
}

impl Recording {
    pub fn new(driver: &dyn Driver, pool: Arc<PoolInfo>, filter: Box<dyn Filter>) -> Self {
        let origin = filter
            .announces_capture()
            .then(|| capturable(driver, &*filter));
        let announced = origin.flatten().map(|origin| Announced {
            origin,
            outermost: origin,
            thread: thread::current().id(),
            resumed: is_capturing(driver, origin),
            body: None,
            id: None,
            graph_handle: None,
            nodes: 0,
        });
        Self {
            _routing: RoutingFlag::new(&pool.allocator, RoutingFlag::RECORDING),
            route: Route {
                pool,
                serial: next_serial(),
            },
            filter,
            announced,
        }
    }

    pub fn is_a_capture(&self) -> bool {
        self.announced.is_some()
    }

    /// The graph that it records, if it is a capture's.
    pub fn graph(&self) -> Option<Graph> {
        let graph = Graph::Announced(self.route.serial);
        self.announced.as_ref().map(|_| graph)
    }

    /// The graph, if no thread has been able to watch it.
    pub fn unwatched_graph(&self) -> Option<Graph> {
        self.graph().filter(|_| self.capture_id().is_none())
    }

    /// The graph and its capture's id, if it has this handle, is watched, and is another thread's.
    pub fn watched_for_another_thread(&self, graph_handle: u64) -> Option<(Graph, u64)> {
        let announced = self.announced.as_ref()?;
        let is_it = announced.graph_handle == Some(graph_handle) && !announced.is_the_callers();
        self.graph().zip(announced.id).filter(|_| is_it)
    }

    /// Takes up a capture whose recording has just ended, if its stream is capturing. True if it
    /// does, and no `release` will come for it.
    pub fn resume(&mut self, outermost: Option<Stream>) -> bool {
        let Some(announced) = self.announced.as_mut().filter(|a| a.resumed) else {
            return false;
        };
        announced.outermost = outermost.unwrap_or(announced.origin);
        !self.filter.releases_each_begin()
    }

    /// The stream of the outermost capture, if that is still under way.
    pub fn unfinished_capture(&self, driver: &dyn Driver) -> Option<Stream> {
        let outermost = self.announced.as_ref().map(|announced| announced.outermost);
        outermost.filter(|&stream| is_capturing(driver, stream))
    }

    /// Whether this was announced on the stream that `later` is about to capture on.
    pub fn is_displaced_by(&self, later: &Self) -> bool {
        matches!((&self.announced, &later.announced),
            (Some(old), Some(new)) if old.outermost_here() == Some(new.origin) && !new.resumed)
    }

    /// Asks the driver how the capture is going.
    pub fn review(&mut self, driver: &dyn Driver) -> Progress {
        let (Some(graph), Some(announced)) = (self.graph(), &self.announced) else {
            return Progress::Unchanged;
        };
        let (origin, Some(outermost)) = (announced.origin, announced.outermost_here()) else {
            return Progress::Unchanged;
        };
        match driver.capture_status(outermost) {
            Ok(CaptureStatus::Active) => {}
            // The thread that announced it starts it before it does anything else.
            Ok(CaptureStatus::None) if announced.id.is_some() || announced.is_the_callers() => {
                return Progress::Over;
            }
            _ => return Progress::Unchanged,
        }
        // Only a thread in the capture can be sure that the graph is not being taken away.
        let is_in_it = |&it: &Stream| it == origin || driver.share_a_capture(it, outermost);
        let Some(stream) = capturable(driver, &*self.filter).filter(is_in_it) else {
            return Progress::Unchanged;
        };
        match (driver.capture(stream), announced.id) {
            (Ok(Capture::Active(now)), Some(id)) if now != id && origin == outermost => {
                Progress::Over
            }
            (Ok(Capture::Active(current)), None) => {
                if let Some(announced) = &mut self.announced {
                    announced.id = Some(current);
                    announced.graph_handle = driver.graph_handle(stream);
                }
                Progress::Started(graph, stream)
            }
            _ => Progress::Unchanged,
        }
    }

    pub fn fit(&mut self, driver: &dyn Driver) -> Option<Fit> {
        if self.announced.is_none() {
            return self.filter.accepts().then_some(Fit::Exact);
        }
        let (_, id) = self.current_capture(driver)?;
        let announced = self.announced.as_mut()?;
        let goes_on_here = announced.resumed && announced.is_the_callers();
        announced.body = announced.body.or(goes_on_here.then_some(id));
        if announced.id == Some(id) {
            Some(Fit::Exact)
        } else if announced.body == Some(id) {
            Some(Fit::Body)
        } else {
            let is_unknown = announced.resumed && announced.body.is_none()
                || announced.id.is_none() && announced.outermost_here().is_none();
            (goes_on_here || is_unknown).then_some(Fit::Loose)
        }
    }

    /// The id of the outermost capture, if this may be recording a conditional node's body in it.
    pub fn outermost_capture(&self, driver: &dyn Driver) -> Option<u64> {
        let announced = self.announced.as_ref().filter(|a| a.resumed)?;
        driver.capture(announced.outermost).ok()?.id()
    }

    /// How many nodes the graph has as a block of `size` is allocated, if that is worth knowing.
    pub fn nodes_at_allocation(&mut self, driver: &dyn Driver, size: usize) -> Option<usize> {
        let affordable = FEW_NODES.max(size / BYTES_WORTH_A_NODE);
        (self.announced.as_ref()?.nodes <= affordable).then(|| self.count_nodes(driver))?
    }

    /// Whether the graph still has that many, so that no replay can touch the block. The stream's
    /// own dependencies would be cheaper to compare, but would miss a kernel on a forked stream.
    pub fn is_unchanged(&mut self, driver: &dyn Driver, nodes: usize) -> bool {
        self.announced.as_ref().is_some_and(|a| a.nodes == nodes)
            && self.count_nodes(driver) == Some(nodes)
    }

    /// Only a thread in the capture may look into its graph.
    fn count_nodes(&mut self, driver: &dyn Driver) -> Option<usize> {
        let id = self.capture_id()?;
        let (stream, _) = self.current_capture(driver).filter(|&(_, now)| now == id)?;
        let _relaxed = Relaxed::enter(driver);
        let nodes = driver.captured_nodes(stream).ok()?;
        self.announced.as_mut()?.nodes = nodes;
        Some(nodes)
    }

    fn capture_id(&self) -> Option<u64> {
        self.announced.as_ref()?.id
    }

    /// The calling thread's stream and the id of its capture, if it is in one.
    pub fn current_capture(&self, driver: &dyn Driver) -> Option<(Stream, u64)> {
        let stream = capturable(driver, &*self.filter)?;
        Some((stream, driver.capture(stream).ok()?.id()?))
    }
}
