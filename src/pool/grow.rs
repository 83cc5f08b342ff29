//! Taking more memory from the backend. The callers hold the growth lock.

use super::{
    Error, Shortage,
    core::{Core, Request},
    serve::Want,
    source::{Owned, with_smaller_sizes},
    state::{Backing, Grant, State, StoreOf},
    streams::{Lane, Side},
};
use crate::{
    arena::block_size,
    backend::{Backend, BackendError, Ranges},
};
use std::sync::Arc;

/// Chunks for large requests are rounded up to this, as a GPU's driver would do anyway.
const LARGE_CHUNK_UNIT: usize = 2 << 20;

/// What the small side grows by, and the addresses that it reserves at a time.
pub(super) const SMALL_STEP: usize = 2 << 20;
const SMALL_SPAN: usize = 1 << 30;

/// Why the pool did not grow.
pub(super) enum Refusal {
    /// Returning `missing` idle bytes might help, except those of the range that was to grow.
    Short {
        cause: Shortage,
        missing: usize,
        growing: Option<usize>,
    },
    /// Nothing would help.
    Hopeless(Shortage),
    Failed(Error),
}

impl Refusal {
    fn by_backend(error: BackendError, missing: usize, growing: Option<usize>) -> Self {
        match error {
            BackendError::OutOfMemory => Self::Short { cause: Shortage::Backend, missing, growing },
            other => Self::Failed(other.into()),
        }
    }
}

impl<B: Backend> Core<B> {
    pub fn grow(&self, want: &Want<'_, B>) -> Result<(), Refusal> {
        let Some(ranges) = self.config.ranges else {
            return self.add_fixed_chunk(want, self.step(want.side));
        };
        match self.grow_range(want, ranges) {
            // The last bytes under the limit may be less than a page, and still hold the request.
            Err(
                refusal @ (Refusal::Short { cause: Shortage::Limit, .. } | Refusal::Hopeless(_)),
            ) => match self.add_fixed_chunk(want, 0) {
                Err(Refusal::Short { .. } | Refusal::Hopeless(_))
                    if matches!(refusal, Refusal::Short { .. }) =>
                {
                    Err(refusal)
                }
                outcome => outcome,
            },
            outcome => outcome,
        }
    }

    /// The least that the pool would like to grow by.
    fn step(&self, side: Side) -> usize {
        if side == Side::Small {
            return SMALL_STEP;
        }
        let is_first = self.state.lock().reserved.now() == 0;
        if is_first { self.config.first_chunk_size } else { self.config.chunk_size }
    }

    /// The bytes that hold `request` wherever they start.
    pub fn footprint(&self, request: Request) -> usize {
        let worst_pad = request.align.saturating_sub(self.config.backend.alignment);
        block_size::<StoreOf<B>>(request.size, self.config.backend.alignment) + worst_pad
    }

    /// The most that may be added now, in whole `unit`s, if that is at least `needed`.
    fn room(&self, needed: usize, unit: usize, growing: Option<usize>) -> Result<usize, Refusal> {
        let (limit, capacity) =
            (self.config.limit.unwrap_or(usize::MAX), self.config.backend.capacity);
        if needed > limit {
            return Err(Refusal::Hopeless(Shortage::Limit));
        }
        if needed > capacity {
            return Err(Refusal::Hopeless(Shortage::Backend));
        }
        let reserved = self.state.lock().reserved.now();
        for (cause, most) in [(Shortage::Limit, limit), (Shortage::Backend, capacity)] {
            let room = most.saturating_sub(reserved);
            if needed > room {
                return Err(Refusal::Short { cause, missing: needed - room, growing });
            }
        }
        Ok((limit.min(capacity) - reserved) / unit * unit)
    }

    /// A region that holds `request`, and has `preferred` bytes if it can.
    fn allocate(&self, request: Request, preferred: usize) -> Result<Owned<B>, Refusal> {
        let (unit, max_chunk) = (self.config.backend.granularity, self.config.backend.max_chunk);
        let needed = self.footprint(request).next_multiple_of(unit);
        if needed > max_chunk {
            return Err(Refusal::Hopeless(Shortage::Backend));
        }
        let most = self.room(needed, unit, None)?.min(max_chunk / unit * unit);
        self.check_chunk_count()?;
        let preferred = preferred.next_multiple_of(unit).clamp(needed, most);
        with_smaller_sizes(preferred, needed, unit, |size| self.source.counted().allocate(size))
            .map(Arc::new)
            .map_err(|error| Refusal::by_backend(error, needed, None))
    }

    fn add_fixed_chunk(&self, want: &Want<'_, B>, step: usize) -> Result<(), Refusal> {
        let footprint = self.footprint(want.request);
        let is_large = step > 0 && footprint > step.max(LARGE_CHUNK_UNIT);
        let preferred = if is_large { footprint.next_multiple_of(LARGE_CHUNK_UNIT) } else { step };
        let region = self.allocate(want.request, preferred)?;
        let size = region.size;
        let mut state = self.state.lock();
        let chunk = state.add_chunk(region, false, want.side);
        state.reserved.add(size);
        state.attach(chunk, &[size], want.source);
        Ok(())
    }

    pub fn alloc_huge(&self, want: &Want<'_, B>) -> Result<Grant<B>, Refusal> {
        let region = self.allocate(want.request, 0)?;
        let mut state = self.state.lock();
        state.reserved.add(region.size);
        let chunk = state.add_chunk(region, false, Side::Main);
        Ok(state.grant_huge(chunk, want))
    }

