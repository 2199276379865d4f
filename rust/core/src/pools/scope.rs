//! Routing by thread.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use pinhold_os::sync::thread_local;

use crate::info::{AllocatorInfo, PoolInfo, RoutingFlag};
use crate::registry;
use crate::types::next_serial;

/// A pool that a request may go to. Of several, the one with the greatest serial number wins.
#[derive(Clone)]
pub(crate) struct Route {
    pub pool: Arc<PoolInfo>,
    pub serial: u64,
}

/// Routes the requests of the thread that made it. It may be dropped in any order, on any thread.
#[must_use]
pub struct Scope {
    route: Arc<Route>,
    _routing: RoutingFlag,
}

thread_local! {
    /// Outermost first.
    static ROUTES: RefCell<Vec<Weak<Route>>> = const { RefCell::new(Vec::new()) };
}

impl Scope {
    pub(super) fn enter(pool: &Arc<PoolInfo>) -> Self {
        pool.add_use();
        let route = Arc::new(Route {
            pool: pool.clone(),
            serial: next_serial(),
        });
        // An exiting thread routes nothing.
        let _ = ROUTES.try_with(|routes| {
            let mut routes = routes.borrow_mut();
            routes.retain(|route| route.strong_count() > 0);
            routes.push(Arc::downgrade(&route));
        });
        Self {
            route,
            _routing: RoutingFlag::new(&pool.allocator, RoutingFlag::OTHER),
        }
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        registry::end_use(&self.route.pool);
    }
}

/// This thread's innermost scope of a pool of `allocator`.
pub(crate) fn innermost_scope(allocator: &AllocatorInfo) -> Option<Arc<Route>> {
    let find = |routes: &RefCell<Vec<Weak<Route>>>| {
        let routes = routes.borrow();
        let mut live = routes.iter().rev().filter_map(Weak::upgrade);
        live.find(|route| route.pool.allocator.serial == allocator.serial)
    };
    ROUTES.try_with(find).ok()?
}
