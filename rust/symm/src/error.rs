//! Errors. Each message gives the cause, the numbers and what to do next.

use std::io;

use pinhold_core::driver::DriverError;

/// The result of a call on symmetric memory.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call on symmetric memory failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Memory is short, the driver failed, or a wait was interrupted.
    #[error(transparent)]
    Core(#[from] pinhold_core::Error),
    /// Another rank is absent or gone, or disagrees.
    #[error("{0}")]
    Team(String),
    /// A bad argument.
    #[error("{0}")]
    Invalid(String),
    /// The handle's allocation is gone.
    #[error(
        "this handle's buffer has been freed, and a handle does not keep it: keep the buffer, or rendezvous another"
    )]
    Stale,
    /// The team has been closed in this process.
    #[error("this team, or its world, has been closed: form another")]
    Closed,
    /// The object was made by the process that this one was forked from.
    #[error(
        "this symmetric memory belongs to the parent process, and a forked child cannot use it: start the child with 'spawn', and initialise it there"
    )]
    Inherited,
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Core(error.into())
    }
}

/// Names the step that a system call was for.
pub(crate) trait Doing<T> {
    fn doing(self, what: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|error| DriverError::os(what, &error.into()).into())
    }
}

/// "rank 1" or "ranks 1, 2".
pub(crate) fn ranks(numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers: Vec<_> = numbers.into_iter().map(|n| n.to_string()).collect();
    let plural = if numbers.len() == 1 { "" } else { "s" };
    format!("rank{plural} {}", numbers.join(", "))
}
