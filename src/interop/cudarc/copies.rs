//! The safe forms of cudarc's copies out of a buffer, on any stream.

use crate::{
    Buffer, Error, Growable, Pod, SharedBuffer, View, ViewMut,
    backend::{
        Cuda,
        cuda::{KeepCurrent, copies, failure},
    },
    buffer::zeroed_vec,
};
use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtrMut, DeviceRepr, DriverError, HostSlice, SyncOnDrop,
    sys::CUstreamCaptureStatus,
};
use std::sync::Arc;

impl<T: Pod> View<'_, T, Cuda> {
    fn check_room(self, room: usize) -> Result<(), Error> {
        let (from, to) = (self.len(), room);
        if from <= to { Ok(()) } else { Err(Error::LengthMismatch { from, to }) }
    }

    fn observe<R>(self, call: &'static str, outcome: Result<R, DriverError>) -> Result<R, Error> {
        self.allocation.checked(outcome.map_err(|error| failure(call, error)))
    }

    /// Runs `work` as cudarc runs a copy, with the stream's context bound. An operand tells of its
    /// failure by storing an error there.
    fn as_cudarc(
        self,
        stream: &CudaStream,
        work: impl FnOnce(&dyn Fn() -> Result<(), Error>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _callers_context = KeepCurrent::new();
        self.observe("CudaContext::bind_to_thread", stream.context().bind_to_thread())?;
        let check = || self.observe("the copy's target", stream.context().check_err());
        work(&check).and_then(|()| check())
    }
}

/// Records the event of a guard that would skip that, as it does where cudarc tracks no events. A `PinnedHostSlice` waits
/// for nothing else before it is read or freed. In a capture, a record would make that wait fail.
fn record_if_skipped(guard: &SyncOnDrop<'_>) -> Result<(), DriverError> {
    match guard {
        SyncOnDrop::Record(Some((event, stream)))
            if !stream.context().is_managing_stream_synchronization()
                && stream.capture_status()?
                    == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE =>
        {
            event.record(stream)
        }
        _ => Ok(()),
    }
}

macro_rules! copies {
    ($($buffer:ty),+) => {$(
        impl<T: Pod> $buffer {
            /// cudarc's `memcpy_dtoh`: queues a copy on `stream` to the start of `target`, which is at
            /// least as long. The rest of `target` stays as it is. Unless that is a pinned
            /// buffer or a `PinnedHostSlice`, the host waits for the copy.
            pub fn memcpy_dtoh(
                &self,
                stream: &CudaStream,
                target: &mut (impl HostSlice<T> + ?Sized),
            ) -> Result<(), Error> {
                let source = self.as_view();
                source.check_room(target.len())?;
                let Some(span) = source.span()? else { return Ok(()) };
                source.as_cudarc(stream, |check| {
                    // SAFETY: the slice goes only to a copy on `stream`, before its guard is dropped.
                    let (target, mut guard) = unsafe { target.stream_synced_mut_slice(stream) };
                    // Only pinned memory has a guard that outlasts the call. For any other the copy
                    // itself waits, or is refused in a capture, which the guard's wait would invalidate.
                    let is_borrowed = matches!(guard, SyncOnDrop::Sync(_));
                    if let SyncOnDrop::Sync(wait) = &mut guard {
                        *wait = None;
                    }
                    check().and_then(|()| source.check_room(target.len()))?;
                    let target = bytemuck::cast_slice_mut(&mut target[..source.len()]);
                    let copy = if is_borrowed { copies::read } else { copies::copy_to_pinned };
                    // SAFETY: a view is initialised, the lengths are equal, and either the copy ends
                    // here or the guard keeps the target for it.
                    source.allocation.checked(unsafe { copy(stream, span, target) })?;
                    source.observe("cuEventRecord", record_if_skipped(&guard))
                })
            }

            /// cudarc's `clone_dtoh`: like [`read_to_vec`](Self::read_to_vec), on `stream`.
            pub fn clone_dtoh(&self, stream: &CudaStream) -> Result<Vec<T>, Error> {
                let mut values = zeroed_vec(self.len())?;
                let Some(span) = self.as_view().span()? else { return Ok(values) };
                let target = bytemuck::cast_slice_mut(&mut values);
                // SAFETY: a view is initialised, and the lengths are equal.
                self.allocation.checked(unsafe { copies::read(stream, span, target) })?;
                Ok(values)
            }

            /// cudarc's `memcpy_dtod`: queues a copy on `stream` to the start of `target`, which is at
            /// least as long, and is a buffer or a `CudaSlice` of that stream's device.
            pub fn memcpy_dtod(
                &self,
                stream: &CudaStream,
                target: &mut impl DevicePtrMut<T>,
            ) -> Result<(), Error> {
                let source = self.as_view();
                source.check_room(target.len())?;
                let Some(span) = source.span()? else { return Ok(()) };
                source.as_cudarc(stream, |check| {
                    let (to, _guard) = target.device_ptr_mut(stream);
                    check()?;
                    // SAFETY: a view is initialised, and the target is exclusive and long enough.
                    source.allocation.checked(unsafe { copies::copy_to_device(stream, to, span) })
                })
            }

            /// cudarc's `clone_dtod`: a copy in a new `CudaSlice` of `stream`.
            pub fn clone_dtod(&self, stream: &Arc<CudaStream>) -> Result<CudaSlice<T>, Error>
            where
                T: DeviceRepr,
            {
                let _callers_context = KeepCurrent::new();
                // SAFETY: the slice is returned only if the copy that fills it has been queued.
                let made = unsafe { stream.alloc(self.len()) };
                let mut slice = self.as_view().observe("cuMemAllocAsync", made)?;
                self.memcpy_dtod(stream, &mut slice).map(|()| slice)
            }
        }
    )+};
}

copies!(Buffer<T, Cuda>, Growable<T, Cuda>, SharedBuffer<T, Cuda>, View<'_, T, Cuda>, ViewMut<'_, T, Cuda>);
