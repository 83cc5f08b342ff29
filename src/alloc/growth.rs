//! Taking more memory from the backend: a chunk, or pages of a range.

use super::{
    chunk_sizes,
    chunks::Backing,
    config::{IdOf, StoreOf},
    core::Core,
    device::{SharedRegion, with_smaller_sizes},
    need::Need,
    pages::GrowthLock,
    placement::Placement,
    refusal::{Cause, Refusal, Spare},
    request::Request,
    stream::{SizePool, Stream},
    stream_heaps::UNUSED,
    taken::Taken,
};
use crate::{
    arena::Chunk,
    backend::{Backend, BackendError, Ranges},
    block::Store,
    error::Error,
};
use std::{ops::Range, sync::Arc};

/// Chunks for large requests are rounded up to this, as a GPU's driver would do anyway.
const LARGE_CHUNK_UNIT: usize = 2 << 20;

/// The addresses that the small pool reserves at a time.
const SMALL_SPAN: usize = 1 << 30;

/// Where each mapping costs several driver calls, a range grows by at least one part in so many of the live bytes, up to this.
const PARTS_PER_STEP: usize = 16;
const LARGEST_STEP: usize = 24 << 20;

/// With more streams than this, they share what the pool grows by instead of each getting a whole step.
const STREAMS_WITH_OWN_STEPS: usize = 8;

/// The pool, while the calling thread has its growth lock.
pub struct Growth<'a, B: Backend> {
    pub core: &'a Core<B>,
    pub lock: GrowthLock<'a, B>,
}

impl<B: Backend> Drop for Growth<'_, B> {
    /// Kept memory counts as returned, so it must not outlast the lock. After a failure, the next holder tries again.
    fn drop(&mut self) {
        self.core.device().mover().inspect(|mover| _ = mover.release_kept());
    }
}

impl<'a, B: Backend> Growth<'a, B> {
    pub fn lock(core: &'a Core<B>) -> Self {
        Self { core, lock: core.pages.lock_growth() }
    }

    pub fn try_lock(core: &'a Core<B>) -> Option<Self> {
        Some(Self { core, lock: core.pages.try_lock_growth()? })
    }

    fn footprint(&self, request: Request<'_>) -> usize {
        self.core.config().footprint::<B>(request.size, request.align)
    }

    /// Counts what has been mapped for `needed` bytes. If that has failed, it first unmaps what it can, and says what the backend
    /// lacks.
    ///
    /// # Safety
    ///
    /// `mapped` is from `map_span` on `range`, and nothing has used those bytes.
    unsafe fn count_or_undo(
        &self,
        outcome: Result<(), BackendError>,
        (range, mapped): (&SharedRegion<B>, &mut Vec<Range<usize>>),
        (needed, spare): (usize, Option<Spare>),
        stream: &Stream<B>,
    ) -> Result<(), Refusal> {
        let bytes = |spans: &[Range<usize>]| spans.iter().map(Range::len).sum::<usize>();
        let outcome = outcome.map_err(|error| {
            let kept = self.core.device().mover().map_or(0, |mover| mover.kept_bytes());
            let missing = (needed - bytes(mapped)).saturating_sub(kept).max(1);
            // SAFETY: the caller has just made these mappings.
            unsafe { self.core.pages.undo_mapping(range, mapped, &stream.queue) };
            Refusal::by_backend(error, missing, spare)
        });
        self.core.pages.count_taken(&self.lock, bytes(mapped));
        outcome
    }

    /// Whether new memory is all zero.
    fn is_zeroed(&self) -> bool {
        self.core.config().backend.is_zeroed && !self.core.pages.device().is_exact()
    }

    /// The least that the pool would like to grow by.
    fn step(&self, pool: SizePool) -> usize {
        let config = self.core.config();
        match pool {
            SizePool::Small => config.small_step(),
            SizePool::Large if self.core.pages.reserved() == 0 => config.first_chunk_size,
            SizePool::Large => config.chunk_size,
        }
    }

    /// The least that a range would like to grow by for `need`, and the most to map in one piece.
    fn step_and_piece(&self, need: &Need<'_, B>, ranges: Ranges) -> (usize, Option<usize>) {
        if need.is_exact {
            return (ranges.page, ranges.piece.map(|_| ranges.page));
        }
        let (pages, mut sizes) = (&self.core.pages, self.lock.mapping_sizes.borrow_mut());
        let mut step = self.step(need.pool).next_multiple_of(ranges.page);
        if need.pool == SizePool::Large {
            sizes.note_growth_for(need.request.size);
        }
        let piece = sizes.largest(ranges, pages.reserved(), pages.ceiling());
        if need.pool == SizePool::Large && self.core.config().rounds_growth {
            // Each stream has a free end of its own, so they share the step.
            let blocks = &mut self.core.heaps.lock();
            let live = blocks.blocks().load().live.now() / blocks.blocks().streams().count();
            let share = (live / PARTS_PER_STEP).min(LARGEST_STEP).min(piece.unwrap_or(0));
            step = step.max(share / ranges.page * ranges.page);
        }
        (step, piece)
    }

