//! A device with addresses and no memory.

mod device;

use super::{
    Backend, BackendError, DeviceMemory, Properties, Ranges, Region, Span, properties::DEVICE_PIECE,
};
use device::Device;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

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
pub struct Sim(Arc<Mutex<Device>>);

/// What a [`Sim`] has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SimStats {
    /// Calls of every kind, failed ones too.
    pub calls: u64,
    /// Those of them that take or return memory or addresses.
    pub memory_calls: u64,
    /// How often the host had to wait for pending work.
    pub host_waits: u64,
    /// Chunks and address ranges that are not yet released.
    pub regions: usize,
    /// Bytes allocated or mapped.
    pub reserved_bytes: usize,
    /// The most that ever were.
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
        Self(Arc::new(Mutex::new(Device::new(capacity))))
    }

    /// Sets how many bytes the device holds.
    #[must_use]
    pub fn with_capacity(self, bytes: usize) -> Self {
        self.device().capacity = bytes;
        self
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

    /// Stalls the stream: its work stays pending and its fences do not pass.
    ///
    /// A host that blocks on the stream lets the work so far finish, and is counted in
    /// [`SimStats::host_waits`].
    pub fn stall(&self) {
        self.device().stalled = true;
    }

    /// Lets all pending work finish, and later work finish at once.
    pub fn resume(&self) {
        let mut device = self.device();
        device.stalled = false;
        device.finish_all();
    }

    /// The counts so far.
    pub fn stats(&self) -> SimStats {
        self.device().stats
    }

    fn device(&self) -> MutexGuard<'_, Device> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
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

    fn memory_call(&self) -> Result<MutexGuard<'_, Device>, BackendError> {
        self.device().stats.memory_calls += 1;
        self.call()
    }
}

// SAFETY: regions are disjoint and aligned. There are no bytes, and reads give zeros.
unsafe impl Backend for Sim {
    type Memory = DeviceMemory;
    type Handle = ();
    type Fence = u64;
    type Usage = ();

    fn properties(&self) -> Properties {
        let capacity = self.device().capacity;
        let span = capacity.saturating_mul(2).min(usize::MAX >> 2);
        let ranges = Ranges { page: PAGE, span, piece: Some(DEVICE_PIECE) };
        Properties { capacity, ranges: Some(ranges), ..Properties::new(ALIGNMENT) }
    }

    fn allocate(&self, size: usize) -> Result<Region<()>, BackendError> {
        let mut device = self.memory_call()?;
        let address = device.reserve(size, ALIGNMENT)?;
        device.map(address, size).inspect_err(|_| device.release(address, size))?;
        Ok(Region::new(address, size, ()))
    }

    unsafe fn release(&self, region: &Region<()>) -> Result<(), BackendError> {
        let mut device = self.memory_call()?;
        device.unmap(region.address, region.size);
        device.release(region.address, region.size);
        Ok(())
    }

    fn reserve_range(&self, size: usize) -> Result<Region<()>, BackendError> {
        Ok(Region::new(self.memory_call()?.reserve(size, PAGE)?, size, ()))
    }

    unsafe fn map(
        &self,
        range: &Region<()>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        assert!((offset | size).is_multiple_of(PAGE), "a mapping is not whole pages");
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
        self.call()?.queue_work(target.address, target.size);
        Ok(())
    }

    unsafe fn write(&self, target: Span<'_, Self>, _source: &[u8]) -> Result<(), BackendError> {
        // SAFETY: the caller's promise covers it, and with no bytes the two are the same.
        unsafe { self.zero(target) }
    }

    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Result<(), BackendError> {
        let mut device = self.call()?;
        device.queue_work(source.address, source.size);
        if let Some(fence) = device.fence() {
            device.wait(fence);
        }
        target.fill(0);
        Ok(())
    }

    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError> {
        self.call()?.queue_work(target.address, target.size);
        source.backend.device().queue_work(source.address, source.size);
        Ok(())
    }

    fn fence(&self) -> Result<Option<u64>, BackendError> {
        Ok(self.call()?.fence())
    }

    fn has_passed(&self, fence: &u64) -> Result<bool, BackendError> {
        Ok(self.call()?.has_passed(*fence))
    }

    fn wait(&self, fence: &u64) -> Result<(), BackendError> {
        self.call()?.wait(*fence);
        Ok(())
    }
}
