//! A device manager's configuration.

use super::{DeviceManager, ManagedDevice, Owner};
use crate::{
    Limit, Pool,
    runtime::{
        DEFAULT_QUEUE, Device, DeviceInfo, RuntimeError,
        device::{Activator, DeviceState, Hardware},
        submit_queue::SubmitQueue,
    },
    sync::Mutex,
    workspace::OperatorResult,
};
use std::{fmt, sync::Arc};

const MAX_THREADS: usize = 256;

/// Sets up a [`DeviceManager`].
#[must_use]
pub struct DeviceManagerBuilder<B: Device> {
    name: Arc<str>,
    backend: B,
    limit: Option<Limit>,
    runners: usize,
    waiters: usize,
    queue: usize,
    peak_flops: Option<f64>,
    memory_bandwidth: Option<f64>,
    activate: Option<Activator>,
}

impl<B: Device> DeviceManager<B> {
    /// Starts setting up a manager of `backend`. Graphs, errors and threads know it by `name`.
    pub fn builder(name: impl Into<Arc<str>>, backend: B) -> DeviceManagerBuilder<B> {
        DeviceManagerBuilder {
            name: name.into(),
            backend,
            limit: None,
            runners: 2,
            waiters: 1,
            queue: DEFAULT_QUEUE,
            peak_flops: None,
            memory_bandwidth: None,
            activate: None,
        }
    }
}

impl<B: Device> DeviceManagerBuilder<B> {
    /// Sets the most device memory that the manager may take. The default is what is free when it
    /// starts.
    ///
    /// The limit is rounded down to whole pages, which on a GPU are 2 MiB. The host's buffers for
    /// inputs and outputs do not count against it.
    pub fn limit(self, limit: impl Into<Limit>) -> Self {
        Self { limit: Some(limit.into()), ..self }
    }

    /// Sets how many threads call functions: 1 to 256, and by default 2. Each runner has streams of
    /// its own, and room for the temporaries of every network.
    pub fn runners(self, runners: usize) -> Self {
        Self { runners, ..self }
    }

    /// Sets how many threads wait for the device and call callbacks: 1 to 256, and by default 1.
    pub fn waiters(self, waiters: usize) -> Self {
        Self { waiters, ..self }
    }

    /// Sets how many of the manager's runs may wait for memory, a runner, the device or their callback; by default
    /// 1,024. Each runner may have one more, and the rest are refused.
    pub fn queue(self, runs: usize) -> Self {
        Self { queue: runs, ..self }
    }

    /// Sets [`DeviceInfo::peak_flops`], in place of the driver's figure.
    pub fn peak_flops(self, per_second: f64) -> Self {
        Self { peak_flops: Some(per_second), ..self }
    }

    /// Sets [`DeviceInfo::memory_bandwidth`], in place of the driver's figure.
    pub fn memory_bandwidth(self, bytes_per_second: f64) -> Self {
        Self { memory_bandwidth: Some(bytes_per_second), ..self }
    }

    /// Declares that the device holds one function at a time. `activate` is given the name of each
    /// function that is switched to, once all runs of the previous one have ended on the device.
    ///
    /// Functions get their turns in the order in which they began to wait, so none starves. If
    /// `activate` fails, so does the run that needed it.
    pub fn one_function_at_a_time(
        self,
        activate: impl Fn(&str) -> OperatorResult + Send + Sync + 'static,
    ) -> Self {
        Self { activate: Some(Box::new(activate)), ..self }
    }

    /// Makes the pool and the streams, and starts the threads.
    pub fn start(self) -> Result<DeviceManager<B>, RuntimeError> {
        if ![self.runners, self.waiters].iter().all(|count| (1..=MAX_THREADS).contains(count)) {
            return Err(RuntimeError::Config(
                "a device takes 1 to 256 runners, and as many waiters",
            ));
        }
        let (properties, memory) = (self.backend.properties(), self.backend.free_and_total());
        let (free, total) = memory.unwrap_or((properties.capacity, properties.capacity));
        let (model, peak_flops, memory_bandwidth) = self.backend.describe();
        let staging = self.backend.staging_pool()?;
        // Thread caches would not help: what one thread frees, another allocates.
        let builder = Pool::builder(self.backend).thread_cache(0);
        let pool = builder.limit(self.limit.unwrap_or(free.into())).build()?;
        let hardware = Arc::new(Hardware::new(&pool, self.runners)?);
        let (limit, unit) = (pool.limit().unwrap_or(free).min(total), pool.growth_unit());
        let max_memory = limit / unit * unit;
        let state = DeviceState::new(
            self.name.clone(),
            &hardware,
            staging,
            max_memory,
            self.waiters,
            self.activate,
        );
        let owner = Arc::new(Owner(Arc::new(ManagedDevice {
            state: Arc::new(state),
            info: DeviceInfo {
                name: self.name.to_string(),
                model,
                total_memory: memory.map(|(_, total)| total),
                max_memory,
                peak_flops: self.peak_flops.or(peak_flops),
                memory_bandwidth: self.memory_bandwidth.or(memory_bandwidth),
            },
            submit_queue: Arc::new(SubmitQueue::new(self.name, self.queue, self.runners)),
            catalog: Mutex::default(),
        })));
        let state = &owner.0.state;
        state.workers.start(&state.name, &state.admission)?;
        Ok(DeviceManager { hardware, owner })
    }
}

impl<B: Device> fmt::Debug for DeviceManagerBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceManagerBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
