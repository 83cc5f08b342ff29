//! Taking more memory from the backend. The callers hold the growth lock.

use super::{
    Error,
    core::{Core, Request},
    explain::Cause,
    mappings::Mappings,
    serve::Want,
    source::{Owned, with_smaller_sizes},
    state::{Backing, Grant, State, StoreOf},
    streams::{Lane, Side},
};
use crate::{
    arena::block_size,
    backend::{Backend, BackendError, Ranges, Resource},
    block::Store,
};
use std::{ops::Range, sync::Arc};

/// Chunks for large requests are rounded up to this, as a GPU's driver would do anyway.
const LARGE_CHUNK_UNIT: usize = 2 << 20;

/// The addresses that a request is about to take, whose free pages are not worth returning.
#[derive(Clone)]
pub(super) struct Spare {
    pub chunk: usize,
    pub window: Range<usize>,
}

/// Why the pool did not grow.
pub(super) enum Refusal {
    /// Returning `missing` idle bytes might help, except for `spare`.
    Short {
        cause: Cause,
        missing: usize,
        spare: Option<Spare>,
    },
    /// Nothing would help.
    Hopeless(Cause),
    Failed(Error),
}

impl Refusal {
    pub fn by_backend(error: BackendError, missing: usize, spare: Option<Spare>) -> Self {
        match error {
            BackendError::OutOfMemory => Self::Short { cause: Cause::Memory, missing, spare },
            // Only a range that ends up empty gives these back, and any idle page may be its last.
            BackendError::Exhausted(resource) => {
                Self::Short { cause: Cause::Exhausted(resource), missing: usize::MAX, spare: None }
            }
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
            Err(refusal @ (Refusal::Short { cause: Cause::Limit, .. } | Refusal::Hopeless(_))) => {
                match self.add_fixed_chunk(want, 0) {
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

    /// The least that the pool would like to grow by.
    pub fn step(&self, side: Side) -> usize {
        if side == Side::Small {
            return self.small_step();
        }
        let is_first = self.state.lock().reserved.now() == 0;
        if is_first { self.config.first_chunk_size } else { self.config.chunk_size }
    }

    /// What the small side grows by. With room for only a few of its blocks, a workload that repeats
    /// would go on growing it for many rounds.
    pub fn small_step(&self) -> usize {
        (32 * self.config.small_limit).clamp(2 << 20, 32 << 20)
    }

    /// The bytes that hold `request` wherever they start.
    pub fn footprint(&self, request: Request) -> usize {
        let worst_pad = request.align.saturating_sub(self.config.backend.alignment);
        block_size::<StoreOf<B>>(request.size, self.config.backend.alignment) + worst_pad
    }

    /// Refuses `bytes` that would not fit an empty pool.
    pub fn check_possible(&self, bytes: usize) -> Result<(), Refusal> {
        if bytes > self.cap().most {
            return Err(Refusal::Hopeless(Cause::Limit));
        }
        if bytes > self.config.backend.capacity {
            return Err(Refusal::Hopeless(Cause::Memory));
        }
        if self.config.backend.address_limit.is_some_and(|limit| bytes > limit) {
            return Err(Refusal::Hopeless(Cause::Exhausted(Resource::Addresses)));
        }
        Ok(())
    }

    /// The most that may be added now, in whole `unit`s, if that is at least `needed`.
    pub fn room(&self, needed: usize, unit: usize, spare: Option<Spare>) -> Result<usize, Refusal> {
        self.check_possible(needed)?;
        let (limit, reserved) = self.allowance_and_reserved(self.cap());
        let capacity = self.config.backend.capacity;
        for (cause, most) in [(Cause::Limit, limit), (Cause::Memory, capacity)] {
            // Other allocators can take a pool past what it is to leave free.
            let missing = (reserved + needed).saturating_sub(most);
            if needed > 0 && missing > 0 {
                return Err(Refusal::Short { cause, missing, spare });
            }
        }
        Ok(limit.min(capacity).saturating_sub(reserved) / unit * unit)
    }

    /// A region that holds `request`, and has `preferred` bytes if it can.
    fn allocate(&self, request: Request, preferred: usize) -> Result<Owned<B>, Refusal> {
        let (mut unit, max_chunk) =
            (self.config.backend.granularity, self.config.backend.max_chunk);
        let mut needed = self.footprint(request).next_multiple_of(unit);
        if self.source.is_exact && preferred == 0 {
            let worst_pad = request.align.saturating_sub(self.config.backend.alignment);
            (unit, needed) = (1, worst_pad + StoreOf::<B>::HEADER + request.size);
        }
        if needed > max_chunk {
            return Err(Refusal::Hopeless(Cause::Memory));
        }
        let most = self.room(needed, unit, None)?.min(max_chunk / unit * unit);
        self.check_chunk_count()?;
        let preferred = preferred.next_multiple_of(unit).clamp(needed, most);
        with_smaller_sizes(preferred, needed, unit, |size| self.source.allocate(size))
            .map(Arc::new)
            .map_err(|error| Refusal::by_backend(error, needed, None))
    }

    fn add_fixed_chunk(&self, want: &Want<'_, B>, step: usize) -> Result<(), Refusal> {
        let footprint = self.footprint(want.request);
        let is_large = step > 0 && footprint > step.max(LARGE_CHUNK_UNIT);
        let preferred = if is_large { footprint.next_multiple_of(LARGE_CHUNK_UNIT) } else { step };
        let region = self.allocate(want.request, preferred)?;
        let span = region.address..region.address + region.size;
        let mut state = self.state.lock();
        let chunk = state.add_chunk(region, want.side);
        state.count_taken(span.len());
        state.attach(chunk, &[span], want.source);
        Ok(())
    }

    pub fn alloc_huge(&self, want: &Want<'_, B>) -> Result<Grant<B>, Refusal> {
        let region = self.allocate(want.request, 0)?;
        let (size, mut state) = (region.size, self.state.lock());
        state.count_taken(size);
        let chunk = state.add_chunk(region, Side::Main);
        Ok(state.grant_huge(chunk, size, want))
    }

    pub fn check_chunk_count(&self) -> Result<(), Refusal> {
        let has_room = self.state.lock().heap.can_add_chunk();
        has_room.then_some(()).ok_or(Refusal::Failed(Error::TooManyBlocks))
    }
}

impl<B: Backend> State<B> {
    fn add_chunk(&mut self, region: Owned<B>, side: Side) -> usize {
        self.heap.add_chunk(region.address, false, Backing { region, side, mappings: None })
    }

    /// One that `grows` is the pool's; any other is a growable buffer's.
    pub fn add_range(
        &mut self,
        region: Owned<B>,
        grows: bool,
        side: Side,
        ranges: Ranges,
    ) -> usize {
        let mappings = Some(Mappings::new(region.address, ranges));
        self.heap.add_chunk(region.address, grows, Backing { region, side, mappings })
    }

    /// Fills a chunk that has no bytes in the heap with one block of `len` bytes.
    pub fn grant_huge(&mut self, chunk: usize, len: usize, want: &Want<'_, B>) -> Grant<B> {
        self.heap.enter(want.home.heap_lane(Side::Main));
        let placed = self.heap.place_huge(chunk, len, want.request.size, want.request.align);
        self.grant(want.home, placed, want.request)
    }

    /// Adds memory, from left to right, to a chunk's holes or its end as free space of `lane`.
    pub fn attach(&mut self, chunk: usize, pieces: &[Range<usize>], lane: &Lane<B>) {
        self.heap.enter(lane.heap_lane(self.heap.chunk(chunk).data.side));
        for run in pieces.chunk_by(|left, right| left.end == right.start) {
            let (span, within) = (run[0].start..run[run.len() - 1].end, self.heap.chunk(chunk));
            if span.start >= within.start + within.len {
                self.heap.extend(chunk, span.len());
            } else if !self.heap.fill(chunk, span.clone()) {
                self.lost_bytes += span.len();
            }
        }
        if let Some(mappings) = &mut self.heap.data_mut(chunk).mappings {
            pieces.iter().for_each(|piece| mappings.insert(piece.clone()));
        }
    }
}
