//! A device manager's configuration.

use super::{
    Device, DeviceInfo, DeviceManager, Owner, Place,
    crew::Crew,
    hardware::Hardware,
    ledger::Ledger,
    place::{Activator, Exclusive},
};
use crate::{
    Limit, Pool,
    runtime::{DEFAULT_QUEUE, RuntimeError, run::Desk},
    sync::Mutex,
    workspace::OperatorResult,
};
use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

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

impl<B: Device> DeviceManagerBuilder<B> {
    pub(super) fn new(name: Arc<str>, backend: B) -> Self {
        Self {
            name,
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

    /// The most that it may take of the device's memory. By default, what is free when it starts.
    ///
    /// It is rounded down to whole pages, which on a GPU are 2 MiB.
    /// The host's buffers for inputs and outputs do not count against it.
    pub fn limit(self, limit: impl Into<Limit>) -> Self {
        Self { limit: Some(limit.into()), ..self }
    }

    /// How many threads call functions: 1 to 256, and by default 2. Each has streams of its own, and
    /// room for the temporaries of every network.
    pub fn runners(self, runners: usize) -> Self {
        Self { runners, ..self }
    }

    /// How many threads wait for the device and call callbacks: 1 to 256, and by default 1.
    pub fn waiters(self, waiters: usize) -> Self {
        Self { waiters, ..self }
    }

    /// How many of its runs may wait for memory; by default 1,024. More are refused.
    pub fn queue(self, runs: usize) -> Self {
        Self { queue: runs, ..self }
    }

    /// What [`DeviceInfo::peak_flops`] says, in place of the driver's figure.
    pub fn peak_flops(self, per_second: f64) -> Self {
        Self { peak_flops: Some(per_second), ..self }
    }

    /// What [`DeviceInfo::memory_bandwidth`] says, in place of the driver's figure.
    pub fn memory_bandwidth(self, bytes_per_second: f64) -> Self {
        Self { memory_bandwidth: Some(bytes_per_second), ..self }
    }

    /// For a device that holds one function at a time. `activate` is given the name of each function
    /// that is switched to, once all runs of the one before have ended on the device.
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
        static NEXT_RANK: AtomicU64 = AtomicU64::new(0);
        if ![self.runners, self.waiters].iter().all(|count| (1..=MAX_THREADS).contains(count)) {
            return Err(RuntimeError::Config(
                "a device takes 1 to 256 runners, and as many waiters",
            ));
        }
        let (properties, memory) = (self.backend.properties(), self.backend.free_and_total());
        let (free, total) = memory.unwrap_or((properties.capacity, properties.capacity));
        let (model, peak_flops, memory_bandwidth) = self.backend.describe();
        let staging = self.backend.staging_pool()?;
        // What one thread frees, another allocates.
        let builder = Pool::builder(self.backend).thread_cache(0);
        let pool = builder.limit(self.limit.unwrap_or(free.into())).build()?;
        let hardware = Arc::new(Hardware::new(&pool, self.runners)?);
        let (limit, unit) = (pool.limit().unwrap_or(free).min(total), pool.growth_unit());
        let max_memory = limit / unit * unit;
        let place = Arc::new(Place {
            rank: NEXT_RANK.fetch_add(1, Relaxed),
            info: DeviceInfo {
                name: self.name.to_string(),
                model,
                total_memory: memory.map(|(_, total)| total),
                max_memory,
                peak_flops: self.peak_flops.or(peak_flops),
                memory_bandwidth: self.memory_bandwidth.or(memory_bandwidth),
            },
            gate: Arc::default(),
            desk: Arc::new(Desk::new(self.name.clone(), self.queue)),
            name: self.name,
            crew: Crew::new(self.runners, self.waiters),
            memory: hardware.clone(),
            staging,
            ledger: Ledger::new(max_memory, pool.alignment(), pool.block_overhead()),
            catalog: Mutex::default(),
            exclusive: self.activate.map(Exclusive::new),
            loss: OnceLock::new(),
            reporters: Mutex::new(Some(Vec::new())),
        });
        let owner = Arc::new(Owner(Arc::clone(&place)));
        place.crew.start(&place)?;
        Ok(DeviceManager { hardware, owner })
    }
}

impl<B: Device> fmt::Debug for DeviceManagerBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceManagerBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