    /// Adds free space that holds the request. If it `may_share`, the space may go to the heap of unused memory.
    pub fn grow(&self, need: &Need<'_, B>, may_share: bool) -> Result<(), Refusal> {
        // Any thread on its stream could take the pages that an admitted request has just given up.
        if need.home.is_reserving() {
            return self.grow_in(&Need { is_exact: true, ..*need }, need.home.index);
        }
        // A capture cannot take from the stream that it captures. If that stream took the rest of each new page, every small
        // result of a shared graph pool would keep a page of its own.
        if need.home.is_graph_pool()
            && need.pool == SizePool::Small
            && self.core.heaps.lock().blocks().streams().has_blocks(need.home.index)
        {
            return self.grow_in(need, need.home.index);
        }
        let step = self.step(need.pool);
        let is_shared = may_share
            && self.footprint(need.request) <= step / 4
            && self.core.heaps.lock().blocks().streams().count() > STREAMS_WITH_OWN_STEPS;
        self.grow_in(need, if is_shared { UNUSED } else { need.source.index })
    }

    /// Adds free space that holds the request to stream heap `heap`.
    pub fn grow_in(&self, need: &Need<'_, B>, heap: usize) -> Result<(), Refusal> {
        let Some(ranges) = self.core.config().ranges else {
            return self.add_chunk(
                need,
                heap,
                if need.is_exact { 0 } else { self.step(need.pool) },
            );
        };
        let gap = match need.pool {
            SizePool::Large => {
                self.core.heaps.lock().blocks().required_gap(heap, need.request.size)
            }
            SizePool::Small => 0,
        };
        let with_gap =
            Need { request: Request { size: need.request.size + gap, ..need.request }, ..*need };
        match self.grow_range(&with_gap, heap, ranges) {
            // The request may fit with no gap.
            Err(refusal) if gap > 0 => Err(refusal),
            // The last bytes under the limit may be less than a page, and still hold the request.
            Err(refusal @ (Refusal::Short { cause: Cause::Limit, .. } | Refusal::Hopeless(_))) => {
                match self.add_chunk(need, heap, 0) {
                    Err(Refusal::Short { .. } | Refusal::Hopeless(_))
                        if matches!(refusal, Refusal::Short { .. }) =>
                    {
                        Err(refusal)
                    }
                    outcome => outcome,
                }
            }
            outcome => outcome,
        }
    }

    /// A region that holds `request`, and has `preferred` bytes if it can. With `None` it is for that block alone. It is
    /// counted as reserved.
    fn allocate(
        &self,
        request: Request<'_>,
        preferred: Option<usize>,
    ) -> Result<SharedRegion<B>, Refusal> {
        let (backend, pages) = (&self.core.config().backend, &self.core.pages);
        let mut unit = backend.granularity;
        let mut needed = self.footprint(request).next_multiple_of(unit);
        if pages.device().is_exact() && preferred.is_none() {
            let worst_pad = request.align.saturating_sub(backend.alignment);
            (unit, needed) = (1, worst_pad + StoreOf::<B>::HEADER + request.size);
        }
        if needed > backend.max_chunk {
            return Err(Refusal::Hopeless(Cause::Memory));
        }
        let most = pages.room(&self.lock, needed, unit, None)?.min(backend.max_chunk / unit * unit);
        self.check_chunk_count()?;
        let preferred = preferred.unwrap_or(0).next_multiple_of(unit).clamp(needed, most);
        let region =
            with_smaller_sizes(preferred, needed, unit, |size| pages.device().allocate(size))
                .map_err(|error| Refusal::by_backend(error, needed, None))?;
        pages.count_taken(&self.lock, region.size);
        Ok(Arc::new(region))
    }

