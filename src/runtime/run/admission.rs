//! Getting a run its memory before it starts, so that it can neither run out nor wait halfway.

use super::{
    demands::{Demand, used},
    run_state::RunState,
};
use crate::{
    Error,
    runtime::{
        RuntimeError,
        device::{AdmissionControl, Caller, Reservation, ReserveOutcome},
    },
};
use std::sync::Arc;

impl RunState {
    /// Fails with the index of a device that could never hold its part. `admit` does not check a run that it queues
    /// behind others.
    pub(super) fn check_fit(&self) -> Result<(), (usize, RuntimeError)> {
        self.demands.iter().try_for_each(|&Demand { device, .. }| {
            self.layout.devices[device].admission.check_fit(self).map_err(|error| (device, error))
        })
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
    fn needed(&self, admission: &AdmissionControl, _headroom: usize) -> usize {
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
