//! Handing one stream's free blocks to another. The callers hold the growth lock.
//!
//! A free records no event, so a fence is made only when another stream is short. The lane is sealed
//! first: the fence then covers every block of the sealed epoch, whatever is freed meanwhile.

use super::{Lane, LaneEntry, SIDES};
use crate::{
    backend::{Backend, BackendError},
    pool::{
        Error,
        core::Core,
        serve::Want,
        state::{Grant, State},
    },
};
use hashbrown::HashMap;
use std::sync::Arc;

/// By lane: a fence that has not been seen to pass, and the epochs that it covers.
pub(in crate::pool) type Seals<B> =
    HashMap<usize, (<B as Backend>::Fence, [usize; 2]), ahash::RandomState>;

/// How many times its peak a pool grows to before it makes streams wait for each other's free blocks.
const WORKING_SETS: usize = 3;

const EVERY_EPOCH: [usize; 2] = [usize::MAX; 2];

impl<B: Backend> Core<B> {
    /// Takes the free blocks that other streams are done with, and fences the rest for next time.
    pub fn adopt_finished(&self, seals: &mut Seals<B>, taker: &Lane<B>) {
        let backend = &self.source.backend;
        self.state.lock().drain_abandoned_from_caches();
        for giver in self.givers(taker, |_| true) {
            if let Some((fence, epochs)) = seals.get(&giver.index) {
                if backend.has_passed(fence) != Ok(true) {
                    continue;
                }
                self.state.lock().transfer(giver.index, *epochs, taker.index);
                seals.remove(&giver.index);
            }
            let Some(epochs) = self.seal(&giver) else { continue };
            match backend.fence(&giver.stream) {
                Ok(None) => self.state.lock().transfer(giver.index, epochs, taker.index),
                Ok(Some(fence)) => _ = seals.insert(giver.index, (fence, epochs)),
                // The pool can still grow; if it cannot, `adopt` meets the failure again.
                Err(_) => {}
            }
        }
        self.forget_spent_lanes(seals);
    }

    /// Takes all of `giver`'s free blocks, by making `taker` wait for it on the device.
    ///
    /// They leave the giver before the fence is made. Were they only sealed, one split or merge
    /// meanwhile would hold a block back, and the taker would run out with memory to spare.
    pub fn adopt(&self, giver: &Lane<B>, taker: &Lane<B>) -> Result<bool, BackendError> {
        let mut state = self.state.lock();
        if !state.has_free_blocks(giver) {
            return Ok(false);
        }
        let transit = state.transit_lane();
        state.transfer(giver.index, EVERY_EPOCH, transit);
        drop(state);

        let backend = &self.source.backend;
        let ordered = match backend.fence(&giver.stream) {
            Ok(None) => Ok(true),
            Ok(Some(fence)) => backend.follow(&taker.stream, &fence).map(|()| true),
            Err(BackendError::Capturing) => Ok(false),
            Err(error) => Err(error),
        };
        let receiver = if ordered == Ok(true) { taker } else { giver };
        self.state.lock().transfer(transit, EVERY_EPOCH, receiver.index);
        ordered
    }

    /// Streams may each keep a working set, so that they overlap. But a busy one may also be sitting on
    /// all that it once took over, so past a point the others wait for it rather than grow the pool.
    pub fn reclaim_from_busy(&self, want: &Want<'_, B>) -> Result<Option<Grant<B>>, Error> {
        let state = self.state.lock();
        let steps = state.lanes.len().saturating_mul(self.config.chunk_size).saturating_mul(2);
        let peak = state.load.live.peak().max(state.load.live.now() + want.request.size);
        let is_bloated =
            state.reserved.now() > peak.saturating_mul(WORKING_SETS).saturating_add(steps);
        drop(state);
        if !is_bloated || want.is_alone {
            return Ok(None);
        }
        let mut givers = self.givers(want.source, |_| true);
        let state = self.state.lock();
        givers.sort_by_cached_key(|giver| state.heap.free_bytes(giver.heap_lane(want.side)));
        drop(state);
        for giver in givers.iter().rev() {
            self.adopt(giver, want.source)?;
            if let Some(grant) = self.take_free_block(want)? {
                return Ok(Some(grant));
            }
        }
        Ok(None)
    }

    /// Makes all freed memory `taker`'s, apart from that of graphs.
    pub fn gather(&self, taker: &Lane<B>) -> Result<(), BackendError> {
        while self.recycle_behind_wait(taker, |_, _| true)? {}
        self.givers(taker, |_| true).iter().try_for_each(|giver| self.adopt(giver, taker).map(drop))
    }

    /// The other lanes that have free blocks to give.
    pub fn givers(
        &self,
        taker: &Lane<B>,
        is_chosen: impl Fn(&LaneEntry<B>) -> bool,
    ) -> Vec<Arc<Lane<B>>> {
        let state = self.state.lock();
        let gives = |entry: &&LaneEntry<B>| {
            entry.lane.index != taker.index
                && !entry.is_held_by_graphs()
                && state.has_free_blocks(&entry.lane)
                && is_chosen(entry)
        };
        state.lanes.iter().flatten().filter(gives).map(|entry| Arc::clone(&entry.lane)).collect()
    }

    /// `None` if the lane has no free blocks.
    fn seal(&self, lane: &Lane<B>) -> Option<[usize; 2]> {
        let mut state = self.state.lock();
        state.has_free_blocks(lane).then(|| SIDES.map(|side| state.heap.seal(lane.heap_lane(side))))
    }
}

impl<B: Backend> State<B> {
    fn transfer(&mut self, from: usize, epochs: [usize; 2], to: usize) {
        for (side, epoch) in SIDES.into_iter().zip(epochs) {
            if self.heap.has_free_blocks(side.of_lane(from)) {
                self.heap.transfer(side.of_lane(from), epoch, side.of_lane(to));
            }
        }
    }
}
