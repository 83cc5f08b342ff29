//! A stream as the pool knows it, and the life of that record.

use crate::{
    backend::{Backend, BackendError, Keeper},
    pool::{
        Error,
        core::{Core, OwnLines},
        holder::Holder,
        state::State,
    },
    sync::Mutex,
};
use std::sync::{
    Arc,
    atomic::{self, AtomicUsize, Ordering},
};

/// Small blocks sit in thread caches for long, and there would keep large free blocks from merging.
/// So each chunk serves one side, and each stream has a heap lane for either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::pool) enum Side {
    Main = 0,
    Small = 1,
}

impl Side {
    /// The heap's lane for this side of the pool's lane `index`.
    #[inline(always)]
    pub fn of_lane(self, index: usize) -> usize {
        2 * index + self as usize
    }
}

pub(in crate::pool) const SIDES: [Side; 2] = [Side::Main, Side::Small];

pub(in crate::pool) enum Role<B: Backend> {
    Ordinary,
    /// Stands for each thread's own stream. Only a thread that is exiting allocates from it.
    PerThread,
    /// What graphs have allocated. It draws on `parent`, and gives nothing back while it has a handle.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    Private {
        parent: Arc<Lane<B>>,
        /// During a capture: the one that all of the lane's graphs share.
        keeper: Mutex<Option<Arc<Keeper>>>,
    },
}

/// `Pool` values hold it by `Arc`. Blocks point at it, and are counted in `holders`.
pub(in crate::pool) struct Lane<B: Backend> {
    /// Stands for no unit of its own: whoever can reach a lane has one.
    pub pool: Holder<B>,
    pub index: usize,
    pub role: Role<B>,
    pub stream: B::Stream,
    pub stream_id: u64,
    /// Written only under the pool's lock.
    holders: OwnLines<AtomicUsize>,
}

pub(in crate::pool) struct LaneEntry<B: Backend> {
    pub lane: Arc<Lane<B>>,
    /// The running threads whose own stream it is.
    pub threads: usize,
}

impl<B: Backend> Lane<B> {
    #[inline(always)]
    pub fn heap_lane(&self, side: Side) -> usize {
        side.of_lane(self.index)
    }

    #[inline(always)]
    pub fn count_holder(&self, change: isize) {
        let holders = self.holders.load(Ordering::Relaxed).wrapping_add_signed(change);
        self.holders.store(holders, Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn is_private(&self) -> bool {
        matches!(self.role, Role::Private { .. })
    }

    /// The keeper that this lane's graphs share, while one is being captured.
    pub fn graph(&self) -> Option<Arc<Keeper>> {
        match &self.role {
            Role::Private { keeper, .. } => keeper.lock().clone(),
            _ => None,
        }
    }
}

impl<B: Backend> LaneEntry<B> {
    /// Nobody can allocate from it any more.
    pub fn is_abandoned(&self) -> bool {
        let has_handle = Arc::strong_count(&self.lane) > 1;
        // What the last handle's owner queued comes before any fence that this leads to.
        atomic::fence(Ordering::Acquire);
        !has_handle && self.threads == 0
    }

    pub fn is_held_by_graphs(&self) -> bool {
        self.lane.is_private() && !self.is_abandoned()
    }

    pub fn has_holders(&self) -> bool {
        self.lane.holders.load(Ordering::Relaxed) > 0
    }
}

impl<B: Backend> State<B> {
    pub fn lane(&self, index: usize) -> &Arc<Lane<B>> {
        &self.lanes[index].as_ref().expect("a lane outlives its blocks").lane
    }

    pub fn has_free_blocks(&self, lane: &Lane<B>) -> bool {
        SIDES.iter().any(|&side| self.heap.has_free_blocks(lane.heap_lane(side)))
    }

    fn vacant_lane(&mut self) -> usize {
        let is_vacant = |&index: &usize| self.lanes[index].is_none() && Some(index) != self.transit;
        (0..self.lanes.len()).find(is_vacant).unwrap_or_else(|| {
            self.lanes.push(None);
            self.lanes.len() - 1
        })
    }

    /// The index of a lane with no stream, where blocks stay on their way from one to another.
    pub fn transit_lane(&mut self) -> usize {
        let index = self.transit.unwrap_or_else(|| self.vacant_lane());
        *self.transit.insert(index)
    }

    pub fn add_lane(
        &mut self,
        pool: &Holder<B>,
        stream: B::Stream,
        stream_id: u64,
        role: Role<B>,
    ) -> Arc<Lane<B>> {
        let index = self.vacant_lane();
        // SAFETY: the lane is reached only through handles and blocks, which have units.
        let pool = unsafe { pool.another() };
        let lane =
            Arc::new(Lane { pool, index, role, stream, stream_id, holders: OwnLines::default() });
        self.lanes[index] = Some(LaneEntry { lane: Arc::clone(&lane), threads: 0 });
        lane
    }
}

impl<B: Backend> Holder<B> {
    /// The one shared lane of `stream`.
    pub fn lane_of(&self, stream: B::Stream) -> Result<Arc<Lane<B>>, Error> {
        let backend = &self.core().source.backend;
        let is_per_thread = backend.stream_of_this_thread(&stream).is_some();
        self.shared_lane(stream, if is_per_thread { Role::PerThread } else { Role::Ordinary })
    }

    pub fn shared_lane(&self, stream: B::Stream, role: Role<B>) -> Result<Arc<Lane<B>>, Error> {
        let id = self.core().source.backend.stream_id(&stream)?;
        let mut state = self.core().state.lock();
        let mut lanes = state.lanes.iter().flatten().map(|entry| &entry.lane);
        if let Some(known) = lanes.find(|lane| lane.stream_id == id && !lane.is_private()) {
            return Ok(Arc::clone(known));
        }
        // A thread's record has room for one stream of its own.
        if matches!(role, Role::PerThread) && *state.per_thread_id.get_or_insert(id) != id {
            return Err(BackendError::Unsupported("a second per-thread stream").into());
        }
        let lane = state.add_lane(self, stream, id, role);
        drop(state);
        // A program that makes a stream for each request must not pile up lanes.
        if let Some(mut seals) = self.core().growth.try_lock() {
            self.core().forget_spent_lanes(&mut seals);
        }
        Ok(lane)
    }
}

impl<B: Backend> Core<B> {
    /// Lets go of the streams that have no handle, no buffer and no free block.
    pub fn forget_spent_lanes(&self, seals: &mut super::Seals<B>) {
        // Letting go of a graph's lane can leave its parent spent too.
        loop {
            let mut state = self.state.lock();
            let is_spent = |entry: &LaneEntry<B>| {
                entry.is_abandoned() && !entry.has_holders() && !state.has_free_blocks(&entry.lane)
            };
            let Some(index) = state.lanes.iter().position(|it| it.as_ref().is_some_and(is_spent))
            else {
                return;
            };
            let spent = state.lanes[index].take();
            SIDES.into_iter().for_each(|side| state.heap.forget_lane(side.of_lane(index)));
            // A damaged block never changes lanes, so no other stream follows the work on it.
            state.has_unordered_work |= state.heap.damaged_blocks() > 0;
            // Dropping a stream or a fence calls the driver.
            drop(state);
            drop((seals.remove(&index), spent));
        }
    }
}
