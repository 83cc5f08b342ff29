//! GPU memory from the CUDA driver, through cudarc.

mod builder;
mod capture;
mod context;
mod context_wait;
pub(crate) mod copies;
mod dependencies;
mod driver;
mod event;
mod fence;
mod foreign;
mod graph;
mod guard;
mod home;
#[cfg(feature = "runtime")]
mod info;
mod kept;
mod legacy;
mod loan;
mod marker;
mod marks;
mod open;
mod peers;
mod physical;
mod pinned;
mod queue;
mod raw;
mod raw_proxy;
mod recording;
mod registry;
mod staging;
mod stream;
mod synchronize;
mod tail;
mod unfenced;
mod usage;
mod used_graphs;
mod vmm;

pub use builder::{CudaBuilder, Sharing};
pub(crate) use context::KeepCurrent;
pub(crate) use driver::failure;
pub(crate) use graph::{Executable, Launches};
pub(crate) use loan::LoanStart;
pub(crate) use marks::{is_changing_capture, without_fences};
pub use pinned::Pinned;
pub use queue::CudaQueue;
pub(crate) use raw::{LastFree, RawCapture, RawState, RawStream};
pub(crate) use recording::Recording;
pub(crate) use usage::{Access, Launch, Operand, Use};

use super::{Backend, BackendError, DeviceMemory, Keeper, PageMover, Properties, Region, Span};
use driver::{call, call_driver, output};
use fence::Fence;
use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use usage::{Flags, Usage};

/// The memory of one CUDA device: `cuMemAlloc` chunks, or a virtual range that grows.
///
/// ```no_run
/// use device_buddy::{Pool, backend::Cuda};
///
/// let pool = Pool::builder(Cuda::open(0)?).build()?;
/// let x = pool.alloc_from_slice(&[1.0f32, 2.0, 3.0])?;
/// assert_eq!(x.read_to_vec()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Allocating and freeing on the home stream makes no driver call once the pool is warm. See
/// [`interop::cudarc`](crate::interop::cudarc) for copies, kernels and other streams.
#[derive(Debug)]
pub struct Cuda {
    staging: staging::Staging,
    tails: tail::Tails,
    peers: peers::Peers,
    pending: synchronize::PendingUses,
    released: Arc<foreign::ReleasedBuffers>,
    unfenced: unfenced::UnfencedBlocks,
    registered: raw::RegisteredStreams,
    legacy_follower: legacy::LegacyFollower,
    /// Whether any buffer has had work on its home stream that no event ends. A new buffer may have
    /// that buffer's block.
    has_unrecorded_work: AtomicBool,
    _guards: Arc<guard::Guards>,
    pub(crate) home: CudaQueue,
    mapper: vmm::Mapper,
    physical: physical::Physical,
    properties: Properties,
    /// The wrapper of another owner's context. Declared after `home`, which uses it until it is dropped.
    borrowed: Option<context::Borrowed>,
}

impl Cuda {
    fn run<T>(&self, work: impl FnOnce() -> Result<T, BackendError>) -> Result<T, BackendError> {
        self.home.stream().context.run_relaxed(work)
    }

    /// Sets `flags`, which say that no event ends some of a buffer's work on its home stream.
    #[inline]
    fn note_unrecorded(&self, usage: &Usage, flags: u8) {
        if usage.set(flags) && !self.has_unrecorded_work.load(Relaxed) {
            self.has_unrecorded_work.store(true, Relaxed);
        }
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
        self.release_kept()?;
        // SAFETY: the call writes one address.
        let address = self.run(|| unsafe {
            output(|address| call_driver!(cuMemAlloc_v2(address => *mut u64, size => usize)))
        })?;
        self.peers.note_chunk();
        Ok(Region::new(address as usize, size, ()))
    }

    unsafe fn release(&self, region: &Region<()>) -> Result<(), BackendError> {
        // SAFETY: the caller gives up an idle allocation of ours.
        self.run(|| unsafe { call_driver!(cuMemFree_v2(region.address as u64 => u64)) })
    }

