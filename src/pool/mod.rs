//! The thread-safe pool and its buffers.

mod allocation;
mod apart;
mod budget;
mod buffer;
mod builder;
mod checked;
mod core;
mod error;
mod explain;
mod free;
mod grow;
mod holder;
mod inspect;
mod limit;
mod mappings;
mod notes;
mod observer;
mod outcome;
mod pressure;
#[cfg(feature = "cuda")]
mod private;
mod ranges;
mod raw;
#[cfg(feature = "runtime")]
mod reckoning;
mod release;
mod resize;
mod serve;
mod source;
mod state;
mod stats;
mod steps;
mod streams;
mod support;
mod teardown;
mod terms;
mod threads;
#[cfg(feature = "allocator-api2")]
mod unowned;

#[cfg(feature = "runtime")]
pub(crate) use self::{buffer::Parcel, core::OwnLines};
pub use budget::{Budget, BudgetUsage};
pub use buffer::{Buffer, Growable, SharedBuffer, Uninit, View, ViewMut};
pub(crate) use buffer::{Ends, Extent, Guest};
#[cfg(feature = "trace")]
pub(crate) use buffer::{Mark, Marked};
pub use builder::{Growth, PoolBuilder};
pub use checked::{Misuse, MisuseKind};
pub use error::{BadFree, CastError, Error};
pub use explain::{Holding, LeakReport, OutOfMemory, Reason, Shortage};
pub use limit::Limit;
#[cfg(feature = "trace")]
pub(crate) use observer::BufferKind;
#[cfg(feature = "cuda")]
pub(crate) use observer::GraphPoolGuard;
pub(crate) use observer::{Observer, PoolEvent};
pub use stats::Stats;
#[cfg(feature = "trace")]
pub(crate) use steps::Course;
pub use steps::{StepStats, Steps};

use self::core::{Core, Request};
use crate::{
    arena::MAX_REQUEST,
    backend::{Backend, Host},
};
pub(crate) use allocation::Allocation;
#[cfg(feature = "wgpu")]
pub(crate) use apart::ChunkId;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use buffer::equal_lengths;
#[cfg(feature = "cuda")]
pub(crate) use buffer::zeroed_vec;
use bytemuck::Pod;
use holder::{Holder, PoolHolder};
use state::Grant;
use std::{fmt, panic::Location, sync::Arc};
use streams::{Lane, Role};
use terms::Terms;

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
///
/// Each value allocates for one stream, which becomes the buffer's home; see [`on_stream`](Self::on_stream).
pub struct Pool<B: Backend = Host> {
    /// Before `holder`, so that the pool itself lets go of its streams last.
    lane: Arc<Lane<B>>,
    holder: Arc<PoolHolder<B>>,
    /// With none, requests take the quick way.
    terms: Option<Arc<Terms>>,
    /// Set in a handle of [`Steps`], which has terms too.
    stage: Option<Arc<steps::Stage<B>>>,
}

impl<B: Backend> Pool<B> {
    /// Starts setting up a pool over `backend`.
    pub fn builder(backend: B) -> PoolBuilder<B> {
        PoolBuilder::new(backend)
    }

    fn from_core(core: Core<B>) -> Result<Self, Error> {
        let (stream, terms) =
            (core.source.backend.home_stream(), core.config.checks.are_any_on().then(Arc::default));
        let holder = Arc::new(PoolHolder(Holder::new(core)));
        Ok(Self { lane: holder.0.lane_of(stream)?, holder, terms, stage: None })
    }

    fn with_lane(&self, lane: Arc<Lane<B>>) -> Self {
        let (terms, stage) = (self.terms.clone(), self.stage.clone());
        Self { lane, holder: Arc::clone(&self.holder), terms, stage }
    }

    /// Room for `len` elements, aligned for them and to `align`, a power of two.
    #[inline(always)]
    #[track_caller]
    fn allocate<T: Pod>(&self, len: usize, align: usize) -> Result<Uninit<T, B>, Error> {
        let (align, site) = (align.max(align_of::<T>()), Location::caller());
        let quick = match len.checked_mul(size_of::<T>()) {
            Some(size @ 1..=MAX_REQUEST) if self.terms.is_none() => {
                self.core().alloc_quickly(&self.lane, Request { size, align, site })
            }
            Some(size @ 1..=MAX_REQUEST) => {
                self.grant_planned(Request { size, align, site }).map(Grant::in_registers)
            }
            _ => None,
        };
        // Apart, so that the quick way's result stays in registers.
        let grant = match quick {
            Some(grant) => grant,
            None => self.grant_slowly((len, size_of::<T>()), align, site)?.in_registers(),
        };
        Ok(Uninit::new(Allocation::of(grant), len))
    }

    #[inline(always)]
    fn core(&self) -> &Core<B> {
        self.lane.pool.core()
    }

