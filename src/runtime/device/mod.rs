//! One device: its memory, its threads, and the calls of its functions.
//!
//! A device knows runs only through traits: [`Reservation`] for its admission queue,
//! [`Runnable`] for its runners, [`Expiring`] for its clock, and [`Caller`] for its functions.

mod admission;
mod capacity;
mod deadlines;
mod draft;
mod enqueue;
mod exclusive;
mod function;
mod hardware;
mod health;
mod info;
mod kinds;
mod state;
mod transfer;
#[allow(unsafe_code)]
mod value_buffer;
mod values;
mod values_in_flight;
mod worker_pool;

pub(super) use admission::{AdmissionControl, Reservation, ReserveOutcome};
pub(super) use deadlines::{Deadline, Expiring};
pub(super) use draft::{Needs, NetworkDraft};
pub(super) use exclusive::Activator;
pub(super) use function::{Call, Caller, LoadedFunction, LoadedNetwork, Wait};
pub(super) use hardware::Hardware;
pub use info::DeviceInfo;
pub use kinds::Device;
pub(super) use state::DeviceState;
pub(super) use transfer::Staging;
pub(super) use values::{Cell, Input, Origin, Output};
pub use worker_pool::devices_in_use;
pub(super) use worker_pool::{Job, Runnable, WorkerPool};
