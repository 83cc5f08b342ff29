//! One run, from its request to its result.

mod admission;
mod cancel;
mod demands;
mod ending;
mod finished;
mod handle;
mod placement;
mod progress;
mod refit;
mod refused;
mod run_state;
mod submit;
mod timings;

pub use cancel::Canceller;
pub use finished::{Finished, RunId};
pub use handle::Run;
pub use refused::Refused;
pub(super) use submit::submit;
pub use timings::{NodeTimings, Timings};
