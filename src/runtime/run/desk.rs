//! Where a manager or an executor accepts and refuses runs.

use super::{Flight, Run, placement::Placement};
use crate::{
    runtime::{
        Refused, RuntimeError, State,
        signal::{Gate, promise},
    },
    sync::threads::atomic::{AtomicUsize, Ordering::Relaxed},
};
use std::sync::Arc;

pub struct Desk {
    name: Arc<str>,
    /// Each run has a pass until its result is delivered.
    pub gate: Arc<Gate>,
    /// How many more runs may wait for memory.
    vacancies: AtomicUsize,
}

impl Desk {
    pub fn new(name: Arc<str>, queue: usize) -> Self {
        Self { name, gate: Arc::default(), vacancies: AtomicUsize::new(queue) }
    }

    pub fn submit<C>(self: &Arc<Self>, mut state: State, context: C) -> Result<Run<C>, Refused<C>> {
        let placement = match self.place(&mut state) {
            Ok(placement) => placement,
            Err(error) => return Err(Refused { error, context, state }),
        };
        let (promise, pending) = promise();
        let flight = Arc::new(Flight::new(state, placement, promise));
        match flight.admit() {
            Ok(()) => Ok(Run::new(flight.id, context, pending)),
            Err(error) => Err(Refused { error, context, state: flight.wind_up().state }),
        }
    }

    fn place(self: &Arc<Self>, state: &mut State) -> Result<Placement, RuntimeError> {
        if !Arc::ptr_eq(self, &state.layout().desk) {
            return Err(RuntimeError::ForeignState);
        }
        state.clear_unwritten_inputs()?;
        Placement::new(
            state,
            self.gate.enter().ok_or_else(|| RuntimeError::Stopped(self.name.clone()))?,
        )
    }

    pub(super) fn join_queue(&self) -> bool {
        self.vacancies.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    pub(super) fn leave_queue(&self) {
        self.vacancies.fetch_add(1, Relaxed);
    }
}
