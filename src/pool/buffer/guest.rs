//! A buffer that is at home on another stream for a while, so that its uses there need no events.

use super::{SharedBuffer, View, ViewMut};
use crate::{
    backend::Backend,
    pool::{Error, Pool, allocation::Allocation, streams::Lane},
};
use std::{mem::ManuallyDrop, ptr, sync::Arc};

/// The ends of some device work.
pub(crate) struct Ends<B: Backend>(Vec<B::Fence>);

/// A buffer's bytes with one stream as their home. The buffer's own stream follows their uses before
/// the block is freed.
pub(crate) struct Guest<B: Backend> {
    /// `None` on the buffer's own stream.
    alias: Option<Alias<B>>,
    bytes: SharedBuffer<u8, B>,
    host: Pool<B>,
}

/// Names a block that something else owns, with a home and a record of uses of its own.
pub(super) struct Alias<B: Backend>(pub ManuallyDrop<Allocation<B>>);

impl<B: Backend> Alias<B> {
    /// # Safety
    ///
    /// `owner`, and a handle with the lane of `host`, outlive it.
    pub unsafe fn new(owner: &Allocation<B>, host: &Pool<B>) -> Self {
        assert!(ptr::eq(owner.home().pool.core(), host.core()), "an alias stays in its pool");
        owner.backend().note_untracked(&owner.usage);
        // SAFETY: it is never dropped, and others keep the block, the lane and the pool for it.
        Self(ManuallyDrop::new(unsafe { Allocation::from_parts(&host.lane, owner.block) }))
    }
}

impl<B: Backend> Drop for Alias<B> {
    fn drop(&mut self) {
        self.0.usage = B::Usage::default();
    }
}

impl<B: Backend> Allocation<B> {
    /// Of all the work that may use it.
    fn ends(&self) -> Result<Ends<B>, Error> {
        let elsewhere = self.observe(self.backend().fences_of(&self.usage))?;
        let at_home = self.observe(self.backend().fence(self.stream()))?;
        Ok(Ends(elsewhere.into_iter().map(|(_, end)| end).chain(at_home).collect()))
    }

    fn follow(&self, ends: &Ends<B>) -> Result<(), Error> {
        ends.0.iter().try_for_each(|end| self.observe(self.backend().follow(self.stream(), end)))
    }
}

impl<B: Backend> Guest<B> {
    /// `size` zeros, at home on the stream of `pool`.
    #[track_caller]
    pub fn zeroed(pool: &Pool<B>, size: usize, align: usize) -> Result<Self, Error> {
        let bytes = pool.alloc_lasting(size, align)?.into_shared();
        let host = pool.on_shared_lane()?;
        let guest = Self::unordered(&bytes, &host);
        if guest.alias.is_some() {
            guest.allocation().follow(&bytes.allocation.ends()?)?;
        }
        Ok(guest)
    }

    fn unordered(bytes: &SharedBuffer<u8, B>, host: &Pool<B>) -> Self {
        let owner = &*bytes.allocation;
        // SAFETY: the guest keeps `bytes` and `host`.
        let alias =
            (!ptr::eq(owner.home(), &*host.lane)).then(|| unsafe { Alias::new(owner, host) });
        Self { alias, bytes: bytes.clone(), host: host.clone() }
    }

    fn allocation(&self) -> &Allocation<B> {
        self.alias.as_ref().map_or(&self.bytes.allocation, |alias| &alias.0)
    }

    pub fn view(&self) -> View<'_, u8, B> {
        View { allocation: self.allocation(), extent: self.bytes.extent }
    }

    /// `host`, here and below, comes from [`Pool::on_shared_lane`] of the same pool.
    pub fn is_on(&self, host: &Pool<B>) -> bool {
        Arc::ptr_eq(&self.host.lane, &host.lane)
    }

    /// Whether a graph uses it. Launches know nothing of other guests of the same bytes.
    pub fn is_captured(&self) -> bool {
        !self.bytes.is_empty() && self.host.backend().keeper_of(&self.allocation().usage).is_some()
    }

    /// Of the work so far on its stream, and of its uses on others.
    pub fn ends(&self) -> Result<Ends<B>, Error> {
        self.allocation().ends()
    }

    /// The same bytes on the stream of `host`, which follows `ends`. Nothing orders the later uses of
    /// the two, so both only read.
    pub fn visit(&self, host: &Pool<B>, ends: &Ends<B>) -> Result<Self, Error> {
        let mut guest = Self::unordered(&self.bytes, host);
        match guest.allocation().follow(ends) {
            Ok(()) => Ok(guest),
            Err(error) => {
                guest.alias = None;
                Err(error)
            }
        }
    }

    /// Changes its home to the stream of `host`, which follows all its uses so far.
    pub fn move_to(&mut self, host: &Pool<B>) -> Result<(), Error> {
        let ends = if self.bytes.is_empty() { Ends(Vec::new()) } else { self.ends()? };
        let moved = self.visit(host, &ends)?;
        // The new home answers for its uses now.
        std::mem::replace(self, moved).alias = None;
        Ok(())
    }
}

impl<B: Backend> Drop for Guest<B> {
    fn drop(&mut self) {
        if let Some(alias) = self.alias.take().filter(|alias| alias.0.has_block()) {
            let (_lane, bytes) = (Arc::clone(&self.host.lane), self.bytes.clone());
            drop(EndedAlias { alias: Some(alias), _lane, bytes });
        }
    }
}

/// An alias that nothing but a graph uses any more. It has no handle of the pool, which the graph's
/// keeper would otherwise keep open.
struct EndedAlias<B: Backend> {
    /// `None` only in the drop.
    alias: Option<Alias<B>>,
    _lane: Arc<Lane<B>>,
    bytes: SharedBuffer<u8, B>,
}

impl<B: Backend> Drop for EndedAlias<B> {
    fn drop(&mut self) {
        let Some(alias) = self.alias.take() else { return };
        if let Some(keeper) = alias.0.backend().keeper_of(&alias.0.usage) {
            let (_lane, bytes) = (Arc::clone(&self._lane), self.bytes.clone());
            return keeper.keep(Box::new(Self { alias: Some(alias), _lane, bytes }));
        }
        let hand_back = || self.bytes.allocation.follow(&alias.0.ends()?);
        if hand_back().or_else(|_| hand_back()).is_err() {
            // Work may still be using the block, so it is never reused.
            std::mem::forget(self.bytes.clone());
        }
    }
}

impl<'a, T, B: Backend> View<'a, T, B> {
    /// # Safety
    ///
    /// Nothing else reads or writes these elements while the result lives.
    #[inline(always)]
    pub(crate) unsafe fn assume_exclusive(self) -> ViewMut<'a, T, B> {
        ViewMut { allocation: self.allocation, extent: self.extent }
    }

    /// Makes later work on the stream of `user` follow all that may have used the buffer so far.
    pub(crate) fn order_before(self, user: &Pool<B>) -> Result<(), Error> {
        let block = self.allocation;
        if !block.has_block() {
            return Ok(());
        }
        let follow = |end| block.observe(user.backend().follow(user.home_stream(), end));
        block.ends()?.0.iter().try_for_each(follow)
    }
}
