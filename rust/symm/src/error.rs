//! Errors. Each message gives the cause, the numbers and what to do next.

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

impl From<pinhold_ipc::Error> for Error {
    fn from(error: pinhold_ipc::Error) -> Self {
        match error {
            pinhold_ipc::Error::Os(step, error) => DriverError::os(step, &error).into(),
            pinhold_ipc::Error::OtherUser => Self::Team(
                "another rank is a process of another user, and memory is shared only within one \
                 user: run every rank as the same user"
                    .into(),
            ),
            pinhold_ipc::Error::Malformed => Self::Team(
                "another rank sent a malformed message: run the same pinhold on every rank".into(),
            ),
        }
    }
}

/// "rank 1" or "ranks 1, 2".
pub(crate) fn ranks(numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers: Vec<_> = numbers.into_iter().map(|n| n.to_string()).collect();
    let plural = if numbers.len() == 1 { "" } else { "s" };
    format!("rank{plural} {}", numbers.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_answer_is_a_teams_error_that_gives_the_cause() {
        use pinhold_ipc::Error::{Malformed, OtherUser};
        for (error, cause) in [(OtherUser, "another user"), (Malformed, "malformed")] {
            assert!(matches!(error.into(), Error::Team(text) if text.contains(cause)));
        }
    }
}
