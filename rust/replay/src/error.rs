//! Errors.

/// Why a snapshot cannot be replayed. Each text follows the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The reader failed.
    #[error("cannot be read: {0}")]
    Read(#[from] std::io::Error),
    /// The data ends too soon.
    #[error("is truncated: it ends after {0} bytes, in the middle of a pickle")]
    Truncated(u64),
    /// It is something else, or is damaged.
    #[error("is not a PyTorch memory snapshot: {0}")]
    Foreign(String),
    /// It is past a limit.
    #[error("is too large: {0}. Record fewer events, with max_entries")]
    Oversized(String),
    /// The allocator failed, or the replay was interrupted.
    #[error("cannot be replayed: {0}")]
    Core(#[from] pinhold_core::Error),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
