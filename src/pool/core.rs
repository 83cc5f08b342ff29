//! The shared heart of a pool, and the fast path of an allocation.

use super::{
    Error,
    builder::Config,
    checked::Quarantine,
    limit::Cap,
    outcome::Handlers,
    source::Source,
    state::{Grant, State, StoreOf},
    streams::{Lane, Role, Seals, Side},
    threads::{Latest, Local},
};
use crate::{
    arena::{Heap, MAX_BLOCKS, block_size},
    backend::{Backend, StoreChoice},
    block::Site,
    sync::{BriefLock, Mutex},
};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// A size and an alignment, each from 1 to `MAX_REQUEST`; the alignment is a power of two.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub size: usize,
    pub align: usize,
    pub site: Site,
}

/// No backend call and no user code runs under `state`. `growth` is taken before it, never after.
pub(super) struct Core<B: Backend> {
    pub state: OwnLines<BriefLock<State<B>>>,
    /// Held while the pool grows, trims or moves blocks between streams. Only its holder raises the
    /// reserved bytes, so room that it has seen under the limit is still there when the backend answers.
    pub growth: Mutex<Seals<B>>,
    pub source: Source<B>,
    pub config: Config,
    /// Never 0, and never that of another pool.
    pub id: u64,
    /// Taken before `state`. Its holder keeps every checked block from being freed.
    pub quarantine: Mutex<Quarantine<B>>,
    pub handlers: Handlers,
    /// Follows `State::is_poisoned`, for planned requests, which do not take that lock.
    pub is_lost: AtomicBool,
}

/// Keeps what threads write off the cache lines that cached allocations only read.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct OwnLines<T>(T);

impl<T> From<T> for OwnLines<T> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

impl<T> std::ops::Deref for OwnLines<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<B: Backend> Core<B> {
    pub fn new(backend: B, config: Config, cap: Cap, mut handlers: Handlers) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        // SAFETY: the heap gets only this backend's memory, which leaves the heap before it is
        // returned. Its handles are those of blocks that are not free, each freed once.
        let store = unsafe { B::Memory::store() };
        let small_side = if config.separates_small { Side::Small } else { Side::Main };
        let state = State::new(Heap::new(store, config.backend.alignment), small_side, cap);
        Self {
            state: OwnLines(BriefLock::new(state)),
            growth: Mutex::default(),
            source: Source::new(
                backend,
                config.checks.isolate && config.backend.has_exact_sizes,
                handlers.observer.take(),
            ),
            config,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            quarantine: Mutex::default(),
            handlers,
            is_lost: AtomicBool::new(false),
        }
    }

    /// The thread's cache, then the stream's free blocks.
    #[inline(always)]
    pub fn alloc_quickly(&self, lane: &Lane<B>, request: Request) -> Option<Grant<B>> {
        let local = lane.pool.local()?;
        let lane = match lane.role {
            Role::Ordinary => lane,
            Role::PerThread => local.own_lane(lane).ok()?,
            Role::Private { .. } => return None,
        };
        if request.size >= local.bypass_from() {
            return None;
        }
        if Latest::<B>::IS_KEPT
            && let Some((block, address)) = local.take_latest(lane, request)
        {
            return Some(Grant { home: lane.into(), block, address });
        }
        if request.size <= self.config.small_limit && request.align <= self.config.backend.alignment
        {
            let size = block_size::<StoreOf<B>>(request.size, self.config.backend.alignment);
            let cached = local.take(lane.index, size, request);
            if let Some((block, address)) = cached {
                return Some(Grant { home: lane.into(), block, address });
            }
        }
        self.alloc_locked(lane, &local, request)
    }

    /// The same, and then everything else that the pool can do by itself.
    #[inline(never)]
    pub fn alloc(&self, lane: &Lane<B>, request: Request) -> Result<Grant<B>, Error> {
        if !self.config.checks.isolate
            && let Some(grant) = self.alloc_quickly(lane, request)
        {
            return Ok(grant);
        }
        match (&lane.role, lane.pool.local()) {
            (Role::PerThread, Some(local)) => self.serve(local.own_lane(lane)?, request),
            // The thread's record is gone, but its stream is still not that of other exiting threads.
            (Role::PerThread, None) => {
                self.serve(lane.on_this_thread()?.as_deref().unwrap_or(lane), request)
            }
            _ => self.serve(lane, request),
        }
    }

    #[inline(always)]
    fn alloc_locked(
        &self,
        lane: &Lane<B>,
        local: &Local<'_, B>,
        request: Request,
    ) -> Option<Grant<B>> {
        let mut state = self.state.lock();
        let (side, size) = local.cache_locked(&mut state, |cache, state| {
            let size = state.heap.block_size(request.size);
            if request.size > self.config.small_limit {
                return (Side::Main, size);
            }
            let roomy = cache.size_after_miss(state, lane.index, size);
            // Not where memory is tight enough for small blocks to share it.
            (state.small_side, if state.small_side == Side::Small { roomy } else { size })
        });
        if state.has_returning | state.is_poisoned || state.holders >= MAX_BLOCKS {
            return None;
        }
        state.heap.enter(lane.heap_lane(side));
        let placed = state.heap.alloc_sized(request.size, size, request.align).ok()?;
        let grant = state.grant(lane, placed, request);
        if state.heap.has_unreported_damage() {
            self.report_damage(state);
        }
        Some(grant)
    }
}