    fn free_and_total(&self) -> Option<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes two sizes.
        self.run(|| unsafe {
            call_driver!(cuMemGetInfo_v2(&mut free => *mut usize, &mut total => *mut usize))
        })
        .ok()?;
        Some((free + self.kept_bytes(), total))
    }

    fn reserve_range(&self, size: usize) -> Result<Region<()>, BackendError> {
        let page = self.properties.ranges.ok_or(super::NO_RANGES)?.page;
        Ok(Region::new(self.run(|| vmm::reserve(size, page))? as usize, size, ()))
    }

    unsafe fn map(
        &self,
        range: &Region<()>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        let start = range.address + offset;
        self.release_kept()?;
        // SAFETY: the caller names unmapped pages of one of our ranges.
        let mapped = unsafe { self.map_run(start..start + size, size) };
        mapped.map(drop).inspect_err(|_| _ = self.release_kept())
    }

    unsafe fn unmap(
        &self,
        range: &Region<()>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        let start = range.address + offset;
        // SAFETY: the caller names one whole, idle mapping.
        self.run(|| unsafe { self.physical.unmap_and_release(start..start + size) })
    }

    fn page_mover(&self) -> Option<&dyn PageMover> {
        Some(self)
    }

    unsafe fn release_range(&self, range: &Region<()>) -> Result<(), BackendError> {
        // SAFETY: the caller gives up a range of ours with nothing mapped.
        self.run(|| unsafe { call!(cuMemAddressFree(range.address as u64, range.size)) })
    }

    unsafe fn zero(&self, target: Span<'_, Self>) -> Result<(), BackendError> {
        // SAFETY: the caller has the target exclusively.
        unsafe { copies::fill(target, 0) }
    }

    unsafe fn fill(&self, target: Span<'_, Self>, value: u8) -> Result<(), BackendError> {
        let home = target.stream;
        // SAFETY: the caller has the target exclusively.
        let outcome = unsafe { copies::fill(target, value) };
        home.note_own_work();
        outcome
    }

    unsafe fn write(&self, target: Span<'_, Self>, source: &[u8]) -> Result<(), BackendError> {
        // SAFETY: the caller has the target exclusively, and the lengths are equal.
        unsafe { copies::write(target, source) }
    }

    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Result<(), BackendError> {
        // SAFETY: the caller gives an initialised source of the target's length.
        unsafe { copies::read(source.stream.owner(), source, target) }
    }

    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller has the target exclusively, and gives an initialised source as long.
        unsafe { copies::copy(target, source) }
    }

    fn home_stream(&self) -> CudaQueue {
        self.home.clone()
    }

    fn fence(&self, queue: &CudaQueue) -> Result<Option<Fence>, BackendError> {
        queue.kept.follow_raw_frees()?;
        Ok(marks::mark_if_busy(queue.stream(), queue.events())?.map(Fence::at))
    }

    #[inline]
    fn marks_frees(&self, queue: &CudaQueue) -> bool {
        queue.stream().is_per_thread()
            && self.has_unrecorded_work.load(Relaxed)
            && !self.registered.has_per_thread()
    }

    #[cold]
    fn mark_free(&self, queue: &CudaQueue) {
        queue.home_events.as_ref().inspect(|events| events.mark_free(queue.stream()));
    }

    fn fence_freed(&self, queue: &CudaQueue) -> Result<Option<Fence>, BackendError> {
        let (stream, cache) = (queue.stream(), queue.events());
        let end = match &queue.home_events {
            _ if !stream.goes_to_legacy() => return self.fence(queue),
            _ if !stream.is_per_thread() => self.legacy_follower.fence(cache)?,
            _ if self.registered.has_per_thread() => return self.fence(queue),
            Some(events) => events.fence_freed(stream)?,
            // The stream of no thread in particular is no block's home.
            None => None,
        };
        Ok(end.map(Fence::at))
    }

    fn has_passed(&self, fence: &Fence) -> Result<bool, BackendError> {
        fence.event()?.has_passed()
    }

    fn wait(&self, fence: &Fence) -> Result<(), BackendError> {
        fence.event()?.synchronize()
    }

    fn synchronize(&self) -> Result<(), BackendError> {
        self.pending.synchronize(self.home.events())
    }

    fn follow(&self, queue: &CudaQueue, fence: &Fence) -> Result<(), BackendError> {
        queue.follow(fence.event()?)
    }

    fn stream_id(&self, queue: &CudaQueue) -> Result<u64, BackendError> {
        if queue.stream().context != self.home.stream().context {
            return Err(BackendError::Unsupported("allocating for a stream of another context"));
        }
        Ok(queue.raw_proxy().map_or(queue.stream().id(), |proxy| proxy.id))
    }

    fn stream_of_this_thread(&self, queue: &CudaQueue) -> Option<CudaQueue> {
        queue.stream().stands_for_each_threads().then(|| queue.on_this_thread())
    }

    fn may_release(&self, queue: &CudaQueue) -> Result<bool, BackendError> {
        // Returning memory needs a wait for the stream, and may stall every other one.
        let serves_capture = queue.raw_proxy().is_some_and(|it| it.is_serving_capture());
        Ok(!marks::is_any_pool_capturing()
            && !serves_capture
            && queue.stream().is_capturing()? == Some(false))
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
        let operand = self.operand(usage, home, 0..usize::MAX, Access::Write);
        // Only a free names a proxy stream as a user.
        if queue.raw_proxy().is_some() {
            operand.note_last(&queue.kept)
        } else {
            operand.note_past(queue)
        }
    }

    fn note_use_at_home(&self, usage: &Usage, home: &CudaQueue) -> Result<(), BackendError> {
        self.operand(usage, home, 0..usize::MAX, Access::Write).retain_if_captured(home).map(drop)
    }

    fn note_last_use(
        &self,
        usage: &Usage,
        home: &CudaQueue,
        queue: &CudaQueue,
    ) -> Result<(), BackendError> {
        self.operand(usage, home, 0..usize::MAX, Access::Write).note_last(&queue.kept)
    }

    fn fences_of(&self, usage: &Usage) -> Result<Vec<(u64, Fence)>, BackendError> {
        usage.fences(Access::Write)
    }

    fn keeper_of(&self, usage: &Usage) -> Option<Arc<Keeper>> {
        usage.retained(&self.released)
    }

    fn keeper_until_fenced(&self, queue: &CudaQueue) -> Option<Arc<Keeper>> {
        queue.raw_proxy().map_or_else(|| self.unfenced.keeper(queue), |proxy| proxy.keeper())
    }

    #[inline]
    fn note_untracked(&self, usage: &Usage) {
        self.note_unrecorded(usage, Flags::BY_ADDRESS);
    }

    fn free_released(&self, is_last: bool) {
        self.unfenced.free(is_last);
        self.released.free(is_last);
    }

    fn wait_for_released(&self) -> bool {
        self.released.wait()
    }
}

// SAFETY: `Physical` maps all of a run or none of it, and releases kept memory before it creates any. So does `allocate`.
unsafe impl PageMover for Cuda {
    unsafe fn map_run(
        &self,
        addresses: Range<usize>,
        piece: usize,
    ) -> Result<Vec<usize>, BackendError> {
        // SAFETY: the caller names unmapped pages of one of our ranges.
        self.run(|| unsafe { self.physical.map_run(&self.mapper, addresses, piece) })
    }

    unsafe fn unmap_and_keep(&self, addresses: Range<usize>) -> Result<(), BackendError> {
        // SAFETY: the caller names whole, idle mappings with no gap.
        self.run(|| unsafe { self.physical.unmap_and_keep(addresses) })
    }

    fn kept_bytes(&self) -> usize {
        self.physical.kept_bytes()
    }

    fn release_kept(&self) -> Result<(), BackendError> {
        if self.kept_bytes() == 0 { Ok(()) } else { self.run(|| self.physical.release_kept()) }
    }
}
