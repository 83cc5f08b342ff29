//! A buffer whose user orders all work on it, so that it can be at home on any stream with no event.

use super::{SharedBuffer, View, ViewMut, extent::Extent, guest::Alias};
use crate::{
    backend::Backend,
    pool::{Error, Pool},
};
use std::marker::PhantomData;

/// Its user makes each use follow those that it conflicts with, and drops it once all have ended.
pub(crate) struct Parcel<B: Backend> {
    bytes: SharedBuffer<u8, B>,
    /// How many bytes from its start have been written.
    filled: usize,
}

/// The start of a parcel, at home on one stream. That stream follows any use of it on another.
pub(crate) struct Berth<'a, B: Backend> {
    alias: Alias<B>,
    bytes: &'a SharedBuffer<u8, B>,
    len: usize,
    host: PhantomData<&'a Pool<B>>,
}

pub(crate) struct BerthMut<'a, B: Backend>(Berth<'a, B>);

impl<B: Backend> Parcel<B> {
    #[track_caller]
    pub fn new(pool: &Pool<B>, size: usize) -> Result<Self, Error> {
        // SAFETY: no byte past `filled` is read, and on the host no slice is made over it.
        let bytes = unsafe { pool.alloc_bytes(size)?.assume_init() }.into_shared();
        Ok(Self { bytes, filled: 0 })
    }

    /// At home on the stream that it was allocated for.
    pub fn view(&self, len: usize) -> View<'_, u8, B> {
        assert!(len <= self.filled, "a parcel is written before it is read");
        View { allocation: &self.bytes.allocation, extent: Extent::new(self.bytes.address(), len) }
    }

    pub fn read_on<'a>(&'a self, host: &'a Pool<B>, len: usize) -> Berth<'a, B> {
        assert!(len <= self.filled, "a parcel is written before it is read");
        Berth::new(&self.bytes, host, len)
    }

    /// Bytes that have never been written are zeros.
    pub fn write_on<'a>(
        &'a mut self,
        host: &'a Pool<B>,
        len: usize,
    ) -> Result<BerthMut<'a, B>, Error> {
        self.follow_allocation(host)?;
        let mut berth = BerthMut(Berth::new(&self.bytes, host, len));
        berth.view().view_mut(self.filled.min(len)..)?.zero()?;
        self.filled = self.filled.max(len);
        Ok(berth)
    }

    /// `fill` writes all of its view when it succeeds. It reads none of it, nor makes a slice over it.
    pub fn fill_on(
        &mut self,
        host: &Pool<B>,
        len: usize,
        fill: impl FnOnce(ViewMut<'_, u8, B>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.follow_allocation(host)?;
        fill(BerthMut(Berth::new(&self.bytes, host, len)).view())?;
        self.filled = self.filled.max(len);
        Ok(())
    }

    /// The block's earlier owners, and checked mode, have queued work on its own stream.
    fn follow_allocation(&self, host: &Pool<B>) -> Result<(), Error> {
        if self.filled == 0 { self.bytes.as_view().order_before(host) } else { Ok(()) }
    }
}

impl<'a, B: Backend> Berth<'a, B> {
    fn new(bytes: &'a SharedBuffer<u8, B>, host: &'a Pool<B>, len: usize) -> Self {
        assert!(len <= bytes.len(), "a berth lies within its parcel");
        // SAFETY: the borrows keep the block and the lane.
        let alias = unsafe { Alias::new(&bytes.allocation, host) };
        Self { alias, bytes, len, host: PhantomData }
    }

    pub fn view(&self) -> View<'_, u8, B> {
        View { allocation: &self.alias.0, extent: Extent::new(self.bytes.address(), self.len) }
    }
}

impl<B: Backend> BerthMut<'_, B> {
    pub fn view(&mut self) -> ViewMut<'_, u8, B> {
        // SAFETY: the parcel is borrowed exclusively, and so is this.
        unsafe { self.0.view().assume_exclusive() }
    }
}

impl<B: Backend> Drop for Berth<'_, B> {
    fn drop(&mut self) {
        let alias = &*self.alias.0;
        let backend = alias.backend();
        if backend.is_unused(&alias.usage) {
            return;
        }
        if let Some(keeper) = backend.keeper_of(&alias.usage) {
            keeper.keep(Box::new(self.bytes.clone()));
        }
        let ordered = alias.home().pool.core().source.follow_uses(alias.stream(), &alias.usage);
        if alias.observe(ordered.or_else(|_| backend.synchronize())).is_err() {
            // Work may still be using the block, so it is never reused.
            std::mem::forget(self.bytes.clone());
        }
    }
}
