//! The untyped ownership of one block.

mod dropping;

use super::{
    Error,
    state::{Grant, Held, StoreOf},
    streams::Lane,
};
use crate::{
    backend::{Backend, BackendError, Span},
    block::{BlockId, Store, Tag},
};
use std::ptr::NonNull;

/// A live block, or no block for an empty buffer. Either way it is a holder of its pool and its lane.
/// A planned buffer is a slot instead, whose region holds them.
pub(crate) struct Allocation<B: Backend> {
    home: NonNull<Lane<B>>,
    pub(super) block: Held<B>,
    pub(crate) usage: B::Usage,
}

// SAFETY: `home` acts as an `Arc` of a lane, which is `Send` and `Sync`, as the other fields are.
unsafe impl<B: Backend> Send for Allocation<B> {}
// SAFETY: as above.
unsafe impl<B: Backend> Sync for Allocation<B> {}

impl<B: Backend> Allocation<B> {
    /// Takes over a grant, and returns its address too.
    #[inline(always)]
    pub(super) fn of(Grant { home, block, address }: Grant<B>) -> (Self, usize) {
        (Self { home, block, usage: B::Usage::default() }, address)
    }

    pub(super) fn to_grant(&self, address: usize) -> Grant<B> {
        Grant { home: self.home, block: self.block, address }
    }

    pub(super) fn empty(lane: &Lane<B>, align: usize) -> Grant<B> {
        let core = lane.pool.core();
        let mut state = core.state.lock();
        state.holders += 1;
        lane.count_holder(1);
        // An empty slice still needs an aligned address that is not null.
        let is_cpu = StoreOf::<B>::HEADER > 0;
        Grant {
            home: lane.into(),
            block: Held { record: NonNull::dangling(), tag: Tag::INVALID, id: BlockId::NONE },
            address: if is_cpu { align.max(core.config.backend.alignment) } else { 0 },
        }
    }

    /// # Safety
    ///
    /// `block` is live, is counted as a holder of `home` and its pool, and has no other owner.
    pub(super) unsafe fn from_parts(home: &Lane<B>, block: Held<B>) -> Self {
        Self { home: home.into(), block, usage: B::Usage::default() }
    }

    #[inline(always)]
    pub(super) fn home(&self) -> &Lane<B> {
        // SAFETY: a lane is kept while it has holders, and so is the pool that keeps it.
        unsafe { self.home.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn backend(&self) -> &B {
        &self.home().pool.core().source.backend
    }

    #[inline(always)]
    pub(crate) fn stream(&self) -> &B::Stream {
        &self.home().stream
    }

    pub(crate) fn has_block(&self) -> bool {
        self.block.tag != Tag::INVALID
    }

    pub(crate) fn handle(&self) -> Option<&B::Handle> {
        let handle = self.has_block().then(|| match size_of::<B::Handle>() {
            0 => NonNull::dangling(),
            _ => {
                let state = self.home().pool.core().state.lock();
                NonNull::from(&state.heap.chunk(self.block.tag.chunk()).data.region.handle)
            }
        });
        // SAFETY: a chunk stays in the pool, and its region in place, while a block in it is live.
        handle.map(|handle| unsafe { handle.as_ref() })
    }

    /// `size` bytes at `address`, within this block; `None` if that is no bytes.
    pub(super) fn span(&self, address: usize, size: usize) -> Option<Span<'_, B>> {
        let handle = self.handle().filter(|_| size > 0)?;
        let (backend, usage, stream) = (self.backend(), &self.usage, self.stream());
        Some(Span { backend, handle, usage, stream, address, size })
    }

    /// Passes on a backend's answer, and lets the pool see if its device is lost.
    pub(crate) fn observe<T>(&self, outcome: Result<T, BackendError>) -> Result<T, Error> {
        Ok(outcome.inspect_err(|error| self.home().pool.core().notice(error))?)
    }

    /// Notes that the work queued on `lane`'s stream so far uses this block.
    pub(super) fn record_use(&self, lane: &Lane<B>) -> Result<(), Error> {
        let backend = &lane.pool.core().source.backend;
        let own = backend.stream_of_this_thread(&lane.stream);
        let stream = own.as_ref().unwrap_or(&lane.stream);
        let is_home = self.backend().stream_id(stream) == Ok(self.home().stream_id);
        if self.has_block() && (!is_home || lane.is_private()) {
            self.observe(self.backend().note_use(&self.usage, self.stream(), stream))?;
        }
        Ok(())
    }
}
