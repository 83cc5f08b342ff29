//! Allocating through a handle of [`Steps`](super::Steps), and freeing what its plan has placed.

use super::{stage::Stage, watch::Watch};
use crate::{
    backend::Backend,
    block::{BlockState, Tag},
    pool::{
        Error, Pool, PoolEvent,
        allocation::Allocation,
        core::Request,
        holder::Holder,
        observer::unique_address,
        state::{Grant, Held},
        streams::{Lane, Role},
    },
};
use std::{
    mem::ManuallyDrop,
    ptr::NonNull,
    sync::{Arc, atomic::Ordering::Relaxed},
};

impl<B: Backend> Pool<B> {
    /// The stage, if it serves this handle's stream.
    fn own_stage(&self) -> Option<&Arc<Stage<B>>> {
        let index = match &self.lane.role {
            Role::Private { parent, .. } => parent.index,
            _ => self.lane.index,
        };
        self.stage.as_ref().filter(|stage| stage.home == index)
    }

    #[inline(never)]
    pub(in crate::pool) fn grant_planned(&self, request: Request) -> Option<Grant<B>> {
        let stage = self.stage.as_ref().filter(|_| !self.core().is_lost.load(Relaxed))?;
        // Nothing is below this size in a capture.
        let bypass_from = self.lane.pool.local().map_or(0, |local| local.bypass_from());
        let is_plain =
            stage.home == self.lane.index && bypass_from > 0 && !self.core().is_observed();
        is_plain.then(|| stage.lend_next(request)).flatten().or_else(|| self.grant_astray(request))
    }

    #[cold]
    #[inline(never)]
    fn grant_astray(&self, request: Request) -> Option<Grant<B>> {
        let lane = self.lane.pool.local().map_or(&*self.lane, |local| local.redirected(&self.lane));
        let grant = self.own_stage()?.lend(lane, request)?;
        self.core().observe(|| PoolEvent::Allocated {
            address: unique_address::<B>(grant.block.tag, grant.address),
            size: request.size,
            stream: self.core().stream_name(lane),
            label: self.terms.as_ref().and_then(|terms| terms.label.as_ref()),
            site: request.site,
            kind: lane.buffer_kind(),
        });
        Some(grant)
    }

    /// The step that is being watched, if this handle's requests are part of one.
    pub(in crate::pool) fn watch(&self) -> Option<Watch> {
        self.own_stage()?.scene.lock().watch.clone()
    }
}

impl<B: Backend> Held<B> {
    /// The address of a planned buffer.
    ///
    /// # Safety
    ///
    /// It is live.
    unsafe fn planned_address(&self) -> usize {
        // SAFETY: a planned buffer's handle points at its stage, of which it is a tenant.
        let scene = unsafe { self.record.cast::<Stage<B>>().as_ref() }.scene.lock();
        let offset = scene.schedule.offset_of(self.tag.generation());
        scene.region.as_ref().map_or(0, |region| region.address + offset)
    }
}

impl<B: Backend> Allocation<B> {
    /// # Safety
    ///
    /// The arguments are the fields of a planned allocation that is not used again.
    #[inline(always)]
    pub(in crate::pool) unsafe fn free_planned(
        lane: NonNull<Lane<B>>,
        block: Held<B>,
        usage: B::Usage,
    ) -> Result<(), Error> {
        // SAFETY: the region keeps the lane, and the rest is the caller's promise.
        unsafe {
            let (home, tag) = (lane.as_ref(), block.tag);
            if tag.is_noted()
                || home.is_private()
                || !home.pool.core().source.backend.is_unused(&usage)
            {
                return Self::free_planned_slowly(lane, block, usage);
            }
            drop(usage);
            Stage::<B>::leave(block.record.cast(), |scene| scene.schedule.vacate(tag.generation()));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for `free_planned`.
    #[cold]
    #[inline(never)]
    unsafe fn free_planned_slowly(
        lane: NonNull<Lane<B>>,
        block: Held<B>,
        usage: B::Usage,
    ) -> Result<(), Error> {
        // SAFETY: the region keeps the lane, or for a graph's lane the buffer's own unit does.
        let home = unsafe { lane.as_ref() };
        let (core, is_private) = (home.pool.core(), home.is_private());
        if let Some(keeper) = core.source.backend.keeper_of(&usage) {
            // SAFETY: the caller's promise.
            let mut kept = unsafe { Self::from_parts(home, block) };
            kept.usage = usage;
            keeper.keep(Box::new(kept));
            return Ok(());
        }
        // The slot's next buffer may come at once, so its stream waits for this one's other uses.
        let ordered = core.source.follow_uses(&home.stream, &usage);
        let ordered = ordered.inspect_err(|error| core.notice(error));
        drop(usage);
        // SAFETY: the buffer is a tenant until it leaves. It has a unit of a graph's lane.
        unsafe {
            if block.tag.is_noted() {
                core.observe_free(block.tag, block.planned_address());
            }
            Stage::<B>::leave(block.record.cast(), |scene| {
                scene.schedule.vacate(block.tag.generation());
                if ordered.is_err() {
                    scene.spoil();
                }
            });
            if is_private {
                Holder::leave_lane(lane, core.state.lock());
            }
        }
        Ok(ordered?)
    }

    /// A planned buffer has no note, so only an observer hears of its label.
    pub(in crate::pool) fn label_planned(&self, label: &Arc<str>) {
        self.home().pool.core().observe(|| {
            // SAFETY: the buffer is live.
            let address = unsafe { self.block.planned_address() };
            PoolEvent::Labelled { address: unique_address::<B>(self.block.tag, address), label }
        });
    }

    /// Gives up a region on which work may still be pending. Its block is never reused.
    pub(super) fn abandon(self) {
        let this = ManuallyDrop::new(self);
        let (home, Held { id, tag, .. }) = (this.home(), this.block);
        let core = home.pool.core();
        core.take_note(id).inspect(|note| core.observe_free(tag, note.address));
        let mut state = core.state.lock();
        state.has_unordered_work = true;
        _ = state.heap.set_state(id, tag, BlockState::Quarantined);
        // SAFETY: the lock is this pool's, and `this` is never dropped. A region has no uses noted.
        unsafe { Holder::leave_lane(home.into(), state) }
    }

    /// The tag of slot 0 in this region.
    pub(super) fn tag_for_slots(&self) -> Tag {
        let tag = Tag::planned(self.block.tag.chunk());
        if self.home().pool.core().is_observed() { tag.noted() } else { tag }
    }
}
