//! One device: its memory, its threads and its networks.

mod builder;
mod catalog;
mod crew;
mod enqueue;
mod hardware;
mod kinds;
mod ledger;
mod loading;
mod manager;
mod place;
mod transfer;

pub use builder::DeviceManagerBuilder;
pub(super) use catalog::{Residence, Routine};
pub(super) use crew::Job;
pub use crew::devices_in_use;
pub(super) use enqueue::Wait;
pub(super) use hardware::AnyParcel;
pub use kinds::Device;
pub(super) use ledger::{Claim, Verdict};
pub(super) use manager::Owner;
pub use manager::{DeviceInfo, DeviceManager};
pub(super) use place::Place;
pub(super) use transfer::{Source, Staging};
