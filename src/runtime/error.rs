//! What can go wrong in the runtime.

use super::State;
use crate::{
    Error,
    backend::BackendError,
    workspace::{Id, WorkspaceError},
};
use std::{
    error::Error as StdError,
    fmt, io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

/// Why a request was refused, or a run failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RuntimeError {
    /// It needs more than the device has beside its networks, so waiting would not help.
    #[error("{needed} bytes are needed on {device}, which has {capacity} beside its networks")]
    #[non_exhaustive]
    DoesNotFit {
        /// The manager's name.
        device: Arc<str>,
        /// The bytes that the run or the network needs there.
        needed: usize,
        /// The most that could be had.
        capacity: usize,
    },
    /// The run would have to wait for memory, and as many as may are waiting already.
    #[error("too many runs are waiting for memory")]
    QueueFull,
    /// The manager has been stopped, or the executor shut down.
    #[error("{0} has stopped")]
    Stopped(Arc<str>),
    /// The device has had a fatal error, and is out of rotation.
    #[error("{device} is out of use: {cause}")]
    #[non_exhaustive]
    DeviceLost {
        /// The manager's name.
        device: Arc<str>,
        /// The first fatal error.
        cause: BackendError,
    },
    /// A function, or the hook that activates one, panicked.
    #[error("{function} panicked: {message}")]
    #[non_exhaustive]
    Panicked {
        /// Its name; while a network is added, the network's.
        function: Arc<str>,
        /// The panic's message.
        message: String,
    },
    /// A device, a network, a function or a node has this name already.
    #[error("the name {0} is taken")]
    DuplicateName(Arc<str>),
    /// The executor has no such device, or the node no replica on it.
    #[error("there is no device {0} for this")]
    UnknownDevice(Arc<str>),
    /// The network was never added, or has been evicted.
    #[error("there is no network {0}")]
    UnknownNetwork(Arc<str>),
    /// The device has no such function.
    #[error("there is no function {0}")]
    UnknownFunction(Arc<str>),
    /// The graph has no such node.
    #[error("there is no node {0}")]
    UnknownNode(Arc<str>),
    /// The function, the node or the graph has no such input or output.
    #[error("{0} has no `{1}` of that kind")]
    UnknownPort(Arc<str>, Id),
    /// A function has this id twice, a graph this output, or a node's input has two sources.
    #[error("`{1}` of {0} is given twice")]
    DuplicatePort(Arc<str>, Id),
    /// Nothing feeds this input of this node.
    #[error("nothing feeds `{1}` of {0}")]
    Unconnected(Arc<str>, Id),
    /// The two ends of an edge differ in size.
    #[error("`{port}` of {node} takes {expected} bytes, and is given {given}")]
    #[non_exhaustive]
    SizeMismatch {
        /// The node that the edge leads to.
        node: Arc<str>,
        /// Its input.
        port: Id,
        /// The size of that.
        expected: usize,
        /// The size of what feeds it.
        given: usize,
    },
    /// This node has no replica, or its replicas differ in their inputs or outputs.
    #[error("{0} needs at least one replica, and all with the same inputs and outputs")]
    BadReplicas(Arc<str>),
    /// The graph has a cycle through this node.
    #[error("{0} depends on itself")]
    Cycle(Arc<str>),
    /// The state was made by another manager or executor.
    #[error("the state belongs to another manager or executor")]
    ForeignState,
    /// A function, a callback or a reporter made a call that might wait for its own thread. Use the
    /// non-blocking form.
    #[error("code that the runtime calls must not wait for the runtime")]
    WouldDeadlock,
    /// A setting or a size is outside its limits.
    #[error("{0}")]
    Config(&'static str),
    /// The system had no thread to give.
    #[error("cannot start a thread")]
    Thread(#[source] io::Error),
    /// A function failed, or its workspace did.
    #[error(transparent)]
    Function(WorkspaceError),
    /// The pool or a copy failed, be it in a function.
    #[error(transparent)]
    Pool(#[from] Error),
}

impl From<WorkspaceError> for RuntimeError {
    fn from(error: WorkspaceError) -> Self {
        match error {
            WorkspaceError::Pool(error) => Self::Pool(error),
            error => Self::Function(error),
        }
    }
}

impl From<BackendError> for RuntimeError {
    fn from(error: BackendError) -> Self {
        Self::Pool(error.into())
    }
}

impl RuntimeError {
    /// The loss of a device, if that is behind this error.
    pub(super) fn loss(&self) -> Option<BackendError> {
        let first: &(dyn StdError + 'static) = match self {
            Self::Pool(error) => error,
            Self::Function(error) => error,
            _ => return None,
        };
        std::iter::successors(Some(first), |&error| error.source()).find_map(|error| {
            let cause = match error.downcast_ref() {
                Some(Error::Backend(cause) | Error::Poisoned(cause)) => cause,
                _ => error.downcast_ref()?,
            };
            matches!(cause, BackendError::Lost { .. }).then(|| cause.clone())
        })
    }
}

/// A run that was not accepted, with all that it was given. `?` turns it into a [`RuntimeError`].
#[non_exhaustive]
pub struct Refused<C> {
    /// Why not.
    pub error: RuntimeError,
    /// The caller's own.
    pub context: C,
    /// As it was, so it can be offered again.
    pub state: State,
}

impl<C> From<Refused<C>> for RuntimeError {
    fn from(refused: Refused<C>) -> Self {
        refused.error
    }
}

impl<C> fmt::Debug for Refused<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<C> fmt::Display for Refused<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<C> StdError for Refused<C> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.error.source()
    }
}

/// Runs users' code, and turns a panic into its message.
#[inline(always)]
pub(super) fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(message_of)
}

#[cold]
fn message_of(payload: Box<dyn std::any::Any + Send>) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let message = text.or(payload.downcast_ref().copied()).unwrap_or("no message").to_owned();
    // Even dropping the payload may panic, and so on without end.
    let discard = |payload| catch_unwind(AssertUnwindSafe(|| drop(payload)));
    _ = discard(payload).or_else(discard).map_err(std::mem::forget);
    message
}

/// The same for the code of `function`.
#[inline(always)]
pub(super) fn contain_in<T>(
    function: &Arc<str>,
    work: impl FnOnce() -> Result<T, RuntimeError>,
) -> Result<T, RuntimeError> {
    contain(work)
        .map_err(|message| RuntimeError::Panicked { function: function.clone(), message })?
}

/// The same where nobody is left to tell but the log.
pub(super) fn contain_callback(callback: impl FnOnce()) {
    if let Err(message) = contain(callback) {
        _ = contain(|| tracing::error!(message, "a callback panicked"));
    }
}
