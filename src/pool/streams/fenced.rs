//! Freed blocks that the device may still be using in a way that their home stream does not cover.
//!
//! Only the holder of the growth lock takes blocks out of the queue. So a thread that is short of
//! memory never finds one both gone from the queue and not yet free.

use super::{Lane, LaneEntry, SIDES};
use crate::{
    backend::{Backend, BackendError},
    block::{BlockKind, BlockState, Tag},
    pool::{
        core::Core,
        serve::Want,
        state::{Grant, IdOf, State},
    },
};
use std::sync::Arc;

pub(in crate::pool) struct Fenced<B: Backend> {
    id: IdOf<B>,
    tag: Tag,
    size: usize,
    /// It counts as one of that lane's holders.
    lane: usize,
    /// With the ids of their streams.
    pub fences: Vec<(u64, B::Fence)>,
    /// It is a huge block on its way back to the backend, and `fences` covers its home stream too.
    returns: bool,
    is_growable: bool,
}

/// Blocks that go behind fences with no allocation in between, as the inputs of one step do.
#[derive(Default)]
pub(in crate::pool) struct Bursts {
    live_after_last: usize,
    bytes: usize,
    largest: usize,
}

impl Bursts {
    fn note(&mut self, size: usize, live_after: usize) {
        let goes_on = live_after + size <= self.live_after_last;
        self.bytes = if goes_on { self.bytes + size } else { size };
        (self.live_after_last, self.largest) = (live_after, self.largest.max(self.bytes));
    }
}

impl<B: Backend> Core<B> {
    /// Frees a block once `fences` have passed. If it `returns`, it then goes to the backend.
    pub fn free_behind(
        &self,
        lane: &Lane<B>,
        (id, tag): (IdOf<B>, Tag),
        fences: Vec<(u64, B::Fence)>,
        returns: bool,
    ) {
        let mut state = self.state.lock();
        let Ok(body) = state.heap.set_state(id, tag, BlockState::Fenced) else {
            // Nobody will wait for these uses, and the pool's end returns damaged chunks too.
            state.has_unordered_work |= !fences.is_empty();
            return;
        };
        state.load.sub(body.size, body.requested);
        let live = state.load.live.now();
        state.trough = if state.fenced_bytes == 0 { live } else { state.trough.min(live) };
        if state.fenced_bytes == 0 {
            state.bursts = Bursts::default();
        }
        state.bursts.note(body.size, live);
        state.fenced_bytes += body.size;
        lane.count_holder(1);
        let is_growable =
            tag.is(BlockKind::Huge) && state.heap.chunk(tag.chunk()).data.mappings.is_some();
        let returns = returns || is_growable;
        drop(state);

        let mut block = Fenced {
            id,
            tag: body.tag,
            size: body.size,
            lane: lane.index,
            fences,
            returns,
            is_growable,
        };
        let mut may_release = false;
        if returns {
            match self.source.backend.fence(&lane.stream) {
                Ok(fence) => block.fences.extend(fence.map(|fence| (lane.stream_id, fence))),
                // With no proof that the device is done, it stays as free space for its own stream.
                Err(_) => block.returns = false,
            }
            self.drop_passed_fences(&mut block, &mut Vec::new());
            may_release = self.source.may_release(&lane.stream);
        }
        if let Some(block) = self.recycle_if_ready(block, may_release) {
            self.state.lock().enqueue(block);
        }
    }

    /// Frees the blocks whose fences have passed.
    pub fn recycle_passed(&self, may_release: bool) {
        let queue = std::mem::take(&mut self.state.lock().fenced);
        if queue.is_empty() {
            return;
        }
        let mut busy_streams = Vec::new();
        let still_waiting = |mut block| {
            self.drop_passed_fences(&mut block, &mut busy_streams);
            self.recycle_if_ready(block, may_release)
        };
        let mut waiting: std::collections::VecDeque<_> =
            queue.into_iter().filter_map(still_waiting).collect();
        let mut state = self.state.lock();
        waiting.append(&mut state.fenced);
        state.has_returning = waiting.iter().any(|block| block.returns);
        state.fenced = waiting;
    }

