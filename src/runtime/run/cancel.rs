//! Ending a run early, on request or at its deadline.

use super::run_state::RunState;
use crate::runtime::{RuntimeError, device::Expiring};
use std::{
    fmt,
    sync::{Arc, Weak},
};

/// Cancels one [`Run`](super::Run), also after that has been given to `then` or to a task.
#[derive(Clone)]
pub struct Canceller(pub(super) Weak<RunState>);

impl Canceller {
    /// Starts no further node of the run, whose result is then [`RuntimeError::Cancelled`]. That comes at once if no node
    /// has begun, and otherwise once the runners have ended or passed the nodes that they have. A run that has ended or
    /// failed already keeps its result.
    pub fn cancel(&self) {
        self.0.upgrade().inspect(|run| run.end_early(RuntimeError::Cancelled));
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}

impl Expiring for RunState {
    fn expire(&self) {
        self.end_early(RuntimeError::DeadlinePassed);
    }
}

impl RunState {
    /// Has a thread of the first node's device end the run at its deadline, if it has one.
    pub(super) fn watch_deadline(self: &Arc<Self>) {
        let Some((workers, deadline)) = self.watched_deadline() else { return };
        workers.add_deadline(deadline, Arc::downgrade(self) as _);
        // A run that has ended meanwhile has not removed it.
        if self.ending.has_ended() {
            workers.deadlines.remove(deadline);
        }
    }

    /// A run that is between two queues sees the failure before it joins the next.
    fn end_early(&self, error: RuntimeError) {
        self.ending.fail(error);
        let mut admissions =
            self.demands.iter().map(|it| &self.layout.devices[it.device].admission);
        let completion = match admissions.any(|admission| admission.withdraw(self)) {
            true => self.ending.complete(),
            false => self.ending.abandon(&self.layout.submit_queue),
        };
        completion.into_iter().for_each(|it| self.deliver_with(it, Some(self.device(0))));
    }
}
