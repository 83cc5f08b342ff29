//! What follows a slow call, once no lock is held: reports, events, and noticing a lost device.

use super::{
    Error, Misuse, core::Core, observer::Observer, pressure::PressureCallback, state::State,
};
use crate::{
    backend::{Backend, BackendError},
    block::Corruption,
    sync::BriefGuard,
};
use std::{
    fmt::Display,
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
};

type Handler<T> = Box<dyn Fn(&T) + Send + Sync>;

/// The user's code that a pool calls.
pub(super) struct Handlers {
    pub on_corruption: Handler<Corruption>,
    pub on_misuse: Handler<Misuse>,
    pub on_pressure: Option<PressureCallback>,
    /// Until the pool is built.
    pub observer: Option<Arc<dyn Observer>>,
    /// The environment cannot give it one.
    pub is_unobserved: bool,
}

impl Default for Handlers {
    fn default() -> Self {
        fn print(report: &impl Display) {
            _ = writeln!(std::io::stderr(), "device-buddy: {report}");
        }
        Self {
            on_corruption: Box::new(print),
            on_misuse: Box::new(print),
            on_pressure: None,
            observer: None,
            is_unobserved: false,
        }
    }
}

/// What has happened since the last events. A subscriber might use the pool, so events wait for the
/// locks to open.
#[derive(Default, PartialEq)]
pub(super) struct News {
    pub taken: usize,
    pub returned: usize,
    /// The size of a request that growth alone could not serve.
    pub pressed_by: Option<usize>,
}

/// This may be inside a `Drop`, which must not panic.
fn quietly(user_code: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(user_code));
}

impl<B: Backend> Core<B> {
    /// Reports all that has not been. Returns the first damage among it.
    #[cold]
    #[inline(never)]
    pub fn report_damage(&self, mut state: BriefGuard<'_, State<B>>) -> Option<Corruption> {
        if !state.heap.has_unreported_damage() && state.news == News::default() {
            return None;
        }
        let found = state.heap.take_unreported_damage();
        let News { taken, returned, pressed_by } = std::mem::take(&mut state.news);
        let reserved = state.reserved.now();
        drop(state);
        quietly(|| {
            if let Some(requested) = pressed_by {
                tracing::info!(requested, returned, reserved, "under pressure");
            } else if returned > 0 {
                tracing::debug!(returned, reserved, "returned memory");
            }
            if taken > 0 {
                tracing::debug!(taken, reserved, "grew");
            }
        });
        found.iter().for_each(|corruption| self.report(corruption));
        found.first().copied()
    }

    pub fn report(&self, corruption: &Corruption) {
        quietly(|| tracing::error!(%corruption, "corruption"));
        quietly(|| (self.handlers.on_corruption)(corruption));
    }

    pub fn report_misuse(&self, misuse: &Misuse) {
        quietly(|| tracing::error!(%misuse, "misuse"));
        quietly(|| (self.handlers.on_misuse)(misuse));
    }

    /// The end of every slow call.
    pub fn conclude<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        if let Err(Error::Backend(error)) = &outcome {
            self.notice(error);
        }
        self.report_damage(self.state.lock());
        outcome
    }

    /// Poisons the pool if its device is lost.
    #[cold]
    pub fn notice(&self, error: &BackendError) {
        let mut state = self.state.lock();
        if matches!(error, BackendError::Lost { .. }) && state.failure.is_none() {
            (state.failure, state.is_poisoned) = (Some(error.clone()), true);
            self.is_lost.store(true, Relaxed);
            state.each_cache(|cache, state| {
                cache.drain(state);
                cache.bound = 0;
            });
            drop(state);
            quietly(|| tracing::error!(%error, "poisoned"));
        }
    }

    pub fn check_poison(&self) -> Result<(), Error> {
        self.state.lock().failure.clone().map_or(Ok(()), |error| Err(Error::Poisoned(error)))
    }
}
