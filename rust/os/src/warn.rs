//! Saying what cannot be returned as an error.

use std::fmt::Display;
use std::os::fd::AsFd;

/// Writes a line to standard error. It takes no lock, since a forked child may inherit one held.
pub fn warn(message: impl Display) {
    let line = format!("pinhold: {message}\n");
    let _ = rustix::io::write(std::io::stderr().as_fd(), line.as_bytes());
}
