//! The buffer that changes its length in place.

use super::{Buffer, SharedBuffer, View, ViewMut, extent::Extent};
use crate::{
    alloc::{Allocation, BufferKind, Site},
    arena::MAX_REQUEST,
    backend::{Addressable, Backend, Host},
    error::{CastError, Error},
    features::{Client, GrowableBlock, set_label},
};
use bytemuck::Pod;
use std::panic::Location;

/// An append that finds warm pages takes up to one part in so many of the buffer's size ahead. Taking the pool's lock for each would
/// cost as much as copying a few kibibytes.
const APPENDS_AHEAD: usize = 16;

/// A buffer that grows and shrinks without moving, as a KV cache does.
///
/// It holds addresses for its greatest length, and memory only for its [`capacity`](Self::capacity), in whole pages. Those
/// count against the pool's limit, and the capacity against its budget. When it is dropped its pages stay in the pool,
/// still mapped, for the next buffer of about the same greatest length.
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
    capacity: usize,
    max_len: usize,
    block: GrowableBlock<B>,
}

placement_methods!(Growable);
read_methods!(Growable, '_);
write_methods!(Growable);

impl<T: Pod, B: Backend> Growable<T, B> {
    pub(crate) fn new(client: &Client<B>, max_len: usize, site: Site) -> Result<Self, Error> {
        let size = max_len.checked_mul(size_of::<T>()).filter(|&size| size <= MAX_REQUEST);
        let size = size.ok_or(Error::TooLarge { len: max_len, element_size: size_of::<T>() })?;
        let (allocation, block) = GrowableBlock::new(client, size, align_of::<T>(), site)?;
        Ok(Self {
            allocation,
            extent: Extent::new(block.address(), 0),
            capacity: 0,
            max_len,
            block,
        })
    }

    /// The greatest length.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// The length that it can reach with no more from the pool. Appending may raise it by a sixteenth more than it must, where
    /// that takes no new page and no budget.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Takes the pages for `additional` more elements now, so that adding those cannot run out of memory. If they cannot be
    /// had, the buffer stays as it is. More than [`max_len`](Self::max_len) in all is [`Error::OutOfBounds`].
    #[track_caller]
    pub fn reserve(&mut self, additional: usize) -> Result<(), Error> {
        self.reserve_for(self.len_after(additional)?, false)
    }

    /// Changes the length. New elements are zero, and growing fails as [`reserve`](Self::reserve) does.
    ///
    /// Shrinking returns whole pages to the backend, and for that waits for the buffer's work;
    /// [`truncate`](Self::truncate) does neither. It keeps them while a graph uses the buffer or any graph is being captured. If the
    /// backend fails to take them, the buffer is shorter all the same; resizing to that length tries again.
    #[track_caller]
    pub fn resize(&mut self, len: usize) -> Result<(), Error> {
        if len > self.len() {
            return self.grow(len, false, |tail, used_before| {
                tail.cast::<u8>()?.into_split(used_before)?.0.zero()
            });
        }
        self.truncate(len);
        self.give_up_pages(true)
    }

    /// Appends one element, or fails as [`reserve`](Self::reserve) does.
    #[inline]
    #[track_caller]
    pub fn push(&mut self, value: T) -> Result<(), Error> {
        self.extend_from_slice(&[value])
    }

    /// Appends a copy of `values`, or fails as [`reserve`](Self::reserve) does.
    #[inline]
    #[track_caller]
    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<(), Error> {
        self.grow(self.len_after(values.len())?, true, |tail, _| tail.upload(values))
    }

    /// Appends a copy of a buffer or view, from any pool of this backend type. It fails as [`reserve`](Self::reserve) does.
    #[track_caller]
    pub fn extend_from<'s>(&mut self, source: impl Into<View<'s, T, B>>) -> Result<(), Error> {
        let source = source.into();
        self.grow(self.len_after(source.len())?, true, |tail, _| tail.copy(source))
    }

    /// Shortens it to at most `len` elements, and keeps its capacity. It waits for nothing.
    pub fn truncate(&mut self, len: usize) {
        if len < self.len() {
            let zones = self.block.lift_zones(&self.allocation);
            self.extent = Extent::new(self.extent.address, len);
            self.note_length(zones.unwrap_or(true));
        }
    }

    /// Removes all elements, and keeps its capacity.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Lowers its capacity to its length. The whole pages after that become idle memory of the pool, with no wait. It keeps them
    /// while a graph uses the buffer or any graph is being captured.
    pub fn shrink_to_fit(&mut self) -> Result<(), Error> {
        self.give_up_pages(false)
    }

    #[inline]
    fn len_after(&self, more: usize) -> Result<usize, Error> {
        let overflow = || Error::TooLarge { len: more, element_size: size_of::<T>() };
        self.len().checked_add(more).ok_or_else(overflow)
    }

    #[inline]
    #[track_caller]
    fn reserve_for(&mut self, len: usize, is_append: bool) -> Result<(), Error> {
        if len > self.capacity {
            if len > self.max_len {
                return Err(Error::OutOfBounds { start: 0, end: len, len: self.max_len });
            }
            let (size, element) = (len * size_of::<T>(), size_of::<T>());
            let ahead = if is_append {
                (size / APPENDS_AHEAD).min((self.max_len - len) * element)
            } else {
                0
            };
            let room = self.block.grow(&self.allocation, (size, ahead), Location::caller())?;
            self.capacity = room.checked_div(element).unwrap_or(len);
        }
        Ok(())
    }

    /// `fill` is given the new elements, and how many of their leading bytes may not be zero. It initialises them all when
    /// it succeeds, and reads none.
    #[inline]
    #[track_caller]
    fn grow(
        &mut self,
        len: usize,
        is_append: bool,
        fill: impl FnOnce(ViewMut<'_, T, B>, usize) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if len == self.len() {
            return Ok(());
        }
        let capacity = self.capacity;
        self.reserve_for(len, is_append)?;
        let new = Extent::<T>::new(self.extent.address, len);
        let tail = new.part(self.len()..)?;
        let zones = self.block.lift_zones(&self.allocation);
        let has_zones = *zones.as_ref().unwrap_or(&true);
        let outcome = zones.and_then(|_| {
            let used_before = self.block.use_bytes(tail.address..tail.address + tail.size());
            fill(ViewMut { allocation: &self.allocation, extent: tail }, used_before)
        });
        if outcome.is_ok() {
            self.extent = new;
        }
        self.note_length(has_zones);
        if outcome.is_err() && self.capacity > capacity {
            _ = self.shrink_capacity(capacity, false);
        }
        outcome
    }

    #[inline]
    fn note_length(&mut self, has_zones: bool) {
        if self.allocation.is_hooked() {
            let kind = BufferKind::Growable { capacity: self.max_len * size_of::<T>() };
            // SAFETY: the length is within the capacity, and the buffer is borrowed exclusively.
            unsafe { self.block.note_size(&self.allocation, self.extent.size(), has_zones, kind) };
        }
    }

    fn give_up_pages(&mut self, returns: bool) -> Result<(), Error> {
        self.shrink_capacity(self.len(), returns)
    }

    fn shrink_capacity(&mut self, capacity: usize, returns: bool) -> Result<(), Error> {
        self.capacity = capacity.max(self.len());
        // SAFETY: the buffer is borrowed exclusively, and uses nothing past its capacity.
        unsafe { self.block.shrink(&self.allocation, self.capacity * size_of::<T>(), returns) }
    }

    /// Gives up growing. The buffer keeps the pages of its capacity.
    pub fn into_buffer(self) -> Buffer<T, B> {
        Buffer { allocation: self.allocation, extent: self.extent }
    }

    /// The same bytes as elements of `U`, if they are a whole number of those and aligned for them. The capacity and the
    /// greatest length are rounded down.
    #[allow(clippy::result_large_err)]
    pub fn cast<U: Pod>(self) -> Result<Growable<U, B>, CastError<Self>> {
        // An empty buffer must stay where it is, so it has to be aligned too.
        let Extent { address, .. } = self.extent;
        let (size, to) = (self.size(), std::any::type_name::<U>());
        let extent = self.extent.cast::<U>().ok().filter(|it| it.address == address);
        let Some(extent) = extent.filter(|_| size_of::<U>() > 0) else {
            return Err(CastError { error: Error::BadCast { address, size, to }, buffer: self });
        };
        let [capacity, max_len] =
            [self.capacity, self.max_len].map(|it| it * size_of::<T>() / size_of::<U>());
        Ok(Growable { allocation: self.allocation, extent, capacity, max_len, block: self.block })
    }

    /// As [`Buffer::into_shared`].
    pub fn into_shared(self) -> SharedBuffer<T, B> {
        self.into_buffer().into_shared()
    }

    /// As [`Buffer::free`].
    pub fn free(self) -> Result<(), Error> {
        self.allocation.free()
    }

    /// As [`Buffer::set_label`].
    #[track_caller]
    pub fn set_label(&mut self, label: impl Into<std::sync::Arc<str>>) -> Result<(), Error> {
        set_label(&mut self.allocation, label.into(), Location::caller())
    }

    /// As [`Buffer::into_raw`], after a [`shrink_to_fit`](Self::shrink_to_fit).
    #[must_use = "the block leaks unless its address is freed"]
    pub fn into_raw(mut self) -> usize
    where
        B::Memory: Addressable,
    {
        // The requested bytes are lowered even if the pages cannot go.
        _ = self.shrink_to_fit();
        self.into_buffer().into_raw()
    }
}
