//! The lock of a pool's state and of each thread's cache.

use super::chosen::atomic::{AtomicBool, Ordering};
#[cfg(loom)]
use loom::cell::UnsafeCell;
#[cfg(not(loom))]
use std::cell::UnsafeCell;
use std::{marker::PhantomData, ptr::NonNull};

/// Spins, then yields, then sleeps: the holder may have lost its core, to this very thread.
fn back_off(tries: u32) {
    match tries {
        #[cfg(loom)]
        _ => loom::thread::yield_now(),
        #[cfg(not(loom))]
        ..8 => (0..4 << tries).for_each(|_| std::hint::spin_loop()),
        #[cfg(not(loom))]
        8..16 => std::thread::yield_now(),
        #[cfg(not(loom))]
        _ => std::thread::sleep(std::time::Duration::from_micros(50)),
    }
}

/// A lock that is held for moments, and never across a call that can block. Waiters poll, so it
/// costs one atomic exchange where a mutex costs two.
pub(crate) struct OwnerLock<T> {
    is_taken: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the flag, or the caller of `with_unlocked`, gives one thread at a time the value.
unsafe impl<T: Send> Sync for OwnerLock<T> {}

impl<T> OwnerLock<T> {
    pub fn new(value: T) -> Self {
        Self { is_taken: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// Gives up if another thread has the lock.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<OwnerGuard<'_, T>> {
        let taken =
            self.is_taken.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed);
        taken.ok().map(|_| OwnerGuard(self.into(), PhantomData))
    }

    #[inline(always)]
    pub fn lock(&self) -> OwnerGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait_for_turn())
    }

    #[cold]
    #[inline(never)]
    fn wait_for_turn(&self) -> OwnerGuard<'_, T> {
        let mut tries = 0u32;
        loop {
            back_off(tries);
            tries = tries.saturating_add(1);
            if !self.is_taken.load(Ordering::Relaxed)
                && let Some(guard) = self.try_lock()
            {
                return guard;
            }
        }
    }

    /// # Safety
    ///
    /// Something else keeps every other use of the value from overlapping this one.
    #[inline(always)]
    pub unsafe fn with_unlocked<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller's promise.
        #[cfg(loom)]
        return self.value.with_mut(|value| work(unsafe { &mut *value }));
        // SAFETY: the caller's promise.
        #[cfg(not(loom))]
        work(unsafe { &mut *self.value.get() })
    }
}

/// Not a reference: the lock may be freed as soon as it is open, while a function that was given the
/// guard still runs, and a reference would claim its padding until that returns.
pub(crate) struct OwnerGuard<'a, T>(NonNull<OwnerLock<T>>, PhantomData<&'a mut T>);

impl<T> OwnerGuard<'_, T> {
    #[inline(always)]
    pub fn with<R>(&mut self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: this guard has the flag.
        unsafe { self.0.as_ref().with_unlocked(work) }
    }
}

impl<T> Drop for OwnerGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the lock lasts at least until it is open, and this borrows only its flag.
        unsafe { &(*self.0.as_ptr()).is_taken }.store(false, Ordering::Release);
    }
}

#[cfg(not(loom))]
impl<T> std::ops::Deref for OwnerGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard has the flag.
        unsafe { &*self.0.as_ref().value.get() }
    }
}

#[cfg(not(loom))]
impl<T> std::ops::DerefMut for OwnerGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard has the flag.
        unsafe { &mut *self.0.as_ref().value.get() }
    }
}
