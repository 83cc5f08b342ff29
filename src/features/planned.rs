//! The region of a planned step, and the buffers that are lent from it.
//!
//! Such a buffer has no descriptor. It is a slot whose owner is the plan, and the region keeps the pool and the stream
//! for it.

use super::{
    events,
    patterns::BufferInfo,
    side_table::SideTable,
    steps::{Miss, Schedule, StepRecorder},
};
use crate::{
    alloc::{Allocation, Allocator, PoolEvent, Request, Stream, survives_fork},
    backend::{Backend, Keeper},
    error::Error,
    sync::{
        SpinLock,
        fork::{self, ForkSafe, Guards, Plain, Rank},
    },
};
use std::{
    mem::{self, ManuallyDrop},
    ptr::{self, NonNull},
    sync::{Arc, Weak},
};

pub struct Plan<B: Backend> {
    /// The number of the stream heap that it serves.
    home: usize,
    state: SpinLock<PlanState<B>>,
}

struct PlanState<B: Backend> {
    recorder: Option<StepRecorder>,
    schedule: Schedule,
    /// The block and the address of each of the schedule's regions, once it has them.
    regions: Vec<(Allocation<B>, usize)>,
    /// It has a region, and is neither closed, nor a graph pool's, nor failed.
    is_serving: bool,
    /// One for each live buffer, and one for a graph pool.
    references: usize,
    /// The graph pool whose launches use the region. No other buffer is safe there while it exists.
    graph: Option<Weak<Keeper>>,
    /// Some work on the region could not be ordered.
    has_failed: bool,
    /// Set once its `Steps` has gone. It keeps the plan for the references, and the last takes it.
    closed: Option<Arc<Plan<B>>>,
    served: u64,
    strayed: u64,
}

impl<B: Backend> ForkSafe for Plan<B> {
    fn lock_all(&self) -> Box<dyn Guards + '_> {
        Box::new(Plain(self.state.lock()))
    }
}

impl<B: Backend> Drop for Plan<B> {
    fn drop(&mut self) {
        if survives_fork::<B>() {
            fork::unregister(Rank::Plan, self);
        }
    }
}

/// The reference of a graph pool. Its graphs use each other's buffers without keeping them.
struct GraphReference<B: Backend>(Arc<Plan<B>>);

impl<B: Backend> Drop for GraphReference<B> {
    fn drop(&mut self) {
        // SAFETY: this value stands for one reference.
        unsafe { Plan::release(NonNull::from(&*self.0), |state| state.set_graph(None)) }
    }
}

impl<B: Backend> PlanState<B> {
    fn update(&mut self) {
        let is_barred = self.has_failed || self.closed.is_some() || self.graph.is_some();
        self.is_serving = !self.regions.is_empty() && !is_barred;
    }

    fn fail(&mut self) {
        self.has_failed = true;
        self.update();
    }

    fn set_graph(&mut self, graph: Option<Weak<Keeper>>) {
        self.graph = graph;
        self.update();
    }

    /// The buffer of a slot that has just been taken, at home on `home` or else on the region's stream.
    #[inline(always)]
    fn lend(
        &mut self,
        plan: &Arc<Plan<B>>,
        (slot, offset): (u32, usize),
        home: Option<&Stream<B>>,
    ) -> Option<(Allocation<B>, usize)> {
        let (region, offset) = self.schedule.locate(offset);
        let (region, address) = self.regions.get(region)?;
        // It comes from the `Arc`, since the last reference frees the plan through this pointer.
        let owner = NonNull::new(Arc::as_ptr(plan).cast_mut())?.cast();
        self.references += 1;
        self.served += 1;
        // SAFETY: the reference keeps the region, and `free_slot` takes the owner for a plan. The caller keeps `home`.
        Some((
            unsafe { region.slot(home.unwrap_or(region.home()), owner, slot, region.is_hooked()) },
            address + offset,
        ))
    }

    fn address_of(&self, slot: u32) -> usize {
        let (region, offset) = self.schedule.locate(self.schedule.offset_of(slot));
        self.regions.get(region).map_or(0, |(_, address)| address + offset)
    }
}

impl<B: Backend> Plan<B> {
    pub fn new(home: &Stream<B>) -> Arc<Self> {
        let state = PlanState {
            recorder: None,
            schedule: Schedule::empty(),
            regions: Vec::new(),
            is_serving: false,
            references: 0,
            graph: None,
            has_failed: false,
            closed: None,
            served: 0,
            strayed: 0,
        };
        let plan = Arc::new(Self { home: home.index, state: SpinLock::new(state) });
        if survives_fork::<B>() {
            // SAFETY: the plan stays in its `Arc`, and unregisters itself when it is dropped.
            unsafe { fork::register(Rank::Plan, &*plan) };
        }
        plan
    }

    #[inline(always)]
    fn with<R>(&self, work: impl FnOnce(&mut PlanState<B>) -> R) -> R {
        self.state.lock().with(work)
    }

