//! cudarc's traits for device and host slices.

use crate::{
    Buffer, Growable, Pod, SharedBuffer, View, ViewMut,
    backend::{
        Cuda, Host, Pinned,
        cuda::Access::{self, Read, Write},
    },
};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, SyncOnDrop, sys::CUdeviceptr,
};
use std::sync::Arc;

/// A buffer or a view as cudarc's `DevicePtr`, for cuBLAS, NCCL and other calls that read through one.
/// It comes from [`Buffer::as_device_ptr`].
#[derive(Debug)]
pub struct Readable<'a, T: Pod>(View<'a, T, Cuda>);

fn device_ptr<'a, T>(
    view: View<'a, T, Cuda>,
    stream: &'a CudaStream,
    access: Access,
) -> (CUdeviceptr, SyncOnDrop<'a>) {
    let begin = |()| view.allocation.checked(view.operand(access).begin_guarded(stream));
    match view.allocation.core().check_awake().and_then(begin) {
        Ok(guard) => (view.extent.address as u64, guard),
        Err(error) => {
            // A copy or a fill fails by itself on this address. An input is likely a kernel's, which would not.
            if access == Read {
                super::refuse(&error, stream.context());
            }
            (0, SyncOnDrop::Record(None))
        }
    }
}

impl<T: Pod> DeviceSlice<T> for Readable<'_, T> {
    fn len(&self) -> usize {
        self.0.extent.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.allocation.stream().owner()
    }
}

impl<T: Pod> DevicePtr<T> for Readable<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        device_ptr(self.0, stream, Read)
    }
}

macro_rules! readable {
    ($($name:ident $(<$life:lifetime>)?, $borrow:lifetime);+) => {$(
        impl<$($life,)? T> DeviceSlice<T> for $name<$($life,)? T, Cuda> {
            fn len(&self) -> usize {
                self.extent.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.allocation.stream().owner()
            }
        }

        impl<$($life,)? T: Pod> $name<$($life,)? T, Cuda> {
            /// It as cudarc's `DevicePtr`, which cuBLAS and NCCL take as an input, on any stream.
            ///
            /// # Safety
            ///
            /// Three of cudarc's safe calls would reach other buffers' bytes through a `DevicePtr`. The
            /// result is not used for any of them:
            ///
            /// - `memcpy_dtoh` into a longer slice, which copies the slice's length. Use
            ///   [`memcpy_dtoh`](Self::memcpy_dtoh).
            /// - `memcpy_dtod` or `clone_dtod` on a stream of another context, which does not show the
            ///   source that stream. Use [`memcpy_dtod`](Self::memcpy_dtod).
            /// - Reads on two streams of a `CudaSlice` that is made from its address, of which cudarc
            ///   tracks only the last. The result itself may be read on any number of streams.
            pub unsafe fn as_device_ptr(&self) -> Readable<$borrow, T> {
                Readable(self.as_view())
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
                device_ptr(View { allocation: &self.allocation, extent: self.extent }, stream, Write)
            }
        }
    )+};
}

readable!(Buffer, '_; Growable, '_; SharedBuffer, '_; View<'a>, 'a; ViewMut<'a>, '_);
writable!(Buffer<T, Cuda>, Growable<T, Cuda>, ViewMut<'_, T, Cuda>);

/// The elements for a copy on `stream`. If that cannot be ordered there are none, so nothing is copied.
fn host_slice<'a, T>(
    view: View<'a, T, Pinned>,
    stream: &'a CudaStream,
    access: Access,
) -> (*mut [T], SyncOnDrop<'a>) {
    let all = view.extent.as_ptr();
    match view.allocation.checked(view.operand(access).begin_guarded(stream)) {
        Ok(guard) => (all, guard),
        Err(error) => {
            super::refuse(&error, stream.context());
            (std::ptr::slice_from_raw_parts_mut(all.cast(), 0), SyncOnDrop::Record(None))
        }
    }
}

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
                let (elements, guard) = host_slice(self.as_view(), stream, Read);
                // SAFETY: the extent is live and initialised, and the caller gives it only to `stream`.
                (unsafe { &*elements }, guard)
            }

            unsafe fn stream_synced_mut_slice<'a>(
                &'a mut self,
                stream: &'a CudaStream,
            ) -> (&'a mut [T], SyncOnDrop<'a>) {
                let (elements, guard) = host_slice(self.as_view(), stream, Write);
                // SAFETY: the extent is live and initialised, `self` has it exclusively, and the caller gives it
                // only to `stream`.
                (unsafe { &mut *elements }, guard)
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
