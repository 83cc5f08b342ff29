//! A result of a command scope that outlives it.

use super::ScopeError;
use crate::{Buffer, Pod, alloc::Allocation, backend::Wgpu, buffer::Extent, sync::Mutex};
use std::{fmt, sync::Arc};

/// Where a scope leaves the block of a kept result, once it has been submitted.
pub(super) type Delivery = Arc<Mutex<Option<Allocation<Wgpu>>>>;

/// What [`CommandScope::keep`](super::CommandScope::keep) gives. It becomes a buffer once the scope has been submitted.
#[must_use = "the result is freed unless it becomes a buffer"]
pub struct Kept<T> {
    pub(super) delivery: Delivery,
    pub(super) extent: Extent<T>,
}

impl<T: Pod> Kept<T> {
    /// The buffer, or [`ScopeError::NotSubmitted`]. It does not wait: its uses follow the scope's commands on the queue.
    pub fn into_buffer(self) -> Result<Buffer<T, Wgpu>, ScopeError> {
        let allocation = self.delivery.lock().take().ok_or(ScopeError::NotSubmitted)?;
        Ok(Buffer { allocation, extent: self.extent })
    }
}

impl<T> fmt::Debug for Kept<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kept").field("len", &self.extent.len).finish_non_exhaustive()
    }
}