    /// Whether it serves requests for `stream`, or for the stream on whose behalf that is capturing.
    fn serves(&self, stream: &Stream<B>) -> bool {
        self.home == if stream.is_graph_pool() { stream.base().index } else { stream.index }
    }

    /// The recorder of the step that requests for `stream` are part of, while that is being recorded.
    pub fn recorder_for(&self, stream: &Stream<B>) -> Option<StepRecorder> {
        self.serves(stream).then(|| self.with(|state| state.recorder.clone()))?
    }

    pub fn set_recorder(&self, recorder: Option<StepRecorder>) {
        self.with(|state| state.recorder = recorder);
    }

    /// Starts serving from `regions`: a block and its address for each of the schedule's.
    pub fn open(&self, schedule: Schedule, regions: Vec<(Allocation<B>, usize)>) {
        // An observer is told of the buffers in them instead.
        for (region, address) in regions.iter().filter(|(region, _)| region.has_block()) {
            events::freed(region, *address);
        }
        let _unused = self.with(|state| {
            // Live buffers may lie in the regions that it has, so those stay.
            if !state.regions.is_empty() {
                return Some((schedule, regions));
            }
            (state.schedule, state.regions) = (schedule, regions);
            state.update();
            None
        });
    }

    pub fn restart(&self) {
        self.with(|state| state.schedule.restart());
    }

    /// The region's size and its lower bound, and the requests that were served and that strayed.
    pub fn figures(&self) -> ([usize; 2], [u64; 2]) {
        self.with(|state| {
            ([state.schedule.height(), state.schedule.lower_bound], [state.served, state.strayed])
        })
    }

    /// A buffer from the plan and its address, unless the request has to go to the ordinary pool.
    #[inline(never)]
    pub fn allocate(
        self: &Arc<Self>,
        allocator: &Allocator<B>,
        request: Request<'_>,
    ) -> Option<(Allocation<B>, usize)> {
        let core = allocator.pool();
        core.check_alive().ok()?;
        let is_plain = self.home == allocator.stream().index
            && allocator.is_thread_pooling()
            && !core.is_observed();
        let next = |state: &mut PlanState<B>| {
            let slot = state.is_serving.then(|| state.schedule.take_next(request))??;
            state.lend(self, slot, None)
        };
        is_plain
            .then(|| self.with(next))
            .flatten()
            .or_else(|| self.allocate_slowly(allocator, request))
    }

    /// Serves a request that strays, that is observed or that is made in a capture.
    #[cold]
    #[inline(never)]
    fn allocate_slowly(
        self: &Arc<Self>,
        allocator: &Allocator<B>,
        request: Request<'_>,
    ) -> Option<(Allocation<B>, usize)> {
        self.serves(allocator.stream()).then_some(())?;
        let graph_pool = allocator.redirected_to();
        let stream = graph_pool.as_deref().unwrap_or(allocator.stream());
        let graph = stream.capturing_keeper();
        // At home in the graph pool, a buffer passes for the graph's own, and so is reused in the capture.
        let stream_reference = graph.is_some().then(|| allocator.empty_on(stream));
        let (buffer, is_new_graph) = self.with(|state| {
            state.regions.first().filter(|_| state.closed.is_none())?;
            let is_its_graph = state
                .graph
                .as_ref()
                .zip(graph.as_ref())
                .is_some_and(|(known, graph)| ptr::eq(known.as_ptr(), Arc::as_ptr(graph)));
            let may_serve = state.is_serving && (graph.is_some() || !stream.is_graph_pool());
            let slot = match may_serve || is_its_graph && !state.has_failed {
                true => state.schedule.take(request),
                false => Err(Miss::Strayed),
            };
            state.strayed += u64::from(slot == Err(Miss::Strayed));
            let buffer = state.lend(self, slot.ok()?, graph.is_some().then_some(stream))?;
            let new_graph = graph.as_ref().filter(|_| !is_its_graph).inspect(|graph| {
                state.references += 1;
                state.set_graph(Some(Arc::downgrade(graph)));
            });
            Some((buffer, new_graph.is_some()))
        })?;
        // `free_slot` gives this reference up.
        mem::forget(stream_reference);
        graph
            .filter(|_| is_new_graph)
            .inspect(|graph| graph.keep(Box::new(GraphReference(Arc::clone(self)))));
        let label = request.account.and_then(|account| account.label.clone());
        let info =
            BufferInfo { payload: buffer.1..buffer.1 + request.size, label, site: request.site };
        events::allocated(&buffer.0, &info, events::kind_on(stream));
        Some(buffer)
    }

    /// Serves nothing more. The region goes back with its last buffer.
    pub fn close(self: &Arc<Self>) {
        let recorder = self.with(|state| {
            state.closed = Some(Arc::clone(self));
            state.references += 1;
            state.update();
            state.recorder.take()
        });
        recorder.inspect(|recorder| drop(recorder.finish()));
        // SAFETY: a reference has just been counted for this.
        unsafe { Self::release(NonNull::from(&**self), |_| ()) }
    }

