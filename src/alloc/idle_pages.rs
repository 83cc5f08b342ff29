//! Choosing the idle pages that go back, so that a request can have them mapped where it needs them.

use super::{
    chunk_sizes,
    chunks::{Excess, Least},
    core::Core,
    exchange::{Exchange, Side},
    growth::Growth,
    need::Need,
    refusal::{Refusal, Spare},
    steal,
    steal::WORKING_SETS,
    stream::SizePool,
    stream::Stream,
    vacant::{self, Whose},
};
use crate::backend::{Backend, BackendError};

/// With this much more than its working sets, a pool makes the host wait for the work on spare pages.
const WORTH_A_WAIT: usize = 1 << 30;

/// Returns as many of the other side's idle pages as the request is about to map, if that takes no wait. A pool that
/// has far more than its peak returns spare pages in any case.
pub fn exchange<B: Backend>(
    growth @ Growth { core, lock }: &Growth<'_, B>,
    need: &Need<'_, B>,
    side: Side,
) -> Result<(), Refusal> {
    let (size, own) = (need.request.size, (need.source.index, &*need.source.queue));
    if size == 0 || need.pool == SizePool::Small || need.bypasses {
        return Ok(());
    }
    // Each range keeps the pages of the longest buffer that it has had, which could add up to many times what is ever live.
    let peak = core.lock().blocks().load().live.peak().saturating_add(size);
    if core.pages.reserved() > peak.saturating_mul(WORKING_SETS) {
        let goal = core.pages.reserved() - peak * (WORKING_SETS - 1);
        let whose = if goal > peak.saturating_add(WORTH_A_WAIT) { Whose::All } else { Whose::Idle };
        if vacant::return_spare(growth, Excess::to_move(goal, None), whose)? > 0 {
            return Ok(());
        }
    }
    let (exchange, may_take) = lock.exchange.get().after_need_of(side);
    lock.exchange.set(exchange);
    // The free end that a range has grown ahead by is not worth moving.
    let is_mostly_idle = || {
        core.lock().merge_large(need.request);
        let free = core.heaps.lock().blocks().streams().large_bytes(own.0);
        free >= core.pages.reserved() / 4 && free > 0
    };
    let excess = Excess::to_move(size, None);
    let returned = match side {
        _ if !may_take => 0,
        Side::Blocks => vacant::return_spare(growth, excess, Whose::IdleVacant)?,
        Side::Growables
            if is_mostly_idle() && matches!(core.backend().fence_freed(own.1), Ok(None)) =>
        {
            core.pages.return_idle(lock, &core.heaps, own, excess)?
        }
        Side::Growables => 0,
    };
    if returned > 0 {
        lock.exchange.set(Exchange::OnlyTo(side));
    }
    Ok(())
}

/// The bytes that should go back before a pool whose chunks fit their requests grows for `need`.
pub fn excess_of_chunks<B: Backend>(core: &Core<B>, need: &Need<'_, B>) -> usize {
    if !core.config().fits_chunks {
        return 0;
    }
    let (live, size) = (core.heaps.lock().blocks().load().live, need.request.size);
    let most = chunk_sizes::most_reserved(live.peak().max(live.now() + size), core.pages.ceiling());
    (core.pages.reserved() + size).saturating_sub(most)
}

/// Returns about `excess` bytes of chunks that are all free.
pub fn return_chunks<B: Backend>(
    growth @ Growth { core, lock }: &Growth<'_, B>,
    source: &Stream<B>,
    excess: usize,
) -> Result<(), BackendError> {
    core.heaps.lock().for_each_cache(|cache, blocks| _ = cache.drain(blocks));
    steal::chunks(growth, source)?;
    let own = (source.index, &*source.queue);
    core.pages.return_idle(lock, &core.heaps, own, Excess::to_trim(excess)).map(drop)
}

/// Returns about `missing` idle bytes, other than `spare`, and says whether anything went back.
pub fn return_under_pressure<B: Backend>(
    growth @ Growth { core, lock }: &Growth<'_, B>,
    &Need { source, home, .. }: &Need<'_, B>,
    missing: usize,
    spare: Option<&Spare>,
) -> Result<bool, BackendError> {
    lock.mapping_sizes.borrow_mut().note_pressure();
    let excess = |spare: Option<&Spare>| Excess::to_move(missing, spare.cloned());
    // Where holes are many, larger blocks go first. Those that may hold no whole page are looked at last.
    let return_blocks = |heap, spare| {
        for least in [Least::PricedTwoPages].into_iter().chain([4, 2, 1].map(Least::Pages)) {
            let (own, excess) = ((heap, &*source.queue), Excess { least, ..excess(spare) });
            if let returned @ 1.. = core.pages.return_idle(lock, &core.heaps, own, excess)? {
                return Ok(returned);
            }
        }
        Ok::<_, BackendError>(0)
    };
    let ranges = || core.heaps.lock().blocks().arena().chunk_count();
    let ranges_before = ranges();
    // Spare pages go first, since they leave no holes. A spared mapping may be larger than the request needs, and without
    // those pages a chunk of less than whole pages may fit.
    Ok(vacant::return_spare(growth, excess(spare), Whose::All)? > 0
        || ranges() < ranges_before
        || return_blocks(source.index, spare)? > 0
        || (spare.is_some() && return_blocks(source.index, None)? > 0)
        || (home.is_reserving()
            && (vacant::return_spare(growth, excess(spare), Whose::ClaimedBy(home.index))? > 0
                || return_blocks(home.index, spare)? > 0
                || (spare.is_some() && return_blocks(home.index, None)? > 0))))
}
