//! A device with addresses and no memory.

mod device;
mod stream;

pub use stream::{SimFence, SimStream};

use super::{
    Backend, BackendError, DeviceMemory, Properties, Ranges, Region, Span, properties::DEVICE_PIECE,
};
use device::Device;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use stream::Usage;

const ALIGNMENT: usize = 256;
const PAGE: usize = 2 << 20;

/// A simulated device: it has addresses but no memory, and behaves like a CUDA card in its sizes.
///
/// Use it to replay a workload that is larger than your machine, or to test what your program does
/// when memory runs out. Writes are dropped and reads give zeros. Clones share one device, so keep
/// one to watch and steer it:
///
/// ```
/// use device_buddy::{Error, Pool, backend::Sim};
///
/// let sim = Sim::new().with_capacity(64 << 20);
/// let pool = Pool::builder(sim.clone()).build()?;
/// let _weights = pool.alloc_bytes(48 << 20)?;
/// assert!(matches!(pool.alloc_bytes(32 << 20), Err(Error::OutOfMemory(_))));
/// assert_eq!(sim.stats().reserved_bytes, 48 << 20);
/// # Ok::<(), Error>(())
/// ```
///
/// It panics when the contract of an `unsafe` method of [`Backend`] is broken, which a pool never
/// does.
#[derive(Clone, Debug)]
pub struct Sim {
    device: Arc<Mutex<Device>>,
    home: SimStream,
    alignment: usize,
    granularity: usize,
    page: Option<usize>,
}

/// What a [`Sim`] has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SimStats {
    /// Calls of every kind, failed ones too.
    pub calls: u64,
    /// The calls that take or return memory or addresses.
    pub memory_calls: u64,
    /// How often a stream was made to wait for another's pending work.
    pub device_waits: u64,
    /// How often the host had to wait for pending work.
    pub host_waits: u64,
    /// Chunks and address ranges that are not yet released.
    pub regions: usize,
    /// Bytes allocated or mapped.
    pub reserved_bytes: usize,
    /// The peak of `reserved_bytes`.
    pub peak_reserved_bytes: usize,
}

impl Default for Sim {
    fn default() -> Self {
        Self::new()
    }
}

impl Sim {
    /// A device of 1 TiB, with 2 MiB pages.
    pub fn new() -> Self {
        let capacity = 1 << if usize::BITS >= 64 { 40 } else { 29 };
        Self {
            device: Arc::new(Mutex::new(Device::new(capacity))),
            home: SimStream::new(None),
            alignment: ALIGNMENT,
            granularity: ALIGNMENT,
            page: Some(PAGE),
        }
    }

    /// Sets how many bytes the device holds.
    #[must_use]
    pub fn with_capacity(self, bytes: usize) -> Self {
        self.device().capacity = bytes;
        self
    }

    /// Takes another backend's [`alignment`](Properties::alignment), [`granularity`](Properties::granularity)
    /// and [`page`](Ranges::page). With no page it has no ranges. Building a pool checks the sizes.
    #[must_use]
    pub fn with_layout(self, alignment: usize, granularity: usize, page: Option<usize>) -> Self {
        Self { alignment, granularity, page, ..self }
    }

    /// Makes the `k`-th call from now fail with `error`; 1 is the next one. It has no other effect.
    pub fn fail_call(&self, k: u64, error: BackendError) {
        let mut device = self.device();
        let call = device.stats.calls.saturating_add(k);
        device.faults.push((call..=call, error));
    }

    /// Makes every call from now on fail with `error`, as after a driver has shut down.
    pub fn fail_all_calls(&self, error: BackendError) {
        self.device().faults.push((0..=u64::MAX, error));
    }

    /// Cancels all failures that were asked for.
    pub fn clear_failures(&self) {
        self.device().faults.clear();
    }

    /// Another stream of this device, for [`Pool::on_stream`](crate::Pool::on_stream).
    pub fn new_stream(&self) -> SimStream {
        SimStream::new(Some(&self.home))
    }

    /// [Stalls](SimStream::stall) the home stream.
    pub fn stall(&self) {
        self.home.stall();
    }

    /// [Resumes](SimStream::resume) the home stream.
    pub fn resume(&self) {
        self.home.resume();
    }

    /// The counts so far.
    pub fn stats(&self) -> SimStats {
        self.device().stats
    }

    fn device(&self) -> MutexGuard<'_, Device> {
        lock(&self.device)
    }

    /// Counts a call, and fails it if that was asked for.
    fn call(&self) -> Result<MutexGuard<'_, Device>, BackendError> {
        let mut device = self.device();
        device.stats.calls += 1;
        match device.faults.iter().find(|(calls, _)| calls.contains(&device.stats.calls)) {
            Some((_, error)) => Err(error.clone()),
            None => Ok(device),
        }
    }

    /// Queues work on `span` on `stream`, behind the uses that it conflicts with.
    fn queue(&self, span: &Span<'_, Self>, stream: &SimStream, writes: bool) -> Option<SimFence> {
        let is_home = stream.id() == span.stream.id();
        if !is_home && let Some(home) = span.stream.fence() {
            stream.follow(&home);
        }
        span.usage.conflicts(writes).iter().for_each(|(_, end)| stream.follow(end));
        let end = stream.fence();
        if !is_home {
            span.usage.note(stream, end.clone(), writes);
        }
        span.backend.device().note_work(span.address, span.size, end.clone());
        end
    }

    fn count_call(&self) -> Result<(), BackendError> {
        self.call().map(drop)
    }

    fn block_on(&self, fence: &SimFence) {
        self.device().stats.host_waits += u64::from(!fence.has_passed());
        fence.complete();
    }

    fn memory_call(&self) -> Result<MutexGuard<'_, Device>, BackendError> {
        self.device().stats.memory_calls += 1;
        self.call()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

