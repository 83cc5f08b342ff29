//! How the runtime's threads wait for each other. Nothing here knows of devices.

mod calls;
mod gate;
mod promise;
mod turnstile;

pub(super) use calls::{call, may_block};
pub(super) use gate::{Gate, Pass};
pub use promise::Pending;
pub(super) use promise::{Promise, promise};
pub(super) use turnstile::Turnstile;
