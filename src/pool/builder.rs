//! A pool's settings.

use super::{handle::Pool, limit::Limit};
use crate::{
    alloc::{
        Config, Handler, Handlers, MAX_CACHED_SIZE, Observer, PoolEvent, PressureCallback,
        ThreadSettings, chunk_sizes, has_slab,
    },
    arena::MAX_REQUEST,
    backend::{Backend, Properties, Ranges, StoreChoice},
    block::{Corruption, Store},
    error::{Error, Misuse, OutOfMemory},
    features::{Checks, Client},
};
use std::{fmt, io::Write, sync::Arc, time::Duration};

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

/// Sets up a [`Pool`]; see [`Pool::builder`].
#[must_use]
pub struct PoolBuilder<B> {
    backend: B,
    growth: Option<Growth>,
    limit: Limit,
    first_chunk_size: Option<usize>,
    chunk_size: Option<usize>,
    huge_threshold: Option<usize>,
    thread_cache: usize,
    cached_size_limit: Option<usize>,
    idle_time: Option<Duration>,
    per_thread: ThreadSettings,
    checks: Checks,
    on_corruption: Handler<Corruption>,
    on_misuse: Handler<Misuse>,
    on_pressure: Option<PressureCallback>,
    observer: Option<Arc<dyn Observer>>,
    /// Gives the pool an observer if the builder has none.
    default_observer: DefaultObserver,
}

pub(crate) type DefaultObserver = fn() -> Result<Option<Arc<dyn Observer>>, Error>;

fn print(report: &impl fmt::Display) {
    _ = writeln!(std::io::stderr(), "device-buddy: {report}");
}

impl<B: Backend> PoolBuilder<B> {
    pub(crate) fn new(backend: B, default_observer: DefaultObserver) -> Self {
        Self {
            backend,
            growth: None,
            limit: Limit::None,
            first_chunk_size: None,
            chunk_size: None,
            huge_threshold: None,
            thread_cache: 32 << 20,
            cached_size_limit: None,
            idle_time: None,
            per_thread: ThreadSettings { reuse: true, bypass_threshold: None },
            checks: Checks::default(),
            on_corruption: Box::new(print),
            on_misuse: Box::new(print),
            on_pressure: None,
            observer: None,
            default_observer,
        }
    }

    /// Picks the growth mode. Asking for [`Growth::Range`] fails where the backend has no ranges.
    pub fn growth(mut self, growth: Growth) -> Self {
        self.growth = Some(growth);
        self
    }

    /// Caps what the pool holds from the backend: in bytes, or as any other [`Limit`]. There is none
    /// by default.
    pub fn limit(mut self, limit: impl Into<Limit>) -> Self {
        self.limit = limit.into();
        self
    }

    /// The least that an empty pool takes from the backend. By default the
    /// [`chunk_size`](Self::chunk_size).
    pub fn first_chunk_size(mut self, bytes: usize) -> Self {
        self.first_chunk_size = Some(bytes);
        self
    }

    /// The least that the pool grows by after that: by default 64 MiB for chunks, and 2 MiB for a
    /// range, or on a device up to 24 MiB as the live bytes grow. It takes less only where the limit or the backend leaves no more.
    ///
    /// In [opaque memory](crate::backend::OpaqueMemory) a large request gets a chunk of just its size by
    /// default. Small ones share chunks, which start at 256 KiB and grow with their number.
    pub fn chunk_size(mut self, bytes: usize) -> Self {
        self.chunk_size = Some(bytes);
        self
    }

    /// A request of at least this size that no free block holds gets a chunk of its own, which
    /// goes back to the backend once it is freed. By default 1 GiB for chunks. A range has none,
    /// unless the process's [addresses are limited](crate::backend::Properties::address_limit).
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

    /// The largest request that thread caches keep by size class: at most 16 MiB. By default it is
    /// [the backend's](Properties::cached_size_limit), or else 64 KiB, and 1 MiB in
    /// [opaque memory](crate::backend::OpaqueMemory).
    pub fn cached_size_limit(mut self, bytes: usize) -> Self {
        self.cached_size_limit = Some(bytes);
        self
    }

