//! GPU memory from the CUDA driver, through cudarc.

mod driver;
mod open;
mod stream;
mod usage;
mod vmm;

pub(crate) use usage::Access;

use super::{Backend, BackendError, DeviceMemory, Properties, Region, Span};
use cudarc::driver::{CudaStream, SyncOnDrop, sys};
use driver::{KeepCurrent, call, output};
use std::sync::Arc;
use stream::{Event, Stream};
use usage::Usage;

/// The memory of one CUDA device: `cuMemAlloc` chunks, or a virtual range that grows.
///
/// ```no_run
/// use device_buddy::{Pool, backend::Cuda};
///
/// let pool = Pool::builder(Cuda::open(0)?).build()?;
/// let x = pool.alloc_from_slice(&[1.0f32, 2.0, 3.0])?;
/// assert_eq!(pool.backend().stream().clone_dtoh(&x)?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Allocating and freeing on the home stream makes no driver call once the pool is warm. See
/// [`interop::cudarc`](crate::interop::cudarc) for copies, kernels and other streams.
#[derive(Debug)]
pub struct Cuda {
    /// Keeps `home` and its context alive.
    pub(crate) stream: Arc<CudaStream>,
    home: Stream,
    device: sys::CUdevice,
    properties: Properties,
    /// These two come after `stream`, so that they are dropped after it.
    _borrowed: Option<open::Borrowed>,
    _callers_context: Option<KeepCurrent>,
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self._callers_context = Some(KeepCurrent::new());
    }
}

impl Cuda {
    /// Orders a use of a buffer on `stream`, and returns the guard that notes its end.
    pub(crate) fn begin_use<'a>(
        &self,
        usage: &'a Usage,
        stream: &'a CudaStream,
        access: Access,
    ) -> SyncOnDrop<'a> {
        usage.begin(self.home, stream, access)
    }

    fn run<T>(&self, work: impl FnOnce() -> Result<T, BackendError>) -> Result<T, BackendError> {
        self.home.context.run(work)
    }

    /// Queues work on `span` on the home stream, behind its uses elsewhere.
    fn queue(
        &self,
        span: &Span<'_, Self>,
        access: Access,
        work: impl FnOnce(sys::CUdeviceptr, usize, sys::CUstream) -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        span.usage.order(self.home, access)?;
        self.run(|| work(span.address as u64, span.size, self.home.raw()))
    }

    /// Waits for a copy that has borrowed host memory. That may be pinned, and then the driver
    /// reaches it after the call has returned.
    fn finish_host_copy(&self) -> Result<(), BackendError> {
        self.home.synchronize().or_else(|_| self.home.synchronize())
    }
}

// SAFETY: the driver's allocations and reservations are disjoint and aligned to at least 256 bytes.
// All work goes to the home stream, behind the uses that `Usage` has noted.
unsafe impl Backend for Cuda {
    type Memory = DeviceMemory;
    type Handle = ();
    type Fence = Event;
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
        self.run(|| unsafe { vmm::map(self.device, (range.address + offset) as u64, size) })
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
        // SAFETY: the span is live and the caller's alone.
        let fill = |to, size, stream| unsafe { call!(cuMemsetD8Async(to, 0, size, stream)) };
        self.queue(&target, Access::Write, fill)
    }

    unsafe fn write(&self, target: Span<'_, Self>, source: &[u8]) -> Result<(), BackendError> {
        let from = source.as_ptr().cast();
        // SAFETY: as in `zero`; `source` is as long, and borrowed until the copy has ended.
        let copy =
            |to, size, stream| unsafe { call!(cuMemcpyHtoDAsync_v2(to, from, size, stream)) };
        self.queue(&target, Access::Write, copy)?;
        self.finish_host_copy()
    }

    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Result<(), BackendError> {
        let to = target.as_mut_ptr().cast();
        // SAFETY: the span is live; `target` is as long, and borrowed until the copy has ended.
        let copy =
            |from, size, stream| unsafe { call!(cuMemcpyDtoHAsync_v2(to, from, size, stream)) };
        self.queue(&source, Access::Read, copy)?;
        self.finish_host_copy()
    }

    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError> {
        let (here, there, from) = (self.home, source.backend.home, source.address as u64);
        if here != there {
            here.follow(there)?;
        }
        source.usage.order(here, Access::Read)?;
        // SAFETY: both spans are live and as long, and the target is the caller's alone.
        self.queue(&target, Access::Write, |to, size, stream| unsafe {
            if here.context == there.context {
                call!(cuMemcpyDtoDAsync_v2(to, from, size, stream))
            } else {
                call!(cuMemcpyPeerAsync(to, here.context.0, from, there.context.0, size, stream))
            }
        })?;
        if here != there {
            // The source's pool may write to its block, or reuse it, only after this read.
            there.follow(here).inspect_err(|_| source.usage.mark_unordered())?;
        }
        Ok(())
    }

    fn fence(&self) -> Result<Option<Event>, BackendError> {
        Event::record(self.home).map(Some)
    }

    fn has_passed(&self, fence: &Event) -> Result<bool, BackendError> {
        fence.has_passed()
    }

    fn wait(&self, fence: &Event) -> Result<(), BackendError> {
        fence.synchronize()
    }

    #[inline]
    fn join(&self, usage: &Usage) -> Result<(), BackendError> {
        usage.order(self.home, Access::Write)
    }
}
