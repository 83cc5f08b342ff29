//! Lending a buffer to code that insists on a `CudaSlice`.

use crate::{
    Buffer, Error, Growable, Pod, SharedBuffer, View, ViewMut,
    backend::{
        Cuda,
        cuda::{Access, KeepCurrent, LoanStart, Operand},
    },
};
use cudarc::driver::{CudaSlice, DevicePtr};
use std::{fmt, mem::ManuallyDrop};

/// A slice over pooled memory. Dropping a bare one would have the driver free that memory.
struct Lent<'a, T> {
    /// `None` once the slice has been given away.
    loan: Option<(CudaSlice<T>, LoanStart)>,
    buffer: Operand<'a>,
}

impl<'a, T> Lent<'a, T> {
    fn new(view: View<'a, T, Cuda>, access: Access) -> Result<Self, Error> {
        view.allocation.core().check_awake()?;
        let buffer = view.operand(access);
        // SAFETY: the buffer is borrowed until our drop ends the loan, or is kept by a `Loan`.
        let loan = view.allocation.checked(unsafe { LoanStart::new(&buffer, view.extent.len) })?;
        Ok(Self { loan: Some(loan), buffer })
    }

    fn slice(&mut self) -> &mut CudaSlice<T> {
        &mut self.loan.as_mut().expect("the slice is there until it is given away").0
    }
}

impl<T> Drop for Lent<'_, T> {
    fn drop(&mut self) {
        if let Some((slice, start)) = self.loan.take() {
            // SAFETY: `start` was made with this slice, and a borrower leaves the slice where it is.
            unsafe { start.end(&self.buffer, slice) }
        }
    }
}

macro_rules! shared {
    ($($name:ident $(<$life:lifetime>)?),+) => {$(
        impl<T: Pod> $name<$($life,)? T, Cuda> {
            /// Lends it as a `CudaSlice` of its home stream, without a copy.
            ///
            /// Meanwhile cudarc alone orders the slice's uses on other streams, as it does for its
            /// own slices. A graph keeps the buffer if this thread captures it through a pool or uses any
            /// pooled buffer in it, or if a stream that a pool has been given is being captured into it as
            /// the loan begins or ends.
            ///
            /// # Safety
            ///
            /// Three of cudarc's safe calls would reach other buffers' bytes through the slice, and
            /// `borrower` makes none of them:
            ///
            /// - `memcpy_dtoh` into a longer slice, which copies that slice's length.
            /// - `memcpy_dtod` or `clone_dtod` on a stream of another context, whose read is not tracked.
            /// - A read on a second stream, unless it is ordered after the first, since cudarc tracks
            ///   only the last.
            ///
            /// If any other graph captures the slice, the buffer outlives that graph's launches.
            ///
            /// # Panics
            ///
            /// cudarc does if the driver fails to create the slice's events.
            pub unsafe fn with_cuda_slice<R>(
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
            /// As for [`with_cuda_slice`](Self::with_cuda_slice), and `borrower` leaves the slice where
            /// it is: it neither assigns to it nor swaps it.
            pub unsafe fn with_cuda_slice_mut<R>(
                &mut self,
                borrower: impl FnOnce(&mut CudaSlice<T>) -> R,
            ) -> Result<R, Error> {
                Ok(borrower(Lent::new(self.as_view(), Access::Write)?.slice()))
            }
        }
    )+};
}

shared!(Buffer, Growable, SharedBuffer, View<'_>, ViewMut<'_>);
exclusive!(Buffer, Growable, ViewMut<'_>);

impl<T: Pod> Buffer<T, Cuda> {
    /// Like [`with_cuda_slice`](Self::with_cuda_slice), for code that has to own the slice.
    ///
    /// # Safety
    ///
    /// As for [`with_cuda_slice`](Self::with_cuda_slice), and the slice is never dropped: it ends in
    /// [`Loan::take_back`], or is leaked together with the loan. If its stream is the per-thread one, it
    /// stays on this thread.
    pub unsafe fn lend(self) -> Result<(CudaSlice<T>, Loan<T>), Error> {
        let loan = Lent::new(self.as_view(), Access::Write)?.loan.take();
        let (slice, start) = loan.expect("it was just made");
        Ok((slice, Loan(ManuallyDrop::new(self), start)))
    }
}

/// The claim to a buffer that is out as a `CudaSlice`; see [`Buffer::lend`].
///
/// Dropping it leaks the buffer, since the slice may still be in use.
#[must_use = "the buffer leaks unless it is taken back"]
pub struct Loan<T>(ManuallyDrop<Buffer<T, Cuda>>, LoanStart);

impl<T: Pod> Loan<T> {
    /// Ends the loan. Any slice but the one that was lent is refused, and both are handed back.
    #[allow(clippy::result_large_err)]
    pub fn take_back(
        mut self,
        slice: CudaSlice<T>,
    ) -> Result<Buffer<T, Cuda>, (Self, CudaSlice<T>)> {
        let _callers_context = KeepCurrent::new();
        // SAFETY: the caller of `lend` has promised not to leak the slice and still end the loan.
        unsafe { self.1.re_record_events(&self.0.as_view().operand(Access::Write)) };
        let (address, guard) = slice.device_ptr(slice.stream());
        // It would record over cudarc's one event for reads, and so hide a read on another stream.
        std::mem::forget(guard);
        if (address, slice.len()) != (self.0.extent.address as u64, self.0.len()) {
            return Err((self, slice));
        }
        let Self(buffer, start) = self;
        drop(Lent { loan: Some((slice, start)), buffer: buffer.as_view().operand(Access::Write) });
        Ok(ManuallyDrop::into_inner(buffer))
    }
}

impl<T> fmt::Debug for Loan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(&*self.0).finish()
    }
}