    fn check_chunk_count(&self) -> Result<(), Refusal> {
        let has_room = self.state.lock().heap.can_add_chunk();
        has_room.then_some(()).ok_or(Refusal::Failed(Error::TooManyBlocks))
    }

    fn grow_range(&self, want: &Want<'_, B>, ranges: Ranges) -> Result<(), Refusal> {
        let request = want.request;
        let open = self.state.lock().range_with_room(want, ranges.page);
        if let Some((chunk, needed)) = open {
            return self.map_more(want, chunk, needed, ranges);
        }
        let needed = self.footprint(request).next_multiple_of(ranges.page);
        self.room(needed, ranges.page, None)?;
        self.check_chunk_count()?;
        let most = if want.side == Side::Small { SMALL_SPAN } else { usize::MAX };
        let span = ranges.span.min(self.config.limit.unwrap_or(most)).min(most);
        let span = (span / ranges.page * ranges.page).max(needed);
        let reserve = |size| self.source.counted().reserve_range(size);
        let range = with_smaller_sizes(span, needed, ranges.page, reserve)
            .map_err(|error| Refusal::by_backend(error, needed, None))?;

        let mut state = self.state.lock();
        let chunk = state.add_chunk(Arc::new(range), true, want.side);
        let needed = state.heap.shortfall(chunk, request.size, request.align);
        drop(state);
        self.map_more(want, chunk, needed.next_multiple_of(ranges.page), ranges).inspect_err(|_| {
            if self.source.may_release(&want.source.stream) {
                _ = self.release_range_if_empty(chunk);
            }
        })
    }

    /// Maps at least `needed` more bytes at the end of a range.
    fn map_more(
        &self,
        want: &Want<'_, B>,
        chunk: usize,
        needed: usize,
        ranges: Ranges,
    ) -> Result<(), Refusal> {
        if needed == 0 {
            return Ok(());
        }
        let room = self.room(needed, ranges.page, Some(chunk))?;
        let (range, end) = {
            let state = self.state.lock();
            let chunk = state.heap.chunk(chunk);
            (Arc::clone(&chunk.data.region), chunk.len)
        };
        let most = room.min(range.size - end);
        let preferred = self.step(want.side).next_multiple_of(ranges.page).clamp(needed, most);

        let mut pieces = Vec::new();
        let mut mapped = 0;
        let outcome = loop {
            let cap = ranges.piece.unwrap_or(usize::MAX);
            let wanted = (preferred - mapped).min(cap);
            let least = needed.saturating_sub(mapped).clamp(ranges.page, wanted);
            let map = |size| {
                // SAFETY: these pages follow the mapped ones and lie in the range, as `most` saw to.
                unsafe { self.source.counted().map(&range, end + mapped, size) }.map(|()| size)
            };
            match with_smaller_sizes(wanted, least, ranges.page, map) {
                Ok(size) => {
                    pieces.push(size);
                    mapped += size;
                    if mapped == preferred || (size < wanted && mapped >= needed) {
                        break Ok(());
                    }
                }
                Err(_) if mapped >= needed => break Ok(()),
                Err(error) => break Err(Refusal::by_backend(error, needed - mapped, Some(chunk))),
            }
        };
        // A request that failed must not keep the last of the device from others.
        let undoes = outcome.is_err() && self.source.may_release(&want.source.stream);
        while undoes
            && let Some(&size) = pieces.last()
            // SAFETY: this is the last mapping made above, and it was never handed out.
            && unsafe { self.source.counted().unmap(&range, end + mapped - size, size) }.is_ok()
        {
            pieces.pop();
            mapped -= size;
        }

        let mut state = self.state.lock();
        state.reserved.add(mapped);
        state.attach(chunk, &pieces, want.source);
        outcome
    }
}

impl<B: Backend> State<B> {
    fn add_chunk(&mut self, region: Owned<B>, grows: bool, side: Side) -> usize {
        self.heap.add_chunk(region.address, grows, Backing { region, side, pieces: Vec::new() })
    }

    /// Fills a chunk that has no bytes in the heap with one block.
    pub fn grant_huge(&mut self, chunk: usize, want: &Want<'_, B>) -> Grant<B> {
        let (Request { size, align }, len) =
            (want.request, self.heap.chunk(chunk).data.region.size);
        self.heap.enter(want.home.heap_lane(Side::Main));
        let placed = self.heap.place_huge(chunk, len, size, align);
        self.grant(want.home, placed, size)
    }

    /// Adds memory to the end of a chunk, as free space of `lane`.
    pub fn attach(&mut self, chunk: usize, pieces: &[usize], lane: &Lane<B>) {
        if !pieces.is_empty() {
            self.heap.enter(lane.heap_lane(self.heap.chunk(chunk).data.side));
            self.heap.extend(chunk, pieces.iter().sum());
            if self.heap.chunk(chunk).grows {
                self.heap.data_mut(chunk).pieces.extend(pieces);
            }
        }
    }

    /// The first range whose addresses can hold the request, and the bytes that it lacks.
    fn range_with_room(&mut self, want: &Want<'_, B>, page: usize) -> Option<(usize, usize)> {
        let request = want.request;
        self.heap.enter(want.source.heap_lane(want.side));
        let ranges =
            self.heap.chunks().filter(|(_, chunk)| chunk.grows && chunk.data.side == want.side);
        let spare: Vec<_> =
            ranges.map(|(at, chunk)| (at, chunk.data.region.size - chunk.len)).collect();
        spare.into_iter().find_map(|(chunk, spare)| {
            let needed =
                self.heap.shortfall(chunk, request.size, request.align).next_multiple_of(page);
            (needed <= spare).then_some((chunk, needed))
        })
    }
}
