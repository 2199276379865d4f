//! Where a thread is in its Python program.
//!
//! This takes the GIL, but only on a thread that runs Python. It calls no Python function, which
//! `torch.compile` would try to trace.

use pyo3::prelude::*;
use pyo3::{ffi, intern};

/// Packages that allocate on their callers' behalf.
const GO_BETWEENS: [&str; 2] = ["pinhold", "torch"];
const DEEPEST_STACK: usize = 64;

type Frame<'py> = Bound<'py, PyAny>;

/// Gives `read` the frames, innermost first.
fn with_frames(
    read: impl for<'py> FnOnce(&mut dyn Iterator<Item = Frame<'py>>) -> Option<String>,
) -> Option<String> {
    // SAFETY: this may be called on any thread, with or without the GIL.
    if unsafe { ffi::PyGILState_GetThisThreadState() }.is_null() {
        return None;
    }
    Python::try_attach(|py| {
        // SAFETY: the GIL is held, and the result is null or a borrowed frame.
        let innermost =
            unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
        read(&mut std::iter::successors(innermost, |frame| {
            let caller = frame.getattr(intern!(py, "f_back")).ok();
            caller.filter(|caller| !caller.is_none())
        }))
    })?
}

/// The file, the line and the function.
fn place<'py>(frame: &Frame<'py>) -> Option<[Bound<'py, PyAny>; 3]> {
    let py = frame.py();
    let code = frame.getattr(intern!(py, "f_code")).ok()?;
    Some([
        code.getattr(intern!(py, "co_filename")).ok()?,
        frame.getattr(intern!(py, "f_lineno")).ok()?,
        code.getattr(intern!(py, "co_name")).ok()?,
    ])
}

/// The innermost line outside the go-betweens.
pub(crate) fn python_site() -> Option<String> {
    with_frames(|frames| {
        let mut frame = frames.next()?;
        while is_go_between(&frame)
            && let Some(caller) = frames.next()
        {
            frame = caller;
        }
        let [file, line, function] = place(&frame)?;
        Some(format!("{file}:{line} in {function}"))
    })
}

/// Each frame's place, with a NUL after each part.
pub(crate) fn python_stack() -> Option<String> {
    with_frames(|frames| {
        let places = frames.take(DEEPEST_STACK).filter_map(|frame| place(&frame));
        Some(places.flatten().map(|part| format!("{part}\0")).collect())
    })
}

fn is_go_between(frame: &Frame<'_>) -> bool {
    let globals = frame.getattr(intern!(frame.py(), "f_globals"));
    let module = globals.and_then(|globals| globals.get_item("__name__")?.extract::<String>());
    module.is_ok_and(|name| GO_BETWEENS.contains(&name.split('.').next().unwrap_or_default()))
}
