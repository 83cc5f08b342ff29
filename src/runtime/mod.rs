//! Device managers and a graph executor, with admission control for device memory.
//!
//! ```
//! use device_buddy::{backend::Host, runtime::*};
//!
//! let double = Function::<Host>::new("double", |pack| {
//!     let (x, mut y) = (pack.read::<f32>("x")?, pack.write::<f32>("y")?);
//!     y.iter_mut().zip(&*x).for_each(|(y, x)| *y = 2.0 * x);
//!     Ok(())
//! });
//! let cpu = DeviceManager::builder("cpu", Host::new()).limit(1 << 30).start()?;
//! cpu.add_network(Network::new("model").function(double.input::<f32>("x", 2).output::<f32>("y", 2)))?;
//!
//! let mut state = cpu.state("double")?;
//! state.write("x", &[1.0f32, 2.0])?;
//! let done = cpu.run(state, "request 7")?.wait(); // or `.await`, or `.then(callback)`
//! done.result?;
//! assert_eq!((done.context, done.state.read::<f32>("y")?), ("request 7", vec![2.0, 4.0]));
//! # Ok::<(), RuntimeError>(())
//! ```
//!
//! - A [`DeviceManager`] owns one device's memory and threads, and holds [`Network`]s of [`Function`]s.
//! - An [`Executor`] runs [`Graph`]s of those functions across managers.
//! - A [`State`] has the inputs and outputs of one run. A [`Run`] gives it back, exactly once.
//!
//! A run starts only when it has all its memory. Until then it waits in a bounded queue.

#![deny(unsafe_code)]

mod device;
mod error;
mod executor;
mod graph;
mod manager;
mod network;
mod run;
mod signal;
mod submit_queue;

pub use device::{Device, DeviceInfo, devices_in_use};
pub use error::RuntimeError;
pub use executor::{Executor, ExecutorBuilder, GraphBuilder};
pub use graph::{Graph, State};
pub use manager::{DeviceManager, DeviceManagerBuilder};
pub use network::{Function, Network};
pub use run::{Canceller, Finished, NodeTimings, Refused, Run, RunId, Timings};
pub use signal::Pending;

/// How many runs may wait, unless a builder says otherwise.
const DEFAULT_QUEUE: usize = 1024;
