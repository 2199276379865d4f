//! The thread that ends holds while the program is busy or asleep, because other ranks' memory
//! depends on that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

use pinhold_ipc::Doing;
use pinhold_os::unless_exiting;

use crate::error::Result;
use crate::heap::Heap;
use crate::release::PERIOD;

pub(crate) fn start(heap: Arc<Heap>) -> Result<JoinHandle<()>> {
    let run = move || {
        let mut heap = Some(heap);
        while heap.is_some() {
            thread::park_timeout(PERIOD);
            // The last reference unmaps and unpins, so that too must come before the exit.
            if unless_exiting(|| drop(heap.take_if(|heap| step(heap)))).is_none() {
                return std::mem::forget(heap);
            }
        }
    };
    let thread = thread::Builder::new().name("pinhold-symm".into());
    Ok(thread.spawn(run).doing("starting a thread")?)
}

/// Ends the background thread now if nothing is held. Otherwise it stays until then.
pub(crate) fn stop(heap: &Heap, background: JoinHandle<()>) {
    heap.is_abandoned.store(true, SeqCst);
    if step(heap) {
        background.thread().unpark();
        let _ = background.join();
    }
}

/// Ends what holds are over, and says whether the background thread's work is over.
fn step(heap: &Heap) -> bool {
    heap.poll();
    heap.is_abandoned.load(SeqCst) && heap.table().is_unused()
}
