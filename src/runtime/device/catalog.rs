//! The networks and functions that a device has, and evicting them.

use super::{Place, enqueue::Body};
use crate::{
    BudgetUsage,
    runtime::{
        Graph, Pending, RuntimeError,
        error::contain_callback,
        network::Signature,
        signal::{Gate, Pass, promise},
    },
};
use hashbrown::HashMap;
use std::sync::Arc;

type ByName<T> = HashMap<Arc<str>, T, ahash::RandomState>;

/// A function, and the graph that has it as its only node, and so has its pool of buffers.
pub type Entry = (Arc<Routine>, Graph);

/// A name with no value is taken by a network that is being added or evicted.
#[derive(Default)]
pub(super) struct Catalog {
    networks: ByName<Option<Arc<Residence>>>,
    functions: ByName<Option<Entry>>,
}

/// A network on a device. Graphs may keep this after the eviction; it holds no memory then.
pub struct Residence {
    pub name: Arc<str>,
    /// Each run has a pass.
    pub(super) gate: Arc<Gate>,
    pub(super) body: Box<dyn Body>,
    pub(super) functions: Vec<Arc<str>>,
    pub(super) bytes: usize,
    pub(super) run_size: usize,
}

/// A function on a device.
pub struct Routine {
    pub id: u64,
    pub name: Arc<str>,
    pub signature: Signature,
    pub residence: Arc<Residence>,
    /// Its number in the network.
    pub(super) index: usize,
}

impl Residence {
    pub fn enter(&self) -> Result<Pass, RuntimeError> {
        self.gate.enter().ok_or_else(|| RuntimeError::UnknownNetwork(self.name.clone()))
    }
}

impl Catalog {
    /// Takes all the names, or none.
    pub fn take_names(
        &mut self,
        network: &Arc<str>,
        functions: &[Arc<str>],
    ) -> Result<(), RuntimeError> {
        if self.networks.contains_key(network) {
            return Err(RuntimeError::DuplicateName(network.clone()));
        }
        for (index, name) in functions.iter().enumerate() {
            if self.functions.try_insert(name.clone(), None).is_err() {
                self.drop_names(network, &functions[..index]);
                return Err(RuntimeError::DuplicateName(name.clone()));
            }
        }
        self.networks.insert(network.clone(), None);
        Ok(())
    }

    pub fn drop_names(&mut self, network: &str, functions: &[Arc<str>]) {
        self.networks.remove(network);
        functions.iter().for_each(|name| _ = self.functions.remove(name));
    }

    pub fn publish(&mut self, residence: Arc<Residence>, functions: Vec<Entry>) {
        self.networks.insert(residence.name.clone(), Some(residence));
        self.functions.extend(functions.into_iter().map(|it| (it.0.name.clone(), Some(it))));
    }

    /// Its names stay taken.
    fn withdraw(&mut self, name: &str) -> Option<(Arc<Residence>, Vec<Graph>)> {
        let residence = self.networks.get_mut(name)?.take()?;
        let entries =
            residence.functions.iter().filter_map(|it| self.functions.get_mut(it)?.take());
        let graphs = entries.map(|(_, graph)| graph).collect();
        Some((residence, graphs))
    }
}

impl Place {
    pub fn function(&self, name: &str) -> Result<Entry, RuntimeError> {
        let _pass = self.enter()?;
        let found = self.catalog.lock().functions.get(name).cloned().flatten();
        found.ok_or_else(|| RuntimeError::UnknownFunction(name.into()))
    }

    pub(super) fn network_usage(&self, name: &str) -> Option<BudgetUsage> {
        let residence = self.catalog.lock().networks.get(name).cloned().flatten();
        residence.map(|residence| residence.body.usage())
    }

    pub(super) fn evict(
        self: &Arc<Self>,
        name: &str,
    ) -> Result<Pending<Result<(), RuntimeError>>, RuntimeError> {
        let pass = self.enter()?;
        let withdrawn = self.catalog.lock().withdraw(name);
        let (residence, graphs) =
            withdrawn.ok_or_else(|| RuntimeError::UnknownNetwork(name.into()))?;
        let (place, (promise, pending)) = (Arc::clone(self), promise());
        Arc::clone(&residence.gate).close(move || {
            // Trimming may wait for the device.
            Arc::clone(&place).crew.on_waiter(move || {
                place.unload(&residence, &graphs);
                promise.keep(place.trim());
                drop(pass);
            });
        });
        Ok(pending)
    }

    fn unload(&self, residence: &Residence, graphs: &[Graph]) {
        graphs.iter().for_each(Graph::free_states);
        contain_callback(|| residence.body.unload());
        self.move_out(residence.bytes, residence.run_size);
        self.catalog.lock().drop_names(&residence.name, &residence.functions);
    }

    /// Refuses new work. Once what it has accepted has ended, it unloads everything and its threads end.
    pub(super) fn stop(self: &Arc<Self>) -> Pending<()> {
        let place = Arc::clone(self);
        self.gate.close(move || Arc::clone(&place).crew.dismiss(move || place.unload_all()));
        self.crew.gone()
    }

    fn unload_all(&self) {
        let names = Vec::from_iter(self.catalog.lock().networks.keys().cloned());
        for name in names {
            let withdrawn = self.catalog.lock().withdraw(&name);
            withdrawn.inspect(|(residence, graphs)| self.unload(residence, graphs));
        }
        _ = self.trim();
        self.retire_reporters(self.loss.get());
    }
}
