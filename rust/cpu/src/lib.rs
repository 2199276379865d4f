//! The [`Driver`](pinhold_core::Driver) for machines with no GPU.
//!
//! Its pages are real, and take memory only once touched. Its streams and graphs are simulated:
//! queued copies run only when told to, so reuse that comes too early always shows in the data.
//! It is strict, and fails what CUDA fails. It can also inject faults.

mod copies;
mod device_driver;
mod devices;
mod driver;
mod faults;
mod gpu;
mod machine;
mod sharing;

pub use copies::{DeviceBuffer, Place};
#[doc(hidden)]
pub use devices::DeviceCall;
pub use gpu::{CpuDriver, Graph, SimulatedStream};
pub use machine::{Call, SimulationError};
