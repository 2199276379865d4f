//! Routing by thread.

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use pinhold_os::sync::thread_local;

use super::{Detour, Entry, Home, next_serial};

/// A pool that a request may go to. Of several, the one with the greatest serial number wins.
#[derive(Clone)]
pub(crate) struct Route {
    pub pool: Arc<Entry>,
    pub serial: u64,
}

/// Routes the requests of the thread that made it. It may be dropped in any order, on any thread.
#[must_use]
pub struct Scope {
    route: Arc<Route>,
    _detour: Detour,
}

thread_local! {
    /// Outermost first.
    static ROUTES: RefCell<Vec<Weak<Route>>> = const { RefCell::new(Vec::new()) };
}

impl Scope {
    pub(super) fn enter(pool: &Arc<Entry>) -> Self {
        pool.uses.fetch_add(1, SeqCst);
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
            _detour: Detour::new(&pool.home, Detour::OTHER),
        }
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.route.pool.end_use();
    }
}

/// This thread's innermost scope of a pool of `home`.
pub(crate) fn innermost(home: &Home) -> Option<Arc<Route>> {
    let find = |routes: &RefCell<Vec<Weak<Route>>>| {
        let routes = routes.borrow();
        let mut live = routes.iter().rev().filter_map(Weak::upgrade);
        live.find(|route| route.pool.home.serial == home.serial)
    };
    ROUTES.try_with(find).ok()?
}
