//! What the runtime has to know of a pool to keep its own account of it.

use super::Pool;
use crate::backend::{Backend, BackendError};

impl<B: Backend> Pool<B> {
    /// It takes memory from its backend in multiples of this.
    pub(crate) fn growth_unit(&self) -> usize {
        let config = &self.core().config;
        config.ranges.map_or(config.backend.granularity, |ranges| ranges.page)
    }

    /// The most that a block takes beyond its bytes, once those are rounded up to the alignment: its
    /// descriptor and its red zones.
    pub(crate) fn block_overhead(&self) -> usize {
        self.alignment() + 2 * self.core().zone()
    }

    /// The error with which it has found its device lost.
    pub(crate) fn loss(&self) -> Option<BackendError> {
        let failure = self.core().state.lock().failure.clone();
        failure.filter(|failure| matches!(failure, BackendError::Lost { .. }))
    }
}
