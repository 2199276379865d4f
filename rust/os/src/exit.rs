//! Keeping background threads out of libraries that the process's exit is tearing down.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crate::fork::PerProcess;

/// A call that takes longer is blocked, and exit must not hang on it.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Calls {
    is_exiting: AtomicBool,
    running: AtomicUsize,
}

static CALLS: PerProcess<Calls> = PerProcess::new();

extern "C" fn wait_for_calls() {
    let (Some(calls), started) = (CALLS.get(), Instant::now()) else {
        return;
    };
    calls.is_exiting.store(true, SeqCst);
    while calls.running.load(SeqCst) > 0 && started.elapsed() < LONGEST_WAIT {
        std::thread::yield_now();
    }
}

/// Runs `f`, unless the process has begun to exit. An exit waits for it, before it tears down any
/// library that was loaded by the first call.
pub fn unless_exiting<T>(f: impl FnOnce() -> T) -> Option<T> {
    static WATCH: Once = Once::new();
    // SAFETY: the handler takes no argument and does not unwind.
    WATCH.call_once(|| _ = unsafe { libc::atexit(wait_for_calls) });
    let calls = CALLS.get_or_init(Calls::default);
    calls.running.fetch_add(1, SeqCst);
    let result = (!calls.is_exiting.load(SeqCst)).then(f);
    calls.running.fetch_sub(1, SeqCst);
    result
}