    /// Runs `last_act`, and gives up a reference.
    ///
    /// # Safety
    ///
    /// The caller has a reference to `plan`, and uses neither it nor, through it, the pool afterwards.
    #[inline(always)]
    unsafe fn release(plan: NonNull<Self>, last_act: impl FnOnce(&mut PlanState<B>)) {
        // SAFETY: `Steps`, or else `closed`, keeps the plan while it has references.
        let closed = unsafe { plan.as_ref() }.state.lock().with(|state| {
            last_act(state);
            state.references -= 1;
            if state.references == 0 { state.closed.take() } else { None }
        });
        if let Some(plan) = closed {
            plan.free_region();
        }
    }

    #[cold]
    #[inline(never)]
    fn free_region(&self) {
        // The schedule is large, and handles may keep the plan for long.
        let empty = Schedule::empty();
        let (_schedule, regions, has_failed) = self.with(|state| {
            state.is_serving = false;
            (
                mem::replace(&mut state.schedule, empty),
                mem::take(&mut state.regions),
                state.has_failed,
            )
        });
        for (region, _) in regions {
            // To an observer it has been free memory so far.
            SideTable::of(&region).announce(&region, None, events::kind_on(region.home()));
            if has_failed {
                SideTable::abandon(region);
            } else {
                _ = region.free();
            }
        }
    }
}

/// The plan that has lent `buffer` and the number of its slot, if it is a planned one.
fn plan_of<B: Backend>(buffer: &Allocation<B>) -> Option<(NonNull<Plan<B>>, u32)> {
    buffer.as_slot().map(|(owner, slot)| (owner.cast(), slot))
}

/// The address of a planned buffer.
fn address_of<B: Backend>(buffer: &Allocation<B>) -> Option<usize> {
    // SAFETY: only plans make slots, and a live buffer has a reference to its plan.
    plan_of(buffer)
        .map(|(plan, slot)| unsafe { plan.as_ref() }.with(|state| state.address_of(slot)))
}

/// Tells the observer of a planned buffer's label. Nothing else hears of it.
pub fn set_label<B: Backend>(buffer: &Allocation<B>, label: &Arc<str>) {
    if let Some(address) = buffer.is_hooked().then(|| address_of(buffer)).flatten() {
        buffer.core().observe(|| PoolEvent::Labelled {
            address: events::unique_address(buffer, address),
            label,
        });
    }
}

/// Gives up any buffer on which work may never end, so that its bytes are not reused.
pub fn retire<B: Backend>(buffer: Allocation<B>) {
    match plan_of(&buffer) {
        // SAFETY: only plans make slots, and a live buffer has a reference to its plan.
        Some((plan, _)) => unsafe { plan.as_ref() }.with(PlanState::fail),
        None => SideTable::abandon(buffer),
    }
}

/// Frees a planned buffer.
///
/// # Safety
///
/// The buffer is not used again.
pub unsafe fn free_slot<B: Backend>(mut buffer: ManuallyDrop<Allocation<B>>) -> Result<(), Error> {
    let (plan, slot) = plan_of(&buffer).expect("the core passes only slots");
    if buffer.is_hooked()
        || buffer.home().is_graph_pool()
        || !buffer.backend().is_unused(&buffer.usage)
    {
        // SAFETY: the caller gives up the buffer.
        return unsafe { free_slot_slowly(buffer, plan, slot) };
    }
    drop(mem::take(&mut buffer.usage));
    // SAFETY: the buffer has a reference to its plan, and this is its last use.
    unsafe { Plan::release(plan, |state| state.schedule.vacate(slot)) };
    Ok(())
}

/// # Safety
///
/// `buffer` is this slot of this plan, and is not used again.
#[cold]
#[inline(never)]
unsafe fn free_slot_slowly<B: Backend>(
    mut buffer: ManuallyDrop<Allocation<B>>,
    plan: NonNull<Plan<B>>,
    slot: u32,
) -> Result<(), Error> {
    if let Some(keeper) = buffer.backend().keeper_of(&buffer.usage) {
        keeper.keep(Box::new(ManuallyDrop::into_inner(buffer)));
        return Ok(());
    }
    // The slot's next buffer may come at once, so its stream waits for this one's other uses.
    let ordered =
        buffer.checked(buffer.core().device().follow_uses(buffer.stream(), &buffer.usage));
    drop(mem::take(&mut buffer.usage));
    buffer
        .is_hooked()
        .then(|| address_of(&buffer))
        .flatten()
        .inspect(|&address| events::freed(&buffer, address));
    // SAFETY: a buffer whose home is a graph pool was lent with a forgotten empty allocation of that.
    let _stream_reference =
        buffer.home().is_graph_pool().then(|| unsafe { Allocation::slot_into_empty(buffer) });
    // SAFETY: the buffer had a reference to its plan.
    unsafe {
        Plan::release(plan, |state| {
            state.schedule.vacate(slot);
            if ordered.is_err() {
                state.fail();
            }
        });
    }
    ordered
}
