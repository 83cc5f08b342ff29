//! The cap on a pool's reserved bytes, and trimming.

use super::{Error, Pool, core::Core};
use crate::backend::Backend;

/// How much a pool may hold from its backend. A plain number converts to [`Bytes`](Self::Bytes).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// All that the backend gives.
    #[default]
    None,
    /// At most this many bytes.
    Bytes(usize),
    /// At most this share of the device's memory, from 0 to 1. On the host, that memory is what the
    /// process's cgroup allows.
    Fraction(f64),
    /// The pool grows only while this many bytes of the device stay free for other allocators. The
    /// device is asked before each growth. On the host, what any pool holds is not free even if it has
    /// not been touched.
    LeaveFree(usize),
}

impl From<usize> for Limit {
    fn from(bytes: usize) -> Self {
        Self::Bytes(bytes)
    }
}

/// A limit for one device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cap {
    /// The most that it could ever allow; `usize::MAX` for no limit.
    pub most: usize,
    pub leave_free: Option<usize>,
}

impl Limit {
    pub(super) fn for_backend(self, backend: &impl Backend) -> Result<Cap, Error> {
        let unknown =
            Error::Config("this backend does not know its device's size; give the limit in bytes");
        let total = || backend.free_and_total().map(|(_, total)| total).ok_or(unknown);
        let (most, leave_free) = match self {
            Self::None => (usize::MAX, None),
            Self::Bytes(bytes) => (bytes, None),
            Self::Fraction(share @ 0.0..=1.0) => ((total()? as f64 * share) as usize, None),
            Self::Fraction(_) => {
                return Err(Error::Config("a limit's fraction is not from 0 to 1"));
            }
            Self::LeaveFree(bytes) => (total()?.saturating_sub(bytes), Some(bytes)),
        };
        Ok(Cap { most, leave_free })
    }
}

impl<B: Backend> Core<B> {
    pub fn cap(&self) -> Cap {
        self.state.lock().cap
    }

    /// The bytes that `cap` allows now.
    pub fn allowance(&self, cap: Cap) -> usize {
        self.allowance_and_reserved(cap).0
    }

    /// The same, with the reserved bytes that it rests on. Memory that another thread is returning
    /// can count as both free and reserved, so only the difference of these two is room to grow.
    pub fn allowance_and_reserved(&self, cap: Cap) -> (usize, usize) {
        let free = || self.source.backend.free_and_total().map_or(0, |(free, _)| free);
        let free = cap.leave_free.map(|leave_free| (free(), leave_free));
        let reserved = self.state.lock().reserved.now();
        let allowed = free.map_or(usize::MAX, |(free, leave_free)| {
            reserved.saturating_add(free).saturating_sub(leave_free)
        });
        (allowed.min(cap.most), reserved)
    }
}

impl<B: Backend> Pool<B> {
    /// The cap on its reserved bytes now.
    pub fn limit(&self) -> Option<usize> {
        Some(self.core().allowance(self.core().cap())).filter(|&bytes| bytes < usize::MAX)
    }

    /// Changes the limit, and trims the pool to it if need be. A limit below what cannot be trimmed
    /// is refused with [`Error::LimitTooLow`], and the old one stays.
    ///
    /// A [`Budget`](crate::Budget)'s handle is refused with [`Error::Config`], so that code which is given
    /// a share cannot change the whole pool's limit.
    pub fn set_limit(&self, limit: impl Into<Limit>) -> Result<(), Error> {
        if self.budget_account().is_some() {
            return Err(Error::Config(
                "this handle is a budget's: call `set_limit` on the `Budget`, or on the pool's own handle",
            ));
        }
        let (core, cap) = (self.core(), limit.into().for_backend(self.backend())?);
        self.while_trimming(|lane| {
            let limit = core.allowance(cap);
            if core.state.lock().reserved.now() > limit {
                core.trim_to(lane, limit)?;
            }
            let mut state = core.state.lock();
            match state.reserved.now() {
                held if held > limit => return Err(Error::LimitTooLow { limit, held }),
                _ => state.cap = cap,
            }
            Ok(())
        })
    }

    /// Returns all idle memory that can be returned, and says how many bytes that was: chunks that
    /// are wholly free, freed huge blocks, and a range's wholly free pieces wherever they are.
    ///
    /// Empties every thread's cache first, and waits for the work of every stream that has free blocks.
    pub fn trim(&self) -> Result<usize, Error> {
        self.trim_to(0)
    }

    /// Like [`trim`](Self::trim), but stops once no more than `bytes` are reserved.
    pub fn trim_to(&self, bytes: usize) -> Result<usize, Error> {
        let returned = self.while_trimming(|lane| self.core().trim_to(lane, bytes))?;
        tracing::debug!(returned, target = bytes, "trimmed");
        Ok(returned)
    }

    fn while_trimming<T>(
        &self,
        work: impl FnOnce(&super::Lane<B>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (core, lane) = (self.core(), self.shared_lane()?);
        core.check_poison()?;
        self.backend().free_released(false);
        core.release_quarantine_after(0, || self.backend().synchronize());
        let mut seals = core.growth.lock();
        let outcome = work(&lane);
        core.forget_spent_lanes(&mut seals);
        drop(seals);
        core.conclude(outcome)
    }
}
