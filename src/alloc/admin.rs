//! Calls on a whole pool: looking into it, trimming it, and changing its limits.

use super::{
    allocator::Allocator,
    budget::{BudgetNode, BudgetUsage},
    chunks::Excess,
    config::{Cap, ThreadSettings},
    core::Core,
    growth::Growth,
    handle::Allocation,
    recycle, reports, steal,
    stream::Stream,
    stream_heaps::UNUSED,
    vacant::{self, Whose},
};
use crate::{
    backend::{Backend, BackendError},
    block::Descriptor,
    error::{Error, Holding},
};
use std::sync::Arc;

pub fn reserved_bytes<B: Backend>(core: &Core<B>) -> usize {
    core.pages.reserved()
}

pub fn contains<B: Backend>(core: &Core<B>, address: usize) -> bool {
    let mut locked = core.heaps.lock();
    let mut regions = locked.blocks().arena().chunks().map(|(_, chunk)| &chunk.data.region);
    regions.any(|region| address.wrapping_sub(region.address) < region.size)
}

pub fn descriptors<B: Backend>(core: &Core<B>) -> Vec<Descriptor> {
    core.heaps.lock().snapshot(true).blocks.arena().descriptors()
}

pub fn holdings<B: Backend>(core: &Core<B>) -> Vec<Holding> {
    reports::holdings(&mut core.heaps.lock().snapshot(false), None, usize::MAX)
}

pub fn reset_peaks<B: Backend>(core: &Core<B>) {
    core.heaps.lock().reset_peaks();
    core.pages.reset_peak();
}

pub fn is_closed<B: Backend>(core: &Core<B>) -> bool {
    core.heaps.lock().is_closed()
}

pub fn streams<B: Backend>(core: &Core<B>) -> Vec<Arc<Stream<B>>> {
    Vec::from_iter(core.heaps.lock().blocks().streams().streams().cloned())
}

/// Blocks until the work on each of the pool's streams has ended, unless a capture forbids that.
pub fn drain_streams<B: Backend>(core: &Core<B>) -> Result<(), BackendError> {
    streams(core).iter().try_for_each(|stream| {
        core.device().check_may_release(&stream.queue)?;
        core.device().drain(&stream.queue)
    })
}

pub fn thread_settings<B: Backend>(core: &Core<B>) -> ThreadSettings {
    core.local().map_or(core.config().per_thread, |local| local.own().settings())
}

pub fn configure_thread<B: Backend>(core: &Core<B>, settings: ThreadSettings) {
    core.local().inspect(|local| local.own().configure(settings));
}

pub fn thread_cached_bytes<B: Backend>(core: &Core<B>) -> usize {
    core.lock().with_cache(|cache, _| cache.small.bytes()).unwrap_or(0)
}

pub fn flush_thread_cache<B: Backend>(core: &Core<B>) -> usize {
    let bytes = core.lock().with_cache(|cache, blocks| cache.drain(blocks));
    core.report();
    bytes.unwrap_or(0)
}

pub fn budget_usage<B: Backend>(core: &Core<B>, budget: &BudgetNode) -> BudgetUsage {
    core.heaps.lock().accounts().usage(budget)
}

/// The innermost budget that a block counts against.
pub fn budget_of<B: Backend>(block: &Allocation<B>) -> Option<Arc<BudgetNode>> {
    block.core().heaps.lock().accounts().budget_of(block.holder())
}

pub fn set_budget_limit<B: Backend>(
    core: &Core<B>,
    budget: &Arc<BudgetNode>,
    limit: usize,
) -> Result<(), Error> {
    core.heaps
        .lock()
        .accounts()
        .set_limit(budget, limit)
        .map_err(|held| Error::LimitTooLow { limit, held })
}

/// Makes the budgets around an admission's count only what it holds from now on.
pub fn end_prepayment<B: Backend>(core: &Core<B>, budget: &Arc<BudgetNode>) {
    core.heaps.lock().accounts().set_prepaid(budget, false);
}

/// The cap on the reserved bytes now, if there is one.
pub fn limit<B: Backend>(core: &Core<B>) -> Option<usize> {
    Some(core.pages.allowance(core.pages.cap())).filter(|&bytes| bytes < usize::MAX)
}

