//! The user's handle of an executor, and its builder.

use super::{GraphBuilder, devices::Devices};
use crate::{
    backend::BackendError,
    runtime::{
        DEFAULT_QUEUE, Device, DeviceManager, Pending, Refused, Run, RuntimeError, State,
        manager::Owner, run::submit, signal::may_block, submit_queue::SubmitQueue,
    },
};
use std::{fmt, sync::Arc};

/// Runs [`Graph`](crate::runtime::Graph)s of functions across device managers, on their threads.
///
/// ```
/// # use device_buddy::{backend::Host, runtime::*};
/// # let start = |name: &str| {
/// #     let double = Function::<Host>::new("double", |pack| {
/// #         pack.write::<u32>("y")?[0] = 2 * pack.read::<u32>("x")?[0];
/// #         Ok(())
/// #     });
/// #     let device = DeviceManager::builder(name, Host::new()).start()?;
/// #     let double = double.input::<u32>("x", 1).output::<u32>("y", 1);
/// #     device.add_network(Network::new("model").function(double)).map(|()| device)
/// # };
/// # let (left, right) = (start("left")?, start("right")?);
/// let executor = Executor::builder().device(&left).device(&right).build()?;
/// let graph = executor
///     .graph("times four")
///     .node("first", "double", ["left"])
///     .node("second", "double", ["left", "right"])
///     .input("x", "first", "x")
///     .edge("first", "y", "second", "x")
///     .output("y", "second", "y")
///     .build()?;
///
/// let mut state = graph.state()?;
/// state.write("x", &[3u32])?;
/// let done = executor.run(state, ())?.wait();
/// done.result?;
/// assert_eq!(done.state.read::<u32>("y")?, [12]);
/// # Ok::<(), RuntimeError>(())
/// ```
///
/// Clones share the executor. It keeps its managers running, and several executors may share a
/// manager.
#[derive(Clone)]
pub struct Executor {
    submit_queue: Arc<SubmitQueue>,
    devices: Devices,
}

/// Sets up an [`Executor`].
#[must_use]
pub struct ExecutorBuilder {
    devices: Vec<Arc<Owner>>,
    queue: usize,
}

impl ExecutorBuilder {
    /// Adds a device. An executor's devices may be of different kinds.
    pub fn device<B: Device>(mut self, manager: &DeviceManager<B>) -> Self {
        self.devices.push(Arc::clone(&manager.owner));
        self
    }

    /// Sets how many of the executor's runs may wait for memory, a runner, a device or their callback; by default
    /// 1,024. Each runner of its devices may have one more, and the rest are refused.
    pub fn queue(self, runs: usize) -> Self {
        Self { queue: runs, ..self }
    }

    /// Builds the executor. Fails if two devices have the same name.
    pub fn build(self) -> Result<Executor, RuntimeError> {
        let runners = self.devices.iter().map(|it| it.0.state.workers.runners).sum();
        let devices = Devices::new(self.devices)?;
        let submit_queue = Arc::new(SubmitQueue::new("the executor".into(), self.queue, runners));
        Ok(Executor { submit_queue, devices })
    }
}

impl Executor {
    /// Starts setting up an executor, with no device yet.
    pub fn builder() -> ExecutorBuilder {
        ExecutorBuilder { devices: Vec::new(), queue: DEFAULT_QUEUE }
    }

    /// Starts describing a graph. `name` is for errors and `tracing` spans.
    pub fn graph(&self, name: impl Into<Arc<str>>) -> GraphBuilder {
        GraphBuilder::new(Arc::clone(&self.submit_queue), self.devices.clone(), name.into())
    }

    /// Starts a run of the state's graph, or queues it until it has its memory on every device that it
    /// needs, and returns at once. `context` is anything of the caller's, and comes back with the
    /// result or the refusal.
    ///
    /// After the first error no further node starts. That error is the result, once the nodes in
    /// flight have ended.
    pub fn run<C>(&self, state: State, context: C) -> Result<Run<C>, Refused<C>> {
        submit(&self.submit_queue, state, context)
    }

    /// Calls [`DeviceManager::on_fatal_error`] for each of the executor's devices.
    pub fn on_fatal_error(&self, report: impl Fn(&str, &BackendError) + Send + Sync + 'static) {
        let report = Arc::new(report);
        self.devices.iter().for_each(|device| device.state.health.add_reporter(report.clone()));
    }

    /// Refuses new runs, and waits until the results of the accepted ones are delivered. The
    /// devices keep running.
    pub fn shutdown(&self) -> Result<(), RuntimeError> {
        may_block().map(|()| self.shutdown_async().wait())
    }

    /// Like [`shutdown`](Self::shutdown), but returns at once.
    pub fn shutdown_async(&self) -> Pending<()> {
        self.submit_queue.drain()
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Executor")
            .field(&Vec::from_iter(self.devices.iter().map(|it| &it.state.name)))
            .finish()
    }
}

impl fmt::Debug for ExecutorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExecutorBuilder").field("queue", &self.queue).finish_non_exhaustive()
    }
}
