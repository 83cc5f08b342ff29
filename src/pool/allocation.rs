//! The untyped ownership of one block.

use super::{
    Error,
    checked::Verdict,
    holder::Holder,
    state::{Grant, Held, IdOf, StoreOf},
    streams::{Lane, Role},
};
use crate::{
    backend::{Backend, BackendError, Span},
    block::{BlockId, BlockState, Record, Store, Tag},
};
use std::{mem::ManuallyDrop, ptr::NonNull};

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

    /// Frees the block past the thread's cache, so that its buddies are verified too.
    pub(super) fn free(self) -> Result<(), Error> {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, and what this leaves in `usage` holds nothing.
        unsafe { Self::free_slowly(this.home, this.block, std::mem::take(&mut this.usage), false) }
    }

    /// # Safety
    ///
    /// The arguments are the fields of an allocation that is not used again.
    #[cold]
    #[inline(never)]
    unsafe fn free_slowly(
        lane: NonNull<Lane<B>>,
        block: Held<B>,
        mut usage: B::Usage,
        may_cache: bool,
    ) -> Result<(), Error> {
        if block.tag.is_planned() {
            // SAFETY: the caller's promise.
            return unsafe { Self::free_planned(lane, block, usage) };
        }
        // SAFETY: the allocation's unit keeps the lane.
        let home = unsafe { lane.as_ref() };
        let core = home.pool.core();
        let (backend, mut freed) = (&core.source.backend, Ok(()));
        if block.tag != Tag::INVALID {
            if let Some(keeper) = backend.keeper_of(&usage) {
                let Held { id, tag, .. } = block;
                let kept = core.state.lock().heap.set_state(id, tag, BlockState::HeldByGraph);
                let block = Held { tag: kept.map_or(tag, |body| body.tag), ..block };
                keeper.keep(Box::new(Self { home: lane, block, usage }));
                return Ok(());
            }
            let note = block.tag.is_noted().then(|| core.take_note(block.id)).flatten();
            note.as_ref().inspect(|note| core.observe_free(block.tag, note.address));
            let verdict = match note {
                Some(note) => {
                    core.check_freed(ManuallyDrop::new(Self { home: lane, block, usage }), note)
                }
                None => Verdict::Free(usage),
            };
            (usage, freed) = match verdict {
                Verdict::Free(usage)
                    if may_cache
                        && block.tag.unnoted().is_plain()
                        && backend.is_unused(&usage)
                        && block.tag.state() == BlockState::Live =>
                {
                    drop(usage);
                    // SAFETY: the caller's promise, and the block's note is gone.
                    unsafe { Self::free_quickly(lane, block) };
                    return Ok(());
                }
                Verdict::Free(usage) => {
                    let freed = core.free(home, block, backend.fences_of(&usage));
                    (usage, freed)
                }
                Verdict::Taken(outcome) => (B::Usage::default(), outcome),
            };
        }
        // It may hold the backend's resources, and the backend may go with this holder.
        drop(usage);
        // SAFETY: the lock is this pool's, and the rest is the caller's promise.
        unsafe { Holder::leave_lane(lane, core.state.lock()) };
        freed
    }

    /// The arguments come one by one, so that they stay in registers.
    ///
    /// # Safety
    ///
    /// As for `free_slowly`.
    #[inline(never)]
    unsafe fn release(
        lane: NonNull<Lane<B>>,
        record: NonNull<Record<IdOf<B>>>,
        tag: Tag,
        id: IdOf<B>,
        usage: B::Usage,
    ) {
        // SAFETY: the allocation's unit keeps the lane, and the rest is the caller's promise.
        unsafe {
            if tag.is_plain() && lane.as_ref().pool.core().source.backend.is_unused(&usage) {
                drop(usage);
                Self::free_quickly(lane, Held { record, tag, id });
            } else if tag.is_planned() {
                _ = Self::free_planned(lane, Held { record, tag, id }, usage);
            } else {
                _ = Self::free_slowly(lane, Held { record, tag, id }, usage, true);
            }
        }
    }

    /// For an `Arena` block that has no note, and that no other stream has used.
    ///
    /// # Safety
    ///
    /// As for `free_slowly`.
    #[inline(always)]
    unsafe fn free_quickly(lane: NonNull<Lane<B>>, block: Held<B>) {
        // SAFETY: the allocation's unit keeps the lane.
        let (home, Held { record, tag, id }) = (unsafe { lane.as_ref() }, block);
        // SAFETY: the block is still live. The cache verifies what this only peeks at.
        let requested = unsafe { block.record() }.unverified_requested();
        // SAFETY: the caller's promise.
        unsafe {
            if requested <= home.pool.core().config.small_limit {
                Self::free_to_cache(lane, record, tag, id)
            } else {
                Self::free_locked(lane, record, tag, id, false)
            }
        }
    }

    /// Calls nothing but in its last step, and so has few registers to save.
    ///
    /// # Safety
    ///
    /// As for `free_quickly`.
    #[inline(never)]
    unsafe fn free_to_cache(
        lane: NonNull<Lane<B>>,
        record: NonNull<Record<IdOf<B>>>,
        tag: Tag,
        id: IdOf<B>,
    ) {
        // SAFETY: the allocation's unit keeps the lane.
        let (home, block) = (unsafe { lane.as_ref() }, Held { record, tag, id });
        let index = home.index;
        // Once the cache has the block, the pool may go at any moment; the thread's record stays.
        let is_cached = matches!(home.role, Role::Ordinary)
            && home.pool.recent_local().is_some_and(|local| local.put_in_place(index, block));
        if !is_cached {
            // SAFETY: the caller's promise.
            unsafe { Self::free_locked(lane, record, tag, id, true) }
        }
    }

    /// A small block still goes to the cache, if that only lacks a stack for it or room on one.
    ///
    /// # Safety
    ///
    /// As for `free_quickly`.
    #[inline(never)]
    unsafe fn free_locked(
        lane: NonNull<Lane<B>>,
        record: NonNull<Record<IdOf<B>>>,
        tag: Tag,
        id: IdOf<B>,
        is_small: bool,
    ) {
        // SAFETY: the allocation's unit keeps the lane.
        let (home, block) = (unsafe { lane.as_ref() }, Held { record, tag, id });
        let (core, local) = (home.pool.core(), home.pool.local());
        let index = home.index;
        if is_small
            && matches!(home.role, Role::Ordinary)
            && let Some(local) = &local
            && local.put(index, block)
        {
            return;
        }

        let mut state = core.state.lock();
        if let Some(local) = &local {
            local.settle(&mut state);
        }
        let freed = state.free(index, id, tag);
        if is_small && let Some((size, local)) = freed.zip(local) {
            local.cache_locked(&mut state, |cache, state| cache.make_room(state, size));
        }
        if state.heap.has_unreported_damage() {
            core.report_damage(state);
            state = core.state.lock();
        }
        // SAFETY: the lock is this pool's, and this is the last use.
        unsafe { Holder::leave_lane(lane, state) }
    }
}

impl<B: Backend> Drop for Allocation<B> {
    #[inline(always)]
    fn drop(&mut self) {
        let (Held { record, tag, id }, usage) = (self.block, std::mem::take(&mut self.usage));
        // SAFETY: this is the last use.
        unsafe { Self::release(self.home, record, tag, id, usage) }
    }
}
