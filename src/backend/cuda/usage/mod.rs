//! Ordering a buffer's uses on streams other than its home, and in graphs.
//!
//! Such a stream first waits for the home stream, and so for the block's earlier owners. The buffer
//! keeps the end of its last use on each, for conflicting uses and the block's next owner to follow. It
//! also remembers which streams have followed all that, so that a repeated use waits for nothing.

mod argument;
mod followed;
mod graphs;
mod operand;
mod order;
mod streams;

pub use argument::Launch;
pub use operand::{Operand, Use};

use super::fence::Fence;
use crate::{
    backend::{BackendError, lazy_box::LazyBox},
    sync::Mutex,
};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

impl Access {
    fn conflicts_with(self, other: Self) -> bool {
        self.max(other) == Self::Write
    }
}

/// What one buffer has been used on, besides its home stream.
///
/// Its flags need no ordering of their own: whatever lets a use follow a write, or a free follow a use,
/// has given it.
#[derive(Debug, Default)]
pub struct Usage {
    uses: LazyBox<Uses>,
    /// Work that is not seen here may use it on its home stream, as through its address.
    is_untracked: AtomicBool,
}

#[derive(Debug, Default)]
struct Uses {
    streams: streams::StreamUses,
    followed: Mutex<followed::Followed>,
    graphs: Mutex<graphs::GraphUses>,
    is_unordered: AtomicBool,
}

impl Usage {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.uses.get().is_none()
    }

    #[inline]
    pub(crate) fn note_untracked(&self) {
        // Read first, so that threads that share a buffer do not write to one cache line.
        if !self.is_untracked.load(Relaxed) {
            self.is_untracked.store(true, Relaxed);
        }
    }

    /// For work whose end is not known. From now on the buffer cannot be used, and its block is never
    /// reused.
    pub(super) fn mark_unordered(&self) {
        self.uses.get_or_default().is_unordered.store(true, Relaxed);
    }

    #[inline]
    fn check(&self) -> Result<(), BackendError> {
        if self.uses.get().is_some_and(|uses| uses.is_unordered.load(Relaxed)) {
            return Err(BackendError::Other("work on a buffer could not be ordered".into()));
        }
        Ok(())
    }

    /// The ends of the uses off the home stream that `access` conflicts with.
    pub(super) fn fences(&self, access: Access) -> Result<Vec<(u64, Fence)>, BackendError> {
        self.check()?;
        let Some(uses) = self.uses.get() else { return Ok(Vec::new()) };
        let conflicting = uses.streams.conflicting(access, None);
        let mut fences: Vec<_> =
            conflicting.map(|it| (it.stream.id(), Fence::after(&it.marker))).collect();
        uses.graphs_against(access).add_fences(&mut fences)?;
        Ok(fences)
    }

    /// Blocks until the host may access a pinned buffer.
    pub(crate) fn wait(&self, access: Access) -> Result<(), BackendError> {
        self.fences(access)?.iter().try_for_each(|(_, fence)| fence.event()?.synchronize())
    }
}
