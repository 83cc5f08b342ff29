//! Giving memory back: trimming, and freed huge blocks.
//!
//! Memory first leaves the heap, so that nobody is handed it; then the device's work on it ends;
//! then the backend is called. Whatever the backend fails to take goes back in as free space.

use super::{
    Error,
    core::Core,
    grow::Spare,
    source::Owned,
    state::{IdOf, State},
    streams::{Lane, SIDES, Side},
};
use crate::{
    arena::FreeSpan,
    backend::{Backend, BackendError},
};
use std::{cmp::Reverse, ops::Range, sync::Arc};

/// The least bytes that are worth one more hole, where there are `holes` already.
///
/// Each makes growth slower, and can split a mapping of the operating system's. A plain cap
/// would let small holes keep a large free block from ever going back, so the price rises instead.
fn least_for_hole(holes: usize) -> usize {
    const FREE_OF_CHARGE: usize = 8192;
    const HOLES_PER_DOUBLING: usize = 256;
    holes.checked_sub(FREE_OF_CHARGE).map_or(0, |over| {
        2usize.saturating_pow((over / HOLES_PER_DOUBLING) as u32).saturating_mul(64 << 10)
    })
}

/// Memory that has left the heap but is still reserved: pieces of a range, or a whole chunk.
pub(super) struct Detached<B: Backend> {
    chunk: usize,
    region: Owned<B>,
    is_range: bool,
    /// By address, from left to right.
    pieces: Vec<Range<usize>>,
}

impl<B: Backend> Detached<B> {
    fn bytes(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }
}

impl<B: Backend> Core<B> {
    /// Returns idle memory until at most `target` bytes are reserved or none is left, and says how
    /// much that was. The caller holds the growth lock.
    pub(super) fn trim_to(&self, lane: &Lane<B>, target: usize) -> Result<usize, Error> {
        let excess = || self.state.lock().reserved.now().saturating_sub(target);
        if target > 0 && excess() == 0 {
            return Ok(0);
        }
        self.source
            .backend
            .may_release(&lane.stream)?
            .then_some(())
            .ok_or(BackendError::Capturing)?;
        self.drain_caches();
        self.gather(lane)?;
        Ok(self.return_idle(lane, if target == 0 { usize::MAX } else { excess() }, None)?)
    }

    /// Returns about `goal` of `lane`'s free bytes, or all there are, apart from `spare`. Blocks until
    /// the device is done with them. The caller holds the growth lock.
    pub(super) fn return_idle(
        &self,
        lane: &Lane<B>,
        goal: usize,
        spare: Option<Spare>,
    ) -> Result<usize, BackendError> {
        let detached = self.state.lock().detach_idle(lane, goal, spare);
        let mut outcome =
            if detached.is_empty() { Ok(()) } else { self.source.drain(&lane.stream) };
        let mut returned = 0;
        for memory in detached {
            if outcome.is_ok() {
                returned += memory.bytes();
                outcome = self.give_back(memory, lane);
            } else {
                self.state.lock().put_back(memory, lane);
            }
        }

        let mut state = self.state.lock();
        let ranges = state.heap.chunks().filter(|(_, chunk)| chunk.grows).map(|(index, _)| index);
        let ranges: Vec<usize> = ranges.collect();
        ranges.iter().for_each(|&chunk| state.heap.cut_off_last_hole(chunk));
        drop(state);
        outcome?;
        ranges.into_iter().try_for_each(|chunk| self.release_range_if_empty(chunk))?;
        Ok(returned)
    }

    /// The device's work on `memory` has ended. What the backend does not take becomes `lane`'s.
    pub fn give_back(&self, mut memory: Detached<B>, lane: &Lane<B>) -> Result<(), BackendError> {
        let (chunk, region) = (memory.chunk, Arc::clone(&memory.region));
        while let Some(piece) = memory.pieces.last() {
            // SAFETY: these bytes are out of the heap and no work on them is pending. They are a
            // whole chunk, or one mapping, or whole pages where the backend allows that.
            let outcome = unsafe {
                match memory.is_range {
                    true => self.source.unmap(&region, piece.start - region.address, piece.len()),
                    false => self.source.release(&region),
                }
            };
            let mut state = self.state.lock();
            if outcome.is_err() {
                state.put_back(memory, lane);
                return outcome;
            }
            state.count_returned(piece.len());
            if !memory.is_range {
                // `region` is still held here, so the backend's handle is dropped outside the lock.
                state.heap.remove_chunk(chunk);
            }
            memory.pieces.pop();
        }
        // A growable buffer's range goes with it. Failing that, it becomes one of the pool's.
        if memory.is_range && !self.state.lock().heap.chunk(chunk).grows {
            self.release_range_if_empty(chunk)
                .inspect_err(|_| self.state.lock().put_back(memory, lane))?;
        }
        Ok(())
    }

