//! Growing a range: at its end, or where pages were taken out of it. The callers hold the growth lock.

use super::{
    core::Core,
    grow::{Refusal, Spare},
    serve::Want,
    source::{Owned, with_smaller_sizes},
    state::{State, StoreOf},
    streams::{Lane, Side},
};
use crate::{
    arena::{Tile, padding},
    backend::{Backend, BackendError, Ranges},
};
use std::{ops::Range, sync::Arc};

/// The addresses that the small side reserves at a time.
const SMALL_SPAN: usize = 1 << 30;

/// Mapping costs time for each piece, but one live byte keeps a whole piece. So pieces are sized for a
/// full pool to have at least this many; `docs/performance.md` has the measurements.
const PIECES: usize = 2048;

/// Where in a range a request is to go, by address.
struct Site {
    chunk: usize,
    window: Range<usize>,
    /// The pages of the window that have to be mapped first.
    missing: Vec<Range<usize>>,
}

impl Site {
    fn cost(&self) -> usize {
        self.missing.iter().map(Range::len).sum()
    }
}

impl<B: Backend> Core<B> {
    pub fn grow_range(&self, want: &Want<'_, B>, ranges: Ranges) -> Result<(), Refusal> {
        let site = self.state.lock().cheapest_site(want, ranges.page);
        if let Some(site) = site {
            return self.map_site(want, site, ranges);
        }
        let needed = self.footprint(want.request).next_multiple_of(ranges.page);
        self.room(needed, ranges.page, None)?;
        let range =
            self.reserve_range(self.next_span(needed, want.side, ranges), needed, ranges)?;

        let mut state = self.state.lock();
        let chunk = state.add_range(range, true, want.side, ranges);
        let site = state.cheapest_site(want, ranges.page).expect("the new range has room");
        drop(state);
        self.map_site(want, site, ranges).inspect_err(|_| {
            if self.source.may_release(&want.source.stream) {
                _ = self.release_range_if_empty(chunk);
            }
        })
    }

    /// The size of a new range whose first block takes `needed` bytes, in whole pages.
    fn next_span(&self, needed: usize, side: Side, ranges: Ranges) -> usize {
        // Moving pages takes more addresses than there is memory.
        let useful = self.cap().most.saturating_mul(4);
        let most = ranges.span.min(if side == Side::Small { SMALL_SPAN } else { usize::MAX });
        let mut span = most.min(useful);
        if self.config.backend.address_limit.is_some() {
            // Each range doubles the pool, and more requests of this size leave none of it unused.
            let reserved = self.state.lock().reserved.now();
            span = span.min(reserved).max(self.step(side).min(useful)) / needed * needed;
        }
        (span / ranges.page * ranges.page).max(needed)
    }

    pub fn reserve_range(
        &self,
        preferred: usize,
        least: usize,
        ranges: Ranges,
    ) -> Result<Owned<B>, Refusal> {
        self.check_chunk_count()?;
        let reserve = |size| self.source.counted().reserve_range(size);
        let range = with_smaller_sizes(preferred, least, ranges.page, reserve);
        range.map(Arc::new).map_err(|error| Refusal::by_backend(error, least, None))
    }

    fn map_site(&self, want: &Want<'_, B>, site: Site, ranges: Ranges) -> Result<(), Refusal> {
        let (needed, Site { chunk, window, missing }) = (site.cost(), site);
        if needed == 0 {
            return Ok(());
        }
        let spare = Some(Spare { chunk, window });
        let room = self.room(needed, ranges.page, spare.clone())?;
        let step = self.step(want.side).next_multiple_of(ranges.page);
        let state = self.state.lock();
        let (range, len) =
            (Arc::clone(&state.heap.chunk(chunk).data.region), state.heap.chunk(chunk).len);
        let share = state.cap.most.min(self.config.backend.capacity) / PIECES;
        drop(state);
        let piece =
            ranges.piece.map(|most| (share / ranges.page * ranges.page).clamp(ranges.page, most));

        let mut pieces = Vec::new();
        let mut outcome = Ok(());
        for span in missing {
            // Only the end of a range grows by more than it must.
            let extra = match span.start == range.address + len {
                true => {
                    step.min(room).saturating_sub(needed).min(range.address + range.size - span.end)
                }
                false => 0,
            };
            outcome = outcome.and_then(|()| {
                self.map_span(&range, span, extra, (ranges.page, piece), &mut pieces)
            });
        }
        let outcome = outcome.map_err(|error| {
            let mapped: usize = pieces.iter().map(Range::len).sum();
            self.undo_mapping(&range, &mut pieces, want.source);
            Refusal::by_backend(error, needed - mapped, spare)
        });

        let mut state = self.state.lock();
        state.count_taken(pieces.iter().map(Range::len).sum());
        state.attach(chunk, &pieces, want.source);
        outcome
    }

