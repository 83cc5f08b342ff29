//! Reaching every thread's cache, under the pool's lock.

use super::Cache;
use crate::{
    backend::Backend,
    pool::{state::State, streams::LaneEntry},
};
use std::sync::Arc;

impl<B: Backend> State<B> {
    /// Settles the counts of every thread's cache, and runs `work` on it.
    pub fn each_cache(&mut self, mut work: impl FnMut(&mut Cache<B>, &mut Self)) {
        for index in 0..self.threads.len() {
            Arc::clone(&self.threads[index]).cache.lock().with(|cache| {
                cache.settle(self);
                work(cache, self);
            });
        }
    }

    /// Runs `work` while no thread can change a descriptor, with all counts settled. It is also
    /// given the cached bytes.
    pub fn frozen<R>(&mut self, work: impl FnOnce(&Self, usize) -> R) -> R {
        self.frozen_mut(|state, cached_bytes| work(state, cached_bytes))
    }

    /// `work` must not reach for the caches, which are locked.
    pub fn frozen_mut<R>(&mut self, work: impl FnOnce(&mut Self, usize) -> R) -> R {
        let threads = self.threads.clone();
        let mut caches: Vec<_> = threads.iter().map(|record| record.cache.lock()).collect();
        caches.iter_mut().for_each(|cache| cache.with(|cache| cache.settle(self)));
        let cached_bytes = caches.iter_mut().map(|cache| cache.with(|cache| cache.bytes)).sum();
        work(self, cached_bytes)
    }

    /// Frees the cached blocks of streams that nobody can allocate for.
    pub fn drain_abandoned_from_caches(&mut self) {
        let strands = |entry: &&LaneEntry<B>| entry.is_abandoned() && entry.has_holders();
        let lanes: Vec<usize> =
            self.lanes.iter().flatten().filter(strands).map(|it| it.lane.index).collect();
        if !lanes.is_empty() {
            self.each_cache(|cache, state| {
                cache.evict(state, |lane, len| if lanes.contains(&lane) { len } else { 0 });
            });
        }
    }
}
