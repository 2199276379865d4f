//! CUDA user objects, by which the driver says that a graph and its executables are gone.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use cudarc::driver::sys::{CUgraph, CUuserObject, CUuserObject_flags};
use pinhold_core::driver::DriverResult;
use pinhold_os::PerProcess;
use pinhold_os::sync::lock_anyway;

use crate::library::call;

struct Watcher {
    capture: u64,
    done: Option<Box<dyn FnOnce() + Send>>,
}

/// A graph's reference to a user object. Each executable has a reference of its own.
struct Reference {
    graph: usize,
    object: usize,
}

/// By the id of the capture. No driver call is made under this lock, so the driver's thread can
/// take it.
fn references() -> MutexGuard<'static, HashMap<u64, Vec<Reference>>> {
    static ALL: PerProcess<Mutex<HashMap<u64, Vec<Reference>>>> = PerProcess::new();
    lock_anyway(ALL.get_or_init(Mutex::default))
}

unsafe extern "C" fn run_watcher(watcher: *mut c_void) {
    // SAFETY: the pointer is the box that `watch` gave away, and this is its only use.
    let watcher = unsafe { Box::from_raw(watcher.cast::<Watcher>()) };
    if let Some(done) = watcher.done {
        references().remove(&watcher.capture);
        done();
    }
}

/// Calls `done` once `graph` and its executables are gone and idle, and never after an error.
///
/// # Safety
/// `graph` is live, and is that of `capture`. The thread has a context.
pub(crate) unsafe fn watch(
    graph: CUgraph,
    capture: u64,
    done: Box<dyn FnOnce() + Send>,
) -> DriverResult<()> {
    let done = Some(done);
    let watcher = Box::into_raw(Box::new(Watcher { capture, done }));
    let no_sync = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    let mut object = ptr::null_mut();
    // SAFETY: the user object owns `watcher` once it exists, and this function holds a reference
    // to it until the end, so `run_watcher` cannot have run before then.
    unsafe {
        call!(cuUserObjectCreate(
            &mut object,
            watcher.cast(),
            Some(run_watcher),
            1,
            no_sync
        ))
        .inspect_err(|_| drop(Box::from_raw(watcher)))?;
        let retained = call!(cuGraphRetainUserObject(graph, object, 1, 0));
        if retained.is_ok() {
            let (graph, object) = (graph as usize, object as usize);
            (references().entry(capture).or_default()).push(Reference { graph, object });
        } else {
            (*watcher).done = None;
        }
        let _ = call!(cuUserObjectRelease(object, 1));
        retained
    }
}

/// Leaves the holds of a capture to the executables that have been made of it, for a graph that
/// will never be destroyed.
///
/// # Safety
/// The capture has ended. Its graph is live, and is never instantiated or cloned again.
pub unsafe fn release_from_graph(capture: u64) {
    let all = references().remove(&capture);
    for Reference { graph, object } in all.into_iter().flatten() {
        let (graph, object) = (graph as CUgraph, object as CUuserObject);
        // SAFETY: by this function's contract, and the graph's reference has kept the object. If
        // this fails the holds stay.
        let _ = unsafe { call!(cuGraphReleaseUserObject(graph, object, 1)) };
    }
}
