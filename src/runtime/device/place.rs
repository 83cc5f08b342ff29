//! What a manager, its threads, its graphs and its runs share.

use super::{
    DeviceInfo, Job, catalog::Catalog, crew::Crew, hardware::Memory, ledger::Ledger,
    transfer::StagingPool,
};
use crate::{
    backend::BackendError,
    runtime::{
        RuntimeError,
        error::contain_in,
        run::{Desk, Flight},
        signal::{Gate, Pass, Turnstile, call},
    },
    sync::Mutex,
    workspace::{OperatorResult, Phase, WorkspaceError},
};
use std::sync::{Arc, OnceLock};

pub type Reporter = Arc<dyn Fn(&str, &BackendError) + Send + Sync>;
pub type Activator = Box<dyn Fn(&str) -> OperatorResult + Send + Sync>;

pub struct Place {
    /// Runs take memory from devices in this order, so none of them waits for another in a circle.
    pub rank: u64,
    pub name: Arc<str>,
    pub(super) info: DeviceInfo,
    /// Whoever gives the crew work has a pass.
    pub(super) gate: Arc<Gate>,
    /// For the runs of single functions.
    pub(super) desk: Arc<Desk>,
    pub crew: Crew,
    pub(super) memory: Arc<dyn Memory>,
    pub staging: StagingPool,
    pub(super) ledger: Ledger,
    pub(super) catalog: Mutex<Catalog>,
    pub(super) exclusive: Option<Exclusive>,
    pub(super) loss: OnceLock<BackendError>,
    /// `None` once the device is lost or has stopped.
    pub(super) reporters: Mutex<Option<Vec<Reporter>>>,
}

/// For a device that holds one function at a time.
pub(super) struct Exclusive {
    turnstile: Turnstile<(Arc<Flight>, u32)>,
    active: Mutex<Option<u64>>,
    activate: Activator,
}

impl Exclusive {
    pub fn new(activate: Activator) -> Self {
        Self { turnstile: Turnstile::new(), active: Mutex::new(None), activate }
    }

    fn switch_to(&self, routine: &super::Routine) -> Result<(), RuntimeError> {
        let Self { active, activate, .. } = self;
        let (mut active, name) = (active.lock(), &routine.name);
        if active.take() != Some(routine.id) {
            let failed = |error| WorkspaceError::from_operator(name, Phase::Prepare, error).into();
            contain_in(name, || activate(name).map_err(failed))?;
        }
        *active = Some(routine.id);
        Ok(())
    }
}

impl Place {
    pub fn enter(&self) -> Result<Pass, RuntimeError> {
        self.gate.enter().ok_or_else(|| RuntimeError::Stopped(self.name.clone()))
    }

    #[inline(always)]
    pub fn check_health(&self) -> Result<(), RuntimeError> {
        self.loss.get().map_or(Ok(()), |cause| Err(self.lost(cause)))
    }

    #[cold]
    fn lost(&self, cause: &BackendError) -> RuntimeError {
        RuntimeError::DeviceLost { device: self.name.clone(), cause: cause.clone() }
    }

    /// Takes the device out of rotation, and calls the reporters. They may call back, so neither the
    /// ledger nor the catalog may be locked.
    #[cold]
    pub fn lose(&self, cause: BackendError) -> RuntimeError {
        let cause = self.loss.get_or_init(|| cause);
        self.retire_reporters(Some(cause));
        self.lost(cause)
    }

    /// They may hold the manager, which would keep it for ever.
    pub(super) fn retire_reporters(&self, loss: Option<&BackendError>) {
        let reporters = self.reporters.lock().take();
        reporters.into_iter().flatten().for_each(|report| self.retire(report, loss));
    }

    fn retire(&self, report: Reporter, loss: Option<&BackendError>) {
        call(move || _ = loss.map(|cause| report(&self.name, cause)));
    }

    /// Takes it out of rotation if its pool has found it lost.
    pub fn judge_by_pool(&self) -> Option<RuntimeError> {
        self.memory.loss().map(|cause| self.lose(cause))
    }

    /// The same if `error`, which this device's own work has met, is fatal.
    #[cold]
    pub fn judge(&self, error: RuntimeError) -> RuntimeError {
        error.loss().map_or(error, |cause| self.lose(cause))
    }

    /// It is called once, also if the device is lost already.
    pub fn add_reporter(&self, report: Reporter) {
        if let Some(reporters) = &mut *self.reporters.lock() {
            return reporters.push(report);
        }
        self.retire(report, self.loss.get());
    }

    pub fn is_exclusive(&self) -> bool {
        self.exclusive.is_some()
    }

    /// Gives the runners a node, now or when its function's turn comes.
    pub fn offer(&self, flight: Arc<Flight>, node: u32) {
        let admitted = match &self.exclusive {
            Some(it) => it.turnstile.enter(flight.routine(node).id, (flight, node)),
            None => Some((flight, node)),
        };
        admitted.into_iter().for_each(|(flight, node)| self.crew.run(Job::Node(flight, node)));
    }

    /// Every node that was offered calls this when it has ended.
    #[inline]
    pub fn end_turn(&self) {
        let Some(Exclusive { turnstile, .. }) = &self.exclusive else { return };
        for (flight, node) in turnstile.leave() {
            self.crew.run(Job::Node(flight, node));
        }
    }

    /// Other runners of the same turn wait meanwhile. After a failure the next one tries again.
    #[inline(always)]
    pub fn activate(&self, routine: &super::Routine) -> Result<(), RuntimeError> {
        self.exclusive.as_ref().map_or(Ok(()), |exclusive| exclusive.switch_to(routine))
    }

    /// Gives all idle memory back to the system.
    pub(super) fn trim(&self) -> Result<(), RuntimeError> {
        let (device, host) = (self.memory.trim(), self.staging.trim());
        device.and(host).map(drop).map_err(|error| self.judge(error.into()))
    }
}
