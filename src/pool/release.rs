//! Giving memory back: trimming, and the end of the pool.
//!
//! Memory first leaves the heap, so that nobody is handed it; then the device's work on it ends;
//! then the backend is called. Whatever the backend fails to take goes back in as free space.

use super::{
    Error,
    core::Core,
    source::Owned,
    state::{Backing, State},
    streams::Lane,
};
use crate::backend::{Backend, BackendError, Ranges};
use std::sync::Arc;

/// Memory that has left the heap but is still reserved: the end of a range, or a whole chunk.
pub(super) struct Detached<B: Backend> {
    chunk: usize,
    region: Owned<B>,
    is_range: bool,
    offset: usize,
    pieces: Vec<usize>,
}

impl<B: Backend> Detached<B> {
    fn bytes(&self) -> usize {
        self.pieces.iter().sum()
    }
}

impl<B: Backend> Core<B> {
    /// Returns all idle memory that can be returned, and says how much that was.
    pub(super) fn trim(&self, lane: &Lane<B>) -> Result<usize, Error> {
        let mut seals = self.growth.lock();
        let outcome = self.source.backend.may_release(&lane.stream).and_then(|may_release| {
            may_release.then_some(()).ok_or(BackendError::Capturing)?;
            self.drain_caches();
            self.gather(lane)?;
            self.return_idle(lane, usize::MAX, None)
        });
        self.forget_spent_lanes(&mut seals);
        drop(seals);
        self.report_damage(self.state.lock());
        Ok(outcome?)
    }

    /// Returns about `goal` of `lane`'s free bytes, or all there are, sparing one chunk. Blocks until
    /// the device is done with them. The caller holds the growth lock.
    pub(super) fn return_idle(
        &self,
        lane: &Lane<B>,
        goal: usize,
        spare: Option<usize>,
    ) -> Result<usize, BackendError> {
        let detached = self.state.lock().detach_idle(lane, goal, spare, self.config.ranges);
        let needs_wait = detached.iter().any(|memory| !memory.pieces.is_empty());
        let mut outcome = if needs_wait { self.source.drain(&lane.stream) } else { Ok(()) };
        let mut returned = 0;
        for memory in detached {
            if outcome.is_ok() {
                returned += memory.bytes();
                outcome = self.give_back(memory, lane);
            } else {
                self.state.lock().put_back(memory, lane);
            }
        }
        outcome.map(|()| returned)
    }

    /// The device's work on `memory` has ended. What the backend does not take becomes `lane`'s.
    pub fn give_back(&self, memory: Detached<B>, lane: &Lane<B>) -> Result<(), BackendError> {
        let mut end = memory.offset + memory.bytes();
        let Detached { chunk, region, is_range, mut pieces, .. } = memory;
        while let Some(&size) = pieces.last() {
            let backend = self.source.counted();
            // SAFETY: these bytes are out of the heap and no work on them is pending. They are a
            // whole chunk, or one mapping, or whole pages where the backend allows that.
            let outcome = unsafe {
                if is_range {
                    backend.unmap(&region, end - size, size)
                } else {
                    backend.release(&region)
                }
            };
            let mut state = self.state.lock();
            if outcome.is_err() {
                state.attach(chunk, &pieces, lane);
                return outcome;
            }
            state.reserved.sub(size);
            if !is_range {
                // `region` is still held here, so the backend's handle is dropped outside the lock.
                state.heap.remove_chunk(chunk);
            }
            pieces.pop();
            end -= size;
        }
        if is_range { self.release_range_if_empty(chunk) } else { Ok(()) }
    }

    /// The caller holds the growth lock.
    pub(super) fn release_range_if_empty(&self, chunk: usize) -> Result<(), BackendError> {
        let range = match self.state.lock().heap.chunk(chunk) {
            range if range.len == 0 => Arc::clone(&range.data.region),
            _ => return Ok(()),
        };
        // SAFETY: nothing of the range is mapped, and only the growth lock's holder could map more.
        unsafe { self.source.counted().release_range(&range) }?;
        self.state.lock().heap.remove_chunk(chunk);
        Ok(())
    }
}

impl<B: Backend> State<B> {
    pub fn put_back(&mut self, memory: Detached<B>, lane: &Lane<B>) {
        self.attach(memory.chunk, &memory.pieces, lane);
    }

