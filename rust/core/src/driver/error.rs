//! How a driver call fails.

/// The result of a driver call.
pub type DriverResult<T> = Result<T, DriverError>;

/// A failed driver or system call.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct DriverError {
    /// Whether the call might succeed with more memory free.
    pub out_of_memory: bool,
    /// The call and its cause.
    pub message: String,
}

impl DriverError {
    /// A failure that is not for lack of memory.
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            out_of_memory: false,
            message: message.into(),
        }
    }

    #[doc(hidden)]
    pub fn out_of_memory(message: &str) -> Self {
        let (out_of_memory, message) = (true, message.into());
        Self {
            out_of_memory,
            message,
        }
    }

    /// A failure of the system call that does `what`.
    pub fn os(what: &str, error: &std::io::Error) -> Self {
        Self {
            out_of_memory: error.kind() == std::io::ErrorKind::OutOfMemory,
            message: format!("{what} failed: {error}"),
        }
    }
}

/// Why memory was not pinned in place.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RegisterError {
    /// Some of it is pinned already.
    #[error("some of it is pinned already")]
    Pinned,
    /// Any other cause.
    #[error(transparent)]
    Failed(#[from] DriverError),
}