/// Changes the limit, and trims the pool to it if need be.
pub fn set_limit<B: Backend>(allocator: &Allocator<B>, cap: Cap) -> Result<(), Error> {
    while_trimming(allocator, |growth, stream| {
        let (pages, limit) = (&growth.core.pages, growth.core.pages.allowance(cap));
        if pages.reserved() > limit {
            trim(growth, stream, limit)?;
        }
        match pages.reserved() {
            held if held > limit => return Err(Error::LimitTooLow { limit, held }),
            _ => pages.set_cap(&growth.lock, cap),
        }
        growth.core.heaps.lock().waiters().wake_all();
        Ok(())
    })
}

/// Returns idle memory until at most `target` bytes are reserved or none is left, and says how much that was.
pub fn trim_to<B: Backend>(allocator: &Allocator<B>, target: usize) -> Result<usize, Error> {
    while_trimming(allocator, |growth, stream| trim(growth, stream, target))
}

pub(super) fn trim<B: Backend>(
    growth: &Growth<'_, B>,
    stream: &Stream<B>,
    target: usize,
) -> Result<usize, Error> {
    let core = growth.core;
    core.check_awake()?;
    let excess = || core.pages.reserved().saturating_sub(target);
    if target > 0 && excess() == 0 {
        return Ok(0);
    }
    core.device().check_may_release(&stream.queue)?;
    core.heaps.lock().for_each_cache(|cache, blocks| _ = cache.drain(blocks));
    // The rest of a chunk of uploads would be of no use to a trim, and outputs would be put there.
    match core.config().backend.binds_whole_chunks {
        true => steal::chunks(growth, stream),
        false => steal::everything(growth, stream, None),
    }?;
    let goal = || Excess::to_trim(if target == 0 { usize::MAX } else { excess() });
    let of_blocks =
        core.pages.return_idle(&growth.lock, &core.heaps, (stream.index, &stream.queue), goal())?;
    Ok(of_blocks + vacant::return_spare(growth, goal(), Whose::All)?)
}

/// A value that differs from the last call's if blocks have been allocated or freed since, or memory reserved or set aside.
pub fn activity<B: Backend>(core: &Core<B>) -> impl PartialEq + Copy + use<B> {
    let mut locked = core.heaps.lock();
    locked.for_each_cache(|_, _| ());
    (locked.blocks().activity(), locked.blocks().admitted_bytes(), core.pages.reserved())
}

/// Returns the idle memory of the streams that have no work pending, and says whether that was all of them. It makes no stream
/// wait, since any stream's own thread may be about to capture it.
pub fn return_idle_pages<B: Backend>(core: &Core<B>) -> Result<bool, Error> {
    let work = || {
        let (growth, home) = (Growth::lock(core), core.backend().home_stream());
        core.check_alive()?;
        core.device().check_may_release(&home)?;
        core.heaps.lock().for_each_cache(|cache, blocks| _ = cache.drain(blocks));
        recycle::free_passed(&growth, true);
        let all = || Excess::to_trim(usize::MAX);
        let sources = core.heaps.lock().blocks().streams().richest_sources(usize::MAX);
        let mut is_done = core.heaps.lock().deferred().bytes() == 0;
        for (heap, queue) in
            sources.iter().map(|it| (it.index, &*it.queue)).chain([(UNUSED, &home)])
        {
            if core.device().turns_out_idle(queue)? {
                core.pages.return_idle(&growth.lock, &core.heaps, (heap, queue), all())?;
            } else {
                is_done = false;
            }
        }
        vacant::return_spare(&growth, all(), Whose::Quiet)?;
        is_done &= core.heaps.lock().blocks().chunk_state().spare_pages().next(None).is_none();
        steal::forget_spent_streams(&growth);
        Ok(is_done)
    };
    core.finish(work())
}

pub(super) fn while_trimming<B: Backend, T>(
    allocator: &Allocator<B>,
    work: impl FnOnce(&Growth<'_, B>, &Stream<B>) -> Result<T, Error>,
) -> Result<T, Error> {
    let core = allocator.pool();
    core.finish(allocator.on_base(|stream| {
        let growth = Growth::lock(core);
        let outcome = work(&growth, stream);
        steal::forget_spent_streams(&growth);
        outcome
    }))
}
