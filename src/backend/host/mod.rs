//! CPU memory, straight from the operating system.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;

use super::{Backend, BackendError, CpuMemory, Properties, Ranges, Region, Span};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    convert::Infallible,
    ptr,
};

const ALIGNMENT: usize = 64;

/// Small enough that a process can have two thousand pools.
const RANGE_SPAN: usize = 1 << if usize::BITS >= 64 { 36 } else { 28 };

/// CPU memory, on Linux, macOS and Windows. Buffers are aligned to 64 bytes and deref to slices.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Host;

impl Host {
    /// The host's memory.
    pub fn new() -> Self {
        Self
    }
}

fn pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

// SAFETY: regions are fresh, page-aligned, private mappings or aligned blocks from `malloc`, whose provenance is
// exposed.
// They are readable and writable once committed, and every operation is synchronous.
unsafe impl Backend for Host {
    type Memory = CpuMemory;
    type Handle = ();
    type Stream = ();
    type Fence = Infallible;
    type Usage = ();

    fn properties(&self) -> Properties {
        let page = os::page_size();
        let ranges = Some(Ranges::new(page, RANGE_SPAN));
        Properties {
            granularity: page,
            ranges,
            has_exact_sizes: true,
            ..Properties::new(ALIGNMENT)
        }
    }

    fn allocate(&self, size: usize) -> Result<Region<()>, BackendError> {
        let region = self.reserve_range(size)?;
        // SAFETY: the range was just reserved, and nobody else knows of it.
        unsafe {
            os::commit(pointer(region.address), size).inspect_err(|_| _ = self.release(&region))?;
        }
        Ok(region)
    }

    unsafe fn release(&self, region: &Region<()>) -> Result<(), BackendError> {
        // SAFETY: the caller gives up the whole of a region from `os::reserve`.
        unsafe { os::release(pointer(region.address), region.size) }
    }

    /// From `malloc`, which memory checkers watch.
    fn allocate_exact(&self, size: usize) -> Result<Region<()>, BackendError> {
        let layout =
            Layout::from_size_align(size.max(1), ALIGNMENT).or(Err(BackendError::OutOfMemory))?;
        // SAFETY: the size is not zero.
        match unsafe { System.alloc(layout) }.expose_provenance() {
            0 => Err(BackendError::OutOfMemory),
            address => Ok(Region::new(address, size, ())),
        }
    }

    unsafe fn release_exact(&self, region: &Region<()>) -> Result<(), BackendError> {
        // SAFETY: the caller gives up what `allocate_exact` got with this layout.
        unsafe {
            System.dealloc(
                pointer(region.address),
                Layout::from_size_align_unchecked(region.size.max(1), ALIGNMENT),
            )
        };
        Ok(())
    }

    /// Known on Linux. Pages that are mapped but not yet touched count as free.
    fn free_and_total(&self) -> Option<(usize, usize)> {
        let table =
            cfg!(target_os = "linux").then(|| std::fs::read_to_string("/proc/meminfo"))?.ok()?;
        let bytes = |name| {
            let value = table.lines().find_map(|line| line.strip_prefix(name))?;
            Some(value.trim_end_matches("kB").trim().parse::<usize>().ok()?.saturating_mul(1024))
        };
        bytes("MemAvailable:").zip(bytes("MemTotal:"))
    }

    fn reserve_range(&self, size: usize) -> Result<Region<()>, BackendError> {
        Ok(Region::new(os::reserve(size)?.expose_provenance(), size, ()))
    }

    unsafe fn map(
        &self,
        range: &Region<()>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller names unmapped pages of one of our ranges.
        unsafe { os::commit(pointer(range.address + offset), size) }
    }

    unsafe fn unmap(
        &self,
        range: &Region<()>,
        offset: usize,
        size: usize,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller names unused pages of one of our ranges.
        unsafe { os::decommit(pointer(range.address + offset), size) }
    }

    unsafe fn release_range(&self, range: &Region<()>) -> Result<(), BackendError> {
        // SAFETY: ranges and chunks are the same to the system, and so is the caller's promise.
        unsafe { self.release(range) }
    }

    unsafe fn zero(&self, target: Span<'_, Self>) -> Result<(), BackendError> {
        // SAFETY: the caller's promise.
        unsafe { self.fill(target, 0) }
    }

    #[inline]
    unsafe fn fill(&self, target: Span<'_, Self>, value: u8) -> Result<(), BackendError> {
        // SAFETY: the caller has these bytes exclusively.
        unsafe { pointer(target.address).write_bytes(value, target.size) };
        Ok(())
    }

    unsafe fn write(&self, target: Span<'_, Self>, source: &[u8]) -> Result<(), BackendError> {
        // SAFETY: the caller has the target exclusively, so `source`, of equal length, is elsewhere.
        unsafe { pointer(target.address).copy_from_nonoverlapping(source.as_ptr(), target.size) };
        Ok(())
    }

    #[inline]
    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Result<(), BackendError> {
        // SAFETY: the source is live and initialised; `target` is exclusive and of equal length.
        unsafe { pointer(source.address).copy_to_nonoverlapping(target.as_mut_ptr(), source.size) };
        Ok(())
    }

    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError> {
        let (from, to) = (pointer(source.address), pointer(target.address));
        // SAFETY: the caller gives live, disjoint spans of equal length.
        unsafe { to.copy_from_nonoverlapping(from, target.size) };
        Ok(())
    }

    fn home_stream(&self) {}

    fn fence(&self, (): &()) -> Result<Option<Infallible>, BackendError> {
        Ok(None)
    }

    fn has_passed(&self, fence: &Infallible) -> Result<bool, BackendError> {
        match *fence {}
    }

    fn wait(&self, fence: &Infallible) -> Result<(), BackendError> {
        match *fence {}
    }
}
