//! The networks and functions on a device, and what a call of one is given.

use super::{
    DeviceState,
    values::{Input, Output},
};
use crate::{
    BudgetUsage,
    backend::BackendError,
    runtime::{
        RuntimeError,
        network::Signature,
        signal::{WaitGroup, WaitGuard},
    },
};
use std::sync::Arc;

/// A closure that blocks until a node's work on the device has ended.
pub type Wait = Box<dyn FnOnce() -> Result<(), BackendError> + Send>;

/// The work that a node has left on the device, whether or not the node failed. An error means that
/// the end of that work cannot be awaited.
pub type PendingWork = Result<Option<Wait>, BackendError>;

/// A loaded network's resources, with the backend type erased.
pub trait AnyResources: Send + Sync {
    fn enqueue(&self, call: &Call<'_>) -> PendingWork;
    fn usage(&self) -> BudgetUsage;
    fn unload(&self);
}

/// A run, as the functions that it calls see it. Ports are numbered as in a function's signature.
pub trait Caller {
    fn input(&self, node: u32, port: usize) -> Input<'_>;

    fn output(&self, node: u32, port: usize) -> Output<'_>;

    /// Marks the run as failed. Only its first error is kept.
    fn fail(&self, error: RuntimeError);

    /// Takes the lost ends of a failed copy for `node` out of rotation.
    fn check_copy_for_loss(&self, node: u32, error: RuntimeError) -> RuntimeError;
}

/// One node of a run, on one runner of the device that has its function.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub device: &'a DeviceState,
    pub function: &'a LoadedFunction,
    pub run: &'a dyn Caller,
    pub node: u32,
    pub runner: usize,
}

impl<'a> Call<'a> {
    /// Queues the node's copies and calls its function. A failure of either is recorded in `run` at
    /// once.
    #[inline]
    pub fn enqueue(&self) -> PendingWork {
        self.function.network.resources.enqueue(self)
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = Input<'a>> {
        (0..self.function.signature.inputs.len()).map(|port| self.run.input(self.node, port))
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = Output<'a>> {
        (0..self.function.signature.outputs.len()).map(|port| self.run.output(self.node, port))
    }
}

/// A network on a device. Graphs may keep it after its eviction, when it no longer holds memory.
pub struct LoadedNetwork {
    pub name: Arc<str>,
    /// Each run holds a guard, so that an eviction waits for it.
    pub wait_group: Arc<WaitGroup>,
    pub resources: Box<dyn AnyResources>,
    pub functions: Vec<Arc<str>>,
    pub bytes: usize,
    pub run_size: usize,
}

/// A function on a device.
pub struct LoadedFunction {
    pub id: u64,
    pub name: Arc<str>,
    pub signature: Signature,
    pub network: Arc<LoadedNetwork>,
    /// The function's index in its network.
    pub index: usize,
}

impl LoadedNetwork {
    pub fn enter(&self) -> Result<WaitGuard, RuntimeError> {
        self.wait_group.enter().ok_or_else(|| RuntimeError::UnknownNetwork(self.name.clone()))
    }
}
