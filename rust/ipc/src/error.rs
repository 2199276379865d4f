//! Errors. The caller knows what the other process is to its user, and so adds what to do next.

use std::io;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why another process was not reached.
#[derive(Debug)]
pub enum Error {
    /// A step, and the failure of its system call.
    Os(&'static str, io::Error),
    /// The other process is another user's.
    OtherUser,
    /// Its answer does not follow the protocol.
    Malformed,
}

/// Names the step that a system call was for.
pub trait Doing<T> {
    /// `step` reads as "opening a socket".
    fn doing(self, step: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, step: &'static str) -> Result<T> {
        self.map_err(|error| Error::Os(step, error.into()))
    }
}
