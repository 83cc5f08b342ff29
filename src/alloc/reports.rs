//! Saying where a pool's memory is, and why a request did not fit.

use super::{
    budget::BudgetNode, config::StoreOf, core::Core, heaps::Snapshot, refusal::Cause, stats::Stats,
};
use crate::{
    backend::Backend,
    block::{BlockKind, BlockState, Corruption, Store},
    error::{BadFree, Error, Holding, OutOfMemory, Reason, Shortage},
};
use std::{ops::Range, sync::Arc};

/// How many holders a refusal names.
const HOLDERS: usize = 5;

/// The figures that cost the same in any pool. The metadata is left out.
fn figures<B: Backend>(core: &Core<B>, pool: &mut Snapshot<'_, B>) -> Stats {
    let (load, reserved, peak_reserved) =
        (*pool.blocks.load(), core.pages.reserved(), core.pages.peak_reserved());
    let (quarantined_bytes, lost_bytes) =
        (pool.blocks.quarantined_bytes(), pool.blocks.lost_bytes());
    let held = core.pages.held();
    let growables = *pool.blocks.growables();
    Stats {
        staged_bytes: core.staged_bytes.load(std::sync::atomic::Ordering::Relaxed),
        live_blocks: load.blocks as usize,
        live_bytes: load.live.now(),
        requested_bytes: load.requested.now(),
        growable_bytes: growables.live.now(),
        page_rounding_bytes: growables.live.now() - growables.requested.now(),
        reserved_bytes: reserved,
        sleeping_bytes: if core.device().is_asleep() { core.pages.sleeping_bytes() } else { 0 },
        idle_bytes: held - load.live.now() - pool.deferred_bytes - quarantined_bytes - lost_bytes,
        quarantined_bytes,
        cached_bytes: pool.cached_bytes,
        fenced_bytes: pool.deferred_bytes,
        lost_bytes,
        peak_live_bytes: load.live.peak().min(peak_reserved),
        peak_requested_bytes: load.requested.peak().min(peak_reserved),
        peak_reserved_bytes: peak_reserved,
        largest_free_block: pool
            .blocks
            .streams()
            .largest_free()
            .saturating_sub(StoreOf::<B>::HEADER),
        chunks: pool.blocks.arena().chunk_count(),
        backend_calls: core.pages.device().calls(),
        metadata_bytes: 0,
        waiting_requests: 0,
        corrupt_blocks: pool.blocks.arena().damage().blocks(),
    }
}

pub fn stats<B: Backend>(core: &Core<B>) -> Stats {
    let mut locked = core.heaps.lock();
    let waiting_requests = locked.waiters().len();
    let mut pool = locked.snapshot(true);
    Stats { metadata_bytes: pool.metadata_bytes(), waiting_requests, ..figures(core, &mut pool) }
}

/// Up to `most` of the largest holdings, of the whole pool or within a budget.
pub fn holdings<B: Backend>(
    pool: &mut Snapshot<'_, B>,
    within: Option<&BudgetNode>,
    most: usize,
) -> Vec<Holding> {
    pool.flush_holders();
    let load = pool.blocks.load();
    pool.holders.largest(within, most, (load.blocks as usize, load.requested.now()))
}

/// Verifies every guard, link, bin and counter, and reports newly found damage.
pub fn check<B: Backend>(core: &Core<B>) -> Result<(), Corruption> {
    let mut locked = core.heaps.lock();
    let pool = locked.snapshot(true);
    pool.blocks.find_damage();
    let verdict = pool.blocks.check(pool.cached_bytes, core.pages.held());
    drop(pool);
    drop(locked);
    core.report();
    verdict
}

/// What is known of a request that the pool could not grow for.
#[derive(Clone, Copy)]
pub struct Shortfall {
    pub requested: usize,
    pub cause: Cause,
    /// It would not fit an empty pool.
    pub is_hopeless: bool,
    pub may_release: bool,
    pub keeps_apart: bool,
    /// The idle bytes of the admission that it belongs to.
    pub own_admitted: usize,
}

impl Shortfall {
    /// Of a request that has nothing unusual about it.
    pub fn plain(requested: usize, cause: Cause, is_hopeless: bool) -> Self {
        Self {
            requested,
            cause,
            is_hopeless,
            may_release: true,
            keeps_apart: false,
            own_admitted: 0,
        }
    }
}