    /// The caller holds the growth lock, or the range was a growable buffer's.
    pub(super) fn release_range_if_empty(&self, chunk: usize) -> Result<(), BackendError> {
        let range = match self.state.lock().heap.chunk(chunk) {
            range if range.len == 0 => Arc::clone(&range.data.region),
            _ => return Ok(()),
        };
        // SAFETY: nothing of the range is mapped, and nobody else could map more.
        unsafe { self.source.counted().release_range(&range) }?;
        self.state.lock().heap.remove_chunk(chunk);
        Ok(())
    }
}

impl<B: Backend> State<B> {
    pub fn put_back(&mut self, memory: Detached<B>, lane: &Lane<B>) {
        if memory.is_range {
            self.heap.let_grow(memory.chunk);
        }
        self.attach(memory.chunk, &memory.pieces, lane);
    }

    fn detach_idle(
        &mut self,
        lane: &Lane<B>,
        goal: usize,
        spare: Option<Spare>,
    ) -> Vec<Detached<B>> {
        let mut candidates = Vec::new();
        for side in SIDES {
            self.heap.enter(lane.heap_lane(side));
            candidates.extend(self.heap.free_spans().into_iter().map(|free| (side, free)));
        }
        if let Some(Spare { chunk, window }) = spare {
            for (_, free) in candidates.iter_mut().filter(|(_, free)| free.chunk == chunk) {
                // The window has a hole in it, so a free block reaches out on one side at most.
                let Range { start, end } = free.span;
                free.span = match start < window.start {
                    true => start..end.min(window.start),
                    false => start.max(window.end).min(end)..end,
                };
            }
        }
        // What leaves no hole goes first. Then the smallest, which the fewest requests could use.
        let is_inner = |free: &FreeSpan<_>| {
            let chunk = self.heap.chunk(free.chunk);
            free.span.end < chunk.start + chunk.len
        };
        let mut candidates: Vec<_> =
            candidates.into_iter().map(|it| (is_inner(&it.1), it)).collect();
        candidates.sort_by_key(|(is_inner, (_, free))| match (is_inner, goal) {
            (false, _) => (0, Reverse(free.chunk), 0),
            // With no goal, only the price of holes makes the order matter.
            (true, usize::MAX) => (1, Reverse(free.span.len()), free.span.start),
            (true, _) => (1, Reverse(!free.span.len()), free.span.start),
        });

        let (mut detached, mut total, mut holes) = (Vec::new(), 0, self.heap.holes());
        for (is_inner, (side, free)) in candidates {
            if total >= goal {
                break;
            }
            if is_inner && free.span.len() < least_for_hole(holes) {
                continue;
            }
            if let Some(memory) = self.detach(lane, side, free, goal - total) {
                (total, holes) = (total + memory.bytes(), holes + usize::from(is_inner));
                detached.push(memory);
            }
        }
        detached
    }

    /// Takes a fixed chunk if the block is all of it, or about `goal` bytes of a range.
    fn detach(
        &mut self,
        lane: &Lane<B>,
        side: Side,
        FreeSpan { id, chunk, span }: FreeSpan<IdOf<B>>,
        goal: usize,
    ) -> Option<Detached<B>> {
        self.heap.enter(lane.heap_lane(side));
        let (len, backing) = (self.heap.chunk(chunk).len, &self.heap.chunk(chunk).data);
        let (region, is_range) = (Arc::clone(&backing.region), backing.mappings.is_some());
        let (span, pieces) = match &backing.mappings {
            None => (span.len() == len && self.heap.shrink(chunk, len))
                .then(|| (span.clone(), vec![span]))?,
            Some(mappings) => {
                let whole = mappings.whole_within(span, goal)?;
                self.heap.punch(id, whole.clone()).then_some(())?;
                (whole.clone(), self.heap.data_mut(chunk).mappings.as_mut()?.remove(whole))
            }
        };
        self.note_returned(span);
        Some(Detached { chunk, region, is_range, pieces })
    }

    /// Takes a freed huge block of `size` bytes out of the heap, unless it is damaged.
    pub fn detach_huge(&mut self, chunk: usize, size: usize) -> Option<Detached<B>> {
        let region = Arc::clone(&self.heap.chunk(chunk).data.region);
        if !self.heap.clear_huge(chunk, region.address) {
            self.lost_bytes += size;
            return None;
        }
        let mut span = region.address..region.address + region.size;
        let mappings = &mut self.heap.data_mut(chunk).mappings;
        let (is_range, pieces) = match mappings {
            None => (false, vec![span.clone()]),
            Some(mappings) => {
                span.end = mappings.end();
                (true, if span.is_empty() { Vec::new() } else { mappings.remove(span.clone()) })
            }
        };
        self.note_returned(span);
        Some(Detached { chunk, region, is_range, pieces })
    }
}
