//! Progress reporting and cancellation across threads.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::{Error, Result};

/// State shared between a computation and the thread that observes it. Pass the default value if
/// there is no observer.
#[derive(Debug, Default)]
pub struct Monitor {
    total_steps: AtomicUsize,
    completed_steps: AtomicUsize,
    cancelled: AtomicBool,
}

impl Monitor {
    /// Sets the total number of steps. Only the first non-zero total takes effect, so nested fits
    /// can share a monitor.
    pub fn set_total_steps(&self, step_count: usize) {
        let _ = self
            .total_steps
            .compare_exchange(0, step_count, Relaxed, Relaxed);
    }

    /// Adds `step_count` completed steps, and returns [`Error::Cancelled`] after cancellation.
    pub fn advance(&self, step_count: usize) -> Result<()> {
        self.completed_steps.fetch_add(step_count, Relaxed);
        self.check_cancelled()
    }

    /// Returns [`Error::Cancelled`] if [`Self::cancel`] has been called.
    pub fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled() {
            return Err(Error::Cancelled);
        }
        Ok(())
    }

    /// The completed fraction of the total steps, in [0, 1].
    pub fn progress(&self) -> f64 {
        (self.completed_steps.load(Relaxed) as f64 / self.total_steps.load(Relaxed).max(1) as f64)
            .min(1.0)
    }

    /// Requests that the computation stop at its next cancellation check.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// Whether [`Self::cancel`] has been called.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }
}
