//! Choosing a replica for each node of a run.

use crate::runtime::{RuntimeError, State, graph::Layout, signal::Pass};

pub(super) struct Placement {
    /// For each node.
    pub replicas: Vec<u16>,
    /// Of its networks, their devices and its desk, in the order in which they are given up.
    pub passes: Vec<Pass>,
}

/// The passes for a network and its device, taken when a node first asks for them.
struct Entries<'a> {
    layout: &'a Layout,
    passes: Vec<Option<[Pass; 2]>>,
}

impl Entries<'_> {
    #[inline]
    fn enter(&mut self, network: usize) -> Result<(), RuntimeError> {
        if self.passes[network].is_none() {
            let (residence, place) = &self.layout.networks[network];
            let (place, device) =
                (&self.layout.places[*place], self.layout.places[*place].enter()?);
            place.check_health()?;
            self.passes[network] = Some([residence.enter()?, device]);
        }
        Ok(())
    }
}

impl Placement {
    /// Replicas that are lost, stopped or evicted are passed over, unless the run is bound to them.
    pub fn new(state: &State, desk: Pass) -> Result<Self, RuntimeError> {
        let layout = &**state.layout();
        let mut entries =
            Entries { layout, passes: layout.networks.iter().map(|_| None).collect() };
        let mut bound = vec![None; if state.bound().is_empty() { 0 } else { layout.nodes.len() }];
        state.bound().iter().for_each(|&(node, replica)| bound[node as usize] = Some(replica));

        layout.sure_networks.iter().try_for_each(|&network| entries.enter(network))?;
        let mut replicas = vec![0; layout.nodes.len()];
        for (number, node) in layout.replicated.iter().map(|&at| (at, &layout.nodes[at])) {
            let mut enter =
                |at: u16| entries.enter(node.replicas[usize::from(at)].network).map(|()| at);
            replicas[number] = match bound.get(number).copied().flatten() {
                Some(replica) => enter(replica)?,
                None => {
                    let first =
                        state.fixed().map_or_else(|| node.next_turn(), |fixed| fixed[number]);
                    enter(first).or_else(|error| {
                        // Turns keep the rest evenly loaded, but other threads take some of them.
                        let all = 0..node.replicas.len() as u16;
                        let mut others = all.clone().map(|_| node.next_turn()).chain(all);
                        others.find_map(|replica| enter(replica).ok()).ok_or(error)
                    })?
                }
            };
        }
        Ok(Self {
            replicas,
            passes: entries.passes.into_iter().flatten().flatten().chain([desk]).collect(),
        })
    }
}
