//! Recording what a pool does.

mod environment;
mod frames;
mod history;
mod log;
mod recorder;
mod whole_file;

pub(crate) use environment::observer_from_environment;
pub(super) use frames::{Frame, frames_of};
pub(super) use history::{Allocated, Entry, Happening, History, Segment};
pub use recorder::Recorder;
