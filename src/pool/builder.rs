//! A pool's settings.

use super::{
    Error, Pool,
    threads::{MAX_CACHED_SIZE, ThreadSettings},
};
use crate::{
    arena::MAX_REQUEST,
    backend::{Backend, Properties, Ranges, StoreChoice},
    block::{Corruption, Store},
};
use std::{fmt, io::Write};

/// How a pool gets more memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Growth {
    /// One large address range, backed page by page. Freed neighbours always merge, so this wastes
    /// the least. The default wherever the backend can do it.
    Range,
    /// Separate chunks from the backend. Blocks never span two of them.
    Chunks,
}

pub(super) type CorruptionHandler = Box<dyn Fn(&Corruption) + Send + Sync>;

/// Sets up a [`Pool`]; see [`Pool::builder`].
#[must_use]
pub struct PoolBuilder<B> {
    backend: B,
    growth: Option<Growth>,
    limit: Option<usize>,
    first_chunk_size: Option<usize>,
    chunk_size: Option<usize>,
    huge_threshold: Option<usize>,
    thread_cache: usize,
    cached_size_limit: usize,
    per_thread: ThreadSettings,
    on_corruption: CorruptionHandler,
}

/// The settings, checked and with the defaults filled in.
#[derive(Clone, Copy, Debug)]
pub(super) struct Config {
    pub backend: Properties,
    /// Set in `Range` growth.
    pub ranges: Option<Ranges>,
    pub limit: Option<usize>,
    pub first_chunk_size: usize,
    pub chunk_size: usize,
    pub huge_threshold: usize,
    /// The bound on each thread's cache.
    pub thread_cache: usize,
    /// Requests up to this size are small: they go through thread caches.
    pub small_limit: usize,
    /// Whether small requests start out with memory of their own.
    pub separates_small: bool,
    pub per_thread: ThreadSettings,
}

impl<B: Backend> PoolBuilder<B> {
    pub(super) fn new(backend: B) -> Self {
        Self {
            backend,
            growth: None,
            limit: None,
            first_chunk_size: None,
            chunk_size: None,
            huge_threshold: None,
            thread_cache: 32 << 20,
            cached_size_limit: 64 << 10,
            per_thread: ThreadSettings { reuse: true, bypass_threshold: None },
            on_corruption: Box::new(|found| {
                _ = writeln!(std::io::stderr(), "device-buddy: {found}")
            }),
        }
    }

    /// Picks the growth mode. Asking for [`Growth::Range`] fails where the backend has no ranges.
    pub fn growth(mut self, growth: Growth) -> Self {
        self.growth = Some(growth);
        self
    }

    /// Caps the bytes that the pool holds from the backend. There is no limit by default.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// The least that an empty pool takes from the backend. By default the
    /// [`chunk_size`](Self::chunk_size).
    pub fn first_chunk_size(mut self, bytes: usize) -> Self {
        self.first_chunk_size = Some(bytes);
        self
    }

    /// The least that the pool grows by after that: by default 64 MiB for chunks, and 2 MiB for a
    /// range. It takes less only where the limit or the backend leaves no more.
    pub fn chunk_size(mut self, bytes: usize) -> Self {
        self.chunk_size = Some(bytes);
        self
    }

    /// A request of at least this size that no free block holds gets a chunk of its own, which
    /// goes back to the backend once it is freed. By default 1 GiB for chunks, and none for a range.
    pub fn huge_threshold(mut self, bytes: usize) -> Self {
        self.huge_threshold = Some(bytes);
        self
    }

    /// The most that each thread keeps of what it has freed, for its own next requests. 32 MiB by
    /// default; 0 turns the caches off.
    pub fn thread_cache(mut self, bytes: usize) -> Self {
        self.thread_cache = bytes;
        self
    }

    /// The largest request that thread caches serve: 64 KiB by default, and at most 16 MiB.
    pub fn cached_size_limit(mut self, bytes: usize) -> Self {
        self.cached_size_limit = bytes;
        self
    }

    /// The default for [`Pool::set_thread_reuse`]; on unless set.
    pub fn reuse(mut self, reuse: bool) -> Self {
        self.per_thread.reuse = reuse;
        self
    }

