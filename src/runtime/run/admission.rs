//! Getting a run its memory before it starts, so that it can neither run out nor wait halfway.

use super::{
    demands::{Demand, used},
    run_state::RunState,
};
use crate::{
    Error,
    runtime::{
        RuntimeError, State,
        device::{AdmissionControl, Caller, Reservation, ReserveOutcome},
    },
};
use std::sync::Arc;

impl RunState {
    /// Has each device promise the run its part, or fails with the index of one that could never hold that.
    pub(super) fn get_promises(&self) -> Result<(), (usize, RuntimeError)> {
        self.demands.iter().try_for_each(|&Demand { device, .. }| {
            self.layout.devices[device].admission.promise(self).map_err(|error| (device, error))
        })
    }

    /// Gives up the promises that a run which has failed or is refused may still have.
    pub(super) fn drop_promises(&self) {
        self.demands.iter().for_each(|it| self.layout.devices[it.device].admission.forget(self));
    }

    /// Gives back the state of a run that nothing else refers to.
    pub(super) fn refuse(&self) -> State {
        let mut completion = self.ending.complete().expect("it has not started");
        self.drop_promises();
        self.finish(&mut completion.state);
        completion.state
    }

    /// Reserves the run's memory and starts it, or queues it. After an error nothing else refers to
    /// the run.
    pub(super) fn admit(self: &Arc<Self>) -> Result<(), RuntimeError> {
        self.reserve_from(0)
    }

    fn reserve_from(self: &Arc<Self>, index: usize) -> Result<(), RuntimeError> {
        for demand in &self.demands[index..] {
            let admission = &self.layout.devices[demand.device].admission;
            match admission
                .reserve(self.clone(), || !self.ending.has_failed() && self.join_queue())?
            {
                ReserveOutcome::Granted => {}
                ReserveOutcome::Queued => return Ok(()),
            }
        }
        self.leave_queue();
        self.start();
        Ok(())
    }
}

impl Reservation for RunState {
    fn needed(&self, admission: &AdmissionControl, _headroom: &dyn Fn() -> usize) -> usize {
        self.demands[self.demands.index_of(admission)].bytes
    }

    fn take(
        &self,
        admission: &AdmissionControl,
        _needed: usize,
        is_alone: bool,
    ) -> Result<(), Error> {
        let number = self.demands[self.demands.index_of(admission)].device;
        let cells = || used(&self.cells, number, self.layout.devices.len());
        let buffers = admission.alloc(&Vec::from_iter(cells().map(|cell| cell.size)), is_alone)?;
        cells().zip(buffers).for_each(|(cell, buffer)| *cell.buffer.write() = Some(buffer));
        Ok(())
    }

    fn proceed(self: Arc<Self>, admission: &AdmissionControl, outcome: Result<(), RuntimeError>) {
        let index = self.demands.index_of(admission);
        if let Err(error) = outcome.and_then(|()| self.reserve_from(index + 1)) {
            self.fail(error);
            let device = Arc::clone(&self.layout.devices[self.demands[index].device]);
            self.deliver_later(&device);
        }
    }
}