    /// Maps `span`, and up to `extra` bytes after it, in pieces of at most `piece`. All of that is
    /// unmapped pages of `range`. What was mapped is added to `pieces`, also on failure.
    pub fn map_span(
        &self,
        range: &Owned<B>,
        span: Range<usize>,
        extra: usize,
        (page, piece): (usize, Option<usize>),
        pieces: &mut Vec<Range<usize>>,
    ) -> Result<(), BackendError> {
        let mut at = span.start;
        while at < span.end + extra {
            let wanted = (span.end + extra - at).min(piece.unwrap_or(usize::MAX));
            let least = span.end.saturating_sub(at).clamp(page, wanted);
            let map = |size| {
                // SAFETY: these are unmapped pages of the range, and only the growth lock's holder maps.
                unsafe { self.source.map(range, at - range.address, size) }.map(|()| size)
            };
            let size = match with_smaller_sizes(wanted, least, page, map) {
                Err(_) if at >= span.end => break,
                size => size?,
            };
            pieces.push(at..at + size);
            at += size;
            if size < wanted && at >= span.end {
                break;
            }
        }
        Ok(())
    }

    /// A request that failed must not keep the last of the device from others. What cannot be
    /// unmapped stays in `pieces`.
    pub fn undo_mapping(&self, range: &Owned<B>, pieces: &mut Vec<Range<usize>>, lane: &Lane<B>) {
        let may_release = !pieces.is_empty() && self.source.may_release(&lane.stream);
        while may_release
            && let Some(piece) = pieces.last()
            // SAFETY: this is one mapping that has just been made, and was never handed out.
            && unsafe { self.source.unmap(range, piece.start - range.address, piece.len()) }.is_ok()
        {
            pieces.pop();
        }
    }
}

impl<B: Backend> State<B> {
    /// The place that holds the request with the fewest new pages; of equals, the first.
    fn cheapest_site(&mut self, want: &Want<'_, B>, page: usize) -> Option<Site> {
        self.heap.enter(want.source.heap_lane(want.side));
        let (size, align) = (self.heap.block_size(want.request.size), want.request.align);
        let ranges = self.heap.chunks().filter(|(_, it)| it.grows && it.data.side == want.side);
        let mut best: Option<Site> = None;
        for chunk in ranges.map(|(index, _)| index).collect::<Vec<_>>() {
            let mut tiles = self.heap.openings(chunk);
            let range = self.heap.chunk(chunk);
            tiles.push((range.start + range.len..range.start + range.data.region.size, true));
            for run in tiles.chunk_by(|(left, _), (right, _)| left.end == right.start) {
                let pad = |start| padding::<StoreOf<B>>(start, align);
                let worst_pad = align.saturating_sub(self.heap.granule());
                // A block starts where a tile does, or ends where a free one does.
                let from_starts = run.iter().map(|(span, _)| (span.start, pad(span.start) + size));
                let from_ends =
                    run.iter().filter(|(_, is_hole)| !is_hole).filter_map(|(span, _)| {
                        Some((span.end.checked_sub(size + worst_pad)?, size + worst_pad))
                    });
                for (start, len) in from_starts.chain(from_ends) {
                    let window = start..start.saturating_add(len);
                    let Some(missing) = missing_pages(run, &window, range.start, page) else {
                        continue;
                    };
                    let site = Site { chunk, window, missing };
                    if best.as_ref().is_none_or(|best| site.cost() < best.cost()) {
                        best = Some(site);
                    }
                }
            }
        }
        best
    }
}

/// The pages of `run`'s holes that `window` touches, if it lies within the run. Pages count from `base`.
fn missing_pages(
    run: &[Tile],
    window: &Range<usize>,
    base: usize,
    page: usize,
) -> Option<Vec<Range<usize>>> {
    if window.start < run.first()?.0.start || window.end > run.last()?.0.end {
        return None;
    }
    let low = window.start - (window.start - base) % page;
    let high = base + (window.end - base).next_multiple_of(page);
    let touched = run[run.partition_point(|(span, _)| span.end <= low)..].iter();
    let holes = touched.take_while(|(span, _)| span.start < high).filter(|(_, is_hole)| *is_hole);
    Some(holes.map(|(span, _)| span.start.max(low)..span.end.min(high)).collect())
}
