//! The block that a thread has freed last, held back in case its next request is the same.
//!
//! That pair then rewrites no descriptor and takes no shared lock, whatever its size. To the pool the block
//! is still live, so whoever else looks at the cache frees it first.

use super::{Cache, Local};
use crate::{
    backend::{Backend, StoreChoice},
    pool::{
        core::{Core, Request},
        state::Held,
        streams::Lane,
    },
};

/// After a miss this many frees hold nothing back, so that sizes which vary pay little for it.
const PAUSE: u8 = 63;

pub(in crate::pool) struct Latest<B: Backend> {
    pub block: Held<B>,
    pub lane: usize,
}

impl<B: Backend> Latest<B> {
    /// Elsewhere it would cost traces time and efficiency, and hide a double free from the descriptor.
    pub const IS_KEPT: bool = !B::Memory::HAS_ADDRESSES;
}

/// What the thread knows without its cache's lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hint {
    /// Unless the cache has been settled since.
    Holding,
    /// It holds nothing, and lets this many frees pass.
    Empty(u8),
}

impl<B: Backend> Local<'_, B> {
    /// Whether the cache has taken the block, a plain one of an ordinary lane.
    #[inline(always)]
    pub fn hold_back(&self, latest: Latest<B>, requested: usize) -> bool {
        match self.hint().get() {
            Hint::Empty(0) if requested < self.bypass_from() => {
                self.hint().set(Hint::Holding);
                self.try_cache(|cache| cache.hold(latest, requested)) == Some(true)
            }
            Hint::Empty(left @ 1..) => {
                self.hint().set(Hint::Empty(left - 1));
                false
            }
            _ => false,
        }
    }

    /// The block and its address, if it was for the same request. Otherwise it is freed now, so that the
    /// request finds what it would have found.
    #[inline(always)]
    pub fn take_latest(&self, lane: &Lane<B>, request: Request) -> Option<(Held<B>, usize)> {
        if self.hint().get() != Hint::Holding {
            return None;
        }
        let found = self.try_cache(
            #[inline(always)]
            move |cache| cache.take_latest(lane.index, request),
        );
        match found.flatten() {
            Some(_) => self.hint().set(Hint::Empty(0)),
            None => self.give_up_latest(lane.pool.core()),
        }
        found?
    }

    #[cold]
    #[inline(never)]
    fn give_up_latest(&self, core: &Core<B>) {
        self.hint().set(Hint::Empty(PAUSE));
        if self.try_cache(Cache::stack_latest) != Some(true) {
            // Any damage is reported by the next call that is not quick.
            self.settle(&mut core.state.lock());
        }
    }
}