    fn add_chunk(&self, need: &Need<'_, B>, heap: usize, step: usize) -> Result<(), Refusal> {
        let footprint = self.footprint(need.request);
        let is_large = step > 0 && footprint > step.max(LARGE_CHUNK_UNIT);
        let preferred = if step > 0 && self.core.config().fits_chunks {
            let shared = match need.pool {
                SizePool::Small => self.core.heaps.lock().blocks().chunk_state().small_bytes(),
                SizePool::Large => self.core.pages.reserved() / PARTS_PER_STEP,
            };
            let fitted = chunk_sizes::for_request(footprint, shared, self.core.pages.ceiling());
            if need.pool == SizePool::Small { fitted } else { fitted.max(step) }
        } else if is_large {
            footprint.next_multiple_of(LARGE_CHUNK_UNIT)
        } else {
            step
        };
        let region = self.allocate(need.request, Some(preferred))?;
        let (span, mut locked) =
            (region.address..region.address + region.size, self.core.heaps.lock());
        let mut chunks = locked.blocks().chunks();
        let chunk = chunks.add_chunk(region, need.pool);
        chunks.attach(chunk, &[span], heap, self.is_zeroed());
        Ok(())
    }

    /// Gives the request a chunk of its own.
    pub fn allocate_huge(&self, need: &Need<'_, B>) -> Result<Taken<B>, Refusal> {
        let region = self.allocate(need.request, None)?;
        let len = region.size;
        let chunk = self.core.heaps.lock().blocks().chunks().add_chunk(region, SizePool::Large);
        let fresh_from = if self.is_zeroed() { 0 } else { usize::MAX };
        self.place_huge(chunk, len, need).map(|taken| Taken { fresh_from, ..taken })
    }

    /// Fills a chunk that has no blocks with one of `len` bytes. If a budget has filled up meanwhile, the memory
    /// becomes free space.
    pub fn place_huge(
        &self,
        chunk: usize,
        len: usize,
        need: &Need<'_, B>,
    ) -> Result<Taken<B>, Refusal> {
        let (mut locked, Need { request, home, source, .. }) = (self.core.lock(), *need);
        let placed = locked.allocate_by(request, |blocks| {
            Some(blocks.place_huge(chunk, len, home.index, request))
        });
        placed.map(|taken| taken.expect("a huge block always fits its chunk")).inspect_err(|_| {
            let mut chunks = locked.blocks().chunks();
            let memory = chunks.detach_blockless(chunk);
            chunks.put_back(memory, source.index);
        })
    }

    fn check_chunk_count(&self) -> Result<(), Refusal> {
        let has_room = self.core.heaps.lock().blocks().arena().can_add_chunk();
        has_room.then_some(()).ok_or(Error::TooManyBlocks.into())
    }

    fn grow_range(&self, need: &Need<'_, B>, heap: usize, ranges: Ranges) -> Result<(), Refusal> {
        let (heaps, Need { pool, request, source, .. }) = (&self.core.heaps, *need);
        let cheapest =
            || heaps.lock().blocks().cheapest_placement(heap, pool, request, ranges.page);
        if let Some(placement) = cheapest() {
            return self.map(need, heap, placement, ranges);
        }
        let needed = self.footprint(request).next_multiple_of(ranges.page);
        self.core.pages.room(&self.lock, needed, ranges.page, None)?;
        let range = self.reserve_range(self.next_span(needed, pool, ranges), needed, ranges)?;
        let chunk = heaps.lock().blocks().chunks().add_range(range, true, pool, ranges);
        let placement = cheapest().expect("the new range has room");
        self.map(need, heap, placement, ranges)
            .inspect_err(|_| self.release_if_empty(chunk, &source.queue))
    }

    /// Gives a range's addresses back if it has no memory, and if `queue` allows that now.
    pub fn release_if_empty(&self, range: usize, queue: &B::Stream) {
        if self.core.pages.device().may_release(queue) {
            // SAFETY: only the holder of the growth lock maps in the pool's ranges, or has their pages detached.
            _ = unsafe { self.core.pages.release_range_if_empty(&self.core.heaps, range) };
        }
    }

    /// The size of a new range whose first block takes `needed` bytes, in whole pages.
    fn next_span(&self, needed: usize, pool: SizePool, ranges: Ranges) -> usize {
        // Moving pages takes more addresses than there is memory.
        let useful = self.core.pages.cap().most.saturating_mul(4);
        let most = ranges.span.min(if pool == SizePool::Small { SMALL_SPAN } else { usize::MAX });
        let mut span = most.min(useful);
        if self.core.config().backend.address_limit.is_some() {
            // Each range doubles the pool, and more requests of this size leave none of it unused.
            span = span.min(self.core.pages.reserved()).max(self.step(pool).min(useful)) / needed
                * needed;
        }
        (span / ranges.page * ranges.page).max(needed)
    }

    pub fn reserve_range(
        &self,
        preferred: usize,
        least: usize,
        ranges: Ranges,
    ) -> Result<SharedRegion<B>, Refusal> {
        self.check_chunk_count()?;
        let reserve = |size| self.core.pages.device().counted().reserve_range(size);
        let range = with_smaller_sizes(preferred, least, ranges.page, reserve);
        range.map(Arc::new).map_err(|error| Refusal::by_backend(error, least, None))
    }

