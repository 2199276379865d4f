//! The [`Driver`](pinhold_core::Driver) for machines with no GPU.
//!
//! Its pages are real, and take memory only once touched. Its streams and graphs are simulated:
//! queued copies run only when told to, so reuse that comes too early always shows in the data.
//! It is strict, and fails what CUDA fails. It can also inject faults.

mod driver;
mod gpu;
mod machine;
mod memory;
mod sharing;

pub use gpu::{CpuDriver, DeviceBuffer, Graph, Place, SimulatedStream};
pub use machine::{Call, SimulationError};
#[doc(hidden)]
pub use memory::DeviceCall;
