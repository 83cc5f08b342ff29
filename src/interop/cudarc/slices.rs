//! cudarc's traits for device and host slices.

use crate::{
    Buffer, Growable, Pod, SharedBuffer, View, ViewMut,
    backend::{
        Cuda, Host, Pinned,
        cuda::Access::{Read, Write},
    },
};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, SyncOnDrop, sys::CUdeviceptr,
};
use std::sync::Arc;

macro_rules! readable {
    ($($buffer:ty),+) => {$(
        impl<T> DeviceSlice<T> for $buffer {
            fn len(&self) -> usize {
                self.extent.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.allocation.stream().owner
            }
        }

        impl<T> DevicePtr<T> for $buffer {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                let (usage, home) = (&self.allocation.usage, self.allocation.stream());
                (self.extent.address as u64, usage.begin_for_cudarc(Some(home), stream, Read))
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
                let (usage, home) = (&self.allocation.usage, self.allocation.stream());
                (self.extent.address as u64, usage.begin_for_cudarc(Some(home), stream, Write))
            }
        }
    )+};
}

readable!(Buffer<T, Cuda>, Growable<T, Cuda>, SharedBuffer<T, Cuda>, View<'_, T, Cuda>, ViewMut<'_, T, Cuda>);
writable!(Buffer<T, Cuda>, Growable<T, Cuda>, ViewMut<'_, T, Cuda>);

// cudarc's trait has no read-only form, so shared views cannot have it.
macro_rules! pinned {
    ($($buffer:ty),+) => {$(
        impl<T: Pod> HostSlice<T> for $buffer {
            fn len(&self) -> usize {
                self.extent.len
            }

            unsafe fn stream_synced_slice<'a>(
                &'a self,
                stream: &'a CudaStream,
            ) -> (&'a [T], SyncOnDrop<'a>) {
                let guard = self.allocation.usage.begin_for_cudarc(None, stream, Read);
                // SAFETY: the extent is live and initialised, and the caller gives it only to `stream`.
                (unsafe { &*self.extent.as_ptr() }, guard)
            }

            unsafe fn stream_synced_mut_slice<'a>(
                &'a mut self,
                stream: &'a CudaStream,
            ) -> (&'a mut [T], SyncOnDrop<'a>) {
                let guard = self.allocation.usage.begin_for_cudarc(None, stream, Write);
                // SAFETY: as above, and `self` has it exclusively.
                (unsafe { &mut *self.extent.as_ptr() }, guard)
            }
        }
    )+};
}

pinned!(Buffer<T, Pinned>, ViewMut<'_, T, Pinned>);

/// The host waits for each copy. The driver promises only that one with pageable memory *might* block,
/// and the pool would not know of one that outlasts its buffer.
impl<T: Pod> HostSlice<T> for Buffer<T, Host> {
    fn len(&self) -> usize {
        self.extent.len
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        (self, SyncOnDrop::Sync(Some(stream)))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        (self, SyncOnDrop::Sync(Some(stream)))
    }
}
