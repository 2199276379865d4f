//! What the host's stitches and the device's have in common.
//!
//! A stitch maps some pages once more, end to end, so that a block can lie in several free ranges.

mod plan;
mod runs;

pub(crate) use self::plan::StitchPlan;
pub(crate) use self::runs::Runs;