    fn detach_idle(
        &mut self,
        lane: &Lane<B>,
        goal: usize,
        spare: Option<usize>,
        ranges: Option<Ranges>,
    ) -> Vec<Detached<B>> {
        let (mut detached, mut total) = (Vec::new(), 0);
        let others =
            self.heap.chunks().map(|(chunk, _)| chunk).filter(|&chunk| Some(chunk) != spare);
        for chunk in others.collect::<Vec<_>>().into_iter().rev() {
            if total >= goal {
                break;
            }
            self.heap.enter(lane.heap_lane(self.heap.chunk(chunk).data.side));
            if let Some(memory) = self.detach_tail(chunk, goal - total, ranges) {
                total += memory.bytes();
                detached.push(memory);
            }
        }
        detached
    }

    /// Takes the chunk of a freed huge block of `size` bytes. If that is damaged, it counts as lost.
    pub fn detach_huge(&mut self, chunk: usize, size: usize) -> Option<Detached<B>> {
        let region = Arc::clone(&self.heap.chunk(chunk).data.region);
        if !self.heap.clear_huge(chunk, region.address) {
            self.lost_bytes += size;
            return None;
        }
        self.note_returned(region.address..region.address + region.size);
        Some(Detached { chunk, pieces: vec![region.size], region, is_range: false, offset: 0 })
    }

    /// Takes a fixed chunk if all of it is free, or about `goal` bytes of a range's free end.
    fn detach_tail(
        &mut self,
        chunk: usize,
        goal: usize,
        ranges: Option<Ranges>,
    ) -> Option<Detached<B>> {
        let free = self.heap.free_tail(chunk);
        let (is_range, len) = (self.heap.chunk(chunk).grows, self.heap.chunk(chunk).len);
        let backing = self.heap.data_mut(chunk);
        let pieces = if !is_range {
            // A fixed chunk with no bytes is a huge block that another thread is returning.
            (len > 0 && free == len).then(|| vec![len])?
        } else {
            cut_pieces(&mut backing.pieces, free, goal, ranges?)
        };
        let (region, bytes) = (Arc::clone(&backing.region), pieces.iter().sum());
        if bytes == 0 && len > 0 {
            return None;
        }
        assert!(bytes == 0 || self.heap.shrink(chunk, bytes));
        self.note_returned(region.address + len - bytes..region.address + len);
        Some(Detached { chunk, region, is_range, offset: len - bytes, pieces })
    }
}

/// Takes mappings off the end of `pieces`: no more than `free` bytes, and no more than reach `goal`.
fn cut_pieces(pieces: &mut Vec<usize>, free: usize, goal: usize, ranges: Ranges) -> Vec<usize> {
    if ranges.piece.is_none() {
        // Such a range can be cut at any page, so it counts as one mapping.
        let cut = (free / ranges.page).min(goal.div_ceil(ranges.page)) * ranges.page;
        let kept = pieces.drain(..).sum::<usize>() - cut;
        pieces.extend((kept > 0).then_some(kept));
        return Vec::from_iter((cut > 0).then_some(cut));
    }
    let (mut kept, mut cut) = (pieces.len(), 0);
    while kept > 0 && cut < goal && cut + pieces[kept - 1] <= free {
        kept -= 1;
        cut += pieces[kept];
    }
    pieces.split_off(kept)
}

impl<B: Backend> Drop for Core<B> {
    /// No buffer is left. This reads no descriptor, so damaged chunks go back too.
    fn drop(&mut self) {
        let state = self.state.lock();

        let backend = &self.source.backend;
        let mut fences = state.fenced.iter().flat_map(|block| &block.fences);
        let mut lanes = state.lanes.iter().flatten();
        let mut is_idle = || {
            !state.has_unordered_work
                && lanes.all(|entry| self.source.drain(&entry.lane.stream).is_ok())
                && fences.all(|(_, fence)| backend.wait(fence).is_ok())
        };
        // Leaking is the only safe answer if the device might still be at work.
        if state.reserved.now() > 0 && !is_idle() {
            return;
        }

        for (_, chunk) in state.heap.chunks() {
            let Backing { region, pieces, .. } = &chunk.data;
            // SAFETY: nothing can use the memory any more, and the device's work has ended. A range
            // is unmapped as it was mapped, and released only if all of that succeeded.
            _ = unsafe {
                if chunk.grows {
                    let unmap = |at, &size| backend.unmap(region, at, size).map(|()| at + size);
                    pieces.iter().try_fold(0, unmap).and_then(|_| backend.release_range(region))
                } else {
                    backend.release(region)
                }
            };
        }
    }
}
