//! The backend, with the pool's calls on it counted and reported.

use super::{
    config::Config,
    observer::{Observer, PoolEvent},
};
use crate::backend::{Backend, BackendError, PageMover, Region, Resource, StoreChoice};
use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

pub struct Device<B> {
    backend: B,
    calls: AtomicU64,
    /// Chunks come from `allocate_exact`.
    is_exact: bool,
    may_move: bool,
    is_asleep: AtomicBool,
    observer: Option<Arc<dyn Observer>>,
}

/// A region that came from the pool's own backend. Buffers point at its handle, so it stays put.
pub type SharedRegion<B> = Arc<Region<<B as Backend>::Handle>>;

impl<B: Backend> Device<B> {
    pub fn new(backend: B, config: &Config, observer: Option<Arc<dyn Observer>>) -> Self {
        let is_exact = config.isolates && config.backend.has_exact_sizes;
        let may_move =
            !config.backend.is_zeroed && config.backend.ranges.is_some_and(|it| it.piece.is_some());
        Self {
            backend,
            calls: AtomicU64::new(0),
            is_exact,
            may_move,
            is_asleep: false.into(),
            observer,
        }
    }

    #[inline(always)]
    pub fn backend(&self) -> &B {
        &self.backend
    }

    pub fn is_exact(&self) -> bool {
        self.is_exact
    }

    #[inline]
    pub fn observer(&self) -> Option<&dyn Observer> {
        self.observer.as_deref()
    }

    pub fn allocate(&self, size: usize) -> Result<Region<B::Handle>, BackendError> {
        let backend = self.counted();
        let region =
            if self.is_exact { backend.allocate_exact(size) } else { backend.allocate(size) }?;
        self.observe(PoolEvent::Took { address: region.address as u64, size, is_range: false });
        Ok(region)
    }

    fn observe(&self, event: PoolEvent<'_>) {
        if let Some(observer) = self.observer.as_ref().filter(|_| B::Memory::HAS_ADDRESSES) {
            observer.observe(event);
        }
    }

    /// # Safety
    ///
    /// As for `Backend::map`.
    pub unsafe fn map(
        &self,
        range: &Region<B::Handle>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller names unmapped pages of a range of this backend.
        unsafe { self.counted().map(range, offset, size) }?;
        self.observe(PoolEvent::Took {
            address: (range.address + offset) as u64,
            size,
            is_range: true,
        });
        Ok(())
    }

    /// # Safety
    ///
    /// As for `Backend::unmap`.
    pub unsafe fn unmap(
        &self,
        range: &Region<B::Handle>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller names mapped pages that nothing uses.
        self.returning(range.address + offset, size, true, || unsafe {
            self.counted().unmap(range, offset, size)
        })
    }

    /// The backend's mover, unless the rest of what it says of itself rules that out.
    pub fn mover(&self) -> Option<&dyn PageMover> {
        self.backend.page_mover().filter(|_| self.may_move)
    }

