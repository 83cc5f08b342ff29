//! The region of a planned step, and the buffers that are lent from it.
//!
//! Such a buffer has no descriptor. Its handle points at the stage and names a slot, and the region
//! holds the pool and the lane for it.

use super::{
    schedule::{Miss, Schedule},
    watch::Watch,
};
use crate::{
    backend::{Backend, Keeper},
    block::{BlockId, Tag},
    pool::{
        allocation::Allocation,
        core::Request,
        state::{Grant, Held},
        streams::Lane,
    },
    sync::BriefLock,
};
use std::{
    ptr::{self, NonNull},
    sync::{Arc, Weak},
};

pub(in crate::pool) struct Stage<B: Backend> {
    /// The index of the lane that it serves.
    pub(super) home: usize,
    pub(super) scene: BriefLock<Scene<B>>,
}

pub(super) struct Scene<B: Backend> {
    pub watch: Option<Watch>,
    pub schedule: Schedule,
    pub region: Option<Region<B>>,
    /// It has a region, which is neither closed, nor a graph's, nor spoilt.
    is_serving: bool,
    /// Live buffers, and a graph.
    tenants: usize,
    /// The pool of graphs whose launches use the region. No other buffer is safe there while it exists.
    graph: Option<Weak<Keeper>>,
    /// Some work on the region could not be ordered.
    is_spoilt: bool,
    /// Set once its `Steps` has gone. It keeps the stage for the tenants, and the last takes it.
    closed: Option<Arc<Stage<B>>>,
    pub served: u64,
    pub strayed: u64,
}

pub(super) struct Region<B: Backend> {
    pub block: Allocation<B>,
    pub address: usize,
    /// That of slot 0.
    pub tag: Tag,
}

/// The hold of a pool of graphs on the region. They use each other's buffers without keeping them.
struct Lease<B: Backend>(Arc<Stage<B>>);

impl<B: Backend> Drop for Lease<B> {
    fn drop(&mut self) {
        // SAFETY: a lease is a tenant.
        unsafe { Stage::leave(NonNull::from(&*self.0), |scene| scene.set_graph(None)) }
    }
}

impl<B: Backend> Scene<B> {
    fn update(&mut self) {
        let is_barred = self.is_spoilt || self.closed.is_some() || self.graph.is_some();
        self.is_serving = self.region.is_some() && !is_barred;
    }

    fn set_graph(&mut self, graph: Option<Weak<Keeper>>) {
        self.graph = graph;
        self.update();
    }

    pub fn spoil(&mut self) {
        self.is_spoilt = true;
        self.update();
    }

    pub fn open(&mut self, schedule: Schedule, region: Region<B>) {
        (self.schedule, self.region) = (schedule, Some(region));
        self.update();
    }

    #[inline(always)]
    fn lend(&mut self, stage: &Arc<Stage<B>>, (slot, offset): (u32, usize)) -> Option<Grant<B>> {
        let Region { block, address, tag } = self.region.as_ref()?;
        // From the `Arc`, since the last tenant frees the stage through this pointer.
        let record = NonNull::new(Arc::as_ptr(stage).cast_mut())?.cast();
        let held = Held { record, tag: tag.with_lane(slot as usize), id: BlockId::NONE };
        self.tenants += 1;
        self.served += 1;
        Some(Grant { block: held, ..block.to_grant(address + offset) })
    }
}

impl<B: Backend> Stage<B> {
    pub(super) fn new(home: usize) -> Self {
        let scene = Scene {
            watch: None,
            schedule: Schedule::empty(),
            region: None,
            is_serving: false,
            tenants: 0,
            graph: None,
            is_spoilt: false,
            closed: None,
            served: 0,
            strayed: 0,
        };
        Self { home, scene: BriefLock::new(scene) }
    }

    /// For a request of the stage's lane, outside a capture, in a step that follows the plan.
    #[inline(always)]
    pub(super) fn lend_next(self: &Arc<Self>, request: Request) -> Option<Grant<B>> {
        let mut scene = self.scene.lock();
        let slot = scene.is_serving.then(|| scene.schedule.take_next(request))??;
        scene.lend(self, slot)
    }

    /// For any request of the stage's lane, or of `lane` if that is capturing on its behalf.
    pub(super) fn lend(self: &Arc<Self>, lane: &Lane<B>, request: Request) -> Option<Grant<B>> {
        let (graph, mut scene) = (lane.graph(), self.scene.lock());
        scene.region.as_ref().filter(|_| scene.closed.is_none())?;
        let is_its_graph = match (&scene.graph, &graph) {
            (Some(known), Some(graph)) => ptr::eq(known.as_ptr(), Arc::as_ptr(graph)),
            _ => false,
        };
        let may_serve = scene.is_serving && (graph.is_some() || !lane.is_private());
        let slot = match may_serve || is_its_graph && !scene.is_spoilt {
            true => scene.schedule.take(request),
            false => Err(Miss::Strayed),
        };
        scene.strayed += u64::from(slot == Err(Miss::Strayed));
        let grant = scene.lend(self, slot.ok()?)?;
        let Some(graph) = &graph else { return Some(grant) };
        if !is_its_graph {
            scene.tenants += 1;
            scene.set_graph(Some(Arc::downgrade(graph)));
        }
        drop(scene);
        if !is_its_graph {
            graph.keep(Box::new(Lease(Arc::clone(self))));
        }
        // At home in the graph's lane, it passes for the graph's own, and so is reused in the capture.
        Some(Grant { home: Allocation::empty(lane, 1).home, ..grant })
    }

    /// Serves nothing more. The region goes back with its last tenant.
    pub(super) fn close(self: &Arc<Self>) {
        let mut scene = self.scene.lock();
        scene.closed = Some(Arc::clone(self));
        scene.tenants += 1;
        scene.update();
        let watch = scene.watch.take();
        drop(scene);
        watch.inspect(|watch| drop(watch.finish()));
        // SAFETY: a tenant has just been counted for this.
        unsafe { Self::leave(NonNull::from(&**self), |_| ()) }
    }

    /// # Safety
    ///
    /// The caller is a tenant of `stage`, and uses neither it nor, through it, the pool afterwards.
    #[inline(always)]
    pub(super) unsafe fn leave(stage: NonNull<Self>, last_act: impl FnOnce(&mut Scene<B>)) {
        // SAFETY: `Steps`, or else `closed`, keeps the stage while it has tenants.
        let mut scene = unsafe { stage.as_ref() }.scene.lock();
        last_act(&mut scene);
        scene.tenants -= 1;
        if scene.tenants == 0 && scene.closed.is_some() {
            let (stage, region, is_spoilt) =
                (scene.closed.take(), scene.region.take(), scene.is_spoilt);
            drop(scene);
            dismantle(stage, region, is_spoilt);
        }
    }
}

#[cold]
#[inline(never)]
fn dismantle<B: Backend>(stage: Option<Arc<Stage<B>>>, region: Option<Region<B>>, is_spoilt: bool) {
    // The plan is large, and handles may keep the stage for long.
    stage.inspect(|stage| {
        let schedule = Schedule::empty();
        let _plan = std::mem::replace(&mut stage.scene.lock().schedule, schedule);
    });
    let Some(Region { block, .. }) = region else { return };
    // To an observer it has been free memory so far.
    block.home().pool.core().observe_allocation(&block);
    if is_spoilt { block.abandon() } else { _ = block.free() }
}
