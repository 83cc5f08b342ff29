//! The things that a slow call can want, each as a goal for the list in `reclaim`.

use super::{
    budget::BudgetNode,
    config::{HandleOf, StoreOf},
    core::Core,
    growth::Growth,
    holders::HolderId,
    need::Need,
    reclaim::Goal,
    recycle,
    refusal::{Cause, Refusal},
    request::Request,
    stream::SizePool,
    stream_heaps::UNUSED,
    taken::Taken,
};
use crate::{
    arena::padding,
    backend::{Backend, Ranges, Resource},
    block::Store,
    error::{OutOfMemory, Reason, Shortage},
};
use std::sync::Arc;

/// A block for a buffer.
pub struct Block;

impl<B: Backend> Goal<B> for Block {
    type Output = Taken<B>;
    const IS_BLOCK: bool = true;

    fn take(
        &self,
        core: &Core<B>,
        need: &Need<'_, B>,
        is_pressed: bool,
    ) -> Result<Option<Taken<B>>, Refusal> {
        let Need { request, source, home, pool, bypasses, apart, .. } = *need;
        let pools = [pool]
            .into_iter()
            .chain(SizePool::BOTH.into_iter().filter(|&other| is_pressed && other != pool));
        let heaps = [home.index]
            .into_iter()
            .filter(|&heap| heap != source.index)
            .chain([source.index, UNUSED]);
        let lists = pools.flat_map(|pool| heaps.clone().map(move |heap| pool.list_of(heap)));
        let mut locked = core.lock();
        if pool == SizePool::Large {
            locked.merge_large(need.request);
        }
        locked.allocate_from(lists.filter(|_| !bypasses), home.index, request, apart)
    }

    fn grow(
        &self,
        growth: &Growth<'_, B>,
        need: &Need<'_, B>,
    ) -> Result<Option<Taken<B>>, Refusal> {
        match need.is_huge {
            true => growth.allocate_huge(need).map(Some),
            false => growth.grow(need, true).map(|()| None),
        }
    }

    fn reuse_huge(
        &self,
        growth: &Growth<'_, B>,
        need: &Need<'_, B>,
    ) -> Result<Option<Taken<B>>, Refusal> {
        recycle::reuse_huge(growth, need)
    }
}

/// One free block that holds the request.
pub struct FreeSpace;

impl<B: Backend> Goal<B> for FreeSpace {
    type Output = ();

    fn take(&self, core: &Core<B>, need: &Need<'_, B>, _: bool) -> Result<Option<()>, Refusal> {
        let mut locked = core.lock();
        locked.merge_large(need.request);
        // What was reserved is meant for every request.
        Ok(locked
            .blocks()
            .can_hold(need.source.index, need.request.size)
            .then(|| locked.stop_separating_small()))
    }

    fn grow(&self, growth: &Growth<'_, B>, need: &Need<'_, B>) -> Result<Option<()>, Refusal> {
        growth.grow(need, false).map(|()| None)
    }
}

/// Free space in the heap of the need's home, a reservation, with the whole limit of this budget paid for.
pub struct Reservation<'a>(pub &'a Arc<BudgetNode>);

impl<B: Backend> Goal<B> for Reservation<'_> {
    type Output = ();

    fn take(&self, core: &Core<B>, need: &Need<'_, B>, _: bool) -> Result<Option<()>, Refusal> {
        let (Need { request, source, home, .. }, mut locked) = (*need, core.lock());
        locked.merge_large(need.request);
        locked.accounts().check_room(
            request.budget(),
            request.user_bytes(),
            request.user_bytes(),
        )?;
        let outer = home.outer_reservation().map(|outer| outer.index);
        let is_moved = outer
            .into_iter()
            .chain([source.index, UNUSED])
            .any(|from| locked.blocks().move_free_span(from, home.index, request));
        Ok(is_moved.then(|| locked.accounts().set_prepaid(self.0, true)))
    }

    fn grow(&self, growth: &Growth<'_, B>, need: &Need<'_, B>) -> Result<Option<()>, Refusal> {
        growth.grow(need, false).map(|()| None)
    }
}

