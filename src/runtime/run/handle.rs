//! The user's handle of a run.

use super::{Canceller, Finished, RunId};
use crate::runtime::Pending;
use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

/// A run that has been accepted. Its result arrives exactly once: by [`wait`](Self::wait), by
/// [`then`](Self::then), or by `.await` in any async runtime. The run goes on if the handle is
/// dropped.
#[must_use = "its result says how the run ended"]
pub struct Run<C> {
    id: RunId,
    /// The caller's context, until the result has been taken.
    context: Option<C>,
    pending: Pending<Finished<()>>,
    canceller: Canceller,
}

impl<C> Run<C> {
    pub(super) fn new(
        id: RunId,
        context: C,
        pending: Pending<Finished<()>>,
        canceller: Canceller,
    ) -> Self {
        Self { id, context: Some(context), pending, canceller }
    }

    /// Cancels the run; see [`Canceller::cancel`]. Its result still arrives, with the state.
    pub fn cancel(&self) {
        self.canceller.cancel();
    }

    /// A handle that cancels the run from elsewhere.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// The run's id.
    pub fn id(&self) -> RunId {
        self.id
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.pending.is_ready()
    }

    /// Blocks until the run has ended; see [`Pending::wait`].
    pub fn wait(self) -> Finished<C> {
        self.pending.wait().with(self.context)
    }

    /// Gives the result to `callback`; see [`Pending::then`]. The callback blocks a waiter thread,
    /// so it should be quick.
    pub fn then(self, callback: impl FnOnce(Finished<C>) + Send + 'static)
    where
        C: Send + 'static,
    {
        self.pending.then(|finished| callback(finished.with(self.context)));
    }
}

/// A `Run` only ever moves its context, and never pins it.
impl<C> Unpin for Run<C> {}

impl<C> Future for Run<C> {
    type Output = Finished<C>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Finished<C>> {
        Pin::new(&mut self.pending).poll(context).map(|finished| finished.with(self.context.take()))
    }
}

impl<C> fmt::Debug for Run<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("id", &self.id).field("is_ready", &self.is_ready()).finish()
    }
}
