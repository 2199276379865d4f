//! The stable Rust API of release 63fae03, which every later release keeps. These files compile
//! and pass on that commit. Add to them, and change nothing.

mod functions;
mod traits;
mod types;
