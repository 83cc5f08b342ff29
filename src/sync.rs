//! The one place that picks `std` or `loom`, so that loom runs the real code.

#[cfg(loom)]
use loom::sync as chosen;
#[cfg(not(loom))]
use std::sync as chosen;
use std::sync::{PoisonError, TryLockError};

pub(crate) use chosen::MutexGuard;

/// A mutex that a panic does not poison: each user leaves its data whole before it calls out.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(chosen::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(chosen::Mutex::new(value))
    }

    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}
