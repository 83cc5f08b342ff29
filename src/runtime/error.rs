//! What can go wrong in the runtime.

use crate::{
    Error,
    backend::BackendError,
    workspace::{Id, WorkspaceError},
};
use std::{
    error::Error as StdError,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

/// Why a request was refused, or a run failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RuntimeError {
    /// The run or network needs more than the device has beside its networks, so waiting would not
    /// help.
    #[error("{needed} bytes are needed on {device}, which has {capacity} beside its networks")]
    #[non_exhaustive]
    DoesNotFit {
        /// The manager's name.
        device: Arc<str>,
        /// The bytes that the run or the network needs there.
        needed: usize,
        /// The bytes that the device has beside its networks.
        capacity: usize,
    },
    /// The run would have to wait, and the queue is full.
    #[error("too many runs are waiting for memory, a runner or their callback")]
    QueueFull,
    /// The run was [cancelled](super::Run::cancel).
    #[error("the run was cancelled")]
    Cancelled,
    /// The run had not ended by its [deadline](super::State::set_deadline).
    #[error("the run's deadline has passed")]
    DeadlinePassed,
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
        /// The function's name, or the network's while that is being added.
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
        /// The input that the edge leads to.
        port: Id,
        /// The size of that input, in bytes.
        expected: usize,
        /// The size of the value that feeds it, in bytes.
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
    /// The system could not start a thread.
    #[error("cannot start a thread")]
    Thread(#[source] io::Error),
    /// A function failed, or its workspace did.
    #[error(transparent)]
    Function(WorkspaceError),
    /// The pool or a copy failed, inside a function or outside.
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
    /// Returns the device loss that caused this error, if one did.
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

/// Runs a user's code, and turns a panic into its message.
#[inline(always)]
pub(super) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(message_of)
}

#[cold]
fn message_of(payload: Box<dyn std::any::Any + Send>) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let message = text.or(payload.downcast_ref().copied()).unwrap_or("no message").to_owned();
    // Dropping the payload may panic with another payload, and so on. The third is leaked.
    let discard = |payload| catch_unwind(AssertUnwindSafe(|| drop(payload)));
    _ = discard(payload).or_else(discard).map_err(std::mem::forget);
    message
}

/// Runs a user's code, and turns a panic into an error that names `function`.
#[inline(always)]
pub(super) fn catch_panic_in<T>(
    function: &Arc<str>,
    work: impl FnOnce() -> Result<T, RuntimeError>,
) -> Result<T, RuntimeError> {
    catch_panic(work)
        .map_err(|message| RuntimeError::Panicked { function: function.clone(), message })?
}

/// Runs a user's code and logs a panic, for places with no caller to return an error to.
pub(super) fn catch_and_log_panic(callback: impl FnOnce()) {
    if let Err(message) = catch_panic(callback) {
        _ = catch_panic(|| tracing::error!(message, "a callback panicked"));
    }
}
