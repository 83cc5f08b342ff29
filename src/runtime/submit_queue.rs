//! The submit queue of a manager or an executor, which bounds the runs that it has accepted.

use super::{
    Pending, RuntimeError,
    signal::{WaitGroup, WaitGuard},
};
use crate::sync::threads::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::Arc;

/// How many cancelled runs the runners may have yet to pass, before new runs are refused.
const MOST_ABANDONED: usize = 4096;

pub struct SubmitQueue {
    name: Arc<str>,
    /// Each run holds a guard until its result is delivered.
    wait_group: Arc<WaitGroup>,
    /// How many more runs may wait for memory.
    for_memory: AtomicUsize,
    /// How many more runs may be accepted.
    vacancies: AtomicUsize,
    abandoned: AtomicUsize,
}

/// Counts a run as accepted, until its result is about to reach the caller.
pub struct Accepted(Arc<SubmitQueue>);

/// Counts a run that has ended, but whose first nodes still lie in a runner's queue.
pub struct Abandoned(Arc<SubmitQueue>);

fn take_one(count: &AtomicUsize) -> bool {
    count.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
}

impl SubmitQueue {
    /// It lets `queue` runs wait, beyond one for each of the `runners`.
    pub fn new(name: Arc<str>, queue: usize, runners: usize) -> Self {
        Self {
            name,
            wait_group: Arc::default(),
            for_memory: AtomicUsize::new(queue),
            vacancies: AtomicUsize::new(queue.saturating_add(runners.max(1))),
            abandoned: AtomicUsize::new(0),
        }
    }

    /// Returns the guard that a run holds, or fails once the queue is closed.
    pub fn enter(&self) -> Result<WaitGuard, RuntimeError> {
        self.wait_group.enter().ok_or_else(|| RuntimeError::Stopped(self.name.clone()))
    }

    /// Refuses later runs. The result is ready once those that were accepted are delivered.
    pub fn drain(&self) -> Pending<()> {
        self.wait_group.drain()
    }

    pub fn accept(self: &Arc<Self>) -> Result<Accepted, RuntimeError> {
        let has_room = self.abandoned.load(Relaxed) < MOST_ABANDONED && take_one(&self.vacancies);
        has_room.then(|| Accepted(Arc::clone(self))).ok_or(RuntimeError::QueueFull)
    }

    pub fn abandon(self: &Arc<Self>) -> Abandoned {
        self.abandoned.fetch_add(1, Relaxed);
        Abandoned(Arc::clone(self))
    }

    pub fn join_queue(&self) -> bool {
        take_one(&self.for_memory)
    }

    pub fn leave_queue(&self) {
        self.for_memory.fetch_add(1, Relaxed);
    }
}

impl Drop for Accepted {
    fn drop(&mut self) {
        self.0.vacancies.fetch_add(1, Relaxed);
    }
}

impl Drop for Abandoned {
    fn drop(&mut self) {
        self.0.abandoned.fetch_sub(1, Relaxed);
    }
}
