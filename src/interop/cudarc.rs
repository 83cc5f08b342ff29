//! Pooled buffers wherever cudarc takes a `CudaSlice` by reference.
//!
//! Buffers and views of a [`Cuda`] pool implement cudarc's `DevicePtr` and `DevicePtrMut`, so its
//! copies, `memset_zeros` and cuBLAS take them, **on any stream**. A use off the pool's home stream
//! is ordered after the buffer's earlier uses, and before its later ones and its block's reuse. On
//! a stream that cudarc created, the device does that waiting. On the default or per-thread stream,
//! or with cudarc's event tracking off, the host waits for the call's work.
//!
//! # Kernels
//!
//! cudarc's launch builder does not tell an argument its stream. So `.arg(&buffer)` is **for
//! launches on the home stream only**; that is part of what an `unsafe` launch promises. For any
//! other stream, pass an [`OnStream`].
//!
//! # Gaps in cudarc
//!
//! - `memcpy_dtoh` copies as many elements as its *destination* has, so a longer one reads past the
//!   buffer, into its neighbours. `read_into` and `clone_dtoh` copy exact lengths.
//! - `memcpy_dtod` between two contexts does not show its source the stream that reads it, so the
//!   source must be left alone until that stream is done. `copy_from` orders such a copy itself.
//! - If the driver call that notes the end of a use fails, cudarc tells only its own next caller.
//!   After any error from cudarc, synchronize the stream before the buffer is used or freed.

use crate::{
    Buffer, Pod, SharedBuffer, Uninit, View, ViewMut,
    backend::{
        Cuda, Host,
        cuda::Access::{self, Read, Write},
    },
};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop, sys::CUdeviceptr,
};
use std::sync::Arc;

impl Cuda {
    /// The home stream, and through it the context.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

/// A buffer's use on one stream, as a kernel argument. Keep it until the launch has been made.
///
/// ```no_run
/// # use cudarc::driver::*;
/// # use device_buddy::{Buffer, backend::Cuda, interop::cudarc::OnStream};
/// # fn f(side: &CudaStream, scale: &CudaFunction, x: &Buffer<f32, Cuda>, y: &mut Buffer<f32, Cuda>)
/// # -> Result<(), DriverError> {
/// let (x, y) = (OnStream::read(x, side), OnStream::write(y, side));
/// unsafe { side.launch_builder(scale).arg(&x).arg(&y).launch(LaunchConfig::for_num_elems(64)) }?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct OnStream<'a> {
    address: CUdeviceptr,
    _end_of_use: SyncOnDrop<'a>,
}

impl<'a> OnStream<'a> {
    /// For a kernel on `stream` that only reads `buffer`.
    pub fn read<T>(buffer: &'a impl DevicePtr<T>, stream: &'a CudaStream) -> Self {
        let (address, _end_of_use) = buffer.device_ptr(stream);
        Self { address, _end_of_use }
    }

    /// For a kernel on `stream` that may write `buffer`.
    pub fn write<T>(buffer: &'a mut impl DevicePtrMut<T>, stream: &'a CudaStream) -> Self {
        let (address, _end_of_use) = buffer.device_ptr_mut(stream);
        Self { address, _end_of_use }
    }

    /// For a kernel on `stream` that fills `buffer`.
    pub fn fill<T>(buffer: &'a mut Uninit<T, Cuda>, stream: &'a CudaStream) -> Self {
        let block = &buffer.allocation;
        let _end_of_use = block.backend().begin_use(&block.usage, stream, Write);
        Self { address: buffer.extent.address as u64, _end_of_use }
    }
}

// SAFETY: the argument is a device address that outlives the launch.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b OnStream<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b OnStream<'_>) -> &mut Self {
        self.arg(&buffer.address)
    }
}

macro_rules! kernel_argument {
    ($access:expr, $($reference:ty),+) => {$(
        // SAFETY: the argument is a device address that outlives the launch. `Cuda` exists only
        // where a `usize` is as wide as one.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<$reference> for LaunchArgs<'a> {
            #[inline]
            fn arg(&mut self, buffer: $reference) -> &mut Self {
                let (backend, access): (_, Access) = (buffer.allocation.backend(), $access);
                // On the home stream the guard has nothing to note.
                drop(backend.begin_use(&buffer.allocation.usage, backend.stream(), access));
                self.arg(&buffer.extent.address)
            }
        }
    )+};
}

kernel_argument!(Read, &'b Buffer<T, Cuda>, &'b SharedBuffer<T, Cuda>);
kernel_argument!(Read, &'b View<'_, T, Cuda>, &'b ViewMut<'_, T, Cuda>);
kernel_argument!(Write, &'b mut Buffer<T, Cuda>, &'b mut ViewMut<'_, T, Cuda>);
kernel_argument!(Write, &'b mut Uninit<T, Cuda>);

macro_rules! readable {
    ($($buffer:ty),+) => {$(
        impl<T> DeviceSlice<T> for $buffer {
            fn len(&self) -> usize {
                self.extent.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.allocation.backend().stream()
            }
        }

        impl<T> DevicePtr<T> for $buffer {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                let block = &self.allocation;
                (self.extent.address as u64, block.backend().begin_use(&block.usage, stream, Read))
            }
        }
    )+};
}

macro_rules! writable {
    ($($buffer:ty),+) => {$(
        impl<T> DevicePtrMut<T> for $buffer {
            fn device_ptr_mut<'a>(
                &'a mut self,
                stream: &'a CudaStream,
            ) -> (CUdeviceptr, SyncOnDrop<'a>) {
                let block = &self.allocation;
                (self.extent.address as u64, block.backend().begin_use(&block.usage, stream, Write))
            }
        }
    )+};
}

readable!(Buffer<T, Cuda>, SharedBuffer<T, Cuda>, View<'_, T, Cuda>, ViewMut<'_, T, Cuda>);
writable!(Buffer<T, Cuda>, ViewMut<'_, T, Cuda>);

/// A host buffer is pageable memory, and cudarc treats it as it does a `Vec`.
impl<T: Pod> HostSlice<T> for Buffer<T, Host> {
    fn len(&self) -> usize {
        self.extent.len
    }

    unsafe fn stream_synced_slice<'a>(&'a self, _: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        (self, SyncOnDrop::Sync(None))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        _: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        (self, SyncOnDrop::Sync(None))
    }
}
