//! What workspaces and the runtime need of a handle, beyond its public methods.

use super::{Buffer, Error, Pool};
use crate::backend::{Backend, BackendError};
use std::{ptr, sync::Arc};

impl<B: Backend> Pool<B> {
    /// This handle for the one queue that it means on the calling thread, outside any graph.
    pub(crate) fn on_shared_lane(&self) -> Result<Self, Error> {
        Ok(self.with_lane(self.shared_lane()?))
    }

    /// This handle's label and budget, with the stream of `other`, a handle of the same pool.
    pub(crate) fn on_stream_of(&self, other: &Self) -> Self {
        assert!(self.is_same_pool(other), "a lane stays in its pool");
        self.with_lane(Arc::clone(&other.lane))
    }

    pub(crate) fn is_same_pool(&self, other: &Self) -> bool {
        ptr::eq(self.core(), other.core())
    }

    /// What every buffer's address is a multiple of.
    pub(crate) fn alignment(&self) -> usize {
        self.core().config.backend.alignment
    }

    /// Fails if what this thread allocates through the handle would belong to a graph.
    pub(crate) fn refuse_capture(&self) -> Result<(), Error> {
        let (lane, local) = (self.shared_lane()?, self.lane.pool.local());
        let is_redirected = local.is_some_and(|local| local.redirected(&lane).is_private());
        if is_redirected || self.lane.is_private() {
            return Err(BackendError::Capturing.into());
        }
        Ok(())
    }

    /// Zeros that are used for long, and so are no part of a planned step. A capture is refused: it
    /// would only record the zeroing.
    #[track_caller]
    pub(crate) fn alloc_lasting(&self, size: usize, align: usize) -> Result<Buffer<u8, B>, Error> {
        self.refuse_capture()?;
        self.unplanned().alloc_aligned(size, align)?.zeroed()
    }

    /// Blocks until the work on this handle's stream has ended.
    pub(crate) fn outwait_stream(&self) -> Result<(), BackendError> {
        self.core().source.drain(self.home_stream())
    }
}
