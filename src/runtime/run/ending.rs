//! Who delivers a run's result, and with which error.
//!
//! Usually that is whoever ends its last node. But a run that is cancelled while its first nodes wait for a runner is
//! **abandoned**: the canceller delivers at once, and the runner later finds nothing to do.

use super::Finished;
use crate::{
    runtime::{
        RuntimeError, State,
        error::catch_and_log_panic,
        signal::{Promise, WaitGuard},
        submit_queue::{Abandoned, Accepted, SubmitQueue},
    },
    sync::{
        Mutex,
        threads::atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};
use std::sync::Arc;

/// What is needed to deliver the result.
pub(super) struct Completion {
    pub state: State,
    pub error: Option<RuntimeError>,
    pub promise: Promise<Finished<()>>,
    pub accepted: Option<Accepted>,
    pub guards: Arc<[WaitGuard]>,
}

pub(super) struct Ending {
    has_failed: AtomicBool,
    /// Whether a runner has begun any node. It is set only under the lock.
    has_begun: AtomicBool,
    locked: Mutex<Locked>,
}

struct Locked {
    completion: Option<Completion>,
    /// Whether the first nodes have been given to the runners.
    is_dispatched: bool,
    /// Keeps the workers of an abandoned run until they have passed its nodes.
    abandoned: Option<(Abandoned, Arc<[WaitGuard]>)>,
}

impl Ending {
    pub fn new(completion: Completion) -> Self {
        let locked = Locked { completion: Some(completion), is_dispatched: false, abandoned: None };
        let (has_failed, has_begun) = (AtomicBool::new(false), AtomicBool::new(false));
        Self { has_failed, has_begun, locked: Mutex::new(locked) }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Acquire)
    }

    pub fn has_ended(&self) -> bool {
        self.locked.lock().completion.is_none()
    }

    /// Marks the run as failed. Only its first error is kept.
    #[cold]
    pub fn fail(&self, error: RuntimeError) {
        let (mut error, mut locked) = (Some(error), self.locked.lock());
        if let Some(completion) = locked.completion.as_mut().filter(|it| it.error.is_none()) {
            completion.error = error.take();
        }
        self.has_failed.store(true, Release);
        drop(locked);
        catch_and_log_panic(|| drop(error));
    }

    /// Counts the run against its submit queue, or fails if that is full.
    pub fn accept(&self, queue: &Arc<SubmitQueue>) -> Result<(), RuntimeError> {
        let accepted = queue.accept()?;
        self.locked.lock().completion.as_mut().expect("it has not started").accepted =
            Some(accepted);
        Ok(())
    }

    /// Whether the first nodes are to be given to the runners.
    pub fn may_dispatch(&self) -> bool {
        let mut locked = self.locked.lock();
        locked.is_dispatched = !self.has_failed();
        locked.is_dispatched
    }

    /// Whether a runner may begin a node. From then on the run cannot be abandoned.
    #[inline]
    pub fn may_begin_node(&self) -> bool {
        if !self.has_begun.load(Relaxed) {
            let _locked = self.locked.lock();
            if !self.has_failed() {
                self.has_begun.store(true, Relaxed);
            }
            return !self.has_failed();
        }
        !self.has_failed()
    }

    /// Takes the completion of a failed run, if no runner has begun it and one has yet to.
    pub fn abandon(&self, queue: &Arc<SubmitQueue>) -> Option<Completion> {
        let mut locked = self.locked.lock();
        (locked.is_dispatched && !self.has_begun.load(Relaxed)).then_some(())?;
        let completion = locked.completion.take()?;
        locked.abandoned = Some((queue.abandon(), Arc::clone(&completion.guards)));
        Some(completion)
    }

    /// Takes the completion once no node is in flight or will start, unless the run has been abandoned.
    pub fn complete(&self) -> Option<Completion> {
        let mut locked = self.locked.lock();
        let (completion, _abandoned) = (locked.completion.take(), locked.abandoned.take());
        drop(locked);
        completion
    }
}
