//! The [`Driver`](pinhold_core::Driver) on the CUDA driver API.
//!
//! `libcuda` is loaded at run time, so building needs no toolkit.

mod capture;
mod context;
mod device_sync;
mod driver;
mod ending_capture;
mod handles;
mod library;
mod memory;
mod node_addresses;
mod nodes;
mod nvml;
mod pages;
mod sharded;
mod sharing;
mod stream;
mod symbols;
mod user_objects;

pub use driver::CudaDriver;
#[doc(hidden)]
pub use ending_capture::EndingCapture;
pub use library::{Device, Survey, survey};
#[doc(hidden)]
pub use nvml::card_users;
#[doc(hidden)]
pub use pages::try_host_pages;
#[doc(hidden)]
pub use user_objects::release_from_graph;
