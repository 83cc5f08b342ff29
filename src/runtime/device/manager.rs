//! The user's handle of a device.

use super::{Device, DeviceManagerBuilder, Place, hardware::Hardware, loading};
use crate::{
    BudgetUsage, Stats,
    backend::{BackendError, Host},
    runtime::{Network, Pending, Refused, Run, RuntimeError, State, signal::may_block},
};
use std::{fmt, sync::Arc};

/// Owns one device's memory and threads, holds networks on it, and runs their functions.
///
/// Clones share it, and so do executors. Dropping the last [stops](Self::stop) it.
pub struct DeviceManager<B: Device = Host> {
    pub(super) hardware: Arc<Hardware<B>>,
    pub(in crate::runtime) owner: Arc<Owner>,
}

/// What a device is. Figures come from the configuration, or else from the driver.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The manager's name, by which graphs know it.
    pub name: String,
    /// The driver's name for the hardware.
    pub model: String,
    /// All the device's bytes, if that is known.
    pub total_memory: Option<usize>,
    /// The most bytes that the manager may take.
    pub max_memory: usize,
    /// Operations a second. The driver's figure is for single precision, without tensor cores.
    pub peak_flops: Option<f64>,
    /// Bytes a second, between the device and its memory.
    pub memory_bandwidth: Option<f64>,
}

/// Keeps a device running.
pub struct Owner(pub Arc<Place>);

impl Drop for Owner {
    fn drop(&mut self) {
        drop(self.0.stop());
        if may_block().is_ok() {
            self.0.crew.join();
        }
    }
}

impl<B: Device> DeviceManager<B> {
    /// Starts setting up a manager of `backend`. Graphs, errors and threads know it by `name`.
    pub fn builder(name: impl Into<Arc<str>>, backend: B) -> DeviceManagerBuilder<B> {
        DeviceManagerBuilder::new(name.into(), backend)
    }

    fn place(&self) -> &Arc<Place> {
        &self.owner.0
    }

    /// Its name, its memory and its speed.
    pub fn info(&self) -> &DeviceInfo {
        &self.place().info
    }

    /// The backend that it was started on.
    pub fn backend(&self) -> &B {
        self.hardware.pool.backend()
    }

    /// The figures of its pool.
    pub fn stats(&self) -> Stats {
        self.hardware.pool.stats()
    }

    /// The figures of the budget that holds a network's constants and workspace.
    pub fn network_usage(&self, network: &str) -> Option<BudgetUsage> {
        self.place().network_usage(network)
    }

    /// The bytes of [`DeviceInfo::max_memory`] that neither networks nor runs hold now. Room for one
    /// run of its largest function always counts as held.
    pub fn available_memory(&self) -> usize {
        self.place().ledger.available()
    }

    /// Whether `estimate` more bytes are available now.
    pub fn fits(&self, estimate: usize) -> bool {
        estimate <= self.available_memory()
    }

    /// Uploads a network's constants, prepares its functions and takes their workspace: all of it,
    /// or after an error nothing.
    ///
    /// It has to fit beside the other networks, with room left for a run of any one function. If runs
    /// hold that memory it waits for them, ahead of later ones.
    pub fn add_network(&self, network: Network<B>) -> Result<(), RuntimeError> {
        may_block()?;
        self.add_network_async(network).wait()
    }

    /// Like [`add_network`](Self::add_network), but returns at once.
    pub fn add_network_async(&self, network: Network<B>) -> Pending<Result<(), RuntimeError>> {
        let started = loading::add(self.place(), &self.hardware, network);
        started.unwrap_or_else(|error| Pending::ready(Err(error)))
    }

    /// Refuses new runs of a network, waits for those that it has accepted, and gives its memory back
    /// to the system. Graphs that use it have to be built again if it returns.
    pub fn evict_network(&self, name: &str) -> Result<(), RuntimeError> {
        may_block()?;
        self.evict_network_async(name).wait()
    }

    /// Like [`evict_network`](Self::evict_network), but returns at once.
    pub fn evict_network_async(&self, name: &str) -> Pending<Result<(), RuntimeError>> {
        self.place().evict(name).unwrap_or_else(|error| Pending::ready(Err(error)))
    }

    /// Buffers for a function's inputs and outputs, from that function's own pool.
    pub fn state(&self, function: &str) -> Result<State, RuntimeError> {
        self.place().function(function)?.1.state()
    }

    /// Starts a run of the state's function, or queues it until there is memory, and returns at once.
    /// `context` is anything of the caller's, and comes back with the result or the refusal.
    pub fn run<C>(&self, state: State, context: C) -> Result<Run<C>, Refused<C>> {
        self.place().desk.submit(state, context)
    }

    /// Has `report` called once, with the device's name, when a fatal error takes the device out of
    /// rotation. From then on its runs fail with [`RuntimeError::DeviceLost`].
    pub fn on_fatal_error(&self, report: impl Fn(&str, &BackendError) + Send + Sync + 'static) {
        self.place().add_reporter(Arc::new(report));
    }

    /// Refuses later requests, waits for the results of those that it has accepted, evicts every
    /// network and ends its threads.
    pub fn stop(&self) -> Result<(), RuntimeError> {
        may_block()?;
        self.stop_async().wait();
        self.place().crew.join();
        Ok(())
    }

    /// Like [`stop`](Self::stop), but returns at once.
    pub fn stop_async(&self) -> Pending<()> {
        self.place().stop()
    }
}

impl<B: Device> Clone for DeviceManager<B> {
    fn clone(&self) -> Self {
        Self { hardware: Arc::clone(&self.hardware), owner: Arc::clone(&self.owner) }
    }
}

impl<B: Device> fmt::Debug for DeviceManager<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceManager")
            .field("info", self.info())
            .field("available_memory", &self.available_memory())
            .finish()
    }
}
