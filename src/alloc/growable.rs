//! Blocks that have a range of their own, and change size by mapping and unmapping its end.

use super::{
    chunks::Detached,
    core::Core,
    goals::LongerGrowable,
    handle::Allocation,
    need::Need,
    reclaim::{self, Options},
    refusal::Refusal,
    request::Request,
};
use crate::{
    backend::{Backend, BackendError, Ranges},
    error::Error,
};
use std::sync::Arc;

pub fn ranges_of<B: Backend>(core: &Core<B>) -> Result<Ranges, Error> {
    core.config().backend.ranges.ok_or(BackendError::Unsupported("growable buffers").into())
}

/// Gives a growable block whose buffer is at `address` room for `request.size` bytes. Returns the address from which
/// its bytes are known to be zero, which may be past its end.
pub fn grow<B: Backend>(
    block: &Allocation<B>,
    address: usize,
    request: Request<'_>,
    options: Options<'_>,
) -> Result<usize, Error> {
    let (core, end) = (block.core(), address + request.size);
    let (ranges, mut locked) = (ranges_of(core)?, core.heaps.lock());
    let backing = &locked.blocks().arena().chunk(block.chunk()).data;
    let (len, pages) = (
        end - backing.region.address,
        end.saturating_sub(backing.mapped_end()).next_multiple_of(ranges.page),
    );
    let fresh_from =
        if core.config().backend.is_zeroed { backing.mapped_end() } else { usize::MAX };
    drop(locked);
    let goal = LongerGrowable {
        block: block.block(),
        holder: block.holder(),
        size: request.size,
        len,
        ranges,
    };
    reclaim::serve(
        core,
        &goal,
        &Need::plain(block.home(), Request { size: pages, ..request }),
        options,
    )?;
    Ok(fresh_from)
}

/// Makes a growable block hold `size` bytes, which is no more than it has, and keeps its pages.
pub fn truncate<B: Backend>(block: &Allocation<B>, size: usize) -> Result<(), Error> {
    resize(block, Some(size))
}

fn resize<B: Backend>(block: &Allocation<B>, requested: Option<usize>) -> Result<(), Error> {
    match block.core().lock().resize_growable(block.block(), block.holder(), requested) {
        Err(Refusal::Failed(error)) => Err(error),
        // A budget refuses only growth.
        _ => Ok(()),
    }
}

/// Returns the whole pages of a growable block from address `end` on. It keeps them while a graph uses the block or
/// any is being captured.
///
/// # Safety
///
/// The caller has the block exclusively, and uses none of those bytes until it has grown again.
pub unsafe fn release_from<B: Backend>(block: &Allocation<B>, end: usize) -> Result<(), Error> {
    let (core, chunk, backend) = (block.core(), block.chunk(), block.backend());
    let mut locked = core.heaps.lock();
    let backing = &locked.blocks().arena().chunk(chunk).data;
    let (region, rest) = (Arc::clone(&backing.region), end..backing.mapped_end());
    let spare = locked.blocks().chunks().mappings(chunk).whole_within(rest, usize::MAX);
    drop(locked);
    let Some(spare) = spare else { return Ok(()) };
    if backend.keeper_of(&block.usage).is_some() || !core.device().may_release(block.stream()) {
        return Ok(());
    }
    core.device().drain(block.stream())?;
    backend.fences_of(&block.usage)?.iter().try_for_each(|(_, fence)| backend.wait(fence))?;

    // The arena must never hold more than is reserved, so the block shrinks first.
    let spans = core.heaps.lock().blocks().chunks().mappings(chunk).remove(spare);
    let mut memory = Detached { chunk, region, is_range: true, spans };
    // SAFETY: these pages are past the block's end, and all work on the block has ended.
    let outcome = resize(block, None)
        .and_then(|()| Ok(unsafe { core.pages.release_spans(&mut memory, false) }?));
    let mut locked = core.heaps.lock();
    memory.spans.into_iter().for_each(|kept| locked.blocks().chunks().mappings(chunk).insert(kept));
    drop(locked);
    outcome.and(resize(block, None))
}
