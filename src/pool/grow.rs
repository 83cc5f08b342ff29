//! Getting more memory when no free block fits.

use super::{
    Error, OutOfMemory, Shortage,
    core::{Core, Request},
    source::{Owned, with_smaller_sizes},
    state::{Backing, Grant, State},
};
use crate::backend::{Backend, BackendError, Ranges};
use std::sync::Arc;

/// Chunks for large requests are rounded up to this, as a GPU's driver would do anyway.
const LARGE_CHUNK_UNIT: usize = 2 << 20;

/// Why the pool did not grow.
enum Refusal {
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
    pub(super) fn grow_and_alloc(&self, request: Request) -> Result<Grant<B>, Error> {
        self.under_pressure(request, || {
            loop {
                // Other threads free and allocate while this one is with the backend.
                if let Some(grant) = self.take_free_block(request).map_err(Refusal::Failed)? {
                    return Ok(grant);
                }
                if request.size >= self.config.huge_threshold {
                    return self.alloc_huge(request);
                }
                self.grow(request)?;
            }
        })
    }

    /// Makes sure that one free block holds `request`, at the default alignment.
    pub(super) fn reserve(&self, request: Request) -> Result<(), Error> {
        let outcome = self.under_pressure(request, || {
            while !self.state.lock().heap.can_hold(request.size) {
                self.grow(request)?;
            }
            Ok(())
        });
        self.report_damage(self.state.lock());
        outcome
    }

