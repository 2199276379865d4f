//! The [`Driver`](pinhold_core::Driver) on the CUDA driver API.
//!
//! `libcuda` is loaded at run time, so building needs no toolkit.

mod context;
mod driver;
mod library;
mod memory;
mod nodes;
mod sharing;

pub use driver::CudaDriver;
pub use library::{Device, Survey, survey};
