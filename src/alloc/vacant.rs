//! Taking spare pages out of growable buffers' ranges, and vacant ranges from other streams.

use super::{
    chunks::{ChunkState, Excess},
    growth::Growth,
    recycle::PROBES,
    spare_pages::{Kind, Listed},
    stream::Stream,
};
use crate::backend::{Backend, BackendError};
use std::{collections::BTreeMap, sync::Arc};

/// Whose spare pages go back.
#[derive(Clone, Copy, PartialEq)]
pub enum Whose {
    /// Those of vacant ranges whose streams have no work pending.
    IdleVacant,
    /// Those of any range whose stream has no work pending.
    Idle,
    /// Like `Idle`, for a caller that has a moment to find out.
    Quiet,
    /// Those of any range. It blocks until their streams are done with them.
    All,
    /// Like `All`, in the ranges that this reservation has claimed. No other choice takes claimed pages.
    ClaimedBy(usize),
}

/// The range to take spare pages from after `previous`, with its stream heap: of anybody's, or of those that `claimant` has claimed.
fn next(
    chunks: &ChunkState,
    claimant: Option<usize>,
    previous: Option<Listed>,
) -> Option<(Listed, usize)> {
    let Some(claimant) = claimant else { return chunks.spare_pages().next(previous) };
    let before = |&end: &usize| chunks.reservations().range_with_spare(claimant, end);
    let first = before(&previous.map_or(usize::MAX, |listed| listed.chunk.0));
    std::iter::successors(first, before).find_map(|chunk| chunks.spare_pages().find(chunk))
}

/// Returns spare pages, and then the ranges that are left empty. Says how many bytes went back.
pub fn return_spare<B: Backend>(
    growth: &Growth<'_, B>,
    Excess { goal, spare, keeps, .. }: Excess,
    whose: Whose,
) -> Result<usize, BackendError> {
    let (core, mut by_stream) = (growth.core, BTreeMap::new());
    let claimant = if let Whose::ClaimedBy(heap) = whose { Some(heap) } else { None };
    let (mut locked, mut previous, mut total) = (core.heaps.lock(), None, 0);
    while total < goal
        && let Some((listed, heap)) = next(locked.blocks().chunk_state(), claimant, previous)
        && (whose != Whose::IdleVacant || !listed.has_block)
    {
        previous = Some(listed);
        if spare.as_ref().is_some_and(|spare| spare.chunk == listed.chunk.0) {
            continue;
        }
        let stream = Arc::clone(locked.blocks().streams().stream(heap));
        let memory = locked.blocks().chunks().detach_spare(listed.chunk.0, goal - total, claimant);
        if listed.has_block && memory.spans.is_empty() {
            // Nothing keeps the range from going back with its block, then.
            locked.blocks().chunks().end_detaching_spare(memory);
            continue;
        }
        total += memory.bytes();
        by_stream.entry(heap).or_insert((stream, Vec::new())).1.push(memory);
    }
    drop(locked);

    let mut outcome = Ok(());
    for (stream, detached) in by_stream.into_values() {
        let is_done = match whose {
            _ if outcome.is_err() => Ok(false),
            _ if detached.iter().all(|it| it.spans.is_empty()) => Ok(true),
            Whose::IdleVacant | Whose::Idle => {
                core.backend().fence_freed(&stream.queue).map(|it| it.is_none())
            }
            Whose::Quiet => core.device().turns_out_idle(&stream.queue),
            Whose::All | Whose::ClaimedBy(_) => {
                core.device().drain_freed(&stream.queue).map(|()| true)
            }
        };
        if let Err(error) = &is_done
            && *error != BackendError::Capturing
        {
            outcome = Err(error.clone());
        }
        for mut memory in detached {
            let may_go = is_done == Ok(true) && outcome.is_ok();
            if may_go {
                // SAFETY: the stream followed all work on these pages when they were detached, and has ended that.
                outcome = unsafe { core.pages.release_spans(&mut memory, keeps) };
            }
            total -= memory.bytes();
            let chunk = memory.chunk;
            // A range that has a block may go with that at any moment from now on.
            let is_vacant = core.heaps.lock().blocks().chunks().end_detaching_spare(memory);
            if is_vacant && may_go && outcome.is_ok() {
                outcome = release_if_empty(growth, chunk);
            }
        }
    }
    outcome.map(|()| total)
}

/// Returns the spare pages of a growable block of stream `home`, which the caller keeps.
pub fn return_own_spare<B: Backend>(
    Growth { core, .. }: &Growth<'_, B>,
    chunk: usize,
    home: &Stream<B>,
) -> Result<(), BackendError> {
    let mut memory = core.heaps.lock().blocks().chunks().detach_spare(chunk, usize::MAX, None);
    let drained =
        if memory.spans.is_empty() { Ok(()) } else { core.device().drain_freed(&home.queue) };
    // SAFETY: the home stream followed all work on these pages, and has been drained.
    let outcome = drained.and_then(|()| unsafe { core.pages.release_spans(&mut memory, false) });
    core.heaps.lock().blocks().chunks().end_detaching_spare(memory);
    outcome
}

/// Gives the addresses of a vacant range back, if it has no pages.
pub fn release_if_empty<B: Backend>(
    Growth { core, .. }: &Growth<'_, B>,
    chunk: usize,
) -> Result<(), BackendError> {
    let mut locked = core.heaps.lock();
    let is_empty = locked.blocks().arena().chunk(chunk).data.mapped_bytes() == 0;
    let Some(vacant) = is_empty.then(|| locked.blocks().chunks().take_vacant(chunk)).flatten()
    else {
        return Ok(());
    };
    drop(locked);
    // SAFETY: nothing of the range is mapped, and nobody can take it over any more.
    let outcome = unsafe { core.pages.release_range_if_empty(&core.heaps, chunk) };
    let mut locked = core.heaps.lock();
    if outcome.is_err() {
        locked.blocks().chunks().vacate(chunk, vacant.heap());
    }
    locked.blocks().chunks().let_go(vacant);
    outcome
}

/// Makes a vacant range of `size` the destination's, if it has none and a stream with no pending work has one.
pub fn steal<B: Backend>(
    Growth { core, .. }: &Growth<'_, B>,
    size: usize,
    destination: &Stream<B>,
) {
    let first = |from| {
        core.heaps
            .lock()
            .blocks()
            .chunk_state()
            .spare_pages()
            .first_vacant(Kind::unclaimed(size), from)
    };
    if first(destination.index).is_some_and(|(heap, _)| heap == destination.index) {
        return;
    }
    let mut from = 0;
    for _ in 0..PROBES {
        let mut locked = core.heaps.lock();
        let Some((heap, chunk)) =
            locked.blocks().chunk_state().spare_pages().first_vacant(Kind::unclaimed(size), from)
        else {
            return;
        };
        // It leaves the index before the fence is made, so that its own stream cannot use it again meanwhile.
        let vacant = locked.blocks().chunks().take_vacant(chunk).expect("it is listed");
        let source = Arc::clone(locked.blocks().streams().stream(heap));
        drop(locked);
        let is_done = matches!(core.backend().fence_freed(&source.queue), Ok(None));
        let mut locked = core.heaps.lock();
        locked.blocks().chunks().vacate(chunk, if is_done { destination.index } else { heap });
        locked.blocks().chunks().let_go(vacant);
        if is_done {
            return;
        }
        from = heap + 1;
    }
}
