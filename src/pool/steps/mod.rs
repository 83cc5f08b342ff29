//! Serving a repeating step from a plan.

mod buffers;
mod schedule;
mod stage;
mod watch;

pub(super) use stage::Stage;
#[cfg(feature = "trace")]
pub(crate) use watch::Course;
pub(super) use watch::{Watch, Watched};

use super::{Error, Pool, Uninit};
use crate::{
    backend::{Backend, Host},
    plan::Planner,
};
use schedule::Schedule;
use stage::Region;
use std::{fmt, sync::Arc, time::Duration};

/// Watches one step of a repeating workload, plans its memory, and serves later steps from the plan:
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
/// longer than it was, is served by the ordinary pool, as is one whose buffer outlived the watched step.
///
/// The plan's region is one buffer of the pool, in its statistics and its budget. It goes back once
/// this value and the planned buffers are gone. For another plan, make another `Steps`.
pub struct Steps<B: Backend = Host> {
    handle: Pool<B>,
    stage: Arc<Stage<B>>,
    planner: Planner,
    phase: Phase,
}

enum Phase {
    New,
    Watching(Watch),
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
    /// No plan for the watched step needs less.
    pub lower_bound_bytes: usize,
    /// Requests that were served from the plan.
    pub served: u64,
    /// Requests that did not follow it, and went to the ordinary pool.
    pub strayed: u64,
}

impl<B: Backend> Steps<B> {
    /// Steps on the stream of `pool`, and within its budget.
    pub fn new(pool: &Pool<B>) -> Result<Self, Error> {
        let mut handle = pool.with_terms(|_| ());
        handle.lane = pool.shared_lane()?;
        let stage = Arc::new(Stage::new(handle.lane.index));
        handle.stage = Some(Arc::clone(&stage));
        let planner = Planner::new().tolerance(0.001).timeout(Duration::from_secs(1));
        Ok(Self { handle, stage, planner, phase: Phase::New })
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
    /// The first step is watched. The second call plans, and takes the region, for which it may
    /// [trim](Pool::trim) the pool. If the region does not fit, the handle works as an ordinary one,
    /// and the next call tries again.
    #[track_caller]
    pub fn begin(&mut self) -> Result<&Pool<B>, Error> {
        self.handle.core().check_poison()?;
        match std::mem::replace(&mut self.phase, Phase::Serving) {
            // Red zones, poison and isolation need a block for each buffer.
            Phase::New if self.handle.core().config.checks.need_own_blocks() => {}
            Phase::New => {
                let watch = Watch::new();
                self.stage.scene.lock().watch = Some(watch.clone());
                self.phase = Phase::Watching(watch);
            }
            Phase::Watching(watch) => {
                self.stage.scene.lock().watch = None;
                self.follow(&watch.finish())?;
            }
            Phase::Planned(schedule) => self.open(schedule)?,
            Phase::Serving => self.stage.scene.lock().schedule.restart(),
        }
        Ok(&self.handle)
    }

    /// The figures so far.
    pub fn stats(&self) -> StepStats {
        let scene = self.stage.scene.lock();
        StepStats {
            region_bytes: scene.schedule.height,
            lower_bound_bytes: scene.schedule.lower_bound,
            served: scene.served,
            strayed: scene.strayed,
        }
    }

    /// Begins a step that is served from a plan for `course`.
    #[track_caller]
    pub(crate) fn follow(&mut self, course: &watch::Course) -> Result<(), Error> {
        let config = &self.handle.core().config;
        if config.checks.need_own_blocks() {
            return Ok(());
        }
        self.open(Schedule::plan(course, config.backend.alignment, &self.planner)?)
    }

    #[track_caller]
    fn open(&mut self, schedule: Schedule) -> Result<(), Error> {
        let Uninit { allocation: block, extent } = match self.take_region(&schedule) {
            Ok(region) => region,
            Err(error) => {
                self.phase = Phase::Planned(schedule);
                return Err(error);
            }
        };
        let (address, tag) = (extent.address, block.tag_for_slots());
        if block.has_block() {
            // An observer is told of the buffers in it instead.
            self.handle.core().observe_free(block.block.tag, address);
        }
        let (bytes, lower_bound) = (schedule.height, schedule.lower_bound);
        tracing::debug!(bytes, lower_bound, "planned a step");
        self.stage.scene.lock().open(schedule, Region { block, address, tag });
        self.phase = Phase::Serving;
        Ok(())
    }

    #[track_caller]
    fn take_region(&self, schedule: &Schedule) -> Result<Uninit<u8, B>, Error> {
        let mut pool = self.handle.unplanned();
        if pool.terms.as_ref().is_none_or(|terms| terms.label.is_none()) {
            pool = pool.labelled("planned step");
        }
        // Inside a capture it would be the graph's.
        pool.refuse_capture()?;
        // What the watched step has left idle would stay beside the region for good.
        if pool.stats().largest_free_block < schedule.height {
            pool.trim()?;
        }
        pool.alloc_aligned(schedule.height, schedule.align)
    }
}

impl<B: Backend> Pool<B> {
    /// The same handle, apart from any [`Steps`].
    pub(crate) fn unplanned(&self) -> Self {
        Self { stage: None, ..self.clone() }
    }
}

impl<B: Backend> Drop for Steps<B> {
    fn drop(&mut self) {
        self.stage.close();
    }
}

impl<B: Backend> fmt::Debug for Steps<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Steps").field(&self.stats()).finish()
    }
}
