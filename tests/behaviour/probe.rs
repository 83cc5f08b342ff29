//! A backend around any other, which keeps its own books and fails or pauses calls on request.

use device_buddy::backend::{Backend, BackendError, Keeper, Properties, Region, Span};
use std::{
    ops::RangeInclusive,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

type Outcome<T = ()> = Result<T, BackendError>;

/// What the backend has seen, and how it is to behave.
#[derive(Default)]
pub struct Tracker {
    /// Every call that would reach a driver, and those of them that take or return memory or addresses.
    pub calls: u64,
    pub memory_calls: u64,
    /// Each refusal asks for the free memory.
    pub free_memory_queries: u64,
    pub reserved: usize,
    pub peak_reserved: usize,
    /// The address and size of each region that is not yet released, oldest first.
    pub regions: Vec<(usize, usize)>,
    /// More than this is refused, as by a device that other programs have filled.
    pub capacity: Option<usize>,
    /// The part of `capacity` that other allocators hold.
    pub held_by_others: usize,
    /// The calls that fail, by their numbers.
    pub fault: Option<(RangeInclusive<u64>, BackendError)>,
    /// Every buffer seems to have uses off its home stream, whose ends cannot be told.
    pub loses_track_of_uses: bool,
    /// While this is set, every buffer seems to be used by the graph that it stands for.
    pub graph: Option<Arc<Keeper>>,
    /// Runs before each call that takes or returns memory or addresses.
    pub pause: Option<Arc<dyn Fn() + Send + Sync>>,
    /// Runs once, when the next fence has been made but is not yet with the pool.
    pub after_fence: Option<Box<dyn FnOnce() + Send>>,
    /// Replaces the inner backend's.
    pub properties: Option<Properties>,
}

impl Tracker {
    fn free_and_total(&self) -> Option<(usize, usize)> {
        self.capacity.map(|all| (all.saturating_sub(self.reserved + self.held_by_others), all))
    }

    /// Makes the `k`-th call from now fail; 1 is the next one.
    pub fn fail_call(&mut self, k: u64, error: BackendError) {
        self.fault = Some((self.calls + k..=self.calls + k, error));
    }

    pub fn fail_all_calls(&mut self, error: BackendError) {
        self.fault = Some((0..=u64::MAX, error));
    }
}

/// A tracker that can outlive its pool.
#[derive(Clone, Default)]
pub struct SharedTracker(Arc<Mutex<Tracker>>);

impl SharedTracker {
    pub fn lock(&self) -> MutexGuard<'_, Tracker> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

type OwnStream<B> = fn(&B, &<B as Backend>::Stream) -> Option<<B as Backend>::Stream>;

pub struct Probe<B: Backend> {
    pub inner: B,
    pub tracker: SharedTracker,
    /// Answers `stream_of_this_thread`.
    pub own_stream: OwnStream<B>,
}

impl<B: Backend> Probe<B> {
    fn after_fence<T>(&self, fence: T) -> T {
        let interlude = self.tracker.lock().after_fence.take();
        if let Some(interlude) = interlude {
            interlude();
        }
        fence
    }

    fn call(&self) -> Outcome<&B> {
        let mut tracker = self.tracker.lock();
        tracker.calls += 1;
        match &tracker.fault {
            Some((calls, error)) if calls.contains(&tracker.calls) => Err(error.clone()),
            _ => Ok(&self.inner),
        }
    }

    fn memory_call(&self, size: usize) -> Outcome<&B> {
        assert_ne!(size, 0, "the backend was given size 0");
        self.tracker.lock().memory_calls += 1;
        let pause = self.tracker.lock().pause.clone();
        pause.inspect(|pause| pause());
        self.call()
    }

    fn take<T>(&self, size: usize, take: impl FnOnce(&B) -> Outcome<T>) -> Outcome<T> {
        let inner = self.memory_call(size)?;
        let mut tracker = self.tracker.lock();
        if tracker.free_and_total().is_some_and(|(free, _)| size > free) {
            return Err(BackendError::OutOfMemory);
        }
        let taken = take(inner)?;
        tracker.reserved += size;
        tracker.peak_reserved = tracker.peak_reserved.max(tracker.reserved);
        Ok(taken)
    }

    fn give(&self, size: usize, give: impl FnOnce(&B) -> Outcome) -> Outcome {
        give(self.memory_call(size)?).map(|()| self.tracker.lock().reserved -= size)
    }

    fn open(&self, region: &Region<B::Handle>) {
        self.tracker.lock().regions.push((region.address, region.size));
    }

    fn close(&self, region: &Region<B::Handle>) {
        let regions = &mut self.tracker.lock().regions;
        let at = regions.iter().position(|&open| open == (region.address, region.size));
        regions.remove(at.expect("a region goes back once, with the address and size it had"));
    }
}

fn inner<B: Backend>(span: Span<'_, Probe<B>>) -> Span<'_, B> {
    assert_ne!(span.size(), 0, "the backend was given an empty span");
    span.for_inner(|probe| &probe.inner)
}

// SAFETY: each call either fails with no effect, or goes to the inner backend unchanged.
unsafe impl<B: Backend> Backend for Probe<B> {
    type Memory = B::Memory;
    type Handle = B::Handle;
    type Stream = B::Stream;
    type Fence = B::Fence;
    type Usage = B::Usage;

    fn properties(&self) -> Properties {
        self.tracker.lock().properties.unwrap_or_else(|| self.inner.properties())
    }

    fn allocate(&self, size: usize) -> Outcome<Region<B::Handle>> {
        self.take(size, |inner| inner.allocate(size)).inspect(|region| self.open(region))
    }

    unsafe fn release(&self, region: &Region<B::Handle>) -> Outcome {
        // SAFETY: the caller guarantees that the region is from `allocate`, has no work pending and
        // is not used again. The memory is the inner backend's.
        let release = |inner: &B| unsafe { inner.release(region) };
        self.give(region.size, release).map(|()| self.close(region))
    }

    fn allocate_exact(&self, size: usize) -> Outcome<Region<B::Handle>> {
        self.take(size, |inner| inner.allocate_exact(size)).inspect(|region| self.open(region))
    }

    unsafe fn release_exact(&self, region: &Region<B::Handle>) -> Outcome {
        // SAFETY: the caller guarantees that the region is from `allocate_exact`, has no work
        // pending and is not used again. The memory is the inner backend's.
        let release = |inner: &B| unsafe { inner.release_exact(region) };
        self.give(region.size, release).map(|()| self.close(region))
    }

    fn free_and_total(&self) -> Option<(usize, usize)> {
        self.tracker.lock().free_memory_queries += 1;
        self.tracker.lock().free_and_total().or_else(|| self.inner.free_and_total())
    }

    fn reserve_range(&self, size: usize) -> Outcome<Region<B::Handle>> {
        self.memory_call(size)?.reserve_range(size).inspect(|range| self.open(range))
    }

    unsafe fn map(&self, range: &Region<B::Handle>, offset: usize, size: usize) -> Outcome {
        // SAFETY: the caller guarantees that the bytes lie in the range and are not mapped. The
        // memory is the inner backend's.
        self.take(size, |inner| unsafe { inner.map(range, offset, size) })
    }

    unsafe fn unmap(&self, range: &Region<B::Handle>, offset: usize, size: usize) -> Outcome {
        // SAFETY: the caller guarantees that the bytes are mapped, unused and have no work pending.
        // The memory is the inner backend's.
        self.give(size, |inner| unsafe { inner.unmap(range, offset, size) })
    }

    unsafe fn release_range(&self, range: &Region<B::Handle>) -> Outcome {
        // SAFETY: the caller guarantees that the range has nothing mapped and is not used again.
        // The memory is the inner backend's.
        unsafe { self.memory_call(range.size)?.release_range(range) }.map(|()| self.close(range))
    }

    unsafe fn zero(&self, target: Span<'_, Self>) -> Outcome {
        // SAFETY: the caller guarantees that it has `target` exclusively. The memory is the inner
        // backend's.
        unsafe { self.call()?.zero(inner(target)) }
    }

    unsafe fn fill(&self, target: Span<'_, Self>, value: u8) -> Outcome {
        // SAFETY: the caller guarantees that it has `target` exclusively. The memory is the inner
        // backend's.
        unsafe { self.call()?.fill(inner(target), value) }
    }

    unsafe fn write(&self, target: Span<'_, Self>, source: &[u8]) -> Outcome {
        // SAFETY: the caller guarantees that it has `target` exclusively and that the lengths are
        // equal. The memory is the inner backend's.
        unsafe { self.call()?.write(inner(target), source) }
    }

    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Outcome {
        // SAFETY: the caller guarantees that `source` is initialised and as long as `target`. The
        // memory is the inner backend's.
        unsafe { self.call()?.read(inner(source), target) }
    }

    unsafe fn copy(&self, target: Span<'_, Self>, source: Span<'_, Self>) -> Outcome {
        // SAFETY: the caller guarantees that it has the target exclusively, and that the source is
        // initialised, disjoint and as long. The memory is the inner backend's.
        unsafe { self.call()?.copy(inner(target), inner(source)) }
    }

    fn home_stream(&self) -> B::Stream {
        self.inner.home_stream()
    }

    fn fence(&self, stream: &B::Stream) -> Outcome<Option<B::Fence>> {
        self.after_fence(self.call()?.fence(stream))
    }

    fn fence_freed(&self, stream: &B::Stream) -> Outcome<Option<B::Fence>> {
        self.after_fence(self.call()?.fence_freed(stream))
    }

    fn marks_frees(&self, home: &B::Stream) -> bool {
        self.inner.marks_frees(home)
    }

    fn mark_free(&self, home: &B::Stream) {
        self.inner.mark_free(home);
    }

    fn has_passed(&self, fence: &B::Fence) -> Outcome<bool> {
        self.call()?.has_passed(fence)
    }

    fn wait(&self, fence: &B::Fence) -> Outcome {
        self.call()?.wait(fence)
    }

    fn synchronize(&self) -> Outcome {
        self.call()?.synchronize()
    }

    fn follow(&self, stream: &B::Stream, fence: &B::Fence) -> Outcome {
        self.call()?.follow(stream, fence)
    }

    fn stream_id(&self, stream: &B::Stream) -> Outcome<u64> {
        self.inner.stream_id(stream)
    }

    fn stream_of_this_thread(&self, stream: &B::Stream) -> Option<B::Stream> {
        (self.own_stream)(&self.inner, stream)
    }

    fn may_release(&self, stream: &B::Stream) -> Outcome<bool> {
        self.inner.may_release(stream)
    }

    fn is_unused(&self, usage: &B::Usage) -> bool {
        !self.tracker.lock().loses_track_of_uses && self.inner.is_unused(usage)
    }

    fn note_use(&self, usage: &B::Usage, home: &B::Stream, stream: &B::Stream) -> Outcome {
        self.call()?.note_use(usage, home, stream)
    }

    fn fences_of(&self, usage: &B::Usage) -> Outcome<Vec<(u64, B::Fence)>> {
        if self.tracker.lock().loses_track_of_uses {
            return Err(BackendError::Other("the uses are not known".into()));
        }
        self.inner.fences_of(usage)
    }

    fn keeper_of(&self, usage: &B::Usage) -> Option<Arc<Keeper>> {
        self.tracker.lock().graph.clone().or_else(|| self.inner.keeper_of(usage))
    }
}
