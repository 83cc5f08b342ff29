//! The untyped ownership of one block.

use super::{
    Error,
    core::Request,
    holder::Holder,
    state::{Grant, IdOf, StoreOf},
};
use crate::{
    arena::MAX_REQUEST,
    backend::{Backend, Span},
    block::{BlockId, BlockKind, Store, Tag},
};
use std::{mem::ManuallyDrop, ptr::NonNull};

/// A live block, or no block for an empty buffer. Either way it keeps the pool alive.
pub(crate) struct Allocation<B: Backend> {
    pub(super) holder: Holder<B>,
    handle: NonNull<B::Handle>,
    pub(crate) address: usize,
    pub(super) tag: Tag,
    pub(super) id: IdOf<B>,
    pub(crate) usage: B::Usage,
}

// SAFETY: `handle` acts as a shared reference to a `Sync` value; the other fields are `Send`.
unsafe impl<B: Backend> Send for Allocation<B> {}
// SAFETY: likewise, and the other fields are `Sync`.
unsafe impl<B: Backend> Sync for Allocation<B> {}

impl<B: Backend> Allocation<B> {
    /// Room for `len` elements of `T`, aligned for them and to `align`, a power of two.
    #[inline(always)]
    pub(super) fn new<T>(pool: &Holder<B>, len: usize, align: usize) -> Result<Self, Error> {
        let align = align.max(align_of::<T>());
        let size = match len.checked_mul(size_of::<T>()) {
            Some(size @ 1..=MAX_REQUEST) => size,
            Some(0) => return Ok(Self::empty(pool, align)),
            _ => return Err(Error::TooLarge { len, element_size: size_of::<T>() }),
        };
        let Grant { block, handle } = pool.core().alloc(Request { size, align })?;
        // SAFETY: the grant has counted a holder.
        let holder = unsafe { pool.another() };
        let usage = B::Usage::default();
        Ok(Self { holder, handle, address: block.address, tag: block.tag, id: block.id, usage })
    }

    #[cold]
    fn empty(pool: &Holder<B>, align: usize) -> Self {
        let core = pool.core();
        core.state.lock().holders += 1;
        // An empty slice still needs an aligned address that is not null.
        let is_cpu = StoreOf::<B>::HEADER > 0;
        Self {
            // SAFETY: counted just above.
            holder: unsafe { pool.another() },
            handle: NonNull::dangling(),
            address: if is_cpu { align.max(core.config.backend.alignment) } else { 0 },
            tag: Tag::INVALID,
            id: BlockId::NONE,
            usage: B::Usage::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn backend(&self) -> &B {
        &self.holder.core().source.backend
    }

    pub(super) fn has_block(&self) -> bool {
        self.tag != Tag::INVALID
    }

    pub(super) fn handle(&self) -> Option<&B::Handle> {
        if !self.has_block() {
            return None;
        }
        // SAFETY: a chunk stays in the pool, and its region in place, while a block in it is live.
        Some(unsafe { self.handle.as_ref() })
    }

    /// `size` bytes at `address`, within this block; `None` if that is no bytes.
    pub(super) fn span(&self, address: usize, size: usize) -> Option<Span<'_, B>> {
        let handle = self.handle().filter(|_| size > 0)?;
        Some(Span { backend: self.backend(), handle, usage: &self.usage, address, size })
    }

    /// Frees the block like `Drop`, and says what went wrong.
    pub(super) fn free(self) -> Result<(), Error> {
        let mut this = ManuallyDrop::new(self);
        let joined = this.backend().join(&this.usage);
        // SAFETY: `usage` is the one field that needs dropping, and `this` is not used afterwards.
        let freed = unsafe {
            std::ptr::drop_in_place(&raw mut this.usage);
            Self::free_slowly(&this.holder, this.id, this.tag, joined.is_ok())
        };
        joined?;
        freed
    }

    /// # Safety
    ///
    /// Neither the holder nor the block is used again.
    #[cold]
    #[inline(never)]
    unsafe fn free_slowly(
        holder: &Holder<B>,
        id: IdOf<B>,
        tag: Tag,
        ordered: bool,
    ) -> Result<(), Error> {
        let freed = if tag == Tag::INVALID { Ok(()) } else { holder.core().free(id, tag, ordered) };
        // SAFETY: the caller's promise.
        unsafe { holder.leave() };
        Ok(freed?)
    }
}

impl<B: Backend> Drop for Allocation<B> {
    #[inline]
    fn drop(&mut self) {
        let ordered = self.backend().join(&self.usage).is_ok();
        if std::mem::needs_drop::<B::Usage>() {
            // It may hold the backend's resources, and the backend may go with this holder.
            self.usage = B::Usage::default();
        }
        if !(ordered && self.tag.is(BlockKind::Arena)) {
            // SAFETY: this is the last use of both.
            _ = unsafe { Self::free_slowly(&self.holder, self.id, self.tag, ordered) };
            return;
        }
        let core = self.holder.core();
        let mut state = core.free_ordinary(self.id, self.tag);
        if state.heap.has_unreported_damage() {
            core.report_damage(state);
            state = core.state.lock();
        }
        // SAFETY: the lock is this pool's, and this is the holder's last use.
        unsafe { self.holder.leave_locked(state) }
    }
}
