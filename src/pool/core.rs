//! The shared heart of a pool, and its fast paths.

use super::{
    Error,
    builder::{Config, CorruptionHandler},
    source::Source,
    state::{Grant, IdOf, State},
};
use crate::{
    arena::{Heap, MAX_BLOCKS, Miss},
    backend::{Backend, StoreChoice},
    block::{BlockKind, BlockState, Corruption, Tag},
    sync::{Mutex, MutexGuard},
};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A size and an alignment, each from 1 to `MAX_REQUEST`; the alignment is a power of two.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub size: usize,
    pub align: usize,
}

/// No backend call and no user code runs under `state`. `growth` is taken before it, never after.
pub(super) struct Core<B: Backend> {
    pub state: Mutex<State<B>>,
    /// Held while the pool grows or trims. Only its holder raises the reserved bytes, so room that
    /// it has seen under the limit is still there when the backend answers.
    pub growth: Mutex<()>,
    pub source: Source<B>,
    pub config: Config,
    on_corruption: CorruptionHandler,
}

impl<B: Backend> Core<B> {
    pub fn new(backend: B, config: Config, on_corruption: CorruptionHandler) -> Self {
        // SAFETY: the heap gets only this backend's memory, which leaves the heap before it is
        // returned. Its handles are those of buffers and indexed raw blocks, each freed once.
        let store = unsafe { B::Memory::store() };
        Self {
            state: Mutex::new(State::new(Heap::new(store, config.backend.alignment))),
            growth: Mutex::new(()),
            source: Source::new(backend),
            config,
            on_corruption,
        }
    }

    #[inline(always)]
    pub fn alloc(&self, request: Request) -> Result<Grant<B>, Error> {
        let mut state = self.state.lock();
        if state.fenced.is_empty()
            && state.holders < MAX_BLOCKS
            && let Ok(block) = state.heap.alloc(request.size, request.align)
        {
            let grant = state.grant(block, request.size);
            if state.heap.has_unreported_damage() {
                self.report_damage(state);
            }
            return Ok(grant);
        }
        drop(state);
        self.alloc_slowly(request)
    }

    #[cold]
    #[inline(never)]
    fn alloc_slowly(&self, request: Request) -> Result<Grant<B>, Error> {
        // A thread that is growing does this too, and a request that fits must not wait for it.
        if let Some(_growth) = self.growth.try_lock() {
            self.release_passed();
        }
        let outcome = self
            .take_free_block(request)
            .transpose()
            .unwrap_or_else(|| self.grow_and_alloc(request));
        self.report_damage(self.state.lock());
        outcome
    }

    /// Damaged blocks on the way are set aside, for the caller to report.
    pub fn take_free_block(&self, request: Request) -> Result<Option<Grant<B>>, Error> {
        let mut state = self.state.lock();
        if state.holders >= MAX_BLOCKS {
            return Err(Error::TooManyBlocks);
        }
        loop {
            match state.heap.alloc(request.size, request.align) {
                Ok(block) => return Ok(Some(state.grant(block, request.size))),
                Err(Miss::NoFit) => return Ok(None),
                Err(Miss::Corrupt(_)) => {}
            }
        }
    }

    /// Frees an ordinary block, and hands on the lock. Any damage is left to be reported.
    #[inline(always)]
    pub fn free_ordinary(&self, id: IdOf<B>, tag: Tag) -> MutexGuard<'_, State<B>> {
        let mut state = self.state.lock();
        if let Ok(block) = state.heap.free(id, tag) {
            state.count_free(&block);
        }
        state
    }

    /// Frees a block of any kind. `ordered` says that all work on it precedes the home stream's next.
    pub fn free(&self, id: IdOf<B>, tag: Tag, ordered: bool) -> Result<(), Corruption> {
        let mut state;
        if !ordered {
            state = self.state.lock();
            state.has_unordered_work = true;
            _ = state.heap.set_state(id, tag, BlockState::Quarantined);
        } else if tag.is(BlockKind::Huge) {
            self.free_huge(id, tag);
            state = self.state.lock();
        } else {
            state = self.free_ordinary(id, tag);
        }
        let own = state.heap.damage_of(id);
        let found = self.report_damage(state);
        own.or(found).map_or(Ok(()), Err)
    }

    /// Gives the handler all damage that it has not seen, with no lock held. Returns the first.
    #[cold]
    #[inline(never)]
    pub fn report_damage(&self, mut state: MutexGuard<'_, State<B>>) -> Option<Corruption> {
        let found = state.heap.take_unreported_damage();
        drop(state);
        for corruption in &found {
            // This may be inside a `Drop`, which must not panic.
            _ = catch_unwind(AssertUnwindSafe(|| (self.on_corruption)(corruption)));
        }
        found.first().copied()
    }
}
