//! Where a pool's memory comes from.
//!
//! [`Host`] gives CPU memory, [`Sim`] gives addresses with no memory behind them, and with the
//! `cuda` feature `Cuda` gives GPU memory and `Pinned` page-locked host memory.
//! With the `wgpu` feature, `Wgpu` gives GPU memory through Vulkan, Metal or DirectX 12.
//! Implement [`Backend`] to pool anything else.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod error;
mod host;
mod keeper;
mod lazy_box;
mod memory;
mod page_mover;
mod properties;
mod sim;
mod span;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

#[cfg(feature = "cuda")]
pub use cuda::{Cuda, CudaBuilder, CudaQueue, Pinned, Sharing};
pub use error::{BackendError, Resource};
pub use host::Host;
pub use keeper::Keeper;
pub(crate) use memory::sealed::StoreChoice;
pub use memory::{Addressable, CpuMemory, DeviceMemory, Memory, OpaqueMemory, PinnedMemory};
pub use page_mover::PageMover;
pub use properties::{Properties, Ranges};
pub use sim::{Sim, SimFence, SimStats, SimStream};
pub use span::{Region, Span};
#[cfg(feature = "wgpu")]
pub use wgpu::{Wgpu, WgpuChunk};

/// A source of memory, and the few operations on it that a pool needs.
///
/// A **stream** is a queue whose work runs in order. Each buffer has a **home stream**, the one that
/// it was allocated for. The pool hands a freed block straight to that stream's next request, which
/// is sound because the new buffer's work queues up behind the old one's. A buffer's use on any
/// other stream is the backend's to track, in [`Usage`](Self::Usage). A backend with one queue, or
/// none, sets `Stream` and `Usage` to `()`.
///
/// The pool may call any method from any thread. It holds no lock that its fast path needs while
/// it does, and never passes a size of 0.
///
/// # Safety
///
/// - A region from [`allocate`](Self::allocate) states and has the size asked for, and its address is
///   a multiple of [`Properties::alignment`]; one from [`reserve_range`](Self::reserve_range)
///   likewise. It overlaps no other memory until it is released.
/// - With [`CpuMemory`], allocated and mapped bytes can be read and written through their
///   addresses, from any thread, and their provenance is exposed. Every operation on them has
///   ended when its method returns. The same holds with [`PinnedMemory`], for which `follow` makes
///   the host wait, except that uses noted in `Usage` may go on.
/// - With [`Properties::is_zeroed`], every byte from `allocate` and `map` is zero.
/// - `zero`, `fill`, `write` and `copy` set every byte of their target when they succeed.
/// - A fence passes only after the work before it, and [`follow`](Self::follow) orders as it says.
/// - A method that fails leaves all regions as they were.
/// - No method unwinds while a pool calls it, as with [`GlobalAlloc`](std::alloc::GlobalAlloc). The
///   pool could lose track of what is mapped, and of which work it has to wait for.
pub unsafe trait Backend: Send + Sync + Sized + 'static {
    /// Whether the host can touch this memory, and whether it has addresses.
    type Memory: Memory;

    /// What the backend keeps with each region, such as a graphics API's buffer object.
    type Handle: Send + Sync + 'static;

    /// A stream, which this value keeps alive.
    type Stream: Send + Sync + 'static;

    /// A point on a stream.
    type Fence: Send + 'static;

    /// What the backend keeps with each buffer, about its use off the home stream.
    type Usage: Default + Send + Sync + 'static;

    /// The backend's sizes and limits. A pool asks once, when it is built.
    fn properties(&self) -> Properties;

    /// Allocates `size` bytes, a multiple of [`Properties::granularity`].
    fn allocate(&self, size: usize) -> Result<Region<Self::Handle>, BackendError>;

    /// Takes back a region from [`allocate`](Self::allocate).
    ///
    /// # Safety
    ///
    /// The region came from this backend and no work on it is pending. It is not used again, unless
    /// this call fails.
    unsafe fn release(&self, region: &Region<Self::Handle>) -> Result<(), BackendError>;

    /// Allocates any number of bytes, in a way that memory checkers see the bounds of. Called only if
    /// [`Properties::has_exact_sizes`] is set.
    fn allocate_exact(&self, size: usize) -> Result<Region<Self::Handle>, BackendError> {
        self.allocate(size)
    }

    /// Takes back a region from [`allocate_exact`](Self::allocate_exact).
    ///
    /// # Safety
    ///
    /// As for [`release`](Self::release).
    unsafe fn release_exact(&self, region: &Region<Self::Handle>) -> Result<(), BackendError> {
        // SAFETY: the caller guarantees that the region is this backend's, has no work pending and is not
        // used again, which is all that `release` needs.
        unsafe { self.release(region) }
    }

    /// The free and the total bytes of the whole device, if they are known.
    fn free_and_total(&self) -> Option<(usize, usize)> {
        None
    }

    /// Reserves `size` bytes of addresses, a multiple of [`Ranges::page`], with no memory behind
    /// them. This and the next three methods are called only if [`Properties::ranges`] is set.
    fn reserve_range(&self, size: usize) -> Result<Region<Self::Handle>, BackendError> {
        let _ = size;
        Err(NO_RANGES)
    }

    /// Puts memory behind `size` bytes at `offset` in a range. Both are multiples of the page.
    ///
    /// # Safety
    ///
    /// The range came from this backend, and those bytes lie in it and are not mapped.
    unsafe fn map(
        &self,
        range: &Region<Self::Handle>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        let _ = (range, offset, size);
        Err(NO_RANGES)
    }

    /// Takes back the memory behind part of a range.
    ///
    /// # Safety
    ///
    /// The bytes are whole mapped pages that are no longer in use, with no work pending. If
    /// [`Ranges::piece`] is set, they are exactly those of one call to [`map`](Self::map).
    unsafe fn unmap(
        &self,
        range: &Region<Self::Handle>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        let _ = (range, offset, size);
        Err(NO_RANGES)
    }

    /// Set if memory can be unmapped at one address and mapped at another, for less than new memory costs. A pool
    /// then maps through this. [`Ranges::piece`] is set too, and [`Properties::is_zeroed`] is not.
    fn page_mover(&self) -> Option<&dyn PageMover> {
        None
    }

    /// Takes back the addresses of a range.
    ///
    /// # Safety
    ///
    /// The range came from this backend and none of it is mapped. It is not used again, unless this
    /// call fails.
    unsafe fn release_range(&self, range: &Region<Self::Handle>) -> Result<(), BackendError> {
        let _ = range;
        Err(NO_RANGES)
    }

    /// Sets the bytes of `target` to zero, in the order of its home stream.
    ///
    /// # Safety
    ///
    /// `target` is this backend's, and the caller has it exclusively.
    unsafe fn zero(&self, target: Span<'_, Self>) -> Result<(), BackendError>;

    /// Like [`zero`](Self::zero), with any value. By default it is a series of writes.
    ///
    /// # Safety
    ///
    /// As for [`zero`](Self::zero).
    unsafe fn fill(&self, target: Span<'_, Self>, value: u8) -> Result<(), BackendError> {
        let values = vec![value; target.size.min(1 << 20)];
        (0..target.size).step_by(values.len()).try_for_each(|offset| {
            let size = values.len().min(target.size - offset);
            // SAFETY: the bytes lie within `target`, which the caller has exclusively, and the lengths are equal.
            unsafe {
                self.write(
                    Span { address: target.address + offset, size, ..target },
                    &values[..size],
                )
            }
        })
    }

    /// Copies `source` to `target`. `source` is no longer needed once this returns.
    ///
    /// # Safety
    ///
    /// As for [`zero`](Self::zero), and the lengths are equal.
    unsafe fn write(&self, target: Span<'_, Self>, source: &[u8]) -> Result<(), BackendError>;

    /// Copies `source` to `target`, and returns when the bytes have arrived.
    ///
    /// # Safety
    ///
    /// `source` is this backend's and initialised, and the lengths are equal.
    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Result<(), BackendError>;

    /// Copies `source` to `target`, on the target's home stream. `source` may have another home, and
    /// be another pool's: see [`Span::backend`].
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write); `source` is initialised and does not overlap `target`.
    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError>;

    /// The stream that a new pool allocates for.
    fn home_stream(&self) -> Self::Stream;

    /// Marks the work queued on `stream` so far. `None` means that none is pending.
    fn fence(&self, stream: &Self::Stream) -> Result<Option<Self::Fence>, BackendError>;

    /// Like [`fence`](Self::fence), but it need cover only the work on the blocks that have been freed to `stream`, and what
    /// the stream has been made to [follow](Self::follow). The pool asks for it from any thread, to reuse or return those blocks.
    fn fence_freed(&self, stream: &Self::Stream) -> Result<Option<Self::Fence>, BackendError> {
        self.fence(stream)
    }

    /// Whether the pool has to call [`mark_free`](Self::mark_free). Called on every free, so it should be quick.
    #[inline]
    fn marks_frees(&self, home: &Self::Stream) -> bool {
        let _ = home;
        false
    }

    /// Called with no lock held, on the thread that is about to free memory to `home`.
    fn mark_free(&self, home: &Self::Stream) {
        let _ = home;
    }

    /// Whether the work before `fence` has ended. Does not block.
    fn has_passed(&self, fence: &Self::Fence) -> Result<bool, BackendError>;

    /// Blocks until the work before `fence` has ended.
    fn wait(&self, fence: &Self::Fence) -> Result<(), BackendError>;

    /// Blocks until the work has ended on all of the device's streams that the backend knows of, the
    /// pool's or not, and every use of its buffers. By default it waits for the home stream.
    fn synchronize(&self) -> Result<(), BackendError> {
        self.fence(&self.home_stream())?.map_or(Ok(()), |fence| self.wait(&fence))
    }

    /// Makes later work on `stream` follow `fence`. By default the host waits.
    fn follow(&self, stream: &Self::Stream, fence: &Self::Fence) -> Result<(), BackendError> {
        let _ = stream;
        self.wait(fence)
    }

    /// A number that two live streams share only if they are the same queue. Fails for a stream
    /// that is not this backend's.
    fn stream_id(&self, stream: &Self::Stream) -> Result<u64, BackendError> {
        let _ = stream;
        Ok(0)
    }

    /// If `stream` means another queue on each thread: the calling thread's, with an id of its own.
    /// A pool takes one such stream, and refuses a second.
    fn stream_of_this_thread(&self, stream: &Self::Stream) -> Option<Self::Stream> {
        let _ = stream;
        None
    }

    /// Asked before the pool takes or returns memory for `stream`. `false` means that it must not
    /// return any now, because that could disturb a graph that is being captured.
    fn may_release(&self, stream: &Self::Stream) -> Result<bool, BackendError> {
        let _ = stream;
        Ok(true)
    }

    /// Whether `usage` has noted nothing. Called on every free, so it should be quick.
    #[inline]
    fn is_unused(&self, usage: &Self::Usage) -> bool {
        let _ = usage;
        true
    }

    /// Notes that the work queued on `stream` so far uses a buffer whose home is `home`.
    fn note_use(
        &self,
        usage: &Self::Usage,
        home: &Self::Stream,
        stream: &Self::Stream,
    ) -> Result<(), BackendError> {
        let _ = (usage, home, stream);
        Err(BackendError::Unsupported("several streams"))
    }

    /// Like [`note_use`](Self::note_use), for work on the buffer's home stream. That needs no ordering, but a graph may be
    /// capturing it.
    fn note_use_at_home(
        &self,
        usage: &Self::Usage,
        home: &Self::Stream,
    ) -> Result<(), BackendError> {
        let _ = (usage, home);
        Ok(())
    }

    /// Like [`note_use`](Self::note_use), at the free of a raw block whose use of `stream` lasts until then. Another
    /// thread may be queueing work there, or beginning a capture.
    fn note_last_use(
        &self,
        usage: &Self::Usage,
        home: &Self::Stream,
        stream: &Self::Stream,
    ) -> Result<(), BackendError> {
        self.note_use(usage, home, stream)
    }

    /// The ends of all the uses that `usage` has noted, each with the id of its stream. If this
    /// fails, the buffer's block is never reused.
    fn fences_of(&self, usage: &Self::Usage) -> Result<Vec<(u64, Self::Fence)>, BackendError> {
        let _ = usage;
        Ok(Vec::new())
    }

    /// Whatever still needs a buffer that is being dropped, such as a graph that was captured with it.
    fn keeper_of(&self, usage: &Self::Usage) -> Option<std::sync::Arc<Keeper>> {
        let _ = usage;
        None
    }

    /// If a fence on `stream` would not cover all the work queued there so far: a keeper that the backend drops once
    /// it would. A raw block with a use that lasts until its free waits there.
    fn keeper_until_fenced(&self, stream: &Self::Stream) -> Option<std::sync::Arc<Keeper>> {
        let _ = stream;
        None
    }

    /// Notes that work which the backend does not see may from now on use the buffer on its home
    /// stream, as when its address has been read.
    #[inline]
    fn note_untracked(&self, usage: &Self::Usage) {
        let _ = usage;
    }

    /// Drops the [`Keeper`]s whose work has ended at a moment when they could not be dropped. The pool
    /// calls it with no lock held: in its slow calls, and with `is_last` as its last handle goes.
    fn free_released(&self, is_last: bool) {
        let _ = is_last;
    }

    /// Blocks until the queued work that may be the last to need a [`Keeper`] has ended, and drops
    /// those that it lets go of. True if there were any. It is for a request that would otherwise be
    /// refused, and is called with no lock held.
    fn wait_for_released(&self) -> bool {
        false
    }
}

const NO_RANGES: BackendError = BackendError::Unsupported("growing address ranges");
