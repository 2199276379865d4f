//! Keeping background threads out of libraries that the process's exit is tearing down.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crate::PerProcess;

/// A call that takes longer is blocked, and exit must not hang on it.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Gate {
    closed: AtomicBool,
    inside: AtomicUsize,
}

static GATE: PerProcess<Gate> = PerProcess::new();

extern "C" fn close_gate() {
    let (Some(gate), started) = (GATE.get(), Instant::now()) else {
        return;
    };
    gate.closed.store(true, SeqCst);
    while gate.inside.load(SeqCst) > 0 && started.elapsed() < LONGEST_WAIT {
        std::thread::yield_now();
    }
}

/// Runs `f`, unless the process has begun to exit. An exit waits for it, before it tears down any
/// library that was loaded by the first call.
pub fn unless_exiting<T>(f: impl FnOnce() -> T) -> Option<T> {
    static WATCH: Once = Once::new();
    // SAFETY: the handler takes no argument and does not unwind.
    WATCH.call_once(|| _ = unsafe { libc::atexit(close_gate) });
    let gate = GATE.get_or_init(Gate::default);
    gate.inside.fetch_add(1, SeqCst);
    let result = (!gate.closed.load(SeqCst)).then(f);
    gate.inside.fetch_sub(1, SeqCst);
    result
}
