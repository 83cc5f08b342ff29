//! The things that a slow call can want, each as a goal for the list in `reclaim`.

use super::{
    admission,
    blocks::Blocks,
    budget::BudgetNode,
    config::{Config, HandleOf, StoreOf},
    core::Core,
    exchange::Side,
    goal::Goal,
    growth::Growth,
    heaps::Locked,
    holders::HolderId,
    need::Need,
    recycle,
    refusal::{Cause, Refusal},
    request::Request,
    spare_pages::Kind,
    stream::SizePool,
    stream_heaps::UNUSED,
    taken::Taken,
    vacant,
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
        let mut last_list = 0;
        let lists = lists.filter(|_| !bypasses).inspect(|&list| last_list = list);
        let mut locked = core.lock();
        if pool == SizePool::Large {
            locked.merge_large(need.request);
        }
        if is_pressed {
            locked.blocks().splitting = None;
        }
        let taken = locked.allocate_from(lists, home.index, request, apart)?;
        if taken.is_some() && last_list / 2 != home.index {
            locked
                .blocks()
                .chunks()
                .add_surplus(home.index, core.config().block_size::<B>(request.size) as isize);
        }
        Ok(taken)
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
            .then(|| locked.note_reserve()))
    }

    fn grow(&self, growth: &Growth<'_, B>, need: &Need<'_, B>) -> Result<Option<()>, Refusal> {
        growth.grow(need, false).map(|()| None)
    }
}

/// Free space in the stream heap of a new reservation, with the whole limit of its budget paid for. If the need's home is a
/// reservation too, that lends the memory.
pub struct Reservation<'a> {
    pub heap: usize,
    pub budget: &'a Arc<BudgetNode>,
}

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
        let blocks = locked.blocks();
        let Some(from) = [home.index, source.index, UNUSED]
            .into_iter()
            .find(|&from| blocks.move_free_span(from, self.heap, request))
        else {
            return Ok(None);
        };
        if from != home.index {
            blocks
                .chunks()
                .add_surplus(home.index, core.config().block_size::<B>(request.size) as isize);
        }
        locked.accounts().set_prepaid(self.budget, true);
        Ok(Some(()))
    }

    fn grow(&self, growth: &Growth<'_, B>, need: &Need<'_, B>) -> Result<Option<()>, Refusal> {
        growth.grow(need, false).map(|()| None)
    }
}

/// An empty block in a range of its own, which can grow to hold `most`. The need is for its first pages.
pub struct NewGrowable<'a> {
    pub most: Request<'a>,
    pub ranges: Ranges,
}

impl NewGrowable<'_> {
    /// The least size of its range, and the size that it asks for. Buffers of about the same greatest length can so take
    /// over each other's ranges.
    fn spans<B: Backend>(&self, config: &Config) -> (usize, usize) {
        let least = config
            .footprint::<B>(self.most.size, self.most.align)
            .next_multiple_of(self.ranges.page);
        let rounded =
            least.checked_next_power_of_two().filter(|_| config.backend.address_limit.is_none());
        (least, rounded.unwrap_or(least))
    }

    /// The bytes of an empty block in a range at `base`: only an inline descriptor and red zones take any.
    fn first_pages<B: Backend>(&self, base: usize) -> usize {
        let front = padding::<StoreOf<B>>(base, self.most.align) + StoreOf::<B>::HEADER;
        (front + self.most.overhead).next_multiple_of(self.ranges.page)
    }

    /// Puts the block in the range that `choose` gives. That has no block, and has its first pages.
    fn place<B: Backend>(
        &self,
        core: &Core<B>,
        need: &Need<'_, B>,
        choose: impl FnOnce(&mut Blocks<B>) -> Option<usize>,
    ) -> Result<Option<Taken<B>>, Refusal> {
        let request = Request { size: self.most.overhead, ..self.most };
        let (home, mut locked) = (need.source.index, core.lock());
        let taken = locked.allocate_by(request, |blocks| {
            let chunk = choose(blocks)?;
            let len = self.first_pages::<B>(blocks.arena().chunk(chunk).start);
            Some(blocks.place_growable(chunk, len, home, request))
        })?;
        taken.as_ref().inspect(|it| admission::claim(&mut locked, need.home, it.block.tag.chunk()));
        Ok(taken.map(|taken| Taken { fresh_from: used_end(core, taken.fresh_from), ..taken }))
    }
}

/// The address up to which pages may not be zero, if blocks have had them up to `used_end`.
fn used_end<B: Backend>(core: &Core<B>, used_end: usize) -> usize {
    if core.config().backend.is_zeroed { used_end } else { usize::MAX }
}

