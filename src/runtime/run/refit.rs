//! Finding other replicas for a run that does not fit those of its turn.
//!
//! What a run needs on a device depends on which of its values share buffers there, and is known only once it is placed. So
//! nodes first leave the full device by halves. The last try is a packing in which no two nodes share anything.

use crate::runtime::{
    RuntimeError, State,
    graph::{Layout, Replica},
};
use hashbrown::HashSet;
use std::cmp::Reverse;

/// How often the search for a packing may go back on a choice.
const MOST_RETRIES: usize = 10_000;

#[derive(Default)]
pub(super) struct Refit {
    /// Each is a node and a device.
    ruled_out: HashSet<(usize, usize), ahash::RandomState>,
    /// The replica that each node takes unless that is ruled out.
    preferred: Vec<u16>,
    is_packed: bool,
    /// The first refusal.
    error: Option<RuntimeError>,
}

/// The nodes of one run, and what its devices can hold.
struct Problem<'a> {
    layout: &'a Layout,
    capacities: Vec<usize>,
    /// The nodes that have a choice.
    free: Vec<usize>,
}

impl<'a> Problem<'a> {
    fn of(state: &'a State) -> Self {
        let layout = &**state.layout();
        let bound = HashSet::<_, ahash::RandomState>::from_iter(
            state.bound().iter().map(|it| it.0 as usize),
        );
        let free = layout.replicated.iter().copied().filter(|it| !bound.contains(it)).collect();
        Self {
            layout,
            capacities: layout.devices.iter().map(|it| it.admission.capacity()).collect(),
            free,
        }
    }

    /// The bytes of a node's own inputs and outputs.
    fn size(&self, replica: &Replica) -> usize {
        let admission = &self.layout.devices[replica.device].admission;
        let ports = replica.function.signature.ports();
        ports.map(|port| admission.footprint(port.size.max(1))).fold(0, usize::saturating_add)
    }

    fn replica(&self, node: usize, replicas: &[u16]) -> &Replica {
        &self.layout.nodes[node].replicas[usize::from(replicas[node])]
    }

    /// Changes the free nodes' `replicas`, the largest first, so that their sizes add up to no more than each capacity.
    fn pack(mut self, mut replicas: Vec<u16>) -> Option<Vec<u16>> {
        let mut free = std::mem::take(&mut self.free);
        let mut room = std::mem::take(&mut self.capacities);
        let is_free = HashSet::<_, ahash::RandomState>::from_iter(free.iter().copied());
        for node in (0..replicas.len()).filter(|node| !is_free.contains(node)) {
            let replica = self.replica(node, &replicas);
            room[replica.device] = room[replica.device].saturating_sub(self.size(replica));
        }
        free.sort_by_cached_key(|&node| Reverse(self.size(self.replica(node, &replicas))));
        let (mut placed, mut first, mut retries) = (0, 0, 0..MOST_RETRIES);
        while let Some(&node) = free.get(placed) {
            let mut choices = self.layout.nodes[node].replicas.iter().enumerate().skip(first);
            match choices
                .find(|(_, it)| self.size(it) <= room[it.device] && self.layout.is_in_use(it))
            {
                Some((at, replica)) => {
                    room[replica.device] -= self.size(replica);
                    (replicas[node], placed, first) = (at as u16, placed + 1, 0);
                }
                None => {
                    placed = retries.next().and(placed.checked_sub(1))?;
                    let replica = self.replica(free[placed], &replicas);
                    room[replica.device] += self.size(replica);
                    first = usize::from(replicas[free[placed]]) + 1;
                }
            }
        }
        Some(replicas)
    }
}

impl Refit {
    pub fn rules_out(&self, node: usize, device: usize) -> bool {
        self.ruled_out.contains(&(node, device))
    }

    pub fn preferred(&self) -> &[u16] {
        &self.preferred
    }

    /// Prepares the next try for a run whose `replicas` do not fit `device`, or fails if there is none.
    pub fn move_off(
        &mut self,
        device: usize,
        error: RuntimeError,
        state: &State,
        replicas: &[u16],
    ) -> Result<(), RuntimeError> {
        let error = self.error.take().unwrap_or(error);
        if self.is_packed || state.layout().replicated.is_empty() {
            return Err(error);
        }
        let problem = Problem::of(state);
        let moved = self.nodes_to_move(&problem, device, replicas);
        self.ruled_out.extend(moved.iter().map(|&node| (node, device)));
        self.preferred = replicas.to_vec();
        if moved.is_empty() {
            let Some(packed) = problem.pack(replicas.to_vec()) else { return Err(error) };
            *self = Self { preferred: packed, is_packed: true, ..Self::default() };
        }
        self.error = Some(error);
        Ok(())
    }

    /// The nodes that do not fit `device` even alone, or else the larger half of those that can leave it.
    fn nodes_to_move(&self, problem: &Problem<'_>, device: usize, replicas: &[u16]) -> Vec<usize> {
        let is_other = |node, other: &Replica| {
            other.device != device
                && !self.rules_out(node, other.device)
                && problem.size(other) <= problem.capacities[other.device]
                && problem.layout.is_in_use(other)
        };
        let mut movable = problem.free.clone();
        movable.retain(|&node| {
            problem.replica(node, replicas).device == device
                && problem.layout.nodes[node].replicas.iter().any(|it| is_other(node, it))
        });
        let size = |node| problem.size(problem.replica(node, replicas));
        movable.sort_by_cached_key(|&node| Reverse(size(node)));
        let too_large = movable.partition_point(|&node| size(node) > problem.capacities[device]);
        movable.truncate(if too_large > 0 { too_large } else { movable.len().div_ceil(2) });
        movable
    }
}
