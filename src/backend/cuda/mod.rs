//! GPU memory from the CUDA driver, through cudarc.

mod builder;
mod capture;
pub(crate) mod copies;
mod driver;
mod event;
mod fence;
mod forerunners;
mod graph;
#[cfg(feature = "runtime")]
mod info;
mod open;
mod pinned;
mod queue;
mod stream;
mod usage;
mod vmm;

pub use builder::{CudaBuilder, Sharing};
pub(crate) use capture::Recording;
pub(crate) use driver::{KeepCurrent, failure, sparing_stored_error};
pub(crate) use graph::{Executable, Launches};
pub use pinned::Pinned;
pub use queue::CudaQueue;
pub(crate) use usage::{Access, Use};

use super::{Backend, BackendError, DeviceMemory, Keeper, Properties, Region, Span};
use cudarc::driver::CudaContext;
use driver::{Contained, call, output};
use fence::Fence;
use std::sync::Arc;
use usage::Usage;

/// The memory of one CUDA device: `cuMemAlloc` chunks, or a virtual range that grows.
///
/// ```no_run
/// use device_buddy::{Pool, backend::Cuda};
///
/// let pool = Pool::builder(Cuda::open(0)?).build()?;
/// let x = pool.alloc_from_slice(&[1.0f32, 2.0, 3.0])?;
/// assert_eq!(pool.stream().clone_dtoh(&x)?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Allocating and freeing on the home stream makes no driver call once the pool is warm. See
/// [`interop::cudarc`](crate::interop::cudarc) for copies, kernels and other streams.
#[derive(Debug)]
pub struct Cuda {
    pub(crate) home: CudaQueue,
    mapper: vmm::Mapper,
    properties: Properties,
    /// Their access to chunks would end with them.
    _peers: Vec<Contained<Arc<CudaContext>>>,
    /// After `home`, so that it is dropped after it.
    borrowed: Option<open::Borrowed>,
}

impl Cuda {
    fn run<T>(&self, work: impl FnOnce() -> Result<T, BackendError>) -> Result<T, BackendError> {
        self.home.stream.context.run_relaxed(work)
    }
}

// SAFETY: the driver's allocations and reservations are disjoint and aligned to at least 256 bytes.
// All work goes through `Usage`, which orders it and notes what a home stream does not cover.
unsafe impl Backend for Cuda {
    type Memory = DeviceMemory;
    type Handle = ();
    type Stream = CudaQueue;
    type Fence = Fence;
    type Usage = Usage;

    fn properties(&self) -> Properties {
        self.properties
    }

    fn allocate(&self, size: usize) -> Result<Region<()>, BackendError> {
        // SAFETY: the call writes one address.
        let address =
            self.run(|| unsafe { output(|address| call!(cuMemAlloc_v2(address, size))) })?;
        Ok(Region::new(address as usize, size, ()))
    }

    unsafe fn release(&self, region: &Region<()>) -> Result<(), BackendError> {
        // SAFETY: the caller gives up an idle allocation of ours.
        self.run(|| unsafe { call!(cuMemFree_v2(region.address as u64)) })
    }

    fn free_and_total(&self) -> Option<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes two sizes.
        self.run(|| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }).ok()?;
        Some((free, total))
    }

    fn reserve_range(&self, size: usize) -> Result<Region<()>, BackendError> {
        let page = self.properties.ranges.ok_or(super::NO_RANGES)?.page;
        // SAFETY: the call writes one address.
        let reserve =
            || unsafe { output(|address| call!(cuMemAddressReserve(address, size, page, 0, 0))) };
        Ok(Region::new(self.run(reserve)? as usize, size, ()))
    }

    unsafe fn map(
        &self,
        range: &Region<()>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller names unmapped pages of one of our ranges.
        self.run(|| unsafe { self.mapper.map((range.address + offset) as u64, size) })
    }

    unsafe fn unmap(
        &self,
        range: &Region<()>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller names one whole, idle mapping.
        self.run(|| unsafe { call!(cuMemUnmap((range.address + offset) as u64, size)) })
    }

    unsafe fn release_range(&self, range: &Region<()>) -> Result<(), BackendError> {
        // SAFETY: the caller gives up a range of ours with nothing mapped.
        self.run(|| unsafe { call!(cuMemAddressFree(range.address as u64, range.size)) })
    }

    unsafe fn zero(&self, target: Span<'_, Self>) -> Result<(), BackendError> {
        // SAFETY: the caller's promise.
        unsafe { copies::fill(target, 0) }
    }

    unsafe fn fill(&self, target: Span<'_, Self>, value: u8) -> Result<(), BackendError> {
        // SAFETY: the caller's promise.
        unsafe { copies::fill(target, value) }
    }

    unsafe fn write(&self, target: Span<'_, Self>, source: &[u8]) -> Result<(), BackendError> {
        // SAFETY: the caller's promise.
        unsafe { copies::write(target, source) }
    }

    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Result<(), BackendError> {
        // SAFETY: the caller's promise.
        unsafe { copies::read(source, target) }
    }

    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller's promise.
        unsafe { copies::copy(target, source) }
    }

    fn home_stream(&self) -> CudaQueue {
        self.home.clone()
    }

    fn fence(&self, queue: &CudaQueue) -> Result<Option<Fence>, BackendError> {
        Ok(queue.stream.mark_if_busy()?.map(|mark| Fence::at(mark, queue.owner.context())))
    }

    fn has_passed(&self, fence: &Fence) -> Result<bool, BackendError> {
        fence.event()?.has_passed()
    }

    fn wait(&self, fence: &Fence) -> Result<(), BackendError> {
        fence.event()?.synchronize()
    }

    fn synchronize(&self) -> Result<(), BackendError> {
        self.home.stream.refuse_capture()?;
        capture::synchronize_unless_running(self.home.stream.context)
    }

    fn follow(&self, queue: &CudaQueue, fence: &Fence) -> Result<(), BackendError> {
        queue.stream.follow_event(fence.event()?)
    }

    fn stream_id(&self, queue: &CudaQueue) -> Result<u64, BackendError> {
        if queue.stream.context != self.home.stream.context {
            return Err(BackendError::Unsupported("allocating for a stream of another context"));
        }
        Ok(queue.stream.id())
    }

    fn stream_of_this_thread(&self, queue: &CudaQueue) -> Option<CudaQueue> {
        queue.stream.stands_for_each_threads().then(|| queue.on_this_thread())
    }

    fn may_release(&self, queue: &CudaQueue) -> Result<bool, BackendError> {
        capture::with_shadow_of(queue.stream, |shadow| {
            match (shadow, queue.stream.is_capturing()?) {
                (None, Some(true)) => Err(BackendError::Capturing),
                // Freeing may synchronize the device, and that would invalidate any capture on it.
                (_, is_capturing) => Ok(is_capturing == Some(false) && !capture::is_any_running()),
            }
        })
    }

    #[inline]
    fn is_unused(&self, usage: &Usage) -> bool {
        usage.is_empty()
    }

    fn note_use(
        &self,
        usage: &Usage,
        home: &CudaQueue,
        queue: &CudaQueue,
    ) -> Result<(), BackendError> {
        usage.note_past(home, queue)
    }

    fn fences_of(&self, usage: &Usage) -> Result<Vec<(u64, Fence)>, BackendError> {
        usage.fences(Access::Write)
    }

    fn keeper_of(&self, usage: &Usage) -> Option<Arc<Keeper>> {
        usage.keeper()
    }
}