    /// Returns the pool's free pages once nothing has been allocated or freed for `time`, or at most half as long again. A quiet
    /// process so makes room for its neighbours. This starts a thread, which ends with the pool's last handle.
    pub fn idle_time(mut self, time: Duration) -> Self {
        self.idle_time = Some(time);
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

    /// Calls `callback` when a request still does not fit the pool or a budget after all else has been
    /// tried. It returns whether it has freed anything, and if so the request is tried again.
    ///
    /// It runs on the requesting thread with no lock held, so it may use the pool; what it allocates
    /// there does not call it again. It is not called for a request that could never fit. It should reach
    /// buffers through a `Weak`, since they keep the pool, and so the callback, alive.
    pub fn on_pressure(
        mut self,
        callback: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.on_pressure = Some(Box::new(callback));
        self
    }

    /// Puts a red zone on both sides of each buffer, and verifies it at the free and in
    /// [`Pool::check_buffers`]. On a device, each free then waits for the buffer's work.
    ///
    /// `DEVICE_BUDDY_CHECK=zones` in the environment turns it on too.
    pub fn red_zones(mut self, on: bool) -> Self {
        self.checks.red_zones = on;
        self
    }

    /// Fills new buffers with `0xFF` and freed ones with `0xFE`, and keeps those in a
    /// [`quarantine`](Self::quarantine) to catch writes to them. Or set `DEVICE_BUDDY_CHECK=poison`.
    pub fn poison(mut self, on: bool) -> Self {
        self.checks.poison = on;
        self
    }

    /// The most poisoned bytes to keep; 256 MiB unless set. They are given up when memory is short.
    pub fn quarantine(mut self, bytes: usize) -> Self {
        self.checks.quarantine = bytes;
        self
    }

    /// Gives each buffer an allocation of its own, so that compute-sanitizer, valgrind and
    /// AddressSanitizer see its true bounds. Or set `DEVICE_BUDDY_CHECK=isolate`.
    pub fn isolate(mut self, on: bool) -> Self {
        self.checks.isolate = on;
        self
    }

    /// Keeps every buffer's call site for reports, which device pools do anyway. Or set `DEVICE_BUDDY_CHECK=sites`.
    pub fn call_sites(mut self, on: bool) -> Self {
        self.checks.call_sites = on;
        self
    }

    /// Like [`on_corruption`](Self::on_corruption), for what red zones and poison find.
    pub fn on_misuse(mut self, handler: impl Fn(&Misuse) + Send + Sync + 'static) -> Self {
        self.on_misuse = Box::new(handler);
        self
    }

    /// Sends the pool's events to `observer`, in place of any recorder. Every buffer then takes the slow way to be freed.
    pub fn observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.observer = Some(observer);
        self
    }

    /// Ignores `DEVICE_BUDDY_RECORD`, as a program that reads recordings should.
    pub fn ignore_record_variable(mut self) -> Self {
        self.default_observer = || Ok(None);
        self
    }

    /// The backend that the pool will be built on.
    pub fn backend(&self) -> &B {
        &self.backend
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

        let cap = self.limit.for_backend(&self.backend)?;
        let (chunk_size, huge_threshold) = match ranges {
            // A small buffer in a freed large block would keep all of that range's addresses.
            Some(ranges) if backend.address_limit.is_some() => (2 << 20, ranges.span),
            Some(_) => (2 << 20, usize::MAX),
            None => (64 << 20, 1 << 30),
        };
        let is_sized_by_user = self.chunk_size.or(self.first_chunk_size).is_some();
        let fits_chunks =
            ranges.is_none() && !B::Memory::HAS_ADDRESSES && self.chunk_size.is_none();
        let chunk_size = self.chunk_size.unwrap_or(if fits_chunks { 1 } else { chunk_size });
        let first_chunk_size = self.first_chunk_size.unwrap_or(chunk_size);
        if [chunk_size, first_chunk_size].iter().any(|size| !(1..=MAX_REQUEST).contains(size)) {
            return Err(Error::Config("a chunk size is 0, or more than any memory holds"));
        }
        let huge_threshold = self.huge_threshold.unwrap_or(huge_threshold);
        let cached_size_limit = self.cached_size_limit.or(backend.cached_size_limit);
        let cached_size_limit = cached_size_limit.unwrap_or(match B::Memory::HAS_ADDRESSES {
            true => 64 << 10,
            false if fits_chunks => chunk_sizes::largest_sharing(cap.most),
            false => 1 << 20,
        });
        if cached_size_limit > MAX_CACHED_SIZE {
            return Err(Error::Config("thread caches serve requests of at most 16 MiB"));
        }
        let small_limit = if self.thread_cache == 0 { 0 } else { cached_size_limit };
        let mut checks = self.checks.with_environment()?;
        if !backend.has_contents && checks.reads_memory() {
            checks = Checks { red_zones: false, poison: false, call_sites: true, ..checks };
        }
        let observer =
            self.observer.map_or_else(self.default_observer, |observer| Ok(Some(observer)))?;
        if let Some(observer) = &observer {
            observer.observe(PoolEvent::Opened {
                backend,
                is_host_memory: !has_slab::<B>(),
                has_range_growth: ranges.is_some(),
            });
        }
        // Small requests share memory with large ones where one more page would matter, or the user has said how to grow.
        let separates_small = small_limit > 0
            && (fits_chunks || cap.most.min(backend.capacity) >= 256 << 20)
            && !is_sized_by_user;
        let Self { thread_cache, per_thread, .. } = self;
        let config = Config {
            backend,
            ranges,
            isolates: checks.isolate,
            first_chunk_size,
            chunk_size,
            rounds_growth: self.chunk_size.is_none(),
            fits_chunks,
            huge_threshold,
            thread_cache,
            small_limit,
            separates_small,
            // Where a pool is small, so are its mappings.
            largest_gap: ranges
                .and_then(|it| it.piece)
                .filter(|_| self.chunk_size.is_none())
                .map_or(0, |piece| (cap.most.min(backend.capacity) / 1024).min(piece / 2)),
            idle_time: self.idle_time,
            per_thread,
        };
        let handlers =
            Handlers { on_corruption: self.on_corruption, on_pressure: self.on_pressure, observer };
        Client::open(self.backend, (config, cap), handlers, checks, self.on_misuse).map(Pool)
    }
}

fn check_properties(backend: &Properties, header: usize) -> Result<(), Error> {
    let unit =
        |size: usize, least: usize| size.is_power_of_two() && (least..=1 << 30).contains(&size);
    let usable = |ranges: Ranges| {
        unit(ranges.page, backend.alignment)
            && ranges.huge_page.is_none_or(|huge| unit(huge, ranges.page))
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
