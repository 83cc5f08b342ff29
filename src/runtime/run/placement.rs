//! Choosing a replica for each node of a run.

use crate::runtime::{RuntimeError, State, graph::Layout, signal::WaitGuard};
use hashbrown::HashSet;
use std::{cmp::Reverse, sync::Arc};

pub(super) struct Placement {
    /// The replica that was chosen for each node.
    pub replicas: Vec<u16>,
    /// The guards of the run's networks, their devices and its submit queue, in the order in which
    /// they are dropped.
    pub guards: Arc<[WaitGuard]>,
}

/// What a run has learnt from the placements that did not fit.
#[derive(Default)]
pub(super) struct Avoided {
    /// Each is a node and a device.
    pairs: HashSet<(usize, usize), ahash::RandomState>,
    /// The last placement, which the other nodes keep.
    last: Vec<u16>,
    /// The first refusal.
    error: Option<RuntimeError>,
}

impl Avoided {
    /// Keeps some nodes off the `device` that the run with these `replicas` does not fit, or fails if none can move. Those
    /// are the nodes that do not fit there alone, or else the larger half.
    pub fn move_off(
        &mut self,
        device: usize,
        error: RuntimeError,
        state: &State,
        replicas: &[u16],
    ) -> Result<(), RuntimeError> {
        let (layout, error) = (&**state.layout(), self.error.take().unwrap_or(error));
        let bound =
            HashSet::<_, ahash::RandomState>::from_iter(state.bound().iter().map(|it| it.0));
        let capacities = Vec::from_iter(layout.devices.iter().map(|it| it.admission.capacity()));
        let size = |node: usize, device: usize| {
            let ports = layout.nodes[node].replicas[0].function.signature.ports();
            let admission = &layout.devices[device].admission;
            ports.map(|port| admission.footprint(port.size.max(1))).fold(0, usize::saturating_add)
        };
        let has_other = |node: usize| {
            layout.nodes[node].replicas.iter().any(|other| {
                other.device != device
                    && !self.pairs.contains(&(node, other.device))
                    && size(node, other.device) <= capacities[other.device]
                    && layout.is_in_use(other)
            })
        };
        let mut movable = Vec::from_iter(layout.replicated.iter().copied().filter(|&node| {
            layout.nodes[node].replicas[usize::from(replicas[node])].device == device
                && !bound.contains(&(node as u32))
                && has_other(node)
        }));
        if movable.is_empty() {
            return Err(error);
        }
        movable.sort_by_cached_key(|&node| Reverse(size(node, device)));
        let moved = match movable.partition_point(|&node| size(node, device) > capacities[device]) {
            0 => movable.len().div_ceil(2),
            too_large => too_large,
        };
        self.pairs.extend(movable[..moved].iter().map(|&node| (node, device)));
        (self.error, self.last) = (Some(error), replicas.to_vec());
        Ok(())
    }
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
    /// Chooses the replicas. Those that are lost, stopped, evicted or `avoided` are skipped, unless the run is
    /// bound to them.
    pub fn new(
        state: &State,
        submit_queue: WaitGuard,
        avoided: &Avoided,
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
                let is_avoided = avoided.pairs.contains(&(number, replica.device));
                (!is_avoided).then(|| networks.enter(replica.network).map(|()| at))
            };
            replicas[number] = match bound.get(number).copied().flatten() {
                Some(replica) => enter(replica).expect("a bound node is never moved")?,
                None => {
                    let earlier = avoided.last.get(number).or(state.fixed().map(|it| &it[number]));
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
