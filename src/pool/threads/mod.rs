//! What a pool keeps for each thread: a cache of small freed blocks, and the thread's settings.
//!
//! To the heap a cached block is live. Its thread verifies and rewrites the owner's half of its
//! descriptor without the pool's lock.
//!
//! A cache is used under its own lock or, by its thread, under the pool's. Any other thread takes
//! the pool's lock and then the cache's, so it excludes both.

mod cache;
mod controls;
mod latest;
mod registry;
mod sweep;
#[cfg(all(test, not(loom)))]
mod tests;

pub(super) use cache::{Cache, MAX_CACHED_SIZE};
pub(super) use controls::ThreadSettings;
pub(super) use latest::Latest;
pub(super) use registry::{Local, ThreadRecord};
