//! GPU memory through wgpu: each chunk is a `wgpu::Buffer`.

mod access;
mod commands;
mod gpu;
mod open;
mod splice;
mod transfers;
mod words;

pub(crate) use commands::Commands;
pub(crate) use gpu::Gpu;
pub(crate) use words::{Position, WORD};

use super::{Backend, BackendError, OpaqueMemory, Properties, Region, Span};
use access::AccessCache;
use commands::Copier;
use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// Memory of a wgpu device, on Vulkan, Metal or DirectX 12.
///
/// ```no_run
/// use device_buddy::{Pool, backend::Wgpu};
///
/// let pool = Pool::builder(Wgpu::open()?).build()?; // an error, not a panic, with no adapter
/// let x = pool.alloc_from_slice(&[1.0f32, 2.0])?;
/// assert_eq!(x.read_to_vec()?, [1.0, 2.0]);
/// # Ok::<(), device_buddy::Error>(())
/// ```
///
/// Shaders reach its buffers through a [`CommandScope`](crate::interop::wgpu::CommandScope). A buffer's
/// own fills and copies are submitted at once. Clones share the device, and `Display` names the adapter.
#[derive(Clone)]
pub struct Wgpu {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) copier: Arc<Copier>,
    pub(crate) access: Arc<AccessCache>,
    pub(crate) usages: wgpu::BufferUsages,
}

/// The `wgpu::Buffer` that a buffer lies in. Two buffers share one if their
/// [`handle`](crate::Buffer::handle)s are equal.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct WgpuChunk(pub(crate) wgpu::Buffer);

impl<'a> From<&Span<'a, Wgpu>> for Position<'a> {
    fn from(span: &Span<'a, Wgpu>) -> Self {
        Self { buffer: &span.handle.0, offset: span.address as u64 }
    }
}

// SAFETY: each region is a buffer of its own. There is one queue, whose work runs in order, and every
// fill and copy has been submitted when its method returns. `Gpu::guard` stops wgpu's panics.
unsafe impl Backend for Wgpu {
    type Memory = OpaqueMemory;
    type Handle = WgpuChunk;
    type Stream = ();
    type Fence = Fence;
    type Usage = ();

    fn properties(&self) -> Properties {
        let limits = &self.gpu.limits;
        let alignment = (limits.min_storage_buffer_offset_alignment)
            .max(limits.min_uniform_buffer_offset_alignment)
            .max(256);
        let max_chunk = usize::try_from(limits.max_buffer_size).unwrap_or(usize::MAX);
        Properties {
            max_chunk,
            binds_whole_chunks: true,
            runs_callbacks: true,
            ..Properties::new(alignment as usize)
        }
    }

    fn allocate(&self, size: usize) -> Result<Region<WgpuChunk>, BackendError> {
        if size as u64 > self.gpu.limits.max_buffer_size {
            return Err(BackendError::OutOfMemory);
        }
        let buffer = self.gpu.create_buffer("device-buddy chunk", size as u64, self.usages)?;
        // A lost device makes invalid buffers and reports nothing.
        self.gpu.check_alive("Device::create_buffer")?;
        Ok(Region::new(0, size, WgpuChunk(buffer)))
    }

    unsafe fn release(&self, region: &Region<WgpuChunk>) -> Result<(), BackendError> {
        // A drop would leave the memory to any bind group that is still around.
        self.gpu.has_destroyed.store(true, Relaxed);
        self.gpu.guard("Buffer::destroy", || region.handle.0.destroy())
    }

    unsafe fn zero(&self, target: Span<'_, Self>) -> Result<(), BackendError> {
        self.copier.run(|commands| commands.zero((&target).into(), target.size as u64)).map(drop)
    }

    unsafe fn fill(&self, target: Span<'_, Self>, value: u8) -> Result<(), BackendError> {
        self.copier.fill((&target).into(), target.size as u64, value)
    }

    unsafe fn write(&self, target: Span<'_, Self>, source: &[u8]) -> Result<(), BackendError> {
        self.copier.write((&target).into(), source)
    }

    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Result<(), BackendError> {
        self.copier.read((&source).into(), target)
    }

    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError> {
        let (to, from, size) = ((&target).into(), (&source).into(), target.size as u64);
        if source.backend.gpu.device == self.gpu.device {
            self.copier.run(|commands| commands.copy(to, from, size)).map(drop)
        } else {
            self.copier.copy_from_device(to, &source.backend.copier, from, size)
        }
    }

    fn home_stream(&self) {}

    fn fence(&self, (): &()) -> Result<Option<Fence>, BackendError> {
        self.gpu.check_alive("Device::poll")?;
        if self.gpu.is_idle()? { Ok(None) } else { Ok(Some(Fence(self.gpu.submit(None)?))) }
    }

    /// The queue runs in order, and wgpu keeps a destroyed buffer for the work that has been submitted.
    fn fence_freed(&self, (): &()) -> Result<Option<Fence>, BackendError> {
        self.gpu.check_alive("Device::poll").map(|()| None)
    }

    fn follow(&self, (): &(), _: &Fence) -> Result<(), BackendError> {
        Ok(())
    }

    fn note_use(&self, (): &(), (): &(), (): &()) -> Result<(), BackendError> {
        Ok(())
    }

    /// Lets wgpu free the chunks that have gone back, before the pool takes more.
    fn free_released(&self, _: bool) {
        if self.gpu.has_destroyed.swap(false, Relaxed) {
            _ = self.synchronize();
        }
    }

    fn has_passed(&self, fence: &Fence) -> Result<bool, BackendError> {
        self.gpu.has_ended(&fence.0)
    }

    fn wait(&self, fence: &Fence) -> Result<(), BackendError> {
        self.gpu.wait(&fence.0)
    }
}

/// A point on the device's queue.
#[derive(Debug)]
pub struct Fence(wgpu::SubmissionIndex);

impl fmt::Display for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wgpu::AdapterInfo { name, backend, device_type, .. } = self.gpu.device.adapter_info();
        let kind = if device_type == wgpu::DeviceType::Cpu { ", a software adapter" } else { "" };
        write!(f, "{name} on {backend:?}{kind}")
    }
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Wgpu({self})")
    }
}
