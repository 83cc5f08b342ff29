//! A graph of functions, checked and laid out, and its pool of states.

mod handle;
mod layout;
mod slots;
mod state;
mod state_pool;
mod wiring;

pub use handle::Graph;
pub(super) use layout::{Layout, Node, Replica};
pub use state::State;
pub(super) use wiring::Wiring;