    /// Repeats `attempt` for as long as there is idle memory to return.
    fn under_pressure<T>(
        &self,
        request: Request,
        attempt: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Error> {
        let _growth = self.growth.lock();
        self.release_passed();
        let mut has_returned_all = false;
        let cause = loop {
            match attempt() {
                Ok(done) => return Ok(done),
                Err(Refusal::Failed(error)) => return Err(error),
                Err(Refusal::Hopeless(cause)) => break cause,
                Err(Refusal::Short { cause, .. }) if has_returned_all => break cause,
                Err(Refusal::Short { cause, missing, growing }) => {
                    let mut returned = self.return_idle(missing, growing)?;
                    if returned == 0 && growing.is_some() && cause == Shortage::Limit {
                        // Without the range's free end, a chunk of less than whole pages may fit.
                        returned = self.return_idle(missing, None)?;
                    }
                    // Even with nothing returned, one more try sees what was freed meanwhile.
                    has_returned_all = returned == 0;
                }
            }
        };
        let state = self.state.lock();
        Err(Error::OutOfMemory(Box::new(OutOfMemory {
            requested: request.size,
            cause,
            limit: self.config.limit,
            live_bytes: state.live.now,
            reserved_bytes: state.reserved.now,
            largest_free_block: state.heap.largest_free(),
        })))
    }

    fn grow(&self, request: Request) -> Result<(), Refusal> {
        let Some(ranges) = self.config.ranges else {
            return self.add_fixed_chunk(request, self.step());
        };
        match self.grow_range(request, ranges) {
            // The last bytes under the limit may be less than a page, and still hold the request.
            Err(
                refusal @ (Refusal::Short { cause: Shortage::Limit, .. } | Refusal::Hopeless(_)),
            ) => match self.add_fixed_chunk(request, 0) {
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
    fn step(&self) -> usize {
        let is_first = self.state.lock().reserved.now == 0;
        if is_first { self.config.first_chunk_size } else { self.config.chunk_size }
    }

    /// The bytes that hold `request` wherever they start.
    fn footprint(&self, request: Request) -> usize {
        let worst_pad = request.align.saturating_sub(self.config.backend.alignment);
        self.state.lock().heap.block_size(request.size) + worst_pad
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
        let reserved = self.state.lock().reserved.now;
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

    fn add_fixed_chunk(&self, request: Request, step: usize) -> Result<(), Refusal> {
        let footprint = self.footprint(request);
        let is_large = step > 0 && footprint > step.max(LARGE_CHUNK_UNIT);
        let preferred = if is_large { footprint.next_multiple_of(LARGE_CHUNK_UNIT) } else { step };
        let region = self.allocate(request, preferred)?;
        let size = region.size;
        let mut state = self.state.lock();
        let chunk = state.adopt(region, false);
        state.reserved.add(size);
        state.heap.extend(chunk, size);
        Ok(())
    }

    fn alloc_huge(&self, request: Request) -> Result<Grant<B>, Refusal> {
        let region = self.allocate(request, 0)?;
        let size = region.size;
        let mut state = self.state.lock();
        let chunk = state.adopt(region, false);
        state.reserved.add(size);
        let block = state.heap.place_huge(chunk, size, request.size, request.align);
        Ok(state.grant(block, request.size))
    }

    fn check_chunk_count(&self) -> Result<(), Refusal> {
        let has_room = self.state.lock().heap.can_add_chunk();
        has_room.then_some(()).ok_or(Refusal::Failed(Error::TooManyBlocks))
    }

    fn grow_range(&self, request: Request, ranges: Ranges) -> Result<(), Refusal> {
        let open = self.state.lock().range_with_room(request, ranges.page);
        if let Some((chunk, needed)) = open {
            return self.map_more(chunk, needed, ranges);
        }
        let needed = self.footprint(request).next_multiple_of(ranges.page);
        self.room(needed, ranges.page, None)?;
        self.check_chunk_count()?;
        let span = ranges.span.min(self.config.limit.unwrap_or(usize::MAX));
        let span = (span / ranges.page * ranges.page).max(needed);
        let reserve = |size| self.source.counted().reserve_range(size);
        let range = with_smaller_sizes(span, needed, ranges.page, reserve)
            .map_err(|error| Refusal::by_backend(error, needed, None))?;

        let mut state = self.state.lock();
        let chunk = state.adopt(Arc::new(range), true);
        let needed = state.heap.shortfall(chunk, request.size, request.align);
        drop(state);
        self.map_more(chunk, needed.next_multiple_of(ranges.page), ranges)
            .inspect_err(|_| _ = self.release_range_if_empty(chunk))
    }

    /// Maps at least `needed` more bytes at the end of a range.
    fn map_more(&self, chunk: usize, needed: usize, ranges: Ranges) -> Result<(), Refusal> {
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
        let preferred = self.step().next_multiple_of(ranges.page).clamp(needed, most);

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
        while outcome.is_err()
            && let Some(&size) = pieces.last()
            // SAFETY: this is the last mapping made above, and it was never handed out.
            && unsafe { self.source.counted().unmap(&range, end + mapped - size, size) }.is_ok()
        {
            pieces.pop();
            mapped -= size;
        }

        let mut state = self.state.lock();
        state.reserved.add(mapped);
        state.attach(chunk, &pieces);
        outcome
    }
}

impl<B: Backend> State<B> {
    fn adopt(&mut self, region: Owned<B>, grows: bool) -> usize {
        self.heap.add_chunk(region.address, grows, Backing { region, pieces: Vec::new() })
    }

    /// Adds mappings, as free space, to the end of a chunk.
    pub(super) fn attach(&mut self, chunk: usize, pieces: &[usize]) {
        if !pieces.is_empty() {
            self.heap.extend(chunk, pieces.iter().sum());
            self.heap.data_mut(chunk).pieces.extend(pieces);
        }
    }

    /// The first range whose addresses can hold `request`, and the bytes that it lacks.
    fn range_with_room(&mut self, request: Request, page: usize) -> Option<(usize, usize)> {
        let ranges = self.heap.chunks().filter(|(_, chunk)| chunk.grows);
        let spare: Vec<_> =
            ranges.map(|(at, chunk)| (at, chunk.data.region.size - chunk.len)).collect();
        spare.into_iter().find_map(|(chunk, spare)| {
            let needed =
                self.heap.shortfall(chunk, request.size, request.align).next_multiple_of(page);
            (needed <= spare).then_some((chunk, needed))
        })
    }
}
