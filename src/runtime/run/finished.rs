//! A run's id and its result.

use super::Timings;
use crate::runtime::{RuntimeError, State};
use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// Identifies a run. No two ids in a process are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(u64);

impl RunId {
    pub(super) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    /// The number in the `id` field of the run's `tracing` span.
    pub fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A run that has ended. Its device work is over, and its device memory is free.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the run may have failed"]
pub struct Finished<C> {
    /// The run's id.
    pub id: RunId,
    /// The run's first error, if it had any.
    pub result: Result<(), RuntimeError>,
    /// The context that the caller passed in.
    pub context: C,
    /// The state, which holds the outputs and can be run again.
    pub state: State,
    /// The timings, if the state [asked for them](State::record_timings).
    pub timings: Option<Timings>,
}

impl Finished<()> {
    pub(super) fn with<C>(self, context: Option<C>) -> Finished<C> {
        let Self { id, result, state, timings, .. } = self;
        Finished { id, result, context: context.expect("a result is taken once"), state, timings }
    }
}
