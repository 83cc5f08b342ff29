//! A graph of functions, checked and laid out, and its pool of states.

mod builder;
mod layout;
mod slots;
mod state;
mod wiring;

pub use builder::GraphBuilder;
pub(super) use layout::{Layout, Node};
pub use state::State;

use super::{
    RuntimeError,
    device::{Place, Routine},
    run::Desk,
};
use crate::sync::Mutex;
use state::Kit;
use std::{fmt, sync::Arc};
use wiring::Wiring;

const MAX_STATES: usize = 1 << 20;

/// Nodes that call functions, and the values that pass between them; see
/// [`Executor::graph`](super::Executor::graph). Clones share it and its states.
#[derive(Clone)]
pub struct Graph(Arc<Shared>);

struct Shared {
    layout: Arc<Layout>,
    shelf: Mutex<Shelf>,
}

#[derive(Default)]
struct Shelf {
    /// Taken in turn, so that the replicas of fixed states are too.
    idle: std::collections::VecDeque<Kit>,
    /// How often it has been cleared. A state of an earlier time does not come back.
    era: u64,
}

impl Graph {
    fn new(layout: Layout) -> Self {
        Self(Arc::new(Shared { layout: Arc::new(layout), shelf: Mutex::default() }))
    }

    /// The graph with one node, whose inputs and outputs are its own.
    pub(super) fn of_function(
        place: &Arc<Place>,
        desk: &Arc<Desk>,
        routine: &Arc<Routine>,
    ) -> Result<Self, RuntimeError> {
        let (name, mut wiring) = (&routine.name, Wiring::new(routine.name.clone()));
        wiring.add_node(name.clone(), vec![(Arc::clone(place), Arc::clone(routine))])?;
        routine
            .signature
            .inputs
            .iter()
            .try_for_each(|port| wiring.input(port.id, name, port.id))?;
        routine
            .signature
            .outputs
            .iter()
            .try_for_each(|port| wiring.output(port.id, name, port.id))?;
        wiring.finish(desk).map(Self::new)
    }

    /// A state from its pool, or a new one if none is idle. It goes back to the pool on drop.
    pub fn state(&self) -> Result<State, RuntimeError> {
        let mut shelf = self.0.shelf.lock();
        let (idle, era) = (shelf.idle.pop_front(), shelf.era);
        drop(shelf);
        let kit = idle.map_or_else(|| Kit::new(&self.0.layout, None), Ok)?;
        Ok(State::new(self.clone(), kit, era))
    }

    /// Adds `count` states to its pool, up to 2<sup>20</sup> at once: all of them, or none.
    pub fn create_states(&self, count: usize) -> Result<(), RuntimeError> {
        self.stock(count, |_| None)
    }

    /// The same with states that each keep one replica of every node, taken round-robin now. One
    /// whose device drops out is replaced from run to run.
    pub fn create_fixed_states(&self, count: usize) -> Result<(), RuntimeError> {
        self.stock(count, |layout| Some(layout.nodes.iter().map(Node::next_turn).collect()))
    }

    fn stock(
        &self,
        count: usize,
        fix: impl Fn(&Layout) -> Option<Vec<u16>>,
    ) -> Result<(), RuntimeError> {
        if count > MAX_STATES {
            return Err(RuntimeError::Config("at most 1,048,576 states can be created at once"));
        }
        let kits = (0..count).map(|_| Kit::new(&self.0.layout, fix(&self.0.layout)));
        let kits = kits.collect::<Result<Vec<_>, _>>()?;
        self.0.shelf.lock().idle.extend(kits);
        Ok(())
    }

    /// Frees the states in its pool. Those in use are freed when they are dropped.
    pub fn free_states(&self) {
        let mut shelf = self.0.shelf.lock();
        shelf.era += 1;
        let _idle = std::mem::take(&mut shelf.idle);
        drop(shelf);
    }

    /// How many states its pool has ready.
    pub fn idle_states(&self) -> usize {
        self.0.shelf.lock().idle.len()
    }

    fn take_back(&self, kit: Kit, era: u64) {
        let mut shelf = self.0.shelf.lock();
        if shelf.era == era {
            shelf.idle.push_back(kit);
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Layout { name, nodes, .. } = &*self.0.layout;
        f.debug_struct("Graph").field("name", name).field("nodes", &nodes.len()).finish()
    }
}
