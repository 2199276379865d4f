//! Counting calls, and failing some on request.

use std::fmt;
use std::ops::Range;

use pinhold_core::driver::{DriverError, DriverResult};

/// The count of one kind of call, and the injected faults.
#[derive(Default)]
pub(crate) struct Faults {
    pub calls: usize,
    /// The numbers of the calls that fail.
    failing: Range<usize>,
}

impl Faults {
    pub fn arm(&mut self, after: usize, times: usize) {
        let first = self.calls + after;
        self.failing = first..first.saturating_add(times);
    }

    pub fn count(&mut self, call: impl fmt::Debug, out_of_memory: bool) -> DriverResult<()> {
        self.calls += 1;
        if self.failing.contains(&(self.calls - 1)) {
            return Err(DriverError {
                out_of_memory,
                message: format!("{call:?} failed by an injected fault"),
            });
        }
        Ok(())
    }
}
