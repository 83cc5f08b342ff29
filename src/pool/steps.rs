//! Serving a repeating step from a plan.

use super::handle::Pool;
use crate::{
    backend::{Backend, BackendError, Host},
    buffer::Uninit,
    error::Error,
    features::{Plan, Schedule, StepRecorder, StepTrace},
    plan::Planner,
};
use std::{fmt, sync::Arc, time::Duration};

/// Records one step of a repeating workload, plans its memory, and serves later steps from the plan:
/// in constant time, at fixed addresses, and in little more than what is live at once.
///
/// ```
/// use device_buddy::{Pool, Steps, backend::Host};
///
/// let pool = Pool::builder(Host::new()).build()?;
/// let mut steps = Steps::new(&pool)?;
/// for _ in 0..10 {
///     let step = steps.begin()?;
///     let hidden = step.alloc_zeroed::<f32>(4096)?;
///     let output = step.alloc_uninit(4096)?.init_from(&hidden)?;
/// }
/// assert_eq!((steps.stats().served, steps.stats().strayed), (18, 0));
/// # Ok::<(), device_buddy::Error>(())
/// ```
///
/// A step is what is allocated through [its handle](Self::pool) between two calls to
/// [`begin`](Self::begin). A request that strays, by its size or its turn or because a buffer is kept
/// longer than it was, is served by the ordinary pool, as is one whose buffer outlived the recorded step.
///
/// The plan's region is one buffer of the pool, or several if no chunk can be that large. It is in the pool's statistics and its budget. It goes back once
/// this value and the planned buffers are gone. For another plan, make another `Steps`.
pub struct Steps<B: Backend = Host> {
    handle: Pool<B>,
    plan: Arc<Plan<B>>,
    planner: Planner,
    phase: Phase,
}

enum Phase {
    New,
    Recording(StepRecorder),
    /// There was no memory for the region.
    Planned(Schedule),
    Serving,
}

/// How well [`Steps`] follow their plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct StepStats {
    /// The size of the plan's region; 0 until there is one.
    pub region_bytes: usize,
    /// No plan for the recorded step needs less.
    pub lower_bound_bytes: usize,
    /// Requests that were served from the plan.
    pub served: u64,
    /// Requests that did not follow it, and went to the ordinary pool.
    pub strayed: u64,
}

impl<B: Backend> Steps<B> {
    /// Steps on the stream of `pool`, and within its budget.
    pub fn new(pool: &Pool<B>) -> Result<Self, Error> {
        let client = pool.0.resolved()?;
        let plan = Plan::new(client.allocator().stream());
        let handle = Pool(client.with_extras(|extras| extras.plan = Some(Arc::clone(&plan))));
        let planner = Planner::new().tolerance(0.001).timeout(Duration::from_secs(1));
        Ok(Self { handle, plan, planner, phase: Phase::New })
    }

    /// Sets how long planning may take. By default it stops within 0.1% of the lower bound, or after
    /// a second. The first answer is always finished.
    #[must_use]
    pub fn planning_for(mut self, timeout: Duration) -> Self {
        self.planner = self.planner.clone().timeout(timeout);
        self
    }

    /// The handle that steps allocate through. Its clones do as well.
    pub fn pool(&self) -> &Pool<B> {
        &self.handle
    }

    /// Ends a step, begins the next, and returns [the handle](Self::pool).
    ///
    /// The first step is recorded. The second call plans, and takes the region, for which it may
    /// [trim](Pool::trim) the pool. If the region does not fit, the handle works as an ordinary one,
    /// and the next call tries again.
    #[track_caller]
    pub fn begin(&mut self) -> Result<&Pool<B>, Error> {
        self.handle.core().check_alive()?;
        match std::mem::replace(&mut self.phase, Phase::Serving) {
            Phase::New if self.needs_own_blocks() => {}
            Phase::New => {
                let recorder = StepRecorder::new();
                self.plan.set_recorder(Some(recorder.clone()));
                self.phase = Phase::Recording(recorder);
            }
            Phase::Recording(recorder) => {
                self.plan.set_recorder(None);
                self.plan_and_open(&recorder.finish())?;
            }
            Phase::Planned(schedule) => self.open(schedule)?,
            Phase::Serving => self.plan.restart(),
        }
        Ok(&self.handle)
    }

    /// Begins a step that is served from a plan for `trace`, in place of one that is recorded as it runs. It is the first
    /// call, or else gives [`Error::Config`].
    #[track_caller]
    pub fn follow(&mut self, trace: &StepTrace) -> Result<(), Error> {
        if !matches!(self.phase, Phase::New) {
            return Err(Error::Config("these steps have begun already"));
        }
        self.plan_and_open(trace)
    }

    /// The figures so far.
    pub fn stats(&self) -> StepStats {
        let ([region_bytes, lower_bound_bytes], [served, strayed]) = self.plan.figures();
        StepStats { region_bytes, lower_bound_bytes, served, strayed }
    }

    /// Red zones, poison and isolation need a block for each buffer.
    fn needs_own_blocks(&self) -> bool {
        self.handle.0.table().checks().need_own_blocks()
    }

    #[track_caller]
    fn plan_and_open(&mut self, trace: &StepTrace) -> Result<(), Error> {
        if self.needs_own_blocks() {
            return Ok(());
        }
        let backend = &self.handle.core().config().backend;
        let max_chunk = backend.max_chunk / backend.granularity * backend.granularity;
        self.open(Schedule::plan(trace, (backend.alignment, max_chunk), &self.planner)?)
    }

    #[track_caller]
    fn open(&mut self, schedule: Schedule) -> Result<(), Error> {
        let regions = match self.take_regions(&schedule) {
            Ok(regions) => regions,
            Err(error) => {
                self.phase = Phase::Planned(schedule);
                return Err(error);
            }
        };
        tracing::debug!(
            bytes = schedule.height(),
            lower_bound = schedule.lower_bound,
            "planned a step"
        );
        let blocks = regions.into_iter().map(|it| (it.allocation, it.extent.address));
        self.plan.open(schedule, blocks.collect());
        self.phase = Phase::Serving;
        Ok(())
    }

    #[track_caller]
    fn take_regions(&self, schedule: &Schedule) -> Result<Vec<Uninit<u8, B>>, Error> {
        let mut pool = self.handle.unplanned();
        if pool.0.label().is_none() {
            pool = pool.labelled("planned step");
        }
        // Inside a capture it would be the graph's.
        if pool.is_capturing()? {
            return Err(BackendError::Capturing.into());
        }
        // What the recorded step has left idle would stay beside the region for good.
        if pool.stats().largest_free_block < schedule.height() {
            pool.trim()?;
        }
        let mut regions = Vec::new();
        for &size in &schedule.regions {
            regions.push(pool.alloc_aligned(size, schedule.align)?);
        }
        Ok(regions)
    }
}

impl<B: Backend> Drop for Steps<B> {
    fn drop(&mut self) {
        self.plan.close();
    }
}

impl<B: Backend> fmt::Debug for Steps<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Steps").field(&self.stats()).finish()
    }
}
