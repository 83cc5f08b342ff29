//! Keeping a pool alive for as long as anything of it is in use.
//!
//! An `Arc` in each buffer would add two atomic operations to every allocation. The count is kept
//! under the lock instead, which allocating and freeing take anyway; a cached block stays counted.

use super::{core::Core, state::State, streams::Lane};
use crate::{backend::Backend, sync::BriefGuard};
use std::ptr::NonNull;

/// A pointer to a pool, valid while a unit of `State::holders` is counted for whoever uses it.
pub(super) struct Holder<B: Backend>(NonNull<Core<B>>);

// SAFETY: a holder acts as an `Arc<Core<B>>`. All of a core is a backend's `Send + Sync` types, or is
// `Send` and behind a lock.
unsafe impl<B: Backend> Send for Holder<B> {}
// SAFETY: as above.
unsafe impl<B: Backend> Sync for Holder<B> {}

impl<B: Backend> Holder<B> {
    /// The first holder, whose unit a new state already counts.
    pub fn new(core: Core<B>) -> Self {
        Self(NonNull::from(Box::leak(Box::new(core))))
    }

    #[inline(always)]
    pub fn core(&self) -> &Core<B> {
        // SAFETY: its user's unit keeps the count above zero.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    ///
    /// The new holder is used only while some unit is sure to be counted.
    #[inline(always)]
    pub unsafe fn another(&self) -> Self {
        Self(self.0)
    }

    /// Gives up a unit of a lane and of its pool, and frees the pool if that was the last.
    ///
    /// # Safety
    ///
    /// The caller has those units, and `state` is that pool's. No running function has the pool or
    /// the lane as an argument, since another thread may free both as soon as the lock is open.
    #[inline(always)]
    pub unsafe fn leave_lane(lane: NonNull<Lane<B>>, state: BriefGuard<'_, State<B>>) {
        // SAFETY: the caller's unit keeps the lane until the lock is open.
        let lane = unsafe { lane.as_ref() };
        lane.count_holder(-1);
        // SAFETY: the caller's promise.
        unsafe { leave(lane.pool.0, state) }
    }
}

/// # Safety
///
/// As for `Holder::leave_lane`.
#[inline(always)]
unsafe fn leave<B: Backend>(core: NonNull<Core<B>>, mut state: BriefGuard<'_, State<B>>) {
    state.holders -= 1;
    let was_last = state.holders == 0;
    drop(state);
    if was_last {
        // SAFETY: nobody else is left, and the lock has ordered their last uses before this.
        unsafe { destroy(core) }
    }
}

/// # Safety
///
/// `core` comes from `Holder::new`, and has no holders.
#[cold]
#[inline(never)]
unsafe fn destroy<B: Backend>(core: NonNull<Core<B>>) {
    // SAFETY: the pointer came from a box, and nothing else has it any more.
    super::teardown::tear_down(unsafe { Box::from_raw(core.as_ptr()) });
}

/// The one holder that all clones of a `Pool` share.
pub(super) struct PoolHolder<B: Backend>(pub Holder<B>);

impl<B: Backend> Drop for PoolHolder<B> {
    fn drop(&mut self) {
        self.0.core().source.backend.free_released(true);
        self.0.core().close();
        // SAFETY: this is the holder's last use, and the lock is its pool's.
        unsafe { leave(self.0.0, self.0.core().state.lock()) }
    }
}