    /// Maps `span` in one call of the `mover`, and adds its mappings to `mapped`.
    ///
    /// # Safety
    ///
    /// As for `PageMover::map_run`.
    pub unsafe fn map_run(
        &self,
        mover: &dyn PageMover,
        span: Range<usize>,
        piece: usize,
        mapped: &mut Vec<Range<usize>>,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller names unmapped pages of a range of this backend.
        let sizes = unsafe { mover.map_run(span.clone(), piece) };
        self.calls.fetch_add(sizes.as_ref().map_or(1, Vec::len) as u64, Ordering::Relaxed);
        let mut at = span.start;
        for size in sizes? {
            self.observe(PoolEvent::Took { address: at as u64, size, is_range: true });
            mapped.push(at..at + size);
            at += size;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for `PageMover::unmap_and_keep`.
    pub unsafe fn unmap_and_keep(
        &self,
        mover: &dyn PageMover,
        span: Range<usize>,
    ) -> Result<(), BackendError> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller names whole mappings that nothing uses.
        self.returning(span.start, span.len(), true, || unsafe { mover.unmap_and_keep(span) })
    }

    /// Makes `call`, which returns memory. The event comes first: once the call has returned, another thread may be given the addresses.
    fn returning(
        &self,
        address: usize,
        size: usize,
        is_range: bool,
        call: impl FnOnce() -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        let address = address as u64;
        self.observe(PoolEvent::Returned { address, size, is_range });
        call().inspect_err(|_| self.observe(PoolEvent::Took { address, size, is_range }))
    }

    /// # Safety
    ///
    /// As for `Backend::release`, with a region from `allocate`.
    pub unsafe fn release(&self, region: &Region<B::Handle>) -> Result<(), BackendError> {
        let backend = self.counted();
        // SAFETY: the caller gives up the region, and it goes back the way that it came.
        self.returning(region.address, region.size, false, || unsafe {
            if self.is_exact { backend.release_exact(region) } else { backend.release(region) }
        })
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    /// The backend, for one call that takes or returns memory or addresses.
    pub fn counted(&self) -> &B {
        self.calls.fetch_add(1, Ordering::Relaxed);
        &self.backend
    }

    /// Whether a stream's freed blocks have no work pending. A fence may take a moment to pass even then, so this gives it that.
    pub fn turns_out_idle(&self, stream: &B::Stream) -> Result<bool, BackendError> {
        let Some(fence) = self.backend.fence_freed(stream)? else { return Ok(true) };
        Ok(self.backend.has_passed(&fence)? || {
            std::thread::sleep(std::time::Duration::from_micros(200));
            self.backend.has_passed(&fence)?
        })
    }

    /// Fails while a capture forbids returning memory.
    pub fn check_may_release(&self, stream: &B::Stream) -> Result<(), BackendError> {
        self.backend.may_release(stream)?.then_some(()).ok_or(BackendError::Capturing)
    }

    /// Whether memory can be returned now. A backend that cannot tell counts as saying no.
    pub fn may_release(&self, stream: &B::Stream) -> bool {
        !self.is_asleep() && self.backend.may_release(stream) == Ok(true)
    }

    #[inline(always)]
    pub fn is_asleep(&self) -> bool {
        self.is_asleep.load(Ordering::Acquire)
    }

    pub fn set_asleep(&self, is_asleep: bool) {
        self.is_asleep.store(is_asleep, Ordering::Release);
    }

    /// Makes later work on `stream` follow each of `fences`.
    pub fn follow_all(
        &self,
        stream: &B::Stream,
        fences: &[(u64, B::Fence)],
    ) -> Result<(), BackendError> {
        fences.iter().try_for_each(|(_, fence)| self.backend.follow(stream, fence))
    }

    /// Makes later work on `stream` follow the uses that `usage` has noted.
    pub fn follow_uses(&self, stream: &B::Stream, usage: &B::Usage) -> Result<(), BackendError> {
        self.follow_all(stream, &self.backend.fences_of(usage)?)
    }

    /// Called before memory is freed to `home`, with no lock held.
    #[inline(always)]
    pub fn before_free(&self, home: &B::Stream) {
        if self.backend.marks_frees(home) {
            self.backend.mark_free(home);
        }
    }

    /// Blocks until the work on the blocks that have been freed to `stream` has ended.
    pub fn drain_freed(&self, stream: &B::Stream) -> Result<(), BackendError> {
        self.backend.fence_freed(stream)?.map_or(Ok(()), |fence| self.backend.wait(&fence))
    }

    /// Blocks until all the work now on `stream` has ended.
    pub fn drain(&self, stream: &B::Stream) -> Result<(), BackendError> {
        self.backend.fence(stream)?.map_or(Ok(()), |fence| self.backend.wait(&fence))
    }
}

/// Calls `take` with `preferred`, then with halves of it down to `least`, until it is not refused.
/// Sizes stay multiples of `unit`, as both ends are.
pub fn with_smaller_sizes<T>(
    preferred: usize,
    least: usize,
    unit: usize,
    mut take: impl FnMut(usize) -> Result<T, BackendError>,
) -> Result<T, BackendError> {
    let mut size = preferred;
    loop {
        match take(size) {
            Err(BackendError::OutOfMemory | BackendError::Exhausted(Resource::Addresses))
                if size > least =>
            {
                size = (size / 2 / unit * unit).max(least)
            }
            outcome => return outcome,
        }
    }
}
