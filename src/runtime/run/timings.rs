//! When a run's parts happened.

use std::{sync::Arc, time::Duration};

/// When a run's parts happened, by the host's clock, since it was asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timings {
    /// It had all its memory; `None` if it never did.
    pub admitted: Option<Duration>,
    /// Its result was ready.
    pub finished: Duration,
    /// The nodes that started, in the order in which they ended.
    pub nodes: Vec<NodeTimings>,
}

/// The same for one node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeTimings {
    /// Its name.
    pub node: Arc<str>,
    /// Where it ran.
    pub device: Arc<str>,
    /// A runner took it.
    pub started: Duration,
    /// Its function had returned, and its copies were queued.
    pub enqueued: Duration,
    /// Its work on the device was seen to have ended.
    pub finished: Duration,
}
