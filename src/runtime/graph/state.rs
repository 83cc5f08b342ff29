//! One run's inputs, outputs and choices.

use super::{Graph, Layout};
use crate::{
    Pod,
    runtime::{RuntimeError, device::Staging},
    workspace::Id,
};
use std::{cell::Cell, fmt, sync::Arc};

/// The inputs and outputs of one run of a function or a graph, in host memory that is pinned where a
/// CUDA device takes part.
///
/// A run takes it and gives it back. On drop it returns to its pool, so a state that is not new
/// still holds the data of its last run.
pub struct State(Box<Inner>);

struct Inner {
    graph: Graph,
    kit: Kit,
    era: u64,
    /// Nodes, each with a replica.
    bound: Vec<(u32, u16)>,
    is_timed: bool,
}

/// What the pool keeps of a state.
#[derive(Default)]
pub(super) struct Kit {
    buffers: Vec<Staging>,
    /// A replica for each node.
    fixed: Option<Vec<u16>>,
}

impl Kit {
    pub fn new(layout: &Layout, fixed: Option<Vec<u16>>) -> Result<Self, RuntimeError> {
        let usable = layout.places.iter().filter(|place| place.check_health().is_ok());
        let place = usable.max_by_key(|place| place.staging.is_pinned()).or(layout.places.first());
        let buffers = place
            .iter()
            .flat_map(|place| layout.ports.iter().map(|it| place.staging.alloc(it.size)));
        Ok(Self { buffers: buffers.collect::<Result<_, _>>()?, fixed })
    }
}

impl State {
    pub(super) fn new(graph: Graph, kit: Kit, era: u64) -> Self {
        Self(Box::new(Inner { graph, kit, era, bound: Vec::new(), is_timed: false }))
    }

    /// Sets an input from a slice of exactly its size.
    pub fn write<T: Pod>(
        &mut self,
        input: impl Into<Id>,
        values: &[T],
    ) -> Result<(), RuntimeError> {
        let port = self.layout().port(input.into(), false)?;
        Ok(self.0.kit.buffers[port].write(values)?)
    }

    /// A copy of an output. After a run that failed, it may still hold what an earlier one gave.
    pub fn read<T: Pod>(&self, output: impl Into<Id>) -> Result<Vec<T>, RuntimeError> {
        Ok(self.0.kit.buffers[self.layout().port(output.into(), true)?].read()?)
    }

    /// An input, to be written in place. Pinned memory is lent only as cells.
    pub fn input_cells<T: Pod>(
        &mut self,
        input: impl Into<Id>,
    ) -> Result<&[Cell<T>], RuntimeError> {
        let port = self.layout().port(input.into(), false)?;
        Ok(self.0.kit.buffers[port].cells()?)
    }

    /// An output, to be read in place.
    pub fn output_cells<T: Pod>(
        &mut self,
        output: impl Into<Id>,
    ) -> Result<&[Cell<T>], RuntimeError> {
        let port = self.layout().port(output.into(), true)?;
        Ok(self.0.kit.buffers[port].cells()?)
    }

    /// Makes its next run use the replica of `node` on `device`, or be refused.
    pub fn bind(&mut self, node: &str, device: &str) -> Result<(), RuntimeError> {
        let (layout, number) = (self.layout(), self.layout().numbers.of(node)?);
        let mut replicas = layout.nodes[number].replicas.iter();
        let replica = replicas.position(|replica| *layout.places[replica.place].name == *device);
        let replica = replica.ok_or_else(|| RuntimeError::UnknownDevice(device.into()))?;
        self.0.bound.push((number as u32, replica as u16));
        Ok(())
    }

    /// Makes its next run return [`Timings`](crate::runtime::Timings).
    pub fn record_timings(&mut self) {
        self.0.is_timed = true;
    }

    pub(in crate::runtime) fn layout(&self) -> &Arc<Layout> {
        &self.0.graph.0.layout
    }

    pub(in crate::runtime) fn fixed(&self) -> Option<&[u16]> {
        self.0.kit.fixed.as_deref()
    }

    pub(in crate::runtime) fn bound(&self) -> &[(u32, u16)] {
        &self.0.bound
    }

    pub(in crate::runtime) fn is_timed(&self) -> bool {
        self.0.is_timed
    }

    /// A run takes them out, and puts them back.
    pub(in crate::runtime) fn buffers(&mut self) -> &mut Vec<Staging> {
        &mut self.0.kit.buffers
    }

    pub(in crate::runtime) fn forget_choices(&mut self) {
        self.0.bound.clear();
        self.0.is_timed = false;
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let Inner { graph, kit, era, .. } = &mut *self.0;
        if kit.buffers.len() == graph.0.layout.ports.len() {
            graph.take_back(std::mem::take(kit), *era);
        }
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("State").field(&self.0.graph).finish()
    }
}
