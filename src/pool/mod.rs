//! The thread-safe pool and its buffers.

mod allocation;
mod buffer;
mod builder;
mod core;
mod error;
mod grow;
mod holder;
mod raw;
mod release;
mod source;
mod state;
mod stats;

pub use buffer::{Buffer, SharedBuffer, Uninit, View, ViewMut};
#[cfg(feature = "trace")]
pub(crate) use buffer::{Mark, Marked};
pub use builder::{Growth, PoolBuilder};
pub use error::{BadFree, CastError, Error, OutOfMemory, Shortage};
pub use stats::Stats;

use self::core::{Core, Request};
use crate::{
    arena::MAX_REQUEST,
    backend::{Backend, Host},
    block::{Corruption, Descriptor},
};
use allocation::Allocation;
use builder::{Config, CorruptionHandler};
use bytemuck::Pod;
use holder::{Holder, PoolHolder};
use std::{fmt, sync::Arc};

/// Hands out buffers from memory that it takes from a [`Backend`] and keeps for reuse.
///
/// ```
/// use device_buddy::{Pool, backend::Host};
///
/// let pool = Pool::builder(Host::new()).limit(1 << 30).build()?;
/// let mut x = pool.alloc_zeroed::<f32>(1024)?;
/// x[0] = 1.0;
/// assert_eq!(pool.stats().requested_bytes, 4096);
/// # Ok::<(), device_buddy::Error>(())
/// ```
///
/// Clones share one pool, from any thread. Its memory goes back to the backend when the last clone
/// and the last buffer are gone.
pub struct Pool<B: Backend = Host>(Arc<PoolHolder<B>>);

impl<B: Backend> Pool<B> {
    /// Starts setting up a pool over `backend`.
    pub fn builder(backend: B) -> PoolBuilder<B> {
        PoolBuilder::new(backend)
    }

    fn from_parts(backend: B, config: Config, on_corruption: CorruptionHandler) -> Self {
        Self(Arc::new(PoolHolder(Holder::new(Core::new(backend, config, on_corruption)))))
    }

    #[inline(always)]
    fn core(&self) -> &Core<B> {
        self.0.0.core()
    }

    /// `len` elements, all zero.
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T, B>, Error> {
        self.alloc_uninit(len)?.zeroed()
    }

    /// A copy of `values`.
    pub fn alloc_from_slice<T: Pod>(&self, values: &[T]) -> Result<Buffer<T, B>, Error> {
        self.alloc_uninit(values.len())?.init_from_slice(values)
    }

    /// Room for `len` elements, which cannot be read until it is filled.
    #[inline]
    pub fn alloc_uninit<T: Pod>(&self, len: usize) -> Result<Uninit<T, B>, Error> {
        Ok(Uninit::new(Allocation::new::<T>(&self.0.0, len, 1)?, len))
    }

    /// Room for `size` bytes, which cannot be read until it is filled.
    #[inline]
    pub fn alloc_bytes(&self, size: usize) -> Result<Uninit<u8, B>, Error> {
        self.alloc_uninit(size)
    }

    /// Like [`alloc_uninit`](Self::alloc_uninit), at a multiple of `align`, a power of two.
    ///
    /// Every buffer has the backend's own alignment anyway: 64 bytes on the host, 256 on devices.
    pub fn alloc_aligned<T: Pod>(&self, len: usize, align: usize) -> Result<Uninit<T, B>, Error> {
        if !align.is_power_of_two() || align > MAX_REQUEST {
            return Err(Error::BadAlignment(align));
        }
        Ok(Uninit::new(Allocation::new::<T>(&self.0.0, len, align)?, len))
    }

    /// Warms the pool up: grows it, if need be, until one free block holds `bytes`.
    pub fn reserve(&self, bytes: usize) -> Result<(), Error> {
        match bytes {
            0 => Ok(()),
            1..=MAX_REQUEST => self.core().reserve(Request { size: bytes, align: 1 }),
            _ => Err(Error::TooLarge { len: bytes, element_size: 1 }),
        }
    }

    /// Returns idle memory to the backend, and says how many bytes that was: chunks that are wholly
    /// free, freed huge blocks, and the free end of a range. Waits for the device's pending work.
    pub fn trim(&self) -> Result<usize, Error> {
        self.core().trim()
    }

    /// The pool's figures now.
    pub fn stats(&self) -> Stats {
        let core = self.core();
        core.state.lock().stats(core.source.calls())
    }

    /// Starts the peaks in [`Stats`] again from the present figures.
    pub fn reset_peaks(&self) {
        let mut state = self.core().state.lock();
        state.live.reset_peak();
        state.requested.reset_peak();
        state.reserved.reset_peak();
    }

    /// The descriptor of every block, chunk by chunk and from left to right.
    ///
    /// What lies between damaged descriptors shows as one [`Invalid`](crate::BlockKind::Invalid)
    /// block. Other threads wait while this walks.
    pub fn blocks(&self) -> Vec<Descriptor> {
        self.core().state.lock().heap.descriptors()
    }

    /// Verifies every guard, link, bin and counter. Damage that was ever found is reported again.
    /// Other threads wait while this walks.
    pub fn check(&self) -> Result<(), Corruption> {
        self.core().state.lock().check()
    }

    /// The backend that the pool was built on.
    pub fn backend(&self) -> &B {
        &self.core().source.backend
    }

    /// How the pool grows.
    pub fn growth(&self) -> Growth {
        if self.core().config.ranges.is_some() { Growth::Range } else { Growth::Chunks }
    }

    /// The cap on its reserved bytes.
    pub fn limit(&self) -> Option<usize> {
        self.core().config.limit
    }
}

impl<B: Backend> Clone for Pool<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: Backend> fmt::Debug for Pool<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("growth", &self.growth())
            .field("limit", &self.limit())
            .field("stats", &self.stats())
            .finish()
    }
}
