//! One run, from its request to its result.

mod admission;
mod desk;
mod flight;
mod handle;
mod placement;
mod progress;
mod timings;

pub(super) use desk::Desk;
pub(super) use flight::{Flight, Origin};
pub use handle::{Finished, Run, RunId};
pub use timings::{NodeTimings, Timings};
