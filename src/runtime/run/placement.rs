//! Choosing a replica for each node of a run.

use super::refit::Refit;
use crate::runtime::{RuntimeError, State, graph::Layout, signal::WaitGuard};
use std::sync::Arc;

pub(super) struct Placement {
    /// The replica that was chosen for each node.
    pub replicas: Vec<u16>,
    /// The guards of the run's networks, their devices and its submit queue, in the order in which
    /// they are dropped.
    pub guards: Arc<[WaitGuard]>,
}

/// The guards of each network and its device, taken when a node first needs them.
struct NetworkGuards<'a> {
    layout: &'a Layout,
    guards: Vec<Option<[WaitGuard; 2]>>,
}

impl NetworkGuards<'_> {
    #[inline]
    fn enter(&mut self, network: usize) -> Result<(), RuntimeError> {
        if self.guards[network].is_none() {
            let (loaded, device) = &self.layout.networks[network];
            let (device, device_guard) =
                (&self.layout.devices[*device], self.layout.devices[*device].enter()?);
            device.health.check()?;
            self.guards[network] = Some([loaded.enter()?, device_guard]);
        }
        Ok(())
    }
}

impl Placement {
    /// Chooses the replicas. Those that are lost, stopped, evicted or ruled out by `refit` are skipped, unless the run is
    /// bound to them.
    pub fn new(
        state: &State,
        submit_queue: WaitGuard,
        refit: &Refit,
    ) -> Result<Self, RuntimeError> {
        let layout = &**state.layout();
        let mut networks =
            NetworkGuards { layout, guards: layout.networks.iter().map(|_| None).collect() };
        let mut bound = vec![None; if state.bound().is_empty() { 0 } else { layout.nodes.len() }];
        state.bound().iter().for_each(|&(node, replica)| bound[node as usize] = Some(replica));

        layout.required_networks.iter().try_for_each(|&network| networks.enter(network))?;
        let mut replicas = vec![0; layout.nodes.len()];
        for (number, node) in layout.replicated.iter().map(|&at| (at, &layout.nodes[at])) {
            let mut enter = |at: u16| {
                let replica = &node.replicas[usize::from(at)];
                let is_avoided = refit.rules_out(number, replica.device);
                (!is_avoided).then(|| networks.enter(replica.network).map(|()| at))
            };
            replicas[number] = match bound.get(number).copied().flatten() {
                Some(replica) => enter(replica).expect("a bound node is never moved")?,
                None => {
                    let earlier =
                        refit.preferred().get(number).or(state.fixed().map(|it| &it[number]));
                    let first = earlier.copied().unwrap_or_else(|| node.next_replica());
                    // Round-robin keeps the other replicas evenly loaded. Other threads advance
                    // it too, so it may skip some, and a plain scan follows.
                    let all = 0..node.replicas.len() as u16;
                    let others = all.clone().map(|_| node.next_replica()).chain(all);
                    let mut tried = [first].into_iter().chain(others).filter_map(enter);
                    let first =
                        tried.next().expect("a node is moved only if it has another replica");
                    first.or_else(|error| tried.find_map(Result::ok).ok_or(error))?
                }
            };
        }
        Ok(Self {
            replicas,
            guards: networks.guards.into_iter().flatten().flatten().chain([submit_queue]).collect(),
        })
    }
}
