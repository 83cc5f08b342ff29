//! Blocks that have a range of their own, and change size at its end.

use super::{
    core::Core,
    goals::{Grown, LongerGrowable},
    growth::Growth,
    handle::Allocation,
    mapping_sizes::MappingSizes,
    need::Need,
    reclaim::{self, Options},
    refusal::Refusal,
    request::Request,
    stream::Stream,
    vacant,
};
use crate::{
    backend::{Backend, BackendError, Ranges},
    error::Error,
};

pub fn ranges_of<B: Backend>(core: &Core<B>) -> Result<Ranges, Error> {
    core.config().backend.ranges.ok_or(BackendError::Unsupported("growable buffers").into())
}

/// The most that `count` growable blocks take from a reservation beyond their bytes, if each has `overhead`. Their pages are whole,
/// and no mapping can move that the reservation shares with the pool, or with one of its `ordinary` blocks.
pub fn rounding_of<B: Backend>(
    core: &Core<B>,
    (count, ordinary): (usize, usize),
    overhead: usize,
) -> usize {
    let Some(ranges) = core.config().backend.ranges.filter(|_| count > 0) else { return 0 };
    let mapping = MappingSizes::default().largest(ranges, 0, core.pages.ceiling());
    let ends = ordinary.saturating_add(1).saturating_mul(2 * mapping.unwrap_or(ranges.page));
    count.saturating_mul(ranges.page + overhead).saturating_add(ends)
}

/// Gives a growable block whose payload is at `address` room for `request.size` bytes, which is more than it has.
/// Where no budget counts them and they cost nothing, it gets up to `ahead` more.
///
/// `asker` is the stream of the handle that made it. If that is a reservation, it claims the pages.
#[inline]
pub fn grow<B: Backend>(
    block: &Allocation<B>,
    (address, asker): (usize, &Stream<B>),
    (request, ahead): (Request<'_>, usize),
    options: Options<'_>,
) -> Result<Grown, Error> {
    let (core, ranges) = (block.core(), ranges_of(block.core())?);
    let end = address + request.size;
    let goal =
        LongerGrowable { block: block.block(), holder: block.holder(), request, end, ranges };
    let may_be_quick = core.check_alive().is_ok()
        && !asker.is_reserving()
        && !(options.timeout.is_some() && core.has_waiters());
    // A refusal by a budget is counted, and so is left to the slow way.
    if may_be_quick
        && request.budget().is_none()
        && let Ok(Some(grown)) = goal.take_spare(core, ahead)
    {
        return Ok(grown);
    }
    grow_slowly(block, asker, &goal, options)
}

#[cold]
fn grow_slowly<B: Backend>(
    block: &Allocation<B>,
    asker: &Stream<B>,
    goal: &LongerGrowable<'_, B>,
    options: Options<'_>,
) -> Result<Grown, Error> {
    let (core, mut locked) = (block.core(), block.core().heaps.lock());
    let range = locked.blocks().arena().chunk(block.chunk());
    let size = goal.end.saturating_sub(range.start + range.len).next_multiple_of(goal.ranges.page);
    drop(locked);

    let request = Request { size, overhead: 0, ..goal.request };
    reclaim::serve(core, goal, &Need { home: asker, ..Need::plain(block.home(), request) }, options)
}

/// Makes a growable block whose payload is at `address` hold `size` bytes, which is no more than it has. Its whole pages
/// after those become spare, unless a graph uses the block or any is being captured. Returns the address at which the block
/// then ends.
///
/// With `returns`, or in a block that bypasses the pool, the spare pages then go to the backend, once the work on them has
/// ended.
///
/// # Safety
///
/// The caller has the block exclusively, and uses none of those pages until it has grown again.
pub unsafe fn shrink<B: Backend>(
    block: &Allocation<B>,
    (address, size): (usize, usize),
    returns: bool,
) -> Result<usize, Error> {
    let (core, page) = (block.core(), ranges_of(block.core())?.page);
    let mut locked = core.heaps.lock();
    let range = locked.blocks().arena().chunk(block.chunk());
    let (base, old_end, is_pooled) =
        (range.data.region.address, range.start + range.len, range.data.is_pooled);
    let (end, has_spare) =
        (base + (address + size - base).next_multiple_of(page), range.data.mapped_end() > old_end);
    drop(locked);

    let resize = |end| match core.lock().resize_growable(block.block(), block.holder(), end, size) {
        Err(Refusal::Failed(error)) => Err(error),
        // A budget refuses only growth.
        _ => Ok(end),
    };
    resize(old_end)?;
    if (end == old_end && !(returns && has_spare))
        || block.backend().keeper_of(&block.usage).is_some()
        || !core.device().may_release(block.stream())
    {
        return Ok(old_end);
    }
    core.device().follow_uses(block.stream(), &block.usage)?;
    core.device().before_free(block.stream());
    resize(end)?;
    let mut locked = core.heaps.lock();
    locked.blocks().chunks().list_spare(block.chunk(), block.home().index);
    locked.waiters().wake_pool();
    drop(locked);
    if returns || !is_pooled {
        vacant::return_own_spare(&Growth::lock(core), block.chunk(), block.home())?;
    }
    Ok(end)
}
