//! A graph as runs read it. Nodes, values and devices are numbers.

use crate::{
    runtime::{
        RuntimeError,
        device::{Place, Residence, Routine},
        network::Port,
        run::Desk,
    },
    workspace::Id,
};
use hashbrown::HashMap;
use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

pub struct Layout {
    pub name: Arc<str>,
    pub desk: Arc<Desk>,
    pub places: Vec<Arc<Place>>,
    /// Each network that it uses, with its device.
    pub networks: Vec<(Arc<Residence>, usize)>,
    pub nodes: Vec<Node>,
    pub(super) numbers: Numbers,
    /// How many each node has.
    pub parents: Vec<u32>,
    pub roots: Vec<u32>,
    /// The nodes with several replicas, and the networks of the rest.
    pub replicated: Vec<usize>,
    pub sure_networks: Vec<usize>,
    pub values: Vec<Value>,
    /// Values that are never live together share a slot, which is one buffer on each device.
    pub slots: usize,
    /// The graph's own inputs and outputs, which are a state's buffers.
    pub ports: Vec<Port>,
    /// By id, and by whether it is an output.
    pub(super) port_numbers: HashMap<(Id, bool), usize, ahash::RandomState>,
}

/// The nodes' numbers, by their names.
#[derive(Default)]
pub(super) struct Numbers(pub HashMap<Arc<str>, u32, ahash::RandomState>);

impl Numbers {
    pub fn of(&self, node: &str) -> Result<usize, RuntimeError> {
        let found = self.0.get(node).map(|&number| number as usize);
        found.ok_or_else(|| RuntimeError::UnknownNode(node.into()))
    }
}

pub struct Node {
    pub name: Arc<str>,
    /// Shared by the nodes that have the same, so that they stay in the cache.
    pub replicas: Arc<[Replica]>,
    pub(super) turn: AtomicUsize,
    pub children: Vec<u32>,
    /// Values, in the order of its function's ports.
    pub inputs: Vec<u32>,
    pub outputs: Vec<u32>,
}

pub struct Replica {
    pub place: usize,
    pub network: usize,
    pub routine: Arc<Routine>,
}

pub struct Value {
    pub size: usize,
    pub slot: usize,
    /// The node that makes it, or else the graph's input that it is.
    pub maker: Result<u32, usize>,
    /// The graph's outputs that it is.
    pub exports: Vec<usize>,
}

impl Node {
    /// The replica whose turn it is.
    pub fn next_turn(&self) -> u16 {
        match self.replicas.len() {
            1 => 0,
            replicas => (self.turn.fetch_add(1, Relaxed) % replicas) as u16,
        }
    }
}

impl Layout {
    /// The numbers of the graph's own outputs, or else of its inputs.
    pub(super) fn ports_of_kind(&self, is_output: bool) -> impl Iterator<Item = usize> {
        self.port_numbers
            .iter()
            .filter(move |((_, kind), _)| *kind == is_output)
            .map(|(_, &port)| port)
    }

    pub(super) fn port(&self, id: Id, is_output: bool) -> Result<usize, RuntimeError> {
        let found = self.port_numbers.get(&(id, is_output)).copied();
        found.ok_or_else(|| RuntimeError::UnknownPort(self.name.clone(), id))
    }
}
