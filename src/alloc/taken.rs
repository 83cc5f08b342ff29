//! A block on its way from the heaps or a cache to its owner.

use super::{
    config::{HandleOf, IdOf, StoreOf},
    holders::HolderId,
};
use crate::{
    backend::Backend,
    block::{BlockId, Body, Record, Store, Tag},
};
use std::ptr::NonNull;

/// A block that has just been handed out, and counted for its holder.
pub struct Taken<B: Backend> {
    pub block: HandleOf<B>,
    pub holder: HolderId,
    pub address: usize,
    /// Its payload is all zero from this address on, which may be past its end.
    pub fresh_from: usize,
}

impl<B: Backend> Taken<B> {
    /// A block whose contents are not known.
    #[inline(always)]
    pub fn new(block: HandleOf<B>, holder: HolderId, address: usize) -> Self {
        Self { block, holder, address, fresh_from: usize::MAX }
    }
}

/// The same for an `Arena` block, in two registers. Its descriptor has the rest.
pub struct Issued<B: Backend> {
    record: NonNull<Record<IdOf<B>>>,
    id_and_holder: u64,
}

impl<B: Backend> Issued<B> {
    #[inline(always)]
    pub fn new(block: HandleOf<B>, holder: HolderId) -> Self {
        Self {
            record: block.record,
            id_and_holder: u64::from(holder) << 32 | u64::from(block.id.number()),
        }
    }

    #[inline(always)]
    pub fn with_holder(self, holder: HolderId) -> Self {
        Self::new(self.block(Tag::INVALID), holder)
    }

    #[inline(always)]
    pub fn holder(&self) -> HolderId {
        (self.id_and_holder >> 32) as HolderId
    }

    /// The handle of the block, if `tag` is its tag.
    #[inline(always)]
    pub fn block(&self, tag: Tag) -> HandleOf<B> {
        let id = BlockId::from_parts(self.record.addr().get(), self.id_and_holder as u32);
        HandleOf::<B> { record: self.record, tag, id }
    }

    /// # Safety
    ///
    /// The caller owns the block, which is still live.
    #[inline(always)]
    pub unsafe fn expand(self) -> Taken<B> {
        // SAFETY: a live block's descriptor is in place, and this thread has just written its body.
        let Body { start, tag, .. } = unsafe { self.record.as_ref() }.unverified_body();
        Taken::new(self.block(tag), self.holder(), start + StoreOf::<B>::HEADER)
    }
}
