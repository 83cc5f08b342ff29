//! The settings of a pool, checked and with the defaults filled in.

use crate::{
    arena::block_size,
    backend::{Backend, Properties, Ranges, StoreChoice},
    block::{Handle, Store},
};
use std::time::Duration;

/// The descriptor store of a backend's memory.
pub type StoreOf<B> = <<B as Backend>::Memory as StoreChoice>::Store;
pub type IdOf<B> = <StoreOf<B> as Store>::Id;
pub type HandleOf<B> = Handle<IdOf<B>>;

/// Whether descriptors are kept on the host, where no overrun reaches them.
pub const fn has_slab<B: Backend>() -> bool {
    StoreOf::<B>::HEADER == 0
}

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub backend: Properties,
    /// Set in `Range` growth.
    pub ranges: Option<Ranges>,
    pub first_chunk_size: usize,
    pub chunk_size: usize,
    /// Whether a range may grow by more than it must, up to the end of a huge page.
    pub rounds_growth: bool,
    /// Whether the size of each chunk follows from its request, in place of the two sizes above.
    pub fits_chunks: bool,
    pub huge_threshold: usize,
    /// The bound on each thread's cache.
    pub thread_cache: usize,
    /// Requests up to this size are small: thread caches keep them by size class.
    pub small_limit: usize,
    /// Whether small requests start out with memory of their own.
    pub separates_small: bool,
    /// The largest gap that small blocks leave after large ones, or 0.
    pub largest_gap: usize,
    /// Whether every block is an allocation of its own.
    pub isolates: bool,
    /// How long the pool has to be quiet before its free pages go back unasked.
    pub idle_time: Option<Duration>,
    pub per_thread: ThreadSettings,
}

impl Config {
    #[inline(always)]
    pub fn block_size<B: Backend>(&self, requested: usize) -> usize {
        block_size::<StoreOf<B>>(requested, self.backend.alignment)
    }

    /// Whether every block has this alignment anyway. An alignment of 1 is seen to be so at compile time.
    #[inline(always)]
    pub fn is_plain(&self, align: usize) -> bool {
        align <= self.backend.alignment.max(1)
    }

    /// The bytes that hold a block of `size`, aligned to `align`, wherever they start.
    pub fn footprint<B: Backend>(&self, size: usize, align: usize) -> usize {
        self.block_size::<B>(size) + align.saturating_sub(self.backend.alignment)
    }

    /// What the small pool grows by. With room for only a few of its blocks, a workload that repeats
    /// would go on growing it for many rounds.
    pub fn small_step(&self) -> usize {
        (32 * self.small_limit).clamp(2 << 20, 32 << 20)
    }
}

/// What each thread can set for itself.
#[derive(Clone, Copy, Debug)]
pub struct ThreadSettings {
    pub reuse: bool,
    pub bypass_threshold: Option<usize>,
}

impl ThreadSettings {
    /// The least size that bypasses the pool.
    #[inline]
    pub fn bypass_from(self) -> usize {
        match self.reuse {
            true => self.bypass_threshold.map_or(usize::MAX, |size| size.saturating_add(1)),
            false => 0,
        }
    }
}

/// A limit on the reserved bytes, worked out for one device.
#[derive(Clone, Copy, Debug)]
pub struct Cap {
    /// The most that it could ever allow; `usize::MAX` for no limit.
    pub most: usize,
    pub leave_free: Option<usize>,
}
