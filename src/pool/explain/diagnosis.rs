//! Working out why a request did not fit.

use super::{OutOfMemory, Reason, Shortage};
use crate::{
    backend::{Backend, Resource},
    block::BlockState,
    pool::{Error, budget::Account, core::Core, state::State, streams::SIDES},
};
use std::sync::Arc;

const HOLDERS: usize = 5;

/// What kept a pool from growing.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Limit,
    /// The backend has no more memory.
    Memory,
    Exhausted(Resource),
}

impl<B: Backend> Core<B> {
    /// `is_hopeless` if the request would not fit an empty pool.
    #[cold]
    pub fn out_of_memory(
        &self,
        requested: usize,
        cause: Cause,
        is_hopeless: bool,
        may_release: bool,
        keeps_apart: bool,
    ) -> Error {
        let (cause, exhausted) = match cause {
            Cause::Limit => (Shortage::Limit, None),
            Cause::Memory => (Shortage::Backend, None),
            Cause::Exhausted(resource) => (Shortage::Backend, Some(resource)),
        };
        let device = self.source.backend.free_and_total();
        let limit = self.allowance(self.cap());
        let (mut report, free_in_graphs) = self.describe(requested, cause, None, device);
        report.limit = (limit < usize::MAX).then_some(limit);
        report.exhausted = exhausted;

        let (free, total) = device.unwrap_or((0, 0));
        let room = match cause {
            Shortage::Limit => limit.saturating_sub(report.reserved_bytes),
            _ => free,
        };
        let with_idle =
            room.saturating_add(report.idle_bytes - free_in_graphs + report.fenced_bytes);
        let leaves_free = self.cap().leave_free.is_some();
        let others = total.saturating_sub(free).saturating_sub(report.reserved_bytes);
        report.reason = match () {
            _ if is_hopeless => Reason::TooLarge,
            // The remaining reasons are about memory.
            _ if exhausted.is_some() => Reason::Full,
            _ if keeps_apart && report.largest_free_block >= requested => Reason::KeptApart,
            _ if with_idle >= requested && room < requested && may_release => Reason::Fragmented,
            _ if with_idle >= requested && room < requested => Reason::Capturing,
            _ if with_idle < requested && with_idle + report.graph_bytes >= requested => {
                Reason::Graphs
            }
            _ if (cause == Shortage::Backend || leaves_free)
                && others > 0
                && with_idle.saturating_add(others) >= requested =>
            {
                Reason::OtherUsers
            }
            _ => Reason::Full,
        };
        Error::OutOfMemory(Box::new(report))
    }

    /// With the `requested` bytes, the buffer would have `whole`.
    #[cold]
    pub fn over_budget(&self, budget: &Arc<Account>, requested: usize, whole: usize) -> Error {
        // Room in the budget would not help, so nothing should be evicted or waited for.
        let (most, capacity) = (self.cap().most, self.config.backend.capacity);
        if whole > most.min(capacity) && whole <= budget.usage().limit {
            let cause = if whole > most { Cause::Limit } else { Cause::Memory };
            return self.out_of_memory(requested, cause, true, true, false);
        }
        let device = self.source.backend.free_and_total();
        let (report, _) = self.describe(requested, Shortage::Budget, Some(budget), device);
        let limit = budget.usage().limit;
        Error::OutOfMemory(Box::new(OutOfMemory {
            reason: if whole > limit { Reason::TooLarge } else { Reason::Full },
            limit: Some(limit),
            budget: Some(Arc::clone(&budget.name)),
            ..report
        }))
    }

    /// The figures of a report, and the part of its idle bytes that graphs hold.
    fn describe(
        &self,
        requested: usize,
        cause: Shortage,
        budget: Option<&Arc<Account>>,
        device: Option<(usize, usize)>,
    ) -> (OutOfMemory, usize) {
        self.state.lock().frozen(|state, cached_bytes| {
            let (stats, mut holders) = (state.stats(cached_bytes), state.holdings(budget));
            holders.truncate(HOLDERS);
            let (free_in_graphs, kept_by_graphs) = state.graph_bytes();
            let report = OutOfMemory {
                requested,
                cause,
                reason: Reason::Full,
                exhausted: None,
                could_use_ranges: self.config.ranges.is_none()
                    && self.config.backend.ranges.is_some(),
                limit: None,
                budget: None,
                live_bytes: stats.live_bytes,
                reserved_bytes: stats.reserved_bytes,
                idle_bytes: stats.idle_bytes,
                fenced_bytes: stats.fenced_bytes,
                graph_bytes: free_in_graphs + kept_by_graphs,
                cached_bytes,
                largest_free_block: stats.largest_free_block,
                device_free_bytes: device.map(|(free, _)| free),
                holders,
            };
            (report, free_in_graphs)
        })
    }
}

impl<B: Backend> State<B> {
    /// The free blocks of graph pools, and the dropped buffers that graphs keep.
    fn graph_bytes(&self) -> (usize, usize) {
        let private = self.lanes.iter().flatten().filter(|entry| entry.is_held_by_graphs());
        let lanes = private.flat_map(|entry| SIDES.map(|side| entry.lane.heap_lane(side)));
        let kept =
            self.heap.held_blocks().filter(|(_, it)| it.tag.state() == BlockState::HeldByGraph);
        (lanes.map(|lane| self.heap.free_bytes(lane)).sum(), kept.map(|(_, it)| it.size).sum())
    }
}
