//! Reaching other processes of the same machine and user.

pub mod shared_blocks;
