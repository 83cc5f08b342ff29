//! What a thread can set and ask about its own use of a pool.

use crate::{backend::Backend, pool::Pool};

#[derive(Clone, Copy, Debug)]
pub(in crate::pool) struct ThreadSettings {
    pub reuse: bool,
    pub bypass_threshold: Option<usize>,
}

impl ThreadSettings {
    /// The least size that bypasses the pool.
    pub fn bypass_from(self) -> usize {
        match self.reuse {
            true => self.bypass_threshold.map_or(usize::MAX, |size| size.saturating_add(1)),
            false => 0,
        }
    }
}

/// These act on the calling thread alone, for all clones and streams of the pool. A thread that
/// has set nothing has the [builder's](crate::PoolBuilder::reuse) settings, as does one whose
/// thread-local destructors have already removed its own.
impl<B: Backend> Pool<B> {
    pub(in crate::pool) fn thread_settings(&self) -> ThreadSettings {
        self.lane.pool.thread_settings()
    }

    /// Whether this thread's buffers are pooled.
    pub fn thread_reuse(&self) -> bool {
        self.thread_settings().reuse
    }

    /// With reuse off, this thread's buffers come straight from the backend, and go straight back
    /// once the device is done with them. They still count in the statistics and against the limit.
    ///
    /// A buffer follows the settings of the thread that frees it, as far as it can: a block that was
    /// cut from a chunk skips that thread's cache, but stays in the pool.
    pub fn set_thread_reuse(&self, reuse: bool) {
        self.configure_thread(ThreadSettings { reuse, ..self.thread_settings() });
    }

    /// The size above which this thread's buffers bypass the pool.
    pub fn thread_bypass_threshold(&self) -> Option<usize> {
        self.thread_settings().bypass_threshold
    }

    /// Treats this thread's buffers of more than `bytes` as if [reuse](Self::set_thread_reuse) were off.
    pub fn set_thread_bypass_threshold(&self, bytes: Option<usize>) {
        self.configure_thread(ThreadSettings { bypass_threshold: bytes, ..self.thread_settings() });
    }

    fn configure_thread(&self, settings: ThreadSettings) {
        self.lane.pool.local().inspect(|local| local.configure(settings));
    }

    /// The bytes in this thread's cache, wherever they were allocated.
    pub fn thread_cached_bytes(&self) -> usize {
        let Some(local) = self.lane.pool.local() else { return 0 };
        local.cache_locked(&mut self.core().state.lock(), |cache, _| cache.bytes)
    }

    /// Hands this thread's cache to the pool for every thread to use, and says how many bytes it had.
    /// [`trim`](Self::trim) does so for all threads.
    pub fn flush_thread_cache(&self) -> usize {
        let Some(local) = self.lane.pool.local() else { return 0 };
        let mut state = self.core().state.lock();
        let bytes = local.cache_locked(&mut state, |cache, state| cache.drain(state));
        self.core().report_damage(state);
        bytes
    }
}

impl<B: Backend> crate::pool::holder::Holder<B> {
    pub fn thread_settings(&self) -> ThreadSettings {
        self.local().map_or(self.core().config.per_thread, |local| local.settings())
    }
}