/// An empty block in a range of its own, which can grow to `most` bytes. The need is for its first page.
pub struct NewGrowable {
    pub most: usize,
    pub ranges: Ranges,
}

impl<B: Backend> Goal<B> for NewGrowable {
    type Output = Taken<B>;

    fn take(&self, _: &Core<B>, _: &Need<'_, B>, _: bool) -> Result<Option<Taken<B>>, Refusal> {
        Ok(None)
    }

    fn grow(
        &self,
        growth: &Growth<'_, B>,
        need: &Need<'_, B>,
    ) -> Result<Option<Taken<B>>, Refusal> {
        let (core, &Self { most, ranges }, align) = (growth.core, self, need.request.align);
        let span = core.config().footprint::<B>(most, align).next_multiple_of(ranges.page);
        // Whether the addresses could be had once other ranges are gone.
        let could_reserve = |cause| {
            cause == Cause::Exhausted(Resource::Mappings)
                || core.config().backend.address_limit.is_some_and(|limit| span <= limit)
        };
        let range = growth.reserve_range(span, span, ranges).map_err(|refusal| match refusal {
            Refusal::Short { cause, .. } if !could_reserve(cause) => Refusal::Hopeless(cause),
            refusal => refusal,
        })?;
        // Only an inline descriptor takes any memory yet.
        let front = padding::<StoreOf<B>>(range.address, align) + StoreOf::<B>::HEADER;
        let chunk =
            core.heaps.lock().blocks().chunks().add_range(range, false, SizePool::Large, ranges);
        let len = growth.map_up_to(chunk, front, &need.source.queue, ranges).inspect_err(|_| {
            // It becomes an ordinary range, with whatever could not be unmapped.
            let mut locked = core.heaps.lock();
            let mut chunks = locked.blocks().chunks();
            let memory = chunks.detach_blockless(chunk);
            chunks.put_back(memory, need.source.index);
            drop(locked);
            growth.release_if_empty(chunk, &need.source.queue);
        })?;
        growth
            .place_huge(chunk, len, &Need { request: Request { size: 0, ..need.request }, ..*need })
            .map(Some)
    }

    fn charge(&self, _: &Need<'_, B>) -> usize {
        0
    }

    fn requested(&self, need: &Need<'_, B>, report: &OutOfMemory) -> usize {
        let lacks_addresses = (report.cause, report.reason)
            == (Shortage::Backend, Reason::TooLarge)
            || report.exhausted == Some(Resource::Addresses);
        if lacks_addresses { self.most } else { need.request.size }
    }
}

/// Room for `size` bytes in a growable block, whose range must then be mapped for `len`. The need is for the pages
/// that it lacks: free blocks are no use to it.
pub struct LongerGrowable<B: Backend> {
    pub block: HandleOf<B>,
    pub holder: HolderId,
    pub size: usize,
    pub len: usize,
    pub ranges: Ranges,
}

impl<B: Backend> Goal<B> for LongerGrowable<B> {
    type Output = ();

    fn take(&self, core: &Core<B>, need: &Need<'_, B>, _: bool) -> Result<Option<()>, Refusal> {
        match need.request.size {
            0 => core.lock().resize_growable(self.block, self.holder, Some(self.size)).map(Some),
            _ => core.lock().check_room_to_grow(self.block, self.holder, self.size).map(|()| None),
        }
    }

    fn grow(&self, growth: &Growth<'_, B>, need: &Need<'_, B>) -> Result<Option<()>, Refusal> {
        let resize =
            |requested| growth.core.lock().resize_growable(self.block, self.holder, requested);
        let mapped =
            growth.map_up_to(self.block.tag.chunk(), self.len, &need.source.queue, self.ranges);
        // Pages that could not be unmapped again stay the block's.
        mapped.and_then(|_| resize(Some(self.size))).map(Some).inspect_err(|_| _ = resize(None))
    }

    fn charge(&self, _: &Need<'_, B>) -> usize {
        self.size
    }
}
