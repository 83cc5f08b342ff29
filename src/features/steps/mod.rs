//! Serving a repeating step from a plan: recording it, and deciding which slot each request gets.

mod layout;
mod recording;
mod schedule;

pub use recording::StepTrace;
pub(crate) use recording::{Recorded, StepRecorder};
pub(crate) use schedule::{Miss, Schedule};
