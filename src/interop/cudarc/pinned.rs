//! Host access to pinned buffers, and copies between them and the device.

use crate::{
    Buffer, Error, Pod, SharedBuffer, Uninit, View, ViewMut,
    backend::{
        Cuda, Pinned,
        cuda::{Access, copies},
    },
    buffer::equal_lengths,
};
use std::cell::Cell;

/// Reads nothing of `target`.
fn upload<T: Pod>(target: ViewMut<'_, T, Cuda>, source: View<'_, T, Pinned>) -> Result<(), Error> {
    equal_lengths(source.len(), target.len())?;
    let block = target.allocation;
    let Some((target, source)) = target.as_view().span()?.zip(source.span()?) else {
        return Ok(());
    };
    // SAFETY: the target is exclusive, and the source is initialised and as long.
    block.checked(unsafe { copies::upload(target, source) })
}

/// Reads nothing of `target`.
fn download<T: Pod>(
    target: ViewMut<'_, T, Pinned>,
    source: View<'_, T, Cuda>,
) -> Result<(), Error> {
    equal_lengths(source.len(), target.len())?;
    let block = source.allocation;
    let Some((target, source)) = target.as_view().span()?.zip(source.span()?) else {
        return Ok(());
    };
    // SAFETY: the target is exclusive, and the source is initialised and as long.
    block.checked(unsafe { copies::download(target, source) })
}

impl<T: Pod> Uninit<T, Cuda> {
    /// Fills it as [`Buffer::copy_from_pinned`] would.
    pub fn init_from_pinned<'s>(
        self,
        source: impl Into<View<'s, T, Pinned>>,
    ) -> Result<Buffer<T, Cuda>, Error> {
        self.init(|all| upload(all, source.into()))
    }
}

impl<T: Pod> Uninit<T, Pinned> {
    /// Fills it as [`Buffer::copy_to_pinned`] would.
    pub fn init_from_device<'s>(
        self,
        source: impl Into<View<'s, T, Cuda>>,
    ) -> Result<Buffer<T, Pinned>, Error> {
        self.init(|all| download(all, source.into()))
    }
}

#[cfg(feature = "runtime")]
impl<'a, T: Pod> ViewMut<'a, T, Pinned> {
    /// [`as_cells`](Self::as_cells), for as long as the view would live.
    pub(crate) fn into_cells(self) -> Result<&'a [Cell<T>], Error> {
        self.allocation.checked(self.allocation.usage.wait(Access::Write))?;
        // SAFETY: the extent is live and initialised, and this view had it exclusively for `'a`.
        Ok(Cell::from_mut(unsafe { &mut *self.extent.as_ptr() }).as_slice_of_cells())
    }
}

macro_rules! readable {
    ($($name:ident $(<$life:lifetime>)?),+) => {$(
        impl<T: Pod> $name<$($life,)? T, Cuda> {
            /// Queues a copy to pinned memory of exactly its length, on its home stream.
            pub fn copy_to_pinned<'t>(
                &self,
                target: impl Into<ViewMut<'t, T, Pinned>>,
            ) -> Result<(), Error> {
                download(target.into(), self.as_view())
            }
        }

        impl<T: Pod> $name<$($life,)? T, Pinned> {
            /// Waits for the copies into it, and borrows its elements.
            ///
            /// # Safety
            ///
            /// No copy that the slice is given to outlasts the borrow. cudarc's `memcpy_htod` would,
            /// since it does not wait when a slice is pinned; give it the buffer itself.
            pub unsafe fn as_slice(&self) -> Result<&[T], Error> {
                self.allocation.checked(self.allocation.usage.wait(Access::Read))?;
                // SAFETY: the extent is live and initialised, and nothing writes to it any more.
                Ok(unsafe { &*self.extent.as_ptr() })
            }
        }
    )+};
}

macro_rules! writable {
    ($($name:ident $(<$life:lifetime>)?),+) => {$(
        impl<T: Pod> $name<$($life,)? T, Cuda> {
            /// Queues a copy from pinned memory of exactly its length, on its home stream.
            pub fn copy_from_pinned<'s>(
                &mut self,
                source: impl Into<View<'s, T, Pinned>>,
            ) -> Result<(), Error> {
                upload(self.as_view_mut(), source.into())
            }
        }

        impl<T: Pod> $name<$($life,)? T, Pinned> {
            /// Waits for the copies that use it, and borrows its elements to be read and written in
            /// place. They are cells so that they cannot be given to a copy that the pool does not see.
            pub fn as_cells(&mut self) -> Result<&[Cell<T>], Error> {
                // SAFETY: none of cudarc's copies takes a slice of cells, so no unseen copy can use these elements.
                Ok(Cell::from_mut(unsafe { self.as_mut_slice() }?).as_slice_of_cells())
            }

            /// Waits for the copies that use it, and borrows its elements for writing.
            ///
            /// # Safety
            ///
            /// As for [`as_slice`](Self::as_slice).
            pub unsafe fn as_mut_slice(&mut self) -> Result<&mut [T], Error> {
                self.allocation.checked(self.allocation.usage.wait(Access::Write))?;
                // SAFETY: the extent is live and initialised, and now `self`'s alone.
                Ok(unsafe { &mut *self.extent.as_ptr() })
            }
        }
    )+};
}

readable!(Buffer, SharedBuffer, View<'_>, ViewMut<'_>);
writable!(Buffer, ViewMut<'_>);
