//! Blocks that have a range of their own, and change size by mapping and unmapping its end.

use super::{
    Error, Reason, Shortage,
    allocation::Allocation,
    core::{Core, Request},
    explain::Cause,
    grow::Refusal,
    serve::Want,
    state::{Grant, StoreOf},
    streams::{Lane, Side},
};
use crate::{
    arena::padding,
    backend::{Backend, BackendError, Ranges, Resource},
    block::Store,
};
use std::{ops::Range, sync::Arc};

impl<B: Backend> Core<B> {
    fn any_ranges(&self) -> Result<Ranges, Error> {
        self.config.backend.ranges.ok_or(BackendError::Unsupported("growable buffers").into())
    }

    /// An empty block that can grow to `most`.
    pub fn alloc_growable(&self, lane: &Lane<B>, most: Request) -> Result<Grant<B>, Error> {
        let ranges = self.any_ranges()?;
        let empty = Request { size: 0, ..most };
        let want = Want { is_alone: true, ..Want::plain(lane, empty, Side::Main) };
        let first_page =
            Request { size: StoreOf::<B>::HEADER.next_multiple_of(ranges.page), ..most };
        let mut outcome = self.with_growth(&Want { request: first_page, ..want }, || {
            let span = self.footprint(most).next_multiple_of(ranges.page);
            let range =
                self.reserve_range(span, span, ranges).map_err(|refusal| match refusal {
                    Refusal::Short { cause, .. } if !self.could_reserve(span, cause) => {
                        Refusal::Hopeless(cause)
                    }
                    refusal => refusal,
                })?;
            // Only an inline descriptor takes any memory yet.
            let front = padding::<StoreOf<B>>(range.address, most.align) + StoreOf::<B>::HEADER;
            let chunk = self.state.lock().add_range(range, false, Side::Main, ranges);
            let mapped = self.map_up_to(chunk, front, lane, ranges);
            let mut state = self.state.lock();
            match mapped {
                Ok(len) => Ok(state.grant_huge(chunk, len, &want)),
                Err(refusal) => {
                    // It becomes an ordinary range, with whatever could not be unmapped.
                    let pieces = state.heap.data_mut(chunk).take_mappings();
                    state.heap.let_grow(chunk);
                    state.attach(chunk, &pieces, lane);
                    drop(state);
                    _ = self.source.may_release(&lane.stream)
                        && self.release_range_if_empty(chunk).is_ok();
                    Err(refusal)
                }
            }
        });
        if let Err(Error::OutOfMemory(report)) = &mut outcome
            && ((report.cause, report.reason) == (Shortage::Backend, Reason::TooLarge)
                || report.exhausted == Some(Resource::Addresses))
        {
            // What it could not have is its addresses.
            report.requested = most.size;
        }
        outcome
    }

    /// Whether a range of `span` bytes that was refused for `cause` could be had once others are gone.
    fn could_reserve(&self, span: usize, cause: Cause) -> bool {
        cause == Cause::Exhausted(Resource::Mappings)
            || self.config.backend.address_limit.is_some_and(|limit| span <= limit)
    }

    /// Gives a growable block at `address` room for `size` bytes.
    pub fn grow_block(
        &self,
        block: &Allocation<B>,
        address: usize,
        request: Request,
    ) -> Result<(), Error> {
        let (ranges, chunk, lane) = (self.any_ranges()?, block.block.tag.chunk(), block.home());
        let state = self.state.lock();
        let backing = &state.heap.chunk(chunk).data;
        let (front, mapped_end) = (address - backing.region.address, backing.mapped_end());
        drop(state);
        // Free blocks are no use to it, so what it lacks is whole pages.
        let more =
            (address + request.size).saturating_sub(mapped_end).next_multiple_of(ranges.page);
        if more > 0 {
            let want = Want::plain(lane, Request { size: more, ..request }, Side::Main);
            let grown = self
                .with_growth(&want, || self.map_up_to(chunk, front + request.size, lane, ranges));
            if let Err(error) = grown {
                // Pages that could not be unmapped again stay the block's.
                _ = self.note_size(block, None);
                return Err(error);
            }
        }
        self.conclude(self.note_size(block, Some(request.size)))
    }

