//! torch's `HostMemPool`s. Each is a named pool, which torch's references and routes keep open.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinhold_core::{HostAllocator, Pool, PoolId, Result, Scope};
use pinhold_os::PerProcess;

use super::{Status, guarded};

/// The references of each pool's object, and of the graphs that keep it. No list is empty.
fn references() -> MutexGuard<'static, HashMap<PoolId, Vec<Arc<Pool>>>> {
    static ALL: PerProcess<Mutex<HashMap<PoolId, Vec<Arc<Pool>>>>> = PerProcess::new();
    let all = ALL.get_or_init(Mutex::default).lock();
    all.unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// Outermost first. Those that are left end with the thread.
    static ROUTES: RefCell<Vec<(Scope, Arc<Pool>)>> = const { RefCell::new(Vec::new()) };
}

/// As on stock torch, the last reference to go unpins what is idle.
fn let_go(pool: Arc<Pool>) -> Result<Status> {
    Arc::into_inner(pool).map_or(Ok(()), |last| last.close())?;
    Ok(Status::Ok)
}

pub(super) extern "C" fn create(host: &HostAllocator, id: PoolId) -> Status {
    guarded(|| {
        let pool = host.create_pool_for_torch(id)?;
        references().insert(id, vec![Arc::new(pool)]);
        Ok(Status::Ok)
    })
}

pub(super) extern "C" fn retain(id: PoolId) -> Status {
    guarded(|| {
        let retained = (references().get_mut(&id)).map(|all| all.push(all[0].clone()));
        Ok(Status::found(retained.is_some()))
    })
}

pub(super) fn release(id: PoolId) -> Result<Status> {
    let mut pools = references();
    let Some(reference) = pools.get_mut(&id).and_then(Vec::pop) else {
        return Ok(Status::NotOurs);
    };
    if pools[&id].is_empty() {
        pools.remove(&id);
    }
    drop(pools);
    let_go(reference)
}

/// Its references and routes.
pub(super) extern "C" fn use_count(id: PoolId, out: &mut usize) -> Status {
    guarded(|| {
        let count = references().get(&id).map(|all| Arc::strong_count(&all[0]));
        Ok(Status::found(count.map(|count| *out = count).is_some()))
    })
}

pub(super) extern "C" fn begin_route(id: PoolId) -> Status {
    guarded(|| {
        let Some(pool) = references().get(&id).map(|all| all[0].clone()) else {
            return Ok(Status::NotOurs);
        };
        let scope = pool.enter()?;
        ROUTES.with_borrow_mut(|routes| routes.push((scope, pool)));
        Ok(Status::Ok)
    })
}

/// Only the thread's innermost route can end.
pub(super) extern "C" fn end_route(id: PoolId) -> Status {
    guarded(|| {
        let innermost = ROUTES.with_borrow_mut(|routes| routes.pop_if(|(_, p)| p.id() == id));
        innermost.map_or(Ok(Status::NotOurs), |(scope, pool)| {
            drop(scope);
            let_go(pool)
        })
    })
}
