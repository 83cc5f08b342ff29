//! Keeping a pool alive for as long as anything of it is in use.
//!
//! An `Arc` in each buffer would add two atomic operations to every allocation. The count is kept
//! under the lock instead, which allocating and freeing take anyway.

use super::{core::Core, state::State};
use crate::{backend::Backend, sync::MutexGuard};
use std::ptr::NonNull;

/// A pointer to a pool that stands for one unit of `State::holders`. It has no `Drop`: its owner
/// calls one of the `leave` methods.
pub(super) struct Holder<B: Backend>(NonNull<Core<B>>);

// SAFETY: a holder acts as an `Arc<Core<B>>`, and the bound says that this would be `Send`.
unsafe impl<B: Backend> Send for Holder<B> where Core<B>: Send + Sync {}
// SAFETY: as above.
unsafe impl<B: Backend> Sync for Holder<B> where Core<B>: Send + Sync {}

impl<B: Backend> Holder<B> {
    /// The first holder, whose unit a new state already counts.
    pub fn new(core: Core<B>) -> Self {
        Self(NonNull::from(Box::leak(Box::new(core))))
    }

    #[inline(always)]
    pub fn core(&self) -> &Core<B> {
        // SAFETY: this holder's unit keeps the count above zero.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    ///
    /// A unit has been counted for the new holder.
    #[inline(always)]
    pub unsafe fn another(&self) -> Self {
        Self(self.0)
    }

    /// Gives up this holder's unit, and frees the pool if it was the last.
    ///
    /// # Safety
    ///
    /// The holder is not used again.
    pub unsafe fn leave(&self) {
        // SAFETY: the lock is this pool's, and the rest is the caller's promise.
        unsafe { self.leave_locked(self.core().state.lock()) }
    }

    /// # Safety
    ///
    /// As for `leave`, and `state` is this pool's. No running function has the `Core` as an
    /// argument, since another thread may free it as soon as the lock is open.
    #[inline(always)]
    pub unsafe fn leave_locked(&self, mut state: MutexGuard<'_, State<B>>) {
        state.holders -= 1;
        let was_last = state.holders == 0;
        drop(state);
        if was_last {
            // SAFETY: nobody else is left, and the lock has ordered their last uses before this.
            unsafe { destroy(self.0) }
        }
    }
}

/// # Safety
///
/// `core` comes from `Holder::new`, and has no holders.
#[cold]
#[inline(never)]
unsafe fn destroy<B: Backend>(core: NonNull<Core<B>>) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(core.as_ptr()) });
}

/// The one holder that all clones of a `Pool` share.
pub(super) struct PoolHolder<B: Backend>(pub Holder<B>);

impl<B: Backend> Drop for PoolHolder<B> {
    fn drop(&mut self) {
        // SAFETY: this is the holder's last use.
        unsafe { self.0.leave() }
    }
}
