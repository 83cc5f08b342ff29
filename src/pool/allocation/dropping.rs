//! The ways in which an allocation gives up its block.

use super::Allocation;
use crate::{
    backend::Backend,
    block::{BlockState, Record, Tag},
    pool::{
        Error,
        checked::Verdict,
        holder::Holder,
        state::{Held, IdOf},
        streams::{Lane, Role},
        threads::Latest,
    },
};
use std::{mem::ManuallyDrop, ptr::NonNull};

impl<B: Backend> Allocation<B> {
    /// Frees the block past the thread's cache, so that its buddies are verified too.
    pub(in crate::pool) fn free(self) -> Result<(), Error> {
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
        let latest = Latest { block, lane: home.index };
        // Once the cache has the block, the pool may go at any moment; the thread's record stays.
        if Latest::<B>::IS_KEPT
            && !tag.is_noted()
            && matches!(home.role, Role::Ordinary)
            && home.pool.recent_local().is_some_and(|local| local.hold_back(latest, requested))
        {
            return;
        }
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
