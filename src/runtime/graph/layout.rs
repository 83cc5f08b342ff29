//! A graph in the form that runs read: nodes, values and devices are indices.

use crate::{
    runtime::{
        RuntimeError,
        device::{DeviceState, LoadedFunction, LoadedNetwork},
        network::Port,
        submit_queue::SubmitQueue,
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
    pub submit_queue: Arc<SubmitQueue>,
    pub devices: Vec<Arc<DeviceState>>,
    /// Each network that the graph uses, with the index of its device.
    pub networks: Vec<(Arc<LoadedNetwork>, usize)>,
    pub nodes: Vec<Node>,
    pub(super) numbers: Numbers,
    /// How many parents each node has.
    pub parents: Vec<u32>,
    pub roots: Vec<u32>,
    /// The nodes that have several replicas.
    pub replicated: Vec<usize>,
    /// The networks of the nodes with one replica, which every run needs.
    pub required_networks: Vec<usize>,
    pub values: Vec<Value>,
    /// The number of slots. Values that are never live together share a slot, which is one buffer
    /// on each device.
    pub slots: usize,
    /// The graph's own inputs and outputs, which are a state's buffers.
    pub ports: Vec<Port>,
    /// The index of each port, by its id and whether it is an output.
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
    /// Nodes with the same replicas share one list, so that it stays in the CPU's cache.
    pub replicas: Arc<[Replica]>,
    pub(super) round_robin: AtomicUsize,
    pub children: Vec<u32>,
    /// The values that the node reads, in the order of its function's ports.
    pub inputs: Vec<u32>,
    pub outputs: Vec<u32>,
}

pub struct Replica {
    pub device: usize,
    pub network: usize,
    pub function: Arc<LoadedFunction>,
}

pub struct Value {
    pub size: usize,
    pub slot: usize,
    /// The node that produces the value, or as `Err` the graph input that supplies it.
    pub producer: Result<u32, usize>,
    /// The graph outputs that the value is copied to.
    pub exports: Vec<usize>,
}

impl Node {
    /// Picks the next replica, round-robin.
    pub fn next_replica(&self) -> u16 {
        match self.replicas.len() {
            1 => 0,
            replicas => (self.round_robin.fetch_add(1, Relaxed) % replicas) as u16,
        }
    }
}

impl Layout {
    /// Whether a run could use `replica` now.
    pub fn is_in_use(&self, replica: &Replica) -> bool {
        let device = &self.devices[replica.device];
        device.health.check().is_ok()
            && device.enter().is_ok_and(|_guard| self.networks[replica.network].0.enter().is_ok())
    }

    /// The indices of the graph's outputs if `is_output`, and otherwise of its inputs.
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
