//! What is tried when a request does not fit at once, and in which order.

use super::{
    admission,
    blocks::Pick,
    budget::BudgetNode,
    callback,
    chunk_sizes::Splitting,
    core::Core,
    deferred::MemoryUse,
    goal::Goal,
    growth::Growth,
    heaps::Locked,
    idle_pages,
    need::Need,
    observer::PoolEvent,
    recycle::{self, PROBES},
    refusal::Refusal,
    reports::{self, Shortfall},
    steal::{self, WORKING_SETS},
    stream::SizePool,
    wait::Wait,
};
use crate::{
    backend::{Backend, BackendError},
    error::{Error, OutOfMemory, Reason, Shortage},
};
use std::{sync::Arc, time::Duration};

/// Each step makes the request try again if it has found anything. They go from cheap to dear.
const ORDER: [Step; 17] = {
    use Step::*;
    [
        // With no more than the pool's own lock:
        TakeTurn,
        TakeFreeBlock,
        // Under the growth lock, with no wait and no memory call:
        FreePassedBlocks,
        EvictOwnCache,
        StealFromFinishedStreams,
        // With a wait on the device, where growing would waste memory:
        ThrottleRunAhead,
        StealFromBusyStreams,
        // With memory calls:
        ExchangeIdlePages,
        ReturnUnsuitedChunks,
        Grow,
        // Under pressure:
        DrainAllCaches,
        StealEverything,
        ReturnIdleMemory,
        TakePooledBlockAfterAll,
        // Refused so far, and with no lock held:
        EmptyQuarantineAndDeadGraphs,
        AskUser,
        WaitForRoom,
    ]
};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    /// A request that may wait queues behind those that are waiting already.
    TakeTurn,
    TakeFreeBlock,
    /// Deferred frees whose fences have passed.
    FreePassedBlocks,
    EvictOwnCache,
    StealFromFinishedStreams,
    /// A host that runs ahead of the device would grow the pool without end. While too much waits, the oldest of it
    /// is reused, so newer work still overlaps.
    ThrottleRunAhead,
    /// Streams may each keep a working set, so that they overlap. But a busy one may also be sitting on all that it
    /// once took over.
    StealFromBusyStreams,
    /// Growable buffers take the pages of free blocks, and blocks take those of vacant ranges.
    ExchangeIdlePages,
    /// Where chunks fit their requests, idle ones make way for a new one. Under pressure a small block would take a large one.
    ReturnUnsuitedChunks,
    Grow,
    DrainAllCaches,
    StealEverything,
    /// Idle pages and chunks go back to the backend, which makes room to grow where the request needs it.
    ReturnIdleMemory,
    /// For a request that bypasses the pool, a pooled block is better than none.
    TakePooledBlockAfterAll,
    EmptyQuarantineAndDeadGraphs,
    AskUser,
    WaitForRoom,
}

/// What a step has come to.
enum Progress<T> {
    Served(T),
    /// It has found nothing.
    None,
    /// The request tries again, and then the next step follows.
    Retry,
    /// The request tries again, and then the same step follows.
    RetryAndRepeat,
    /// Everything may have changed, so the list starts over.
    Restart,
}

/// What a pool handle adds to the search.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub timeout: Option<Duration>,
    /// Frees the blocks that checked mode keeps, and says whether there were any.
    pub empty_quarantine: &'a dyn Fn() -> bool,
}

/// Meets `need`, or fails once every step has.
#[cold]
#[inline(never)]
pub fn serve<B: Backend, G: Goal<B>>(
    core: &Core<B>,
    goal: &G,
    need: &Need<'_, B>,
    options: Options<'_>,
) -> Result<G::Output, Error> {
    // A callback's own requests must not queue behind the request that called it.
    let timeout = options.timeout.filter(|_| !callback::is_running(core));
    // Nor must an admitted task's queue behind those that wait for its memory.
    let timeout =
        timeout.filter(|_| !need.request.budget().is_some_and(|it| it.is_within_admission()));
    let wait = timeout.map(|timeout| Wait::new(core, timeout));
    let mut search = Search {
        core,
        goal,
        need,
        options,
        wait,
        pass: Pass::default(),
        callback: callback::Calls::default(),
        has_waited: false,
    };
    let outcome = search.run();
    search.restore_reservation();
    if core.config().fits_chunks {
        let (ceiling, mut locked) = (core.pages.ceiling(), core.heaps.lock());
        let splitting = Splitting::near(ceiling, locked.blocks().load().live.peak());
        locked.blocks().splitting = splitting.filter(|_| !locked.has_reserve());
    }
    search.unlock();
    drop(search);
    match &outcome {
        Err(Error::Backend(error)) => core.check_for_loss(error),
        Err(Error::OutOfMemory(report)) => {
            let label = need.request.account.and_then(|account| account.label.as_ref());
            let (size, device_free, site) =
                (report.requested, report.device_free_bytes, need.request.site);
            core.observe(|| PoolEvent::Refused { size, device_free, label, site });
            tracing::warn!(requested = report.requested, reason = ?report.reason, "out of memory");
        }
        _ => {}
    }
    outcome
}

