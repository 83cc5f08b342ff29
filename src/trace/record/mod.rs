//! Recording what a pool does.

mod environment;
mod frames;
mod history;
mod log;
mod recorder;

pub(crate) use environment::observer_from_environment;
pub(super) use frames::Frames;
pub(super) use history::{Allocated, Entry, Happening, History, Segment};
pub use recorder::Recorder;