    /// Later fences of a busy stream are mostly pending too, so each stream is asked in vain only once.
    fn drop_passed_fences(&self, block: &mut Fenced<B>, busy_streams: &mut Vec<u64>) {
        block.fences.retain(|(stream, fence)| {
            if !busy_streams.contains(stream) && self.source.backend.has_passed(fence) == Ok(true) {
                return false;
            }
            if !busy_streams.contains(stream) {
                busy_streams.push(*stream);
            }
            true
        });
    }

    fn recycle_if_ready(&self, block: Fenced<B>, may_release: bool) -> Option<Fenced<B>> {
        if !block.fences.is_empty() || (block.returns && !may_release) {
            return Some(block);
        }
        self.recycle(&block, block.lane, block.returns);
        None
    }

    /// The stream of lane `into` follows all work on the block; if it `returns`, that work has ended.
    fn recycle(&self, block: &Fenced<B>, into: usize, returns: bool) {
        let mut state = self.state.lock();
        let lane = Arc::clone(state.lane(into));
        state.lane(block.lane).count_holder(-1);
        state.fenced_bytes -= block.size;
        if !block.tag.is(BlockKind::Huge) {
            state.free_unowned(lane.index, block.id, block.tag, block.size);
        } else if let Some(memory) = state.detach_huge(block.tag.chunk(), block.size) {
            if returns {
                drop(state);
                _ = self.give_back(memory, &lane);
            } else {
                state.put_back(memory, &lane);
            }
        }
    }

    /// Takes the oldest chosen block from the queue, if `order` succeeds on it and its lane.
    fn dequeue(
        &self,
        is_chosen: impl Fn(&Fenced<B>, &LaneEntry<B>) -> bool,
        order: impl FnOnce(&Fenced<B>, &Lane<B>) -> Result<(), BackendError>,
    ) -> Result<Option<Fenced<B>>, BackendError> {
        let mut state = self.state.lock();
        let chosen = |block: &Fenced<B>| {
            state.lanes[block.lane].as_ref().is_some_and(|it| is_chosen(block, it))
        };
        let Some(block) =
            state.fenced.iter().position(chosen).and_then(|at| state.fenced.remove(at))
        else {
            return Ok(None);
        };
        if block.returns {
            state.has_returning = state.fenced.iter().any(|block| block.returns);
        }
        let lane = Arc::clone(state.lane(block.lane));
        drop(state);
        match order(&block, &lane) {
            Ok(()) => Ok(Some(block)),
            Err(error) => {
                self.state.lock().enqueue(block);
                Err(error)
            }
        }
    }

    /// Frees the oldest chosen block into `taker`, by making that stream wait. False if none is left.
    ///
    /// No other stream is made to wait: its own thread might just be beginning to capture it.
    pub fn recycle_behind_wait(
        &self,
        taker: &Lane<B>,
        is_chosen: impl Fn(&Fenced<B>, &LaneEntry<B>) -> bool,
    ) -> Result<bool, BackendError> {
        let (backend, mut captured) = (&self.source.backend, Vec::new());
        loop {
            let mut home = taker.index;
            let follow = |block: &Fenced<B>, lane: &Lane<B>| {
                home = lane.index;
                if home != taker.index
                    && let Some(fence) = backend.fence(&lane.stream)?
                {
                    backend.follow(&taker.stream, &fence)?;
                }
                self.source.follow_all(&taker.stream, &block.fences)
            };
            let is_next = |block: &Fenced<B>, entry: &LaneEntry<B>| {
                !captured.contains(&block.lane) && is_chosen(block, entry)
            };
            match self.dequeue(is_next, follow) {
                // A fence cannot be made until a capture has ended; other memory may do.
                Err(BackendError::Capturing) => captured.push(home),
                block => {
                    return Ok(block?.inspect(|it| self.recycle(it, taker.index, false)).is_some());
                }
            }
        }
    }