struct Search<'a, B: Backend, G> {
    core: &'a Core<B>,
    goal: &'a G,
    need: &'a Need<'a, B>,
    options: Options<'a>,
    wait: Option<Wait<'a, B>>,
    pass: Pass<'a, B>,
    callback: callback::Calls,
    has_waited: bool,
}

/// The state of one pass through the list.
struct Pass<'a, B: Backend> {
    growth: Option<Growth<'a, B>>,
    may_release: bool,
    /// What is live leaves too little, so finding idle memory cannot help, and would only leave the pool cold.
    is_futile: bool,
    /// Once eviction from the thread's own cache has begun, it goes on until the request fits.
    is_evicting: bool,
    /// Why the pool last failed to grow, or why a budget refuses.
    refusal: Option<Refusal>,
    /// Set once the pass has given up, and has let go of the growth lock.
    report: Option<Box<OutOfMemory>>,
    is_reported: bool,
}

impl<B: Backend> Default for Pass<'_, B> {
    fn default() -> Self {
        Self {
            growth: None,
            may_release: true,
            is_futile: false,
            is_evicting: false,
            refusal: None,
            report: None,
            is_reported: false,
        }
    }
}

impl<'a, B: Backend, G: Goal<B>> Search<'a, B, G> {
    fn run(&mut self) -> Result<G::Output, Error> {
        let mut at = 0;
        while let Some(&step) = ORDER.get(at) {
            let progress = match self.applies(step) {
                true => self.take(step).and_then(|progress| self.retry(step, progress)),
                false => Ok(Progress::None),
            };
            match progress {
                Ok(Progress::Served(output)) => {
                    // The pool can grow, so neither pressure nor what was reserved is a reason to do without gaps.
                    if step == Step::Grow && G::IS_BLOCK {
                        self.core.heaps.lock().blocks().require_gaps(true);
                    }
                    return Ok(output);
                }
                Ok(Progress::RetryAndRepeat) => {}
                Ok(Progress::None | Progress::Retry) => at += 1,
                Ok(Progress::Restart) => (at, self.pass) = (0, Pass::default()),
                Err(Refusal::Failed(error)) => return Err(error),
                Err(refusal) => (at, self.pass.refusal) = (at + 1, Some(refusal)),
            }
        }
        self.give_up();
        Err(Error::OutOfMemory(self.pass.report.take().expect("the pass has given up")))
    }

    fn applies(&self, step: Step) -> bool {
        match (step, &self.pass.refusal) {
            (Step::EmptyQuarantineAndDeadGraphs | Step::AskUser | Step::WaitForRoom, _) => true,
            (_, Some(Refusal::OverBudget { .. })) => false,
            // Growing is refused with no backend call, and says why.
            (Step::Grow, _) => true,
            _ if self.pass.is_futile => false,
            (Step::StealFromBusyStreams, _) if self.core.config().backend.binds_whole_chunks => {
                false
            }
            (Step::EvictOwnCache | Step::ThrottleRunAhead | Step::StealFromBusyStreams, _) => {
                G::IS_BLOCK
            }
            // A request that the pool could not grow for even if it were empty may still fit what it has.
            (_, Some(Refusal::Hopeless(_))) => self.need.request.size <= self.core.pages.reserved(),
            _ => true,
        }
    }

