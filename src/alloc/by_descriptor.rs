//! Blocks of CPU memory whose allocations have been forgotten, and that are found by the descriptor before their address.
//!
//! This is for an allocator's callers, who vouch for each address.

#![allow(dead_code, reason = "its only client, the `Allocator` trait, is optional")]

use super::{
    allocator::Allocator,
    config::{HandleOf, StoreOf},
    handle::Allocation,
    holders::ANONYMOUS,
    taken::Taken,
};
use crate::{
    backend::{Backend, CpuMemory},
    block::{BlockKind, BlockState, Corruption, Fault, Record, Store, Tag},
};
use std::ptr;

/// Whether a tag that has not been verified yet is that of a live block. Its kind and its state need not agree.
fn seems_live(tag: Tag) -> bool {
    tag.state() == BlockState::Live && (tag.is(BlockKind::Arena) || tag.is(BlockKind::Huge))
}

impl<B: Backend<Memory = CpuMemory>> Allocator<B> {
    /// Whether `allocation` can be forgotten, and found again from its address alone.
    pub fn can_find_by_descriptor(&self, allocation: &Allocation<B>) -> bool {
        allocation.holder() == ANONYMOUS
            && !allocation.is_hooked()
            && allocation.as_slot().is_none()
            && allocation.home().index == self.stream().base().index
    }

    /// # Safety
    ///
    /// `address` is the start of the payload of a block of this pool.
    unsafe fn block_before(&self, address: usize) -> HandleOf<B> {
        let id = address - StoreOf::<B>::HEADER;
        // SAFETY: a descriptor stands before each payload, in memory whose provenance is exposed.
        let record: &Record<usize> = unsafe { &*ptr::with_exposed_provenance(id) };
        HandleOf::<B> { record: record.into(), tag: record.unverified_body().tag, id }
    }

    /// Frees a forgotten block, or reports that it is free or cached already. False if it is a raw block instead.
    ///
    /// # Safety
    ///
    /// As for `block_before`. The block was forgotten on this handle's stream or is raw, and is not used again.
    #[inline]
    pub unsafe fn free_by_descriptor(&self, address: usize) -> bool {
        // SAFETY: the caller gives the start of a payload.
        let mut block = unsafe { self.block_before(address) };
        if !seems_live(block.tag) {
            let mut locked = self.pool().heaps.lock();
            let (key, is_raw) =
                (locked.blocks().arena().key(), locked.blocks().addresses().contains_key(&address));
            drop(locked);
            // SAFETY: the memory is the pool's at least until it is trimmed.
            let record = unsafe { block.record.as_ref() };
            if is_raw {
                return false;
            } else if record.body(&key, block.id).is_ok() || record.was_invalidated(&key, block.id)
            {
                self.pool().report_corruption(&Corruption { address, fault: Fault::DoubleFree });
                return true;
            }
            // It is damaged, which an ordinary free will find and report.
            block.tag = Tag::new(0, 0, BlockKind::Arena, BlockState::Live);
        }
        // SAFETY: the forgotten allocation's references are still counted, and it was anonymous and at home here.
        drop(unsafe {
            Allocation::adopt(
                self.pool(),
                self.stream().base(),
                Taken::new(block, ANONYMOUS, address),
            )
        });
        true
    }

    /// Gives a forgotten block another size, from 1 to `MAX_REQUEST`, if it can stay where it is.
    ///
    /// # Safety
    ///
    /// As for `free_by_descriptor`, except that the caller goes on owning the block.
    pub unsafe fn resize_by_descriptor(&self, address: usize, size: usize) -> bool {
        // SAFETY: the caller gives the start of a payload.
        let block = unsafe { self.block_before(address) };
        if !block.tag.is_plain() {
            return false;
        }
        let mut locked = self.pool().lock();
        let resized = locked.blocks().resize(self.stream().base().index, block, size);
        locked.waiters().wake_pool();
        drop(locked);
        self.pool().report();
        resized.is_some()
    }
}