    /// Keeps a host that runs ahead of the device from growing the pool without end: while too much
    /// waits, the oldest of it is reused. Newer work thus still overlaps.
    pub fn relieve(
        &self,
        want: &Want<'_, B>,
        may_release: bool,
    ) -> Result<Option<Grant<B>>, crate::Error> {
        let taker = want.source;
        while self.state.lock().is_ballooning(want) {
            let relieved = if want.is_alone {
                if let Some(grant) = self.reuse_huge(want)? {
                    return Ok(Some(grant));
                }
                may_release && self.return_oldest_huge()?
            } else {
                let is_useful = |block: &Fenced<B>, entry: &LaneEntry<B>| {
                    !block.returns
                        && block.tag.side() == want.side as usize
                        && (block.lane == taker.index || entry.is_abandoned())
                };
                let recycled = self.recycle_behind_wait(taker, is_useful)?;
                let abandoned = self.givers(taker, LaneEntry::is_abandoned);
                abandoned.first().map_or(Ok(false), |giver| self.adopt(giver, taker))? || recycled
            };
            if !relieved {
                break;
            }
            if let Some(grant) = self.take_free_block(want)? {
                return Ok(Some(grant));
            }
        }
        Ok(None)
    }

    /// Hands out a huge block of about the right size again, before it has gone back.
    fn reuse_huge(&self, want: &Want<'_, B>) -> Result<Option<Grant<B>>, BackendError> {
        let needed = self.footprint(want.request);
        let suits = |block: &Fenced<B>, _: &LaneEntry<B>| {
            block.returns
                && !block.is_growable
                && !self.config.checks.isolate
                && block.size >= needed
                && block.size / 2 <= needed
        };
        let follow = |block: &Fenced<B>, _: &Lane<B>| {
            self.source.follow_all(&want.source.stream, &block.fences)
        };
        let Some(block) = self.dequeue(suits, follow)? else { return Ok(None) };
        let mut state = self.state.lock();
        state.lane(block.lane).count_holder(-1);
        state.fenced_bytes -= block.size;
        let chunk = block.tag.chunk();
        let len = state.heap.chunk(chunk).data.region.size;
        let grant =
            state.detach_huge(chunk, block.size).map(|_| state.grant_huge(chunk, len, want));
        drop(state);
        Ok(grant)
    }

    fn return_oldest_huge(&self) -> Result<bool, BackendError> {
        let wait = |block: &Fenced<B>, _: &Lane<B>| {
            block.fences.iter().try_for_each(|(_, fence)| self.source.backend.wait(fence))
        };
        let block = self.dequeue(|block, _| block.returns, wait)?;
        Ok(block.inspect(|block| self.recycle(block, block.lane, true)).is_some())
    }
}

impl<B: Backend> State<B> {
    fn enqueue(&mut self, block: Fenced<B>) {
        self.has_returning |= block.returns;
        self.fenced.push_back(block);
    }

    /// Whether growing would leave room for more than two steps of the workload at once.
    ///
    /// A step is taken to be the swing of the live bytes, from their peak to their lowest point while
    /// blocks were waiting. Two steps let one stream fill while another reads.
    fn is_ballooning(&self, want: &Want<'_, B>) -> bool {
        let abandoned = self.lanes.iter().flatten().filter(|entry| entry.is_abandoned());
        let stranded = abandoned.flat_map(|entry| SIDES.map(|side| entry.lane.heap_lane(side)));
        let waiting =
            self.fenced_bytes + stranded.map(|lane| self.heap.free_bytes(lane)).sum::<usize>();
        let size = self.heap.block_size(want.request.size);
        let live = self.load.live.now();
        let peak = self.load.live.peak().max(live + size);
        let trough = if self.fenced_bytes == 0 { live } else { self.trough };
        let step = peak.saturating_sub(trough).max(size);
        // What other streams keep for their part of a step is neither live nor waiting, but counts.
        let would_double = self.reserved.now() + size > peak.saturating_add(step);
        (waiting > 0 && live + size + waiting > peak.saturating_add(step))
            || (would_double && self.fenced_bytes > self.bursts.largest)
    }
}
