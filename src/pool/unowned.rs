//! Host blocks that no buffer owns, and that are found by the descriptor before their address.
//!
//! This is for an allocator's callers, who vouch for each address. `free_raw` trusts nobody, and so
//! has to use the map.

use super::{Error, Pool, allocation::Allocation, state::Held};
use crate::{
    arena::MAX_REQUEST,
    backend::Host,
    block::{BlockKind, BlockState, Corruption, Fault, InlineStore, Record, Store, Tag},
};
use std::{
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};

/// The tag is not verified yet, so its kind and its state need not agree.
fn is_live(tag: Tag) -> bool {
    tag.state() == BlockState::Live && (tag.is(BlockKind::Arena) || tag.is(BlockKind::Huge))
}

impl Pool<Host> {
    /// A descriptor then does not stand right before its buffer, so blocks go through the map.
    fn has_red_zones(&self) -> bool {
        self.core().config.checks.red_zones
    }

    /// The address of a block that has bytes, and a descriptor before it or in the map.
    #[inline]
    #[track_caller]
    pub(crate) fn alloc_unowned(&self, size: usize, align: usize) -> Result<usize, Error> {
        let buffer = match self.stage {
            None => self.alloc_aligned::<u8>(size, align)?,
            Some(_) => self.unplanned().alloc_aligned(size, align)?,
        };
        Ok(if self.has_red_zones() {
            buffer.into_raw()
        } else {
            ManuallyDrop::new(buffer).address()
        })
    }

    /// # Safety
    ///
    /// `address` is that of a buffer of this pool from `alloc_unowned`.
    unsafe fn held_at(&self, address: usize) -> Held<Host> {
        let id = address - InlineStore::HEADER;
        // SAFETY: the caller's promise; a descriptor stands before each payload.
        let record: &Record<usize> = unsafe { &*ptr::with_exposed_provenance(id) };
        Held { record: NonNull::from(record), tag: record.unverified_body().tag, id }
    }

    /// Frees a block, or reports that it is free or cached already.
    ///
    /// # Safety
    ///
    /// As for `held_at`, and the block is not used again.
    #[inline]
    pub(crate) unsafe fn free_unowned(&self, address: usize) {
        if self.has_red_zones() {
            // SAFETY: the caller's promise. Anything else that goes wrong has been reported.
            if let Err(Error::BadFree { .. }) = unsafe { self.free_raw(address) } {
                self.core().report(&Corruption { address, fault: Fault::DoubleFree });
            }
            return;
        }
        // SAFETY: the caller's promise.
        let mut block = unsafe { self.held_at(address) };
        if !is_live(block.tag) {
            let key = self.core().state.lock().heap.key();
            // SAFETY: the memory is the pool's at least until it is trimmed.
            let record = unsafe { block.record() };
            if record.body(&key, block.id).is_ok() || record.was_invalidated(&key, block.id) {
                return self.core().report(&Corruption { address, fault: Fault::DoubleFree });
            }
            // It is damaged, which an ordinary free will find and report.
            block.tag = Tag::new(0, 0, BlockKind::Arena, BlockState::Live);
        }
        // SAFETY: the forgotten buffer's units are still counted, and the host has only this lane.
        drop(unsafe { Allocation::from_parts(&self.lane, block) });
    }

    /// Gives a block another size, of at least 1, if it can stay where it is.
    ///
    /// # Safety
    ///
    /// As for `held_at`, and the caller owns the block.
    pub(crate) unsafe fn resize_unowned(&self, address: usize, size: usize) -> bool {
        if self.has_red_zones() {
            return false;
        }
        // SAFETY: the caller's promise.
        let Held { id, tag, .. } = unsafe { self.held_at(address) };
        if !is_live(tag) || !tag.is_plain() || size > MAX_REQUEST {
            return false;
        }
        let (local, mut state) = (self.lane.pool.local(), self.core().state.lock());
        local.inspect(|local| local.settle(&mut state));
        state.heap.enter(2 * self.lane.index + tag.side());
        let resized = state.heap.resize(id, tag, size);
        if let Some((old, new_size)) = resized {
            state.load.sub(old.size, old.requested);
            state.load.add(new_size, size);
        }
        self.core().report_damage(state);
        resized.is_some()
    }
}
