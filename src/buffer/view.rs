//! Borrowed ranges of a buffer. All copies go through these.

use super::extent::{Extent, equal_lengths};
use crate::{
    alloc::Allocation,
    backend::{Backend, Host, Span},
    error::Error,
};
use bytemuck::Pod;

/// A borrowed range of a buffer, as `&[T]` is of a `Vec`.
pub struct View<'a, T, B: Backend = Host> {
    pub(crate) allocation: &'a Allocation<B>,
    pub(crate) extent: Extent<T>,
}

/// An exclusively borrowed range of a buffer, as `&mut [T]` is of a `Vec`.
pub struct ViewMut<'a, T, B: Backend = Host> {
    pub(crate) allocation: &'a Allocation<B>,
    pub(crate) extent: Extent<T>,
}

pub(super) type Halves<'a, T, B> = (ViewMut<'a, T, B>, ViewMut<'a, T, B>);

placement_methods!(View<'a>);
read_methods!(View<'a>, 'a);

placement_methods!(ViewMut<'a>);
read_methods!(ViewMut<'a>, '_);
write_methods!(ViewMut<'a>);

impl<T, B: Backend> Clone for View<'_, T, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, B: Backend> Copy for View<'_, T, B> {}

impl<'a, T: Pod, B: Backend> View<'a, T, B> {
    /// The same bytes as elements of `U`, if they are a whole number of those and aligned for them.
    pub fn cast<U: Pod>(self) -> Result<View<'a, U, B>, Error> {
        Ok(View { allocation: self.allocation, extent: self.extent.cast()? })
    }

    /// The same elements, for writing.
    ///
    /// # Safety
    ///
    /// Nothing else reads or writes these elements while the result lives.
    #[inline(always)]
    pub unsafe fn assume_exclusive(self) -> ViewMut<'a, T, B> {
        ViewMut { allocation: self.allocation, extent: self.extent }
    }

    /// Its bytes, unless it has none. Fails while their pool sleeps.
    #[inline]
    pub(crate) fn span(self) -> Result<Option<Span<'a, B>>, Error> {
        self.allocation.core().check_awake()?;
        Ok(self.allocation.span(self.extent.address, self.extent.size()))
    }

    pub(super) fn download(self, target: &mut [T]) -> Result<(), Error> {
        equal_lengths(self.len(), target.len())?;
        let Some(source) = self.span()? else { return Ok(()) };
        // SAFETY: a view's bytes are its backend's and initialised, and the lengths are equal.
        self.allocation
            .checked(unsafe { source.backend.read(source, bytemuck::cast_slice_mut(target)) })
    }
}

impl<'a, T: Pod, B: Backend> ViewMut<'a, T, B> {
    /// The same bytes as elements of `U`, if they are a whole number of those and aligned for them.
    pub fn cast<U: Pod>(self) -> Result<ViewMut<'a, U, B>, Error> {
        Ok(ViewMut { allocation: self.allocation, extent: self.extent.cast()? })
    }

    /// Like [`split_mut_at`](Self::split_mut_at), with halves that live as long as this view would.
    pub fn into_split(self, mid: usize) -> Result<(Self, Self), Error> {
        let half = |extent| Self { allocation: self.allocation, extent };
        Ok((half(self.extent.part(..mid)?), half(self.extent.part(mid..)?)))
    }

    // These three read nothing of the view, so `Uninit` fills itself through them too.

    pub(super) fn zero(self) -> Result<(), Error> {
        let Some(target) = self.as_view().span()? else { return Ok(()) };
        // SAFETY: the bytes are this backend's, and the view is exclusive.
        self.allocation.checked(unsafe { target.backend.zero(target) })
    }

    #[inline]
    pub(super) fn upload(self, source: &[T]) -> Result<(), Error> {
        equal_lengths(source.len(), self.len())?;
        let Some(target) = self.as_view().span()? else { return Ok(()) };
        // SAFETY: the bytes are this backend's, the view is exclusive, and the lengths are equal.
        self.allocation
            .checked(unsafe { target.backend.write(target, bytemuck::cast_slice(source)) })
    }

    pub(super) fn copy(self, source: View<'_, T, B>) -> Result<(), Error> {
        equal_lengths(source.len(), self.len())?;
        let from = source.allocation;
        let Some((target, source)) = self.as_view().span()?.zip(source.span()?) else {
            return Ok(());
        };
        // SAFETY: the target is exclusive, and so cannot overlap the source, which is initialised and as long.
        self.allocation.checked_copy(from, unsafe { target.backend.copy(target, source) })
    }
}
