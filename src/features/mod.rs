//! What a pool adds to the core for some handles or some blocks: labels and budgets, checks, planned steps, events and
//! raw blocks. Each keeps its own state, and the core knows none of them.

mod checks;
mod client;
pub(crate) mod events;
pub(crate) mod graph_state;
mod growable;
mod idle;
mod patterns;
mod planned;
mod quarantine;
pub(crate) mod raw;
mod side_table;
mod steps;

pub(crate) use checks::Checks;
pub(crate) use client::{Client, set_label};
pub(crate) use growable::GrowableBlock;
pub(crate) use planned::Plan;
pub(crate) use side_table::User;
pub use steps::StepTrace;
pub(crate) use steps::{Schedule, StepRecorder};
