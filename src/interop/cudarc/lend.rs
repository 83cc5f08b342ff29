//! Lending a buffer to code that insists on a `CudaSlice`.

use crate::{
    Buffer, Error, Pod, SharedBuffer, View, ViewMut,
    backend::{
        Cuda,
        cuda::{Access, KeepCurrent, failure, sparing_stored_error},
    },
    pool::Allocation,
};
use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut};
use std::{fmt, mem::ManuallyDrop, sync::Arc};

/// A slice over pooled memory. Dropping a bare one would have the driver free that memory.
struct Lent<'a, T>(Option<CudaSlice<T>>, &'a Allocation<Cuda>);

impl<'a, T> Lent<'a, T> {
    fn new(view: View<'a, T, Cuda>, access: Access) -> Result<Self, Error> {
        let (usage, home) = (&view.allocation.usage, view.allocation.stream());
        let (stream, _callers_context) = (&**home.owner, KeepCurrent::new());
        let begun = usage.begin(Some(home), stream, access);
        view.allocation.observe(begun.and_then(|mut it| it.finish()))?;
        sparing_stored_error(stream.context(), || {
            // cudarc panics if it cannot make the slice's events, as on a lost device.
            if stream.context().is_event_tracking() {
                let trial = stream.context().new_event(None).map(drop);
                view.allocation.observe(trial.map_err(|error| failure("cuEventCreate", error)))?;
            }
            let (address, len) = (view.extent.address as u64, view.extent.len);
            // SAFETY: the memory is live and initialised, and `drop` keeps the driver from freeing it.
            let slice = unsafe { home.owner.upgrade_device_ptr(address, len) };
            let mut lent = Self(Some(slice), view.allocation);
            // To cudarc this is a write, so that other streams wait for the home stream's work.
            drop(lent.slice().device_ptr_mut(stream));
            let stored = stream.context().check_err();
            view.allocation
                .observe(stored.map_err(|error| failure("CudaSlice::device_ptr_mut", error)))?;
            Ok(lent)
        })
    }

    fn slice(&mut self) -> &mut CudaSlice<T> {
        self.0.as_mut().expect("the slice is there until it is given away")
    }
}

impl<T> Drop for Lent<'_, T> {
    fn drop(&mut self) {
        if let Some(slice) = self.0.take() {
            let (context, _callers_context) = (Arc::clone(slice.context()), KeepCurrent::new());
            let stored = context.check_err();
            // This also makes the home stream wait for the uses that cudarc has tracked.
            slice.leak();
            // An error may stand for a record or a wait that cudarc has skipped.
            if context.check_err().and(stored).is_err()
                && context.is_managing_stream_synchronization()
            {
                self.1.usage.outwait_lost_uses(&context);
            }
            context.record_err(stored);
        }
    }
}

macro_rules! shared {
    ($($name:ident $(<$life:lifetime>)?),+) => {$(
        impl<T: Pod> $name<$($life,)? T, Cuda> {
            /// Lends it as a `CudaSlice` of its home stream, without a copy.
            ///
            /// Meanwhile cudarc alone orders the slice's uses on other streams, as it does for its
            /// own slices: it tracks one reading stream, and none unless its event tracking is on.
            ///
            /// # Panics
            ///
            /// cudarc does if the driver fails to create the slice's events.
            pub fn with_cuda_slice<R>(
                &self,
                borrower: impl FnOnce(&CudaSlice<T>) -> R,
            ) -> Result<R, Error> {
                Ok(borrower(Lent::new(self.as_view(), Access::Read)?.slice()))
            }
        }
    )+};
}

macro_rules! exclusive {
    ($($name:ident $(<$life:lifetime>)?),+) => {$(
        impl<T: Pod> $name<$($life,)? T, Cuda> {
            /// Like [`with_cuda_slice`](Self::with_cuda_slice), for writing.
            ///
            /// # Safety
            ///
            /// `borrower` leaves the slice where it is: it neither assigns to it nor swaps it.
            pub unsafe fn with_cuda_slice_mut<R>(
                &mut self,
                borrower: impl FnOnce(&mut CudaSlice<T>) -> R,
            ) -> Result<R, Error> {
                Ok(borrower(Lent::new(self.as_view(), Access::Write)?.slice()))
            }
        }
    )+};
}

shared!(Buffer, SharedBuffer, View<'_>, ViewMut<'_>);
exclusive!(Buffer, ViewMut<'_>);

impl<T: Pod> Buffer<T, Cuda> {
    /// Like [`with_cuda_slice`](Self::with_cuda_slice), for code that has to own the slice.
    ///
    /// # Safety
    ///
    /// The slice is never dropped: it ends in [`Loan::take_back`], or is leaked. If its stream is the
    /// per-thread one, it stays on this thread.
    pub unsafe fn lend(self) -> Result<(CudaSlice<T>, Loan<T>), Error> {
        let slice = Lent::new(self.as_view(), Access::Write)?.0.take().expect("it was just made");
        Ok((slice, Loan(ManuallyDrop::new(self))))
    }
}

/// The claim to a buffer that is out as a `CudaSlice`; see [`Buffer::lend`].
///
/// Dropping it leaks the buffer, since the slice may still be in use.
#[must_use = "the buffer leaks unless it is taken back"]
pub struct Loan<T>(ManuallyDrop<Buffer<T, Cuda>>);

impl<T: Pod> Loan<T> {
    /// Ends the loan. Any slice but the one that was lent is refused, and both are handed back.
    #[allow(clippy::result_large_err)]
    pub fn take_back(self, slice: CudaSlice<T>) -> Result<Buffer<T, Cuda>, (Self, CudaSlice<T>)> {
        let _callers_context = KeepCurrent::new();
        let (address, guard) = slice.device_ptr(slice.stream());
        // It would record over cudarc's one event for reads, and so hide a read on another stream.
        std::mem::forget(guard);
        if (address, slice.len()) != (self.0.address() as u64, self.0.len()) {
            return Err((self, slice));
        }
        drop(Lent(Some(slice), &self.0.allocation));
        Ok(ManuallyDrop::into_inner(self.0))
    }
}

impl<T> fmt::Debug for Loan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(&*self.0).finish()
    }
}