    /// Makes a growable block at `address` hold `size` bytes, and returns the pages after those. It
    /// keeps them while a graph uses it or any is being captured. The caller concludes.
    pub fn shrink_block(
        &self,
        block: &Allocation<B>,
        address: usize,
        size: usize,
    ) -> Result<(), Error> {
        let (chunk, home, backend) = (block.block.tag.chunk(), block.home(), block.backend());
        self.note_size(block, Some(size))?;
        let mut state = self.state.lock();
        let backing = state.heap.data_mut(chunk);
        let (range, rest) = (Arc::clone(&backing.region), address + size..backing.mapped_end());
        let spare = backing.mappings.as_ref().and_then(|it| it.whole_within(rest, usize::MAX));
        drop(state);
        let Some(spare) = spare else { return Ok(()) };
        if backend.keeper_of(&block.usage).is_some() || !self.source.may_release(&home.stream) {
            return Ok(());
        }
        self.source.drain(&home.stream)?;
        backend.fences_of(&block.usage)?.iter().try_for_each(|(_, fence)| backend.wait(fence))?;

        // The heap must never hold more than is reserved, so the block shrinks first.
        let mappings = |edit: &mut dyn FnMut(&mut super::mappings::Mappings)| {
            self.state.lock().heap.data_mut(chunk).mappings.iter_mut().for_each(edit);
            self.note_size(block, None)
        };
        let mut pieces = Vec::new();
        let mut outcome = mappings(&mut |all| pieces = all.remove(spare.clone()));
        while outcome.is_ok()
            && let Some(piece) = pieces.last()
        {
            // SAFETY: these pages are past the block's end, and all work on the block has ended.
            match unsafe { self.source.unmap(&range, piece.start - range.address, piece.len()) } {
                Ok(()) => self.state.lock().count_returned(pieces.pop().map_or(0, |it| it.len())),
                Err(error) => outcome = Err(error.into()),
            }
        }
        let kept = mappings(&mut |all| pieces.drain(..).for_each(|piece| all.insert(piece)));
        outcome.and(kept)
    }

    /// Maps a range from its start up to at least `len`, page by page, and says how much is mapped.
    fn map_up_to(
        &self,
        chunk: usize,
        len: usize,
        lane: &Lane<B>,
        ranges: Ranges,
    ) -> Result<usize, Refusal> {
        let state = self.state.lock();
        let backing = &state.heap.chunk(chunk).data;
        let (range, start) = (Arc::clone(&backing.region), backing.mapped_end());
        drop(state);
        let span = start..(range.address + len.next_multiple_of(ranges.page)).max(start);
        self.check_possible(span.end - range.address)?;
        self.room(span.len(), ranges.page, None)?;

        let (mut pieces, piece) = (Vec::new(), ranges.piece.map(|_| ranges.page));
        let outcome = self.map_span(&range, span.clone(), 0, (ranges.page, piece), &mut pieces);
        let mapped = |pieces: &[Range<usize>]| pieces.iter().map(Range::len).sum::<usize>();
        let outcome = outcome.map_err(|error| {
            let missing = span.len() - mapped(&pieces);
            self.undo_mapping(&range, &mut pieces, lane);
            Refusal::by_backend(error, missing, None)
        });
        let mut state = self.state.lock();
        state.count_taken(mapped(&pieces));
        let mappings = state.heap.data_mut(chunk).mappings.as_mut().expect("it is a range");
        pieces.into_iter().for_each(|piece| mappings.insert(piece));
        outcome.map(|()| span.end - range.address)
    }

    /// Makes a growable block's descriptor span its mapped pages, and say what is `requested` now.
    fn note_size(&self, block: &Allocation<B>, requested: Option<usize>) -> Result<(), Error> {
        let (held, local, mut state) = (block.block, block.home().pool.local(), self.state.lock());
        local.inspect(|local| local.settle(&mut state));
        let end = state.heap.chunk(held.tag.chunk()).data.mapped_end();
        let (old, new) = state.heap.resize_huge(held.id, held.tag, end, requested)?;
        state.load.sub(old.size, old.requested);
        state.load.add(new.size, new.requested);
        Ok(())
    }
}