    /// Tries the request again after a step that has found something. From `Grow` on, the pool grows for it too.
    fn retry(
        &mut self,
        step: Step,
        progress: Progress<G::Output>,
    ) -> Result<Progress<G::Output>, Refusal> {
        if !matches!(progress, Progress::Retry | Progress::RetryAndRepeat) {
            return Ok(progress);
        }
        loop {
            // Other threads free and allocate while this one is with the backend.
            if let Some(output) = self.goal.take(self.core, self.need, step > Step::Grow)? {
                return Ok(Progress::Served(output));
            }
            if step < Step::Grow {
                return Ok(progress);
            }
            match self.goal.grow(self.growth(), self.need) {
                Ok(Some(output)) => return Ok(Progress::Served(output)),
                Ok(None) => {}
                Err(refusal @ (Refusal::Short { .. } | Refusal::Hopeless(_))) => {
                    self.pass.refusal = Some(refusal);
                    return Ok(progress);
                }
                Err(refusal) => return Err(refusal),
            }
        }
    }

    fn growth(&self) -> &Growth<'a, B> {
        self.pass.growth.as_ref().expect("`FreePassedBlocks` has taken the growth lock")
    }

    fn take(&mut self, step: Step) -> Result<Progress<G::Output>, Refusal> {
        let (core, need) = (self.core, self.need);
        let repeat_if =
            |has_found| if has_found { Progress::RetryAndRepeat } else { Progress::None };
        let retry_and_repeat_if =
            |has_more| if has_more { Progress::RetryAndRepeat } else { Progress::Retry };
        Ok(match step {
            Step::TakeTurn => {
                if let Some(wait) = &mut self.wait {
                    wait.take_turn(need.request.budget(), || is_hopeless(core, self.goal, need));
                }
                core.check_alive()?;
                // What a graph has let go of may still hold blocks, and be charged to a budget.
                core.backend().free_released(false);
                Progress::None
            }
            Step::TakeFreeBlock => {
                // A thread that is growing does this too, and a request that fits must not wait for it.
                if core.heaps.lock().deferred().has_returning()
                    && let Some(growth) = Growth::try_lock(core)
                {
                    recycle::free_passed(
                        &growth,
                        core.pages.device().may_release(&need.source.queue),
                    );
                }
                Progress::Retry
            }
            Step::FreePassedBlocks => {
                self.pass.growth = Some(Growth::lock(core));
                core.check_awake()?;
                self.pass.may_release = core.backend().may_release(&need.source.queue)?;
                self.pass.is_futile = self.is_futile();
                recycle::free_passed(self.growth(), self.pass.may_release);
                // The thread that had the lock may have grown the pool.
                Progress::Retry
            }
            Step::EvictOwnCache => repeat_if(self.evict_own_cache()),
            Step::StealFromFinishedStreams => {
                retry_and_repeat_if(steal::finished(self.growth(), need))
            }
            Step::ThrottleRunAhead => self.throttle()?,
            Step::StealFromBusyStreams => self.steal_from_busy()?,
            Step::ExchangeIdlePages => {
                if self.pass.may_release {
                    idle_pages::exchange(self.growth(), need, G::SIDE)?;
                }
                Progress::None
            }
            Step::ReturnUnsuitedChunks => match idle_pages::excess_of_chunks(core, need) {
                0 => Progress::None,
                _ if !self.pass.may_release => Progress::None,
                _ if self.waits_unlocked()? => Progress::Restart,
                excess => {
                    idle_pages::return_chunks(self.growth(), need.source, excess)?;
                    Progress::None
                }
            },
            Step::Grow => Progress::Retry,
            Step::DrainAllCaches => {
                let mut locked = core.heaps.lock();
                locked.for_each_cache(|cache, blocks| _ = cache.drain(blocks));
                locked.blocks().require_gaps(false);
                Progress::Retry
            }
            Step::StealEverything => {
                steal::everything(self.growth(), need.source, Some(need.request.size))?;
                Progress::Retry
            }
            // Even with nothing returned, one more try sees what was freed meanwhile.
            Step::ReturnIdleMemory if self.waits_unlocked()? => Progress::Restart,
            Step::ReturnIdleMemory => match &self.pass.refusal {
                Some(Refusal::Short { missing, spare, .. }) if self.pass.may_release => {
                    let (growth, spare) = (self.growth(), spare.as_ref());
                    retry_and_repeat_if(idle_pages::return_under_pressure(
                        growth, need, *missing, spare,
                    )?)
                }
                _ => Progress::Retry,
            },
            Step::TakePooledBlockAfterAll if need.bypasses => {
                let pooled = self.goal.take(core, &Need { bypasses: false, ..*need }, true)?;
                pooled.map_or(Progress::None, Progress::Served)
            }
            Step::TakePooledBlockAfterAll => Progress::None,
            Step::EmptyQuarantineAndDeadGraphs | Step::AskUser | Step::WaitForRoom => {
                if self.last_resort(step) { Progress::Restart } else { Progress::None }
            }
        })
    }

    /// A backend whose waits run callbacks is not waited for as memory goes back. So this waits for it once, with no lock
    /// held, and says whether it has done so now.
    fn waits_unlocked(&mut self) -> Result<bool, BackendError> {
        if !self.core.config().backend.runs_callbacks
            || std::mem::replace(&mut self.has_waited, true)
        {
            return Ok(false);
        }
        self.pass.growth = None;
        self.core.backend().synchronize().map(|()| true)
    }

    fn is_futile(&self) -> bool {
        let (mut locked, ceiling) = (self.core.heaps.lock(), self.core.pages.ceiling());
        let passes_ceiling = |locked: &mut Locked<'_, B>| {
            let blocks = locked.blocks();
            let held = blocks.load().live.now()
                + blocks.streams().free_bytes().in_graph_pools
                + blocks.admitted_bytes();
            // An admitted request may have the pages of its own reservation.
            let own = admission::idle_bytes(locked, self.need.home);
            held.saturating_sub(own).saturating_add(self.need.request.size) > ceiling
        };
        passes_ceiling(&mut locked) && {
            // Other threads may have freed much that they have not reported.
            locked.for_each_cache(|_, _| ());
            passes_ceiling(&mut locked)
        }
    }

    /// The small pool leaves caches some room. It then grows now, rather than in some later step.
    fn evict_own_cache(&mut self) -> bool {
        let (mut locked, need) = (self.core.lock(), self.need);
        let shares_memory = !need.bypasses && need.pool == locked.pool_for(1);
        let (config, blocks) = (self.core.config(), locked.blocks());
        // A cached block serves only its own stream, so each stream needs room for one.
        let for_streams = blocks.streams().count().saturating_mul(config.small_limit);
        let room =
            (blocks.chunk_state().small_bytes() / 4).max(config.small_step() / 2).max(for_streams);
        let evicted = locked.with_cache(|cache, blocks| {
            let is_worth_it = need.pool == SizePool::Large
                || self.pass.is_evicting
                || cache.small.bytes() >= room;
            shares_memory && is_worth_it && cache.small.evict_quarter(blocks) > 0
        });
        self.pass.is_evicting = evicted == Some(true);
        self.pass.is_evicting
    }

    fn throttle(&self) -> Result<Progress<G::Output>, Refusal> {
        let (growth, need, mut locked) = (self.growth(), self.need, self.core.lock());
        let (load, abandoned) =
            (*locked.blocks().load(), locked.blocks().streams().free_bytes().abandoned);
        let usage = MemoryUse {
            live: load.live.now(),
            peak_live: load.live.peak(),
            reserved: self.core.pages.reserved(),
            abandoned,
        };
        if !locked
            .deferred()
            .is_running_ahead(self.core.config().block_size::<B>(need.request.size), usage)
        {
            return Ok(Progress::None);
        }
        let abandoned = locked.blocks().streams().first_abandoned_source();
        drop(locked);
        let has_found = if need.is_huge {
            if let Some(output) = self.goal.reuse_huge(growth, need)? {
                return Ok(Progress::Served(output));
            }
            self.pass.may_release && recycle::return_oldest_huge(growth)?
        } else {
            let has_freed = recycle::free_oldest_behind_wait(growth, need)?;
            abandoned.map_or(Ok(false), |source| {
                steal::behind_wait(growth, &source, need.source, Pick::ALL)
            })? || has_freed
        };
        Ok(if has_found { Progress::RetryAndRepeat } else { Progress::None })
    }

    fn steal_from_busy(&self) -> Result<Progress<G::Output>, Refusal> {
        let (core, need, mut locked) = (self.core, self.need, self.core.heaps.lock());
        let steps = locked
            .blocks()
            .streams()
            .count()
            .saturating_mul(core.config().chunk_size)
            .saturating_mul(2);
        let live = locked.blocks().load().live;
        let peak = live.peak().max(live.now() + need.request.size);
        if need.is_huge
            || core.pages.reserved() <= peak.saturating_mul(WORKING_SETS).saturating_add(steps)
        {
            return Ok(Progress::None);
        }
        let sources = locked.blocks().streams().richest_sources(PROBES);
        drop(locked);
        let picks = [Pick::Largest(steal::BATCH), Pick::ALL];
        for (source, pick) in sources.iter().flat_map(|it| picks.map(|pick| (it, pick))) {
            if steal::behind_wait(self.growth(), source, need.source, pick)?
                && let Some(output) = self.goal.take(core, need, false)?
            {
                return Ok(Progress::Served(output));
            }
        }
        Ok(Progress::None)
    }

    fn restore_reservation(&self) {
        if self.need.home.is_reserving() {
            admission::restore_size(self.core, self.pass.growth.as_ref(), self.need);
        }
    }

    /// Lets go of the growth lock, and reports what has happened under it.
    fn unlock(&mut self) {
        let was_pressed = self.pass.growth.take().is_some() && self.pass.refusal.is_some();
        if !std::mem::replace(&mut self.pass.is_reported, true) {
            self.core.report_under_pressure(was_pressed.then_some(self.need.request.size));
        }
    }

    /// Makes the report on this pass, once.
    fn give_up(&mut self) -> &OutOfMemory {
        if self.pass.report.is_none() {
            self.restore_reservation();
            let (need, may_release) = (self.need, self.pass.may_release);
            let short = |cause, is_hopeless| {
                let keeps_apart = !need.apart.is_empty();
                let shortfall = Shortfall {
                    requested: need.request.size,
                    cause,
                    is_hopeless,
                    may_release,
                    keeps_apart,
                    own_admitted: admission::idle_bytes(&mut self.core.heaps.lock(), need.home),
                };
                let report = reports::out_of_memory(self.core, shortfall);
                OutOfMemory { requested: self.goal.requested(need, &report), ..report }
            };
            self.pass.report = Some(Box::new(match &self.pass.refusal {
                Some(Refusal::Short { cause, .. }) => short(*cause, false),
                Some(Refusal::Hopeless(cause)) => short(*cause, true),
                Some(Refusal::OverBudget { budget, more, whole }) => {
                    reports::over_budget(self.core, budget, *more, *whole)
                }
                Some(Refusal::Failed(_)) | None => {
                    unreachable!("a pass gets this far only after a shortage")
                }
            }));
            self.unlock();
        }
        self.pass.report.as_deref().expect("it has just been made")
    }

    /// Says whether the request may fit now.
    fn last_resort(&mut self, step: Step) -> bool {
        let &OutOfMemory { cause, reason, graph_bytes, .. } = self.give_up();
        match step {
            _ if reason == Reason::TooLarge => false,
            Step::EmptyQuarantineAndDeadGraphs => {
                // A budget is paid back at the free, so the quarantine has nothing for it.
                (cause != Shortage::Budget && (self.options.empty_quarantine)())
                    || (graph_bytes > 0 && self.core.backend().wait_for_released())
            }
            Step::AskUser => {
                let report = self.pass.report.as_deref().expect("the pass has given up");
                self.callback.claims_room(self.core, report)
            }
            _ => {
                let may_get_no_sign = cause == Shortage::Backend
                    || reason == Reason::Capturing
                    || graph_bytes > 0
                    || self.core.on_pressure().is_some()
                    || self.core.pages.cap().leave_free.is_some();
                let budget = self.refusing_budget();
                self.wait
                    .as_mut()
                    .is_some_and(|wait| wait.for_room(budget.as_deref(), may_get_no_sign))
            }
        }
    }

    fn refusing_budget(&self) -> Option<Arc<BudgetNode>> {
        match &self.pass.refusal {
            Some(Refusal::OverBudget { budget, .. }) => Some(Arc::clone(budget)),
            _ => None,
        }
    }
}

/// Whether the request would not fit even an empty pool, or one of its budgets.
fn is_hopeless<B: Backend>(core: &Core<B>, goal: &impl Goal<B>, need: &Need<'_, B>) -> bool {
    let (request, charge) = (need.request, goal.charge(need));
    core.pages.check_possible(core.config().footprint::<B>(request.size, request.align)).is_err()
        || request.budget().is_some_and(|budget| budget.charged().any(|it| charge > it.limit()))
}
