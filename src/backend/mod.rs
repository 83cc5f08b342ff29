//! Where a pool's memory comes from.
//!
//! [`Host`] gives CPU memory, [`Sim`] gives addresses with no memory behind them, and `Cuda` (with
//! the `cuda` feature) gives GPU memory. Implement [`Backend`] to pool anything else.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod error;
mod host;
mod memory;
mod properties;
mod sim;
mod span;

#[cfg(feature = "cuda")]
pub use cuda::Cuda;
pub use error::BackendError;
pub use host::Host;
pub(crate) use memory::sealed::StoreChoice;
pub use memory::{Addressable, CpuMemory, DeviceMemory, Memory, OpaqueMemory};
pub use properties::{Properties, Ranges};
pub use sim::{Sim, SimStats};
pub use span::{Region, Span};

/// A source of memory, and the few operations on it that a pool needs.
///
/// A backend for a device has one **home stream**: a queue whose work runs in order. The pool hands
/// a freed block straight to the next request, which is sound because that buffer's work queues up
/// behind the old one's. Work anywhere else is the backend's to track, in [`Usage`](Self::Usage).
///
/// The pool may call any method from any thread. It holds no lock that its fast path needs while
/// it does, and never passes a size of 0.
///
/// # Safety
///
/// - A region from [`allocate`](Self::allocate) has at least the size asked for, and its address is
///   a multiple of [`Properties::alignment`]; one from [`reserve_range`](Self::reserve_range)
///   likewise. It overlaps no other memory until it is released.
/// - With [`CpuMemory`], allocated and mapped bytes can be read and written through their
///   addresses, from any thread, and their provenance is exposed. Every operation on them has
///   ended when its method returns.
/// - `zero`, `write` and `copy` set every byte of their target when they succeed.
/// - A method that fails leaves all regions as they were.
pub unsafe trait Backend: Send + Sync + Sized + 'static {
    /// Whether the host can touch this memory, and whether it has addresses.
    type Memory: Memory;

    /// What the backend keeps with each region, such as a graphics API's buffer object.
    type Handle: Send + Sync + 'static;

    /// A point on the home stream.
    type Fence: Send + 'static;

    /// What the backend keeps with each buffer, about its use off the home stream.
    type Usage: Default + Send + Sync + 'static;

    /// Asked once, when the pool is built.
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

    /// Sets the bytes of `target` to zero, in the order of the home stream.
    ///
    /// # Safety
    ///
    /// `target` is this backend's, and the caller has it exclusively.
    unsafe fn zero(&self, target: Span<'_, Self>) -> Result<(), BackendError>;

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

    /// Copies `source` to `target`. `source` may be another pool's: see [`Span::backend`].
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write); `source` is initialised and does not overlap `target`.
    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError>;

    /// Marks the work queued on the home stream so far. `None` means that none is pending.
    fn fence(&self) -> Result<Option<Self::Fence>, BackendError>;

    /// Whether the work before `fence` has ended. Does not block.
    fn has_passed(&self, fence: &Self::Fence) -> Result<bool, BackendError>;

    /// Blocks until the work before `fence` has ended.
    fn wait(&self, fence: &Self::Fence) -> Result<(), BackendError>;

    /// Makes later work on the home stream follow all the work that `usage` has noted. Called on
    /// every free, so it should be quick when there is none. If it fails, the block is never reused.
    #[inline]
    fn join(&self, usage: &Self::Usage) -> Result<(), BackendError> {
        let _ = usage;
        Ok(())
    }
}

const NO_RANGES: BackendError = BackendError::Unsupported("growing address ranges");
