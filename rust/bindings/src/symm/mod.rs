//! The objects behind `pinhold.symm`.

pub(crate) mod buffer;
pub(crate) mod endpoint;
mod store;
pub(crate) mod team;
