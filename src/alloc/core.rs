//! The parts of one pool, put together, and what follows a slow call once no lock is held.

use super::{
    budget::BudgetNode,
    config::{Cap, Config, has_slab},
    device::Device,
    heaps::{Heaps, Locked},
    observer::{Observer, PoolEvent},
    pages::Pages,
    thread_record::Local,
    threads::{self, Link},
};
use crate::{
    backend::{Backend, BackendError},
    block::Corruption,
    error::{Error, OutOfMemory},
    sync::fork::Guards,
};
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock, atomic::AtomicU64},
};

pub type Handler<T> = Box<dyn Fn(&T) + Send + Sync>;
pub type PressureCallback = Box<dyn Fn(&OutOfMemory) -> bool + Send + Sync>;

/// The user's code that the core calls.
pub struct Handlers {
    pub on_corruption: Handler<Corruption>,
    pub on_pressure: Option<PressureCallback>,
    pub observer: Option<Arc<dyn Observer>>,
}

pub struct Core<B: Backend> {
    /// The heaps come first, so that their streams are dropped before the backend.
    pub(super) heaps: Heaps<B>,
    /// Stands for the usage of the raw blocks that were never buffers, so that the backend hears of their untracked work.
    pub(super) raw_usage: B::Usage,
    pub(super) pages: Pages<B>,
    /// See [`Stats::staged_bytes`](crate::Stats::staged_bytes).
    pub staged_bytes: AtomicU64,
    link: Arc<Link<B>>,
    on_corruption: Handler<Corruption>,
    on_pressure: Option<PressureCallback>,
    /// How the device was lost.
    loss: OnceLock<BackendError>,
}

/// Runs user code that must not unwind into its caller, which may be a `Drop`.
pub fn without_unwinding(user_code: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(user_code));
}

impl<B: Backend> Core<B> {
    /// # Safety
    ///
    /// Once a method has been called, the core stays where it is, and is closed before it is dropped.
    pub unsafe fn new(backend: B, config: Config, cap: Cap, handlers: Handlers) -> Self {
        let Handlers { on_corruption, on_pressure, observer } = handlers;
        let (heaps, pages) = (Heaps::new(config), Pages::new(backend, config, cap, observer));
        let (raw_usage, link, loss) = (B::Usage::default(), Link::new(), OnceLock::new());
        Self {
            heaps,
            raw_usage,
            pages,
            staged_bytes: AtomicU64::new(0),
            link,
            on_corruption,
            on_pressure,
            loss,
        }
    }

    #[inline(always)]
    pub fn config(&self) -> &Config {
        self.heaps.config()
    }

    #[inline(always)]
    pub fn backend(&self) -> &B {
        self.pages.device().backend()
    }

    pub fn device(&self) -> &Device<B> {
        self.pages.device()
    }

    /// Whether any request is waiting for memory.
    #[inline(always)]
    pub fn has_waiters(&self) -> bool {
        self.heaps.has_waiters()
    }

    /// Whether any request is waiting for something that a request of `budget` needs too.
    #[inline]
    pub fn is_contested(&self, budget: Option<&Arc<BudgetNode>>) -> bool {
        self.has_waiters() && self.heaps.lock().waiters().contested(budget, None).is_some()
    }

    pub(super) fn on_pressure(&self) -> Option<&PressureCallback> {
        self.on_pressure.as_ref()
    }