impl<B: Backend> Goal<B> for NewGrowable<'_> {
    type Output = Taken<B>;
    const SIDE: Side = Side::Growables;

    fn take(
        &self,
        core: &Core<B>,
        need: &Need<'_, B>,
        _: bool,
    ) -> Result<Option<Taken<B>>, Refusal> {
        let ((_, size), home) = (self.spans::<B>(core.config()), need.source.index);
        let own = Kind { claimant: Some(need.home.index), size };
        self.place(core, need, |blocks| {
            let chunk = [own, Kind::unclaimed(size)].into_iter().find_map(|kind| {
                let first = blocks.chunk_state().spare_pages().first_vacant(kind, home);
                let (_, chunk) = first.filter(|&(heap, _)| heap == home && !need.bypasses)?;
                let range = blocks.arena().chunk(chunk);
                (range.data.mapped_bytes() >= self.first_pages::<B>(range.start)).then_some(chunk)
            })?;
            let mut chunks = blocks.chunks();
            chunks.take_vacant(chunk).map(|vacant| chunks.let_go(vacant))?;
            Some(chunk)
        })
    }

    fn grow(
        &self,
        growth: &Growth<'_, B>,
        need: &Need<'_, B>,
    ) -> Result<Option<Taken<B>>, Refusal> {
        let (core, ranges, home) = (growth.core, self.ranges, need.source);
        let (least, size) = self.spans::<B>(core.config());
        if !need.bypasses {
            vacant::steal(growth, size, home);
            if let Some(taken) = self.take(core, need, false)? {
                return Ok(Some(taken));
            }
            // A range that lacks even its first pages must not stay first.
            let first = core
                .heaps
                .lock()
                .blocks()
                .chunk_state()
                .spare_pages()
                .first_vacant(Kind::unclaimed(size), home.index);
            if let Some((_, chunk)) = first.filter(|_| core.device().may_release(&home.queue)) {
                vacant::release_if_empty(growth, chunk)?;
            }
        }
        // Whether the addresses could be had once other ranges are gone.
        let could_reserve = |cause| {
            cause == Cause::Exhausted(Resource::Mappings)
                || core.config().backend.address_limit.is_some_and(|limit| least <= limit)
                || core.heaps.lock().blocks().chunk_state().spare_pages().has_vacant()
        };
        let range = growth.reserve_range(size, least, ranges).map_err(|refusal| match refusal {
            Refusal::Short { cause, .. } if !could_reserve(cause) => Refusal::Hopeless(cause),
            refusal => refusal,
        })?;
        let end = range.address + self.first_pages::<B>(range.address);
        let mut locked = core.heaps.lock();
        let chunk = locked.blocks().chunks().add_range(range, false, SizePool::Large, ranges);
        if need.bypasses {
            locked.blocks().chunks().bypass_pool(chunk);
        }
        drop(locked);
        let mapped = growth.map_up_to(chunk, end, home, ranges);
        mapped.and_then(|()| self.place(core, need, |_| Some(chunk))).inspect_err(|_| {
            core.heaps.lock().blocks().chunks().vacate(chunk, home.index);
            if core.device().may_release(&home.queue) {
                _ = vacant::release_if_empty(growth, chunk);
            }
        })
    }

    fn charge(&self, _: &Need<'_, B>) -> usize {
        0
    }

    fn requested(&self, need: &Need<'_, B>, report: &OutOfMemory) -> usize {
        let lacks_addresses = (report.cause, report.reason)
            == (Shortage::Backend, Reason::TooLarge)
            || report.exhausted == Some(Resource::Addresses);
        if lacks_addresses { self.most.user_bytes() } else { need.request.size }
    }
}

/// Room for `request` in a growable block, which then reaches to `end`. The need is for the pages that it lacks: free
/// blocks are no use to it.
pub struct LongerGrowable<'a, B: Backend> {
    pub block: HandleOf<B>,
    pub holder: HolderId,
    pub request: Request<'a>,
    pub end: usize,
    pub ranges: Ranges,
}

impl<B: Backend> LongerGrowable<'_, B> {
    /// Where the block is to end, with `ahead` bytes beyond the request.
    #[inline]
    fn block_end(&self, locked: &mut Locked<'_, B>, ahead: usize) -> usize {
        let range = locked.blocks().arena().chunk(self.block.tag.chunk());
        let (base, page) = (range.data.region.address, self.ranges.page);
        let end = base + ((self.end + ahead - base + page - 1) & page.wrapping_neg());
        end.max(range.start + range.len)
    }

    /// Grows the block into its spare pages, if it has enough. It takes up to `ahead` bytes more, of those that a block has had
    /// before.
    #[inline]
    pub fn take_spare(&self, core: &Core<B>, ahead: usize) -> Result<Option<Grown>, Refusal> {
        let mut locked = core.lock();
        let range = &locked.blocks().arena().chunk(self.block.tag.chunk()).data;
        let mapped_end = range.mapped_end();
        if self.end > mapped_end {
            return Ok(None);
        }
        let ahead = ahead.min(range.used_end.min(mapped_end).saturating_sub(self.end));
        let end = self.block_end(&mut locked, ahead);
        let used =
            locked.resize_growable(self.block, self.holder, end, self.request.size + ahead)?;
        Ok(Some(Grown { ahead, used_end: used_end(core, used) }))
    }
}

/// What a growable block has gained.
pub struct Grown {
    /// The bytes that it has beyond the request.
    pub ahead: usize,
    /// The address up to which its new pages may not be zero.
    pub used_end: usize,
}

impl<B: Backend> Goal<B> for LongerGrowable<'_, B> {
    type Output = Grown;
    const SIDE: Side = Side::Growables;

    fn take(&self, core: &Core<B>, need: &Need<'_, B>, _: bool) -> Result<Option<Grown>, Refusal> {
        let grown = self.take_spare(core, 0)?;
        match grown {
            Some(_) => admission::claim(&mut core.heaps.lock(), need.home, self.block.tag.chunk()),
            // No page is mapped for a buffer that its budget will refuse.
            None => core.lock().check_room_to_grow(self.block, self.holder, self.request.size)?,
        }
        Ok(grown)
    }

    fn grow(&self, growth: &Growth<'_, B>, need: &Need<'_, B>) -> Result<Option<Grown>, Refusal> {
        let end = self.block_end(&mut growth.core.heaps.lock(), 0);
        growth.map_up_to(self.block.tag.chunk(), end, need.source, self.ranges).map(|()| None)
    }

    fn charge(&self, _: &Need<'_, B>) -> usize {
        self.request.user_bytes()
    }
}