    /// A range's region, with a figure of its chunk.
    fn range(
        &self,
        chunk: usize,
        figure: impl FnOnce(&Chunk<IdOf<B>, Backing<B>>) -> usize,
    ) -> (SharedRegion<B>, usize) {
        let mut locked = self.core.heaps.lock();
        let chunk = locked.blocks().arena().chunk(chunk);
        (Arc::clone(&chunk.data.region), figure(chunk))
    }

    fn map(
        &self,
        need: &Need<'_, B>,
        heap: usize,
        placement: Placement,
        ranges: Ranges,
    ) -> Result<(), Refusal> {
        let (needed, Placement { chunk, window, missing }) = (placement.cost(), placement);
        if needed == 0 {
            // The request fits already, so only the want of a gap can keep it from there.
            self.core.heaps.lock().blocks().require_gaps(false);
            return Ok(());
        }
        let (pages, page, spare) = (&self.core.pages, ranges.page, Some(Spare { chunk, window }));
        let room = pages.room(&self.lock, needed, page, spare.clone())?;
        let (step, largest) = self.step_and_piece(need, ranges);
        let (range, len) = self.range(chunk, |it| it.len);

        // A huge page can be had only if all of it is mapped before the descriptor at a block's end touches it.
        let end_alignment = ranges
            .huge_page
            .filter(|_| self.core.config().rounds_growth && !need.is_exact && len + needed > step)
            .unwrap_or(1);

        let mut mapped = Vec::new();
        let outcome = missing.into_iter().try_for_each(|span| {
            // Only the end of a range grows by more than it must.
            let extra = match span.start == range.address + len {
                true => {
                    let least_end = span.end + step.saturating_sub(needed);
                    let end =
                        least_end.next_multiple_of(end_alignment).min(range.address + range.size);
                    (end - span.end).min(room - needed)
                }
                false => 0,
            };
            // SAFETY: these are pages of holes or past the range's end, and only the growth lock's holder maps.
            unsafe { pages.map_span(&range, span, extra, (page, largest), &mut mapped) }
        });
        // SAFETY: these mappings have just been made, and are not in the arena yet.
        let outcome = unsafe {
            self.count_or_undo(outcome, (&range, &mut mapped), (needed, spare), need.source)
        };
        self.core.heaps.lock().blocks().chunks().attach(chunk, &mapped, heap, self.is_zeroed());
        outcome
    }

    /// Maps a growable buffer's range up to at least the address `end`, a whole number of pages into it. The new pages are spare,
    /// for stream `home`.
    pub fn map_up_to(
        &self,
        chunk: usize,
        end: usize,
        home: &Stream<B>,
        ranges: Ranges,
    ) -> Result<(), Refusal> {
        let (pages, page) = (&self.core.pages, ranges.page);
        let (range, start) = self.range(chunk, |it| it.data.mapped_end());
        assert!(end <= range.address + range.size, "a growable block stays within its range");
        if end <= start {
            return Ok(());
        }
        let (span, spare) = (start..end, Some(Spare { chunk, window: range.address..end }));
        pages.check_possible(end - range.address)?;
        let room = pages.room(&self.lock, span.len(), page, spare.clone())?;
        // A device's pages are mapped one by one, so that any can go to another buffer. Small ones are mapped ahead.
        let is_pooled = self.core.heaps.lock().blocks().arena().chunk(chunk).data.is_pooled;
        let ahead = if ranges.piece.is_none() && is_pooled {
            (start - range.address) / PARTS_PER_STEP
        } else {
            0
        };
        let ahead = (ahead.min(LARGEST_STEP) / page * page).saturating_sub(span.len());
        let extra = ahead.min(room - span.len()).min(range.address + range.size - end);

        let (mut mapped, sizes) = (Vec::new(), (page, ranges.piece.map(|_| page)));
        // SAFETY: these pages lie past the range's last mapping, and only the growth lock's holder maps.
        let outcome = unsafe { pages.map_span(&range, span.clone(), extra, sizes, &mut mapped) };
        // SAFETY: these mappings have just been made, and no block has them yet.
        let outcome = unsafe {
            self.count_or_undo(outcome, (&range, &mut mapped), (span.len(), spare), home)
        };
        let mut locked = self.core.heaps.lock();
        let mut chunks = locked.blocks().chunks();
        mapped.into_iter().for_each(|span| chunks.mappings(chunk).insert(span));
        chunks.list_spare(chunk, home.index);
        outcome
    }
}
