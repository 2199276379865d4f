//! What the policy needs from a GPU.

mod device;
mod error;
mod handles;
mod host;
mod sharing;

#[doc(hidden)]
pub use self::device::{CurrentContext, DeviceDriver, GRANULE, Memory, PageHandle};
pub use self::error::{DriverError, DriverResult, RegisterError, RegisterError as Refusal};
#[doc(hidden)]
pub use self::handles::CaptureStatus;
pub use self::handles::{Capture, CaptureMode, Context, Event, SeenNodes, Stream, StreamRef};
pub use self::host::{Driver, LARGEST_REGISTRATION, Relaxed};
#[doc(hidden)]
pub use self::sharing::{Content, SharingDriver, Step};
