//! The buffer that changes its length in place.

use super::{ViewMut, extent::Extent};
use crate::{
    arena::MAX_REQUEST,
    backend::{Backend, Host},
    pool::{Error, Pool, allocation::Allocation, core::Request, observer::BufferKind},
};
use bytemuck::Pod;
use std::panic::Location;

/// A buffer that grows and shrinks without moving, as a KV cache does.
///
/// It holds addresses for its greatest length, and memory only for the pages that are in use. Those
/// count against the pool's limit, and its elements against its budget.
///
/// ```
/// # use device_buddy::{Pool, backend::Host};
/// let pool = Pool::builder(Host::new()).limit(64 << 20).build()?;
/// let mut keys = pool.alloc_growable::<f32>(1 << 30)?;
/// let address = keys.address();
/// keys.resize(1 << 20)?;
/// keys[1000] = 1.0;
/// assert!(keys.resize(1 << 25).is_err());
/// assert_eq!((keys.address(), keys.len(), keys[1000]), (address, 1 << 20, 1.0));
/// # Ok::<(), device_buddy::Error>(())
/// ```
pub struct Growable<T, B: Backend = Host> {
    pub(crate) allocation: Allocation<B>,
    pub(crate) extent: Extent<T>,
    max_len: usize,
    pool: Pool<B>,
}

placement_methods!(Growable);
read_methods!(Growable, '_);
write_methods!(Growable);

impl<B: Backend> Pool<B> {
    /// An empty buffer that can grow in place to `max_len` elements. The backend must have ranges,
    /// though the pool need not grow by them.
    #[track_caller]
    pub fn alloc_growable<T: Pod>(&self, max_len: usize) -> Result<Growable<T, B>, Error> {
        let size = max_len.checked_mul(size_of::<T>()).filter(|&size| size <= MAX_REQUEST);
        let size = size.ok_or(Error::TooLarge { len: max_len, element_size: size_of::<T>() })?;
        let most = Request { size: size.max(1), align: align_of::<T>(), site: Location::caller() };
        let (core, lane) = (self.core(), self.shared_lane()?);
        let (mut allocation, address) =
            Allocation::of(self.persist(most.site, || core.alloc_growable(&lane, most))?);
        allocation.annotate(self.new_note(address, 0, most.site))?;
        Ok(Growable { allocation, extent: Extent::new(address, 0), max_len, pool: self.clone() })
    }
}

impl<T: Pod, B: Backend> Growable<T, B> {
    /// The greatest length.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// Changes the length. New elements are zero; if they cannot be had, the buffer stays as it is.
    /// More than [`max_len`](Self::max_len) is [`Error::OutOfBounds`].
    ///
    /// Shrinking returns whole pages to the backend, and for that waits for the buffer's work. It
    /// keeps them while a graph uses the buffer or any graph is being captured. If the backend fails
    /// to take them, the buffer is shorter all the same; resizing to that length tries again.
    #[track_caller]
    pub fn resize(&mut self, len: usize) -> Result<(), Error> {
        if len > self.len() {
            return self.grow(len, |tail| tail.zero());
        }
        self.extent = Extent::new(self.extent.address, len);
        self.shrink_block()
    }

    /// Appends a copy of `values`, or fails as [`resize`](Self::resize) does.
    #[track_caller]
    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<(), Error> {
        if values.is_empty() {
            return Ok(());
        }
        let overflow = Error::TooLarge { len: values.len(), element_size: size_of::<T>() };
        self.grow(self.len().checked_add(values.len()).ok_or(overflow)?, |tail| tail.upload(values))
    }

    /// `fill` writes every new element when it succeeds, and reads none.
    #[track_caller]
    fn grow(
        &mut self,
        len: usize,
        fill: impl FnOnce(ViewMut<'_, T, B>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if len > self.max_len {
            return Err(Error::OutOfBounds { start: 0, end: len, len: self.max_len });
        }
        let (old, new) = (self.extent, Extent::<T>::new(self.extent.address, len));
        let request = Request { size: new.size(), align: 1, site: Location::caller() };
        let (block, core) = (&self.allocation, self.pool.core());
        let grown = self.pool.persist(request.site, || {
            core.recharge(block, new.size())?;
            core.grow_block(block, old.address, request)
                .inspect_err(|_| _ = core.recharge(block, old.size()))
        });
        grown?;
        if let Err(error) = fill(ViewMut { allocation: block, extent: new.part(old.len..)? }) {
            _ = self.shrink_block();
            return Err(error);
        }
        core.confirm_charge(block);
        self.extent = new;
        self.observe_size();
        Ok(())
    }

    fn observe_size(&self) {
        let kind = BufferKind::Growable { capacity: self.max_len * size_of::<T>() };
        self.pool.core().observe_allocation_as(&self.allocation, kind);
    }

    fn shrink_block(&self) -> Result<(), Error> {
        let (core, size) = (self.pool.core(), self.extent.size());
        core.recharge(&self.allocation, size)?;
        self.observe_size();
        core.conclude(core.shrink_block(&self.allocation, self.extent.address, size))
    }

    /// As [`Buffer::set_label`](super::Buffer::set_label).
    #[track_caller]
    pub fn set_label(&mut self, label: impl Into<std::sync::Arc<str>>) -> Result<(), Error> {
        self.allocation.set_label(label.into(), Location::caller())
    }
}