// SAFETY: regions are disjoint and aligned. There are no bytes, and reads give zeros.
unsafe impl Backend for Sim {
    type Memory = DeviceMemory;
    type Handle = ();
    type Stream = SimStream;
    type Fence = SimFence;
    type Usage = Usage;

    fn properties(&self) -> Properties {
        let capacity = self.device().capacity;
        let span = capacity.saturating_mul(2).min(usize::MAX >> 2);
        let ranges = self
            .page
            .map(|page| Ranges { piece: Some(DEVICE_PIECE.max(page)), ..Ranges::new(page, span) });
        Properties {
            capacity,
            ranges,
            granularity: self.granularity,
            has_contents: false,
            ..Properties::new(self.alignment)
        }
    }

    fn allocate(&self, size: usize) -> Result<Region<()>, BackendError> {
        let mut device = self.memory_call()?;
        let address = device.reserve(size, self.alignment)?;
        device.map(address, size).inspect_err(|_| device.release(address, size))?;
        Ok(Region::new(address, size, ()))
    }

    unsafe fn release(&self, region: &Region<()>) -> Result<(), BackendError> {
        let mut device = self.memory_call()?;
        device.unmap(region.address, region.size);
        device.release(region.address, region.size);
        Ok(())
    }

    fn free_and_total(&self) -> Option<(usize, usize)> {
        let device = self.device();
        Some((device.capacity.saturating_sub(device.stats.reserved_bytes), device.capacity))
    }

    fn reserve_range(&self, size: usize) -> Result<Region<()>, BackendError> {
        let page = self.page.ok_or(super::NO_RANGES)?;
        Ok(Region::new(self.memory_call()?.reserve(size, page)?, size, ()))
    }

    unsafe fn map(
        &self,
        range: &Region<()>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        assert!(
            self.page.is_some_and(|page| (offset | size).is_multiple_of(page)),
            "a mapping is not whole pages"
        );
        assert!(offset + size <= range.size, "a mapping passes the end of its range");
        self.memory_call()?.map(range.address + offset, size)
    }

    unsafe fn unmap(
        &self,
        range: &Region<()>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        self.memory_call()?.unmap(range.address + offset, size);
        Ok(())
    }

    unsafe fn release_range(&self, range: &Region<()>) -> Result<(), BackendError> {
        self.memory_call()?.release(range.address, range.size);
        Ok(())
    }

    unsafe fn zero(&self, target: Span<'_, Self>) -> Result<(), BackendError> {
        self.count_call()?;
        self.queue(&target, target.stream, true);
        Ok(())
    }

    unsafe fn write(&self, target: Span<'_, Self>, _source: &[u8]) -> Result<(), BackendError> {
        // SAFETY: `zero` needs sole use of `target`, which the caller of `write` guarantees. With no bytes
        // behind the addresses, the two calls do the same.
        unsafe { self.zero(target) }
    }

    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Result<(), BackendError> {
        self.count_call()?;
        if let Some(end) = self.queue(&source, source.stream, false) {
            self.block_on(&end);
        }
        target.fill(0);
        Ok(())
    }

    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError> {
        self.count_call()?;
        if !Arc::ptr_eq(&self.device, &source.backend.device) {
            source.backend.count_call()?;
        }
        // The target is queued again after the source, so that its use ends after all that either waits for.
        self.queue(&target, target.stream, true);
        self.queue(&source, target.stream, false);
        self.queue(&target, target.stream, true);
        Ok(())
    }

    fn home_stream(&self) -> SimStream {
        self.home.clone()
    }

    fn fence(&self, stream: &SimStream) -> Result<Option<SimFence>, BackendError> {
        self.count_call().map(|()| stream.fence())
    }

    fn has_passed(&self, fence: &SimFence) -> Result<bool, BackendError> {
        self.count_call().map(|()| fence.has_passed())
    }

    fn wait(&self, fence: &SimFence) -> Result<(), BackendError> {
        self.count_call().map(|()| self.block_on(fence))
    }

    fn follow(&self, stream: &SimStream, fence: &SimFence) -> Result<(), BackendError> {
        self.call()?.stats.device_waits += u64::from(!fence.has_passed());
        stream.follow(fence);
        Ok(())
    }

    fn stream_id(&self, stream: &SimStream) -> Result<u64, BackendError> {
        let is_ours = stream.device() == self.home.device();
        is_ours.then(|| stream.id()).ok_or(BackendError::Unsupported("a stream of another device"))
    }

    #[inline]
    fn is_unused(&self, usage: &Usage) -> bool {
        usage.is_empty()
    }

    fn note_use(
        &self,
        usage: &Usage,
        _home: &SimStream,
        stream: &SimStream,
    ) -> Result<(), BackendError> {
        self.count_call().map(|()| usage.note(stream, stream.fence(), true))
    }

    fn fences_of(&self, usage: &Usage) -> Result<Vec<(u64, SimFence)>, BackendError> {
        Ok(usage.conflicts(true))
    }
}