    /// The default for [`Pool::set_thread_bypass_threshold`]; none unless set.
    pub fn bypass_threshold(mut self, bytes: usize) -> Self {
        self.per_thread.bypass_threshold = Some(bytes);
        self
    }

    /// Calls `handler` once for each damaged descriptor, as soon as it is found. This is how damage
    /// that a buffer's `Drop` finds gets reported. By default a line goes to standard error.
    ///
    /// The handler may use the pool. If it panics, the panic stops there.
    pub fn on_corruption(mut self, handler: impl Fn(&Corruption) + Send + Sync + 'static) -> Self {
        self.on_corruption = Box::new(handler);
        self
    }

    /// Builds the pool. It takes no memory until the first request, or [`Pool::reserve`].
    pub fn build(self) -> Result<Pool<B>, Error> {
        let mut backend = self.backend.properties();
        // Counts and bins are signed, and a simulated device can have any size.
        backend.capacity = backend.capacity.min(isize::MAX as usize);
        check_properties(&backend, <B::Memory as StoreChoice>::Store::HEADER)?;
        let ranges = match self.growth {
            Some(Growth::Chunks) => None,
            Some(Growth::Range) if backend.ranges.is_none() => {
                return Err(Error::Config("this backend has no ranges; use `Growth::Chunks`"));
            }
            _ => backend.ranges,
        };

        let (chunk_size, huge_threshold) =
            if ranges.is_some() { (2 << 20, usize::MAX) } else { (64 << 20, 1 << 30) };
        let chunk_size = self.chunk_size.unwrap_or(chunk_size);
        let first_chunk_size = self.first_chunk_size.unwrap_or(chunk_size);
        if [chunk_size, first_chunk_size].iter().any(|size| !(1..=MAX_REQUEST).contains(size)) {
            return Err(Error::Config("a chunk size is 0, or more than any memory holds"));
        }
        let huge_threshold = self.huge_threshold.unwrap_or(huge_threshold);
        if self.cached_size_limit > MAX_CACHED_SIZE {
            return Err(Error::Config("thread caches serve requests of at most 16 MiB"));
        }
        let small_limit = if self.thread_cache == 0 { 0 } else { self.cached_size_limit };
        // Not where one more page would matter, nor where the user has said how to grow.
        let separates_small = small_limit > 0
            && self.limit.unwrap_or(usize::MAX).min(backend.capacity) >= 256 << 20
            && self.chunk_size.or(self.first_chunk_size).is_none();
        let Self { limit, thread_cache, per_thread, .. } = self;
        let config = Config {
            backend,
            ranges,
            limit,
            first_chunk_size,
            chunk_size,
            huge_threshold,
            thread_cache,
            small_limit,
            separates_small,
            per_thread,
        };
        Pool::from_parts(self.backend, config, self.on_corruption)
    }
}

fn check_properties(backend: &Properties, header: usize) -> Result<(), Error> {
    let unit =
        |size: usize, least: usize| size.is_power_of_two() && (least..=1 << 30).contains(&size);
    let usable = |ranges: Ranges| {
        unit(ranges.page, backend.alignment)
            && ranges.piece.is_none_or(|piece| piece > 0 && piece.is_multiple_of(ranges.page))
    };
    if !unit(backend.alignment, header) {
        Err(Error::Config("the backend's alignment is not a power of two, or is below 64 on a CPU"))
    } else if !unit(backend.granularity, backend.alignment) {
        Err(Error::Config("the backend's granularity is not a power of two times its alignment"))
    } else if !backend.ranges.is_none_or(usable) {
        Err(Error::Config("the backend's page or piece size is not usable"))
    } else {
        Ok(())
    }
}

impl<B> fmt::Debug for PoolBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("growth", &self.growth)
            .field("limit", &self.limit)
            .field("first_chunk_size", &self.first_chunk_size)
            .field("chunk_size", &self.chunk_size)
            .field("huge_threshold", &self.huge_threshold)
            .field("thread_cache", &self.thread_cache)
            .finish_non_exhaustive()
    }
}