#[cold]
pub fn out_of_memory<B: Backend>(core: &Core<B>, shortfall: Shortfall) -> OutOfMemory {
    let Shortfall { requested, cause, is_hopeless, may_release, keeps_apart, own_admitted } =
        shortfall;
    let (cause, exhausted) = match cause {
        Cause::Limit => (Shortage::Limit, None),
        Cause::Memory => (Shortage::Backend, None),
        Cause::Exhausted(resource) => (Shortage::Backend, Some(resource)),
    };
    let (device, cap) = (core.backend().free_and_total(), core.pages.cap());
    let limit = core.pages.allowance(cap);
    let (mut report, private_bytes) = describe(core, requested, cause, None, device);
    report.limit = (limit < usize::MAX).then_some(limit);
    report.exhausted = exhausted;

    let (free, total) = device.unwrap_or((0, 0));
    let room = match cause {
        Shortage::Limit => limit.saturating_sub(report.reserved_bytes),
        _ => free,
    };
    // A sleeping pool's idle bytes have no memory.
    let idle = report.idle_bytes - private_bytes + report.fenced_bytes + own_admitted;
    let with_idle = room.saturating_add(if core.device().is_asleep() { 0 } else { idle });
    let leaves_free = cap.leave_free.is_some();
    let others = total.saturating_sub(free).saturating_sub(report.reserved_bytes);
    report.reason = match () {
        _ if is_hopeless => Reason::TooLarge,
        // The remaining reasons are about memory.
        _ if exhausted.is_some() => Reason::Full,
        _ if keeps_apart && report.largest_free_block >= requested => Reason::KeptApart,
        _ if with_idle >= requested && room < requested && may_release => Reason::Fragmented,
        _ if with_idle >= requested && room < requested => Reason::Capturing,
        _ if with_idle < requested && with_idle + report.graph_bytes >= requested => Reason::Graphs,
        _ if with_idle < requested && with_idle + report.admitted_bytes >= requested => {
            Reason::Admissions
        }
        // Some rounding there always is. It is the cause only where it is a good part of the live bytes.
        _ if with_idle + report.page_rounding_bytes >= requested
            && report.page_rounding_bytes > report.live_bytes / 4 =>
        {
            Reason::PageRounding
        }
        _ if (cause == Shortage::Backend || leaves_free)
            && others > 0
            && with_idle.saturating_add(others) >= requested =>
        {
            Reason::OtherUsers
        }
        _ => Reason::Full,
    };
    report
}

/// The report on `more` bytes that `budget` has no room for. With them the buffer would have `whole`.
#[cold]
pub fn over_budget<B: Backend>(
    core: &Core<B>,
    budget: &BudgetNode,
    more: usize,
    whole: usize,
) -> OutOfMemory {
    let limit = budget.limit();
    // Room in the budget would not help, so nothing should be evicted or waited for.
    if whole > core.pages.ceiling() && whole <= limit {
        let cause = if whole > core.pages.cap().most { Cause::Limit } else { Cause::Memory };
        return out_of_memory(core, Shortfall::plain(more, cause, true));
    }
    let (report, _) =
        describe(core, more, Shortage::Budget, Some(budget), core.backend().free_and_total());
    OutOfMemory {
        reason: if whole > limit { Reason::TooLarge } else { Reason::Full },
        limit: Some(limit),
        budget: Some(Arc::clone(budget.name())),
        ..report
    }
}

/// The figures of a report, and the part of its idle bytes that graph pools and reservations hold.
fn describe<B: Backend>(
    core: &Core<B>,
    requested: usize,
    cause: Shortage,
    budget: Option<&BudgetNode>,
    device: Option<(usize, usize)>,
) -> (OutOfMemory, usize) {
    let mut locked = core.heaps.lock();
    // One tenant's refusals must not empty the caches of the others.
    let mut pool = locked.snapshot(budget.is_none());
    let (stats, free) = (figures(core, &mut pool), pool.blocks.streams().free_bytes());
    let admitted_bytes = pool.blocks.admitted_bytes();
    let report = OutOfMemory {
        requested,
        cause,
        reason: Reason::Full,
        exhausted: None,
        could_use_ranges: core.config().ranges.is_none() && core.config().backend.ranges.is_some(),
        limit: None,
        budget: None,
        live_bytes: stats.live_bytes,
        growable_bytes: stats.growable_bytes,
        page_rounding_bytes: stats.page_rounding_bytes,
        reserved_bytes: stats.reserved_bytes,
        idle_bytes: stats.idle_bytes,
        fenced_bytes: stats.fenced_bytes,
        graph_bytes: free.in_graph_pools + pool.blocks.graph_bytes(),
        admitted_bytes,
        cached_bytes: stats.cached_bytes,
        largest_free_block: stats.largest_free_block,
        device_free_bytes: device.map(|(free, _)| free),
        holders: holdings(&mut pool, budget, HOLDERS),
    };
    (report, free.in_graph_pools + admitted_bytes)
}

/// Says what is at an address that is not that of a raw block. It walks the address's chunk. `buffer_in` gives
/// the address of the buffer in a block's bytes, where a red zone comes first.
#[cold]
pub fn bad_free<B: Backend>(
    core: &Core<B>,
    address: usize,
    buffer_in: impl Fn(Range<usize>) -> Option<usize>,
) -> Error {
    let mut locked = core.heaps.lock();
    let pool = locked.snapshot(true);
    let (found, has_returned) = (
        pool.blocks.arena().descriptor_at(address),
        pool.blocks.chunk_state().has_returned(address),
    );
    if found.is_some_and(|block| block.kind == BlockKind::Invalid)
        && let Err(corruption) = pool.blocks.check(pool.cached_bytes, core.pages.held())
    {
        return corruption.into();
    }
    drop(pool);
    drop(locked);
    let reason = match found.filter(|block| block.kind != BlockKind::Invalid) {
        None if has_returned && found.is_none() => BadFree::DoubleFree,
        None => BadFree::Foreign,
        Some(block) => match (
            block.state,
            buffer_in(block.start..block.start + block.size).unwrap_or(block.address),
        ) {
            (
                BlockState::Idle
                | BlockState::Fenced
                | BlockState::Cached
                | BlockState::Poisoned
                | BlockState::Unmapped,
                _,
            ) => BadFree::DoubleFree,
            (_, start) if start != address => BadFree::Interior { block: start },
            (BlockState::Live, _) => BadFree::Owned,
            _ => BadFree::DoubleFree,
        },
    };
    Error::BadFree { address, reason }
}