    /// Passes on a backend's answer, and lets the pool see if its device is lost.
    #[cfg(any(feature = "cuda", feature = "wgpu", feature = "runtime"))]
    pub(crate) fn observe<T>(
        &self,
        outcome: Result<T, crate::backend::BackendError>,
    ) -> Result<T, Error> {
        Ok(outcome.inspect_err(|error| self.core().notice(error))?)
    }

    /// The same pool, allocating for another stream of its device.
    ///
    /// ```
    /// # use device_buddy::{Pool, backend::Sim};
    /// let sim = Sim::new();
    /// let pool = Pool::builder(sim.clone()).build()?;
    /// let uploads = pool.on_stream(sim.new_stream())?;
    /// let input = uploads.alloc_from_slice(&[1.0f32; 1024])?;
    /// let copy = pool.alloc_uninit(1024)?.init_from(&input)?; // waits for the upload, on the device
    /// # Ok::<(), device_buddy::Error>(())
    /// ```
    ///
    /// What is freed on a stream is that stream's to reuse at once, and reaches others only behind a
    /// fence. Keep the handle while the stream is in use: once all of them are gone, the pool hands
    /// the stream's memory to others more readily, and then lets go of the stream.
    pub fn on_stream(&self, stream: impl Into<B::Stream>) -> Result<Self, Error> {
        Ok(self.with_lane(self.lane.pool.lane_of(stream.into())?))
    }

    /// The stream that this handle allocates for, as the backend has it: the home of its buffers.
    pub fn home_stream(&self) -> &B::Stream {
        &self.lane.stream
    }

    /// The lane that a call on this thread acts on, outside a capture.
    fn shared_lane(&self) -> Result<Arc<Lane<B>>, Error> {
        match &self.lane.role {
            Role::Ordinary => Ok(Arc::clone(&self.lane)),
            Role::Private { parent, .. } => Ok(Arc::clone(parent)),
            Role::PerThread => {
                // Claimed, so that what is reserved there does not pass for abandoned.
                self.lane.pool.local().map(|local| local.own_lane(&self.lane)).transpose()?;
                Ok(self.lane.on_this_thread()?.unwrap_or_else(|| Arc::clone(&self.lane)))
            }
        }
    }

    /// `len` elements, all zero.
    #[track_caller]
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T, B>, Error> {
        self.alloc_uninit(len)?.zeroed()
    }

    /// A copy of `values`.
    #[track_caller]
    pub fn alloc_from_slice<T: Pod>(&self, values: &[T]) -> Result<Buffer<T, B>, Error> {
        self.alloc_uninit(values.len())?.init_from_slice(values)
    }

    /// Room for `len` elements, which cannot be read until it is filled.
    #[inline]
    #[track_caller]
    pub fn alloc_uninit<T: Pod>(&self, len: usize) -> Result<Uninit<T, B>, Error> {
        self.allocate(len, 1)
    }

    /// Room for `size` bytes, which cannot be read until it is filled.
    #[inline]
    #[track_caller]
    pub fn alloc_bytes(&self, size: usize) -> Result<Uninit<u8, B>, Error> {
        self.alloc_uninit(size)
    }

    /// Like [`alloc_uninit`](Self::alloc_uninit), at a multiple of `align`, a power of two.
    ///
    /// Every buffer has the backend's own alignment anyway: 64 bytes on the host, 256 on devices.
    #[track_caller]
    pub fn alloc_aligned<T: Pod>(&self, len: usize, align: usize) -> Result<Uninit<T, B>, Error> {
        if !align.is_power_of_two() || align > MAX_REQUEST {
            return Err(Error::BadAlignment(align));
        }
        self.allocate(len, align)
    }

    /// Warms the pool up: grows it, if need be, until one free block of this stream holds `bytes`.
    #[track_caller]
    pub fn reserve(&self, bytes: usize) -> Result<(), Error> {
        let request = Request { size: bytes, align: 1, site: Location::caller() };
        match bytes {
            0 => Ok(()),
            // Isolated buffers would never use it.
            1..=MAX_REQUEST if self.core().config.checks.isolate => Ok(()),
            1..=MAX_REQUEST => {
                self.persist(request.site, || self.core().reserve(&*self.shared_lane()?, request))
            }
            _ => Err(Error::TooLarge { len: bytes, element_size: 1 }),
        }
    }

    /// The backend that the pool was built on.
    pub fn backend(&self) -> &B {
        &self.core().source.backend
    }

    /// How the pool grows.
    pub fn growth(&self) -> Growth {
        if self.core().config.ranges.is_some() { Growth::Range } else { Growth::Chunks }
    }
}

impl<B: Backend> Clone for Pool<B> {
    fn clone(&self) -> Self {
        self.with_lane(Arc::clone(&self.lane))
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