    /// The calling thread's record. There is none once the thread is ending, or if it first meets the pool
    /// after that was closed.
    #[inline(always)]
    pub(super) fn local(&self) -> Option<Local<'_, B>> {
        // SAFETY: the link is this core's own, and `new` demands the rest.
        threads::recent(&self.heaps).or_else(|| unsafe { self.link.find(&self.heaps) })
    }

    /// Locks the pool for the calling thread.
    #[inline(always)]
    pub(super) fn lock(&self) -> Locked<'_, B> {
        self.heaps.lock_for(self.local())
    }

    /// The least request of the calling thread that bypasses the pool.
    pub fn bypass_from(&self) -> usize {
        self.local().map_or(self.config().per_thread, |local| local.own().settings()).bypass_from()
    }

    #[inline]
    pub fn is_observed(&self) -> bool {
        self.pages.device().observer().is_some()
    }

    #[inline]
    pub fn observe<'a>(&self, event: impl FnOnce() -> PoolEvent<'a>) {
        if let Some(observer) = self.pages.device().observer() {
            observer.observe(event());
        }
    }

    /// Reports the damage and the growth that have not been reported, and returns the first damage among it. A
    /// handler or a subscriber may use the pool, so no lock is held.
    #[cold]
    #[inline(never)]
    pub fn report(&self) -> Option<Corruption> {
        self.report_under_pressure(None)
    }

    /// Like `report`, after a request of `pressed_by` bytes that growth alone could not serve.
    pub fn report_under_pressure(&self, pressed_by: Option<usize>) -> Option<Corruption> {
        let found = self.heaps.lock().blocks().take_unreported_damage();
        let ((taken, returned), reserved) = (self.pages.take_changes(), self.pages.reserved());
        without_unwinding(|| {
            if let Some(requested) = pressed_by {
                tracing::info!(requested, returned, reserved, "under pressure");
            } else if returned > 0 {
                tracing::debug!(returned, reserved, "returned memory");
            }
            if taken > 0 {
                tracing::debug!(taken, reserved, "grew");
            }
        });
        found.iter().for_each(|corruption| self.report_corruption(corruption));
        found.first().copied()
    }

    pub fn report_corruption(&self, corruption: &Corruption) {
        without_unwinding(|| tracing::error!(%corruption, "corruption"));
        without_unwinding(|| (self.on_corruption)(corruption));
    }

    /// Ends a slow call.
    pub fn finish<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        if let Err(Error::Backend(error)) = &outcome {
            self.check_for_loss(error);
        }
        self.report();
        outcome
    }

    /// Poisons the pool if `error` says that its device is lost.
    #[cold]
    pub fn check_for_loss(&self, error: &BackendError) {
        if matches!(error, BackendError::Lost { .. }) {
            let mut locked = self.heaps.lock();
            if self.loss.set(error.clone()).is_ok() {
                locked.set_halted(true);
                drop(locked);
                without_unwinding(|| tracing::error!(%error, "poisoned"));
            }
        }
    }

    /// Passes on a backend's answer, after checking it for the loss of the device.
    pub fn checked<T>(&self, outcome: Result<T, BackendError>) -> Result<T, Error> {
        Ok(outcome.inspect_err(|error| self.check_for_loss(error))?)
    }

    #[inline(always)]
    pub fn loss(&self) -> Option<&BackendError> {
        self.loss.get()
    }

    pub fn check_not_lost(&self) -> Result<(), Error> {
        self.loss().map_or(Ok(()), |error| Err(Error::Poisoned(error.clone())))
    }

    /// Fails unless the pool's buffers have their memory.
    #[inline(always)]
    pub fn check_awake(&self) -> Result<(), Error> {
        if has_slab::<B>() && self.device().is_asleep() { Err(Error::Asleep) } else { Ok(()) }
    }

    /// Fails unless the pool can serve requests.
    pub fn check_alive(&self) -> Result<(), Error> {
        self.check_not_lost().and_then(|()| self.check_awake())
    }

    pub(super) fn set_asleep(&self, is_asleep: bool) {
        self.device().set_asleep(is_asleep);
        let mut locked = self.heaps.lock();
        locked.set_halted(is_asleep || self.loss().is_some());
    }

    /// Notes that the last `Pool` value has gone.
    pub fn close(&self) {
        self.heaps.lock().close();
        self.link.cut();
        self.report();
    }

    /// Takes every lock of the core, in their usual order, for the time of a fork.
    pub fn lock_for_fork(&self) -> (impl Guards, impl Sized) {
        let outer = (self.pages.lock_growth(), self.link.lock_for_fork());
        (self.heaps.lock_for_fork(), outer)
    }
}
