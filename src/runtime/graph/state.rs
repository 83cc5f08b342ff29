//! One run's inputs, outputs and replica bindings.

use super::{
    Layout,
    state_pool::{PooledState, StatePool},
};
use crate::{
    Pod,
    runtime::{RuntimeError, device::Staging},
    workspace::Id,
};
use std::{cell::Cell, fmt, sync::Arc, time::Instant};

/// The inputs and outputs of one run of a function or a graph, in host memory that is pinned where a
/// CUDA device takes part.
///
/// A run takes the state and gives it back. On drop it returns to its pool. Its inputs are zeros
/// until they are written, and then stay from run to run. Its outputs are zeros unless its last run
/// succeeded.
pub struct State(Box<Inner>);

struct Inner {
    /// The pool that the state returns to on drop.
    home: Arc<StatePool>,
    pooled: PooledState,
    generation: u64,
    /// The nodes that the next run binds to a replica, each with that replica.
    bound: Vec<(u32, u16)>,
    is_timed: bool,
    deadline: Option<Instant>,
}

impl State {
    pub(super) fn new(home: Arc<StatePool>, pooled: PooledState, generation: u64) -> Self {
        Self(Box::new(Inner {
            home,
            pooled,
            generation,
            bound: Vec::new(),
            is_timed: false,
            deadline: None,
        }))
    }

    /// Sets an input from a slice of exactly its size.
    pub fn write<T: Pod>(
        &mut self,
        input: impl Into<Id>,
        values: &[T],
    ) -> Result<(), RuntimeError> {
        let port = self.layout().port(input.into(), false)?;
        self.0.pooled.buffers[port].write(values)?;
        self.0.pooled.is_stale[port] = false;
        Ok(())
    }

    /// Returns a copy of an output.
    pub fn read<T: Pod>(&self, output: impl Into<Id>) -> Result<Vec<T>, RuntimeError> {
        let port = self.layout().port(output.into(), true)?;
        let mut values = self.0.pooled.buffers[port].read()?;
        if self.0.pooled.is_stale[port] {
            values.fill(T::zeroed());
        }
        Ok(values)
    }

    /// Borrows an input, to write it in place. Pinned memory can be borrowed only as cells.
    pub fn input_cells<T: Pod>(
        &mut self,
        input: impl Into<Id>,
    ) -> Result<&[Cell<T>], RuntimeError> {
        let port = self.layout().port(input.into(), false)?;
        Ok(self.0.pooled.without_stale_data(port)?.cells()?)
    }

    /// Borrows an output, to read it in place.
    pub fn output_cells<T: Pod>(
        &mut self,
        output: impl Into<Id>,
    ) -> Result<&[Cell<T>], RuntimeError> {
        let port = self.layout().port(output.into(), true)?;
        Ok(self.0.pooled.without_stale_data(port)?.cells()?)
    }

    /// Makes the state's next run use the replica of `node` on `device`, or be refused.
    pub fn bind(&mut self, node: &str, device: &str) -> Result<(), RuntimeError> {
        let (layout, number) = (self.layout(), self.layout().numbers.of(node)?);
        let mut replicas = layout.nodes[number].replicas.iter();
        let replica = replicas.position(|replica| *layout.devices[replica.device].name == *device);
        let replica = replica.ok_or_else(|| RuntimeError::UnknownDevice(device.into()))?;
        self.0.bound.push((number as u32, replica as u16));
        Ok(())
    }

    /// Makes the state's next run return [`Timings`](crate::runtime::Timings).
    pub fn record_timings(&mut self) {
        self.0.is_timed = true;
    }

    /// Makes the state's next run end with [`RuntimeError::DeadlinePassed`] if it has not ended by `deadline`, as if it
    /// were [cancelled](crate::runtime::Run::cancel) then. `None` removes a deadline, as from a state that was refused.
    pub fn set_deadline(&mut self, deadline: impl Into<Option<Instant>>) {
        self.0.deadline = deadline.into();
    }

    pub(in crate::runtime) fn deadline(&self) -> Option<Instant> {
        self.0.deadline
    }

    pub(in crate::runtime) fn layout(&self) -> &Arc<Layout> {
        &self.0.home.layout
    }

    pub(in crate::runtime) fn fixed(&self) -> Option<&[u16]> {
        self.0.pooled.fixed.as_deref()
    }

    pub(in crate::runtime) fn bound(&self) -> &[(u32, u16)] {
        &self.0.bound
    }

    pub(in crate::runtime) fn is_timed(&self) -> bool {
        self.0.is_timed
    }

    /// The staging buffers. A run takes them out when it is submitted, and puts them back when it
    /// ends.
    pub(in crate::runtime) fn buffers(&mut self) -> &mut Vec<Staging> {
        &mut self.0.pooled.buffers
    }

    /// Zeroes the inputs that this request has not written, before a run reads them.
    pub(in crate::runtime) fn clear_unwritten_inputs(&mut self) -> Result<(), RuntimeError> {
        let Inner { home, pooled, .. } = &mut *self.0;
        home.layout
            .ports_of_kind(false)
            .try_for_each(|port| pooled.without_stale_data(port).map(drop))
    }

    /// Forgets the run's bindings, its deadline and its request for timings, and its outputs too if it has
    /// failed.
    pub(in crate::runtime) fn end_run(&mut self, has_failed: bool) {
        let Inner { home, pooled, bound, is_timed, deadline, .. } = &mut *self.0;
        home.layout.ports_of_kind(true).for_each(|port| pooled.is_stale[port] = has_failed);
        bound.clear();
        (*is_timed, *deadline) = (false, None);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let Inner { home, pooled, generation, .. } = &mut *self.0;
        if pooled.buffers.len() == home.layout.ports.len() {
            pooled.is_stale.fill(true);
            home.recycle(std::mem::take(pooled), *generation);
        }
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("State").field(&self.0.home).finish()
    }
}
