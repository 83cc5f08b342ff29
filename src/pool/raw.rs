//! Blocks that are known only by their address, for foreign code to hold.

use super::{BadFree, Error, Pool, allocation::Allocation, state::State};
use crate::{
    backend::{Addressable, Backend},
    block::{BlockKind, BlockState},
};
use std::mem::ManuallyDrop;

impl<B: Backend<Memory: Addressable>> Allocation<B> {
    /// The block stays live, and goes on counting as a holder of the pool.
    pub(super) fn into_raw(self) -> usize {
        if !self.has_block() {
            return 0;
        }
        let mut this = ManuallyDrop::new(self);
        let ordered = this.backend().join(&this.usage).is_ok();
        // SAFETY: `usage` is the one field that needs dropping, and it is not used again.
        unsafe { std::ptr::drop_in_place(&raw mut this.usage) };

        let core = this.holder.core();
        let mut state = core.state.lock();
        state.has_unordered_work |= !ordered;
        let held = if ordered { BlockState::Raw } else { BlockState::Quarantined };
        // A damaged block is indexed too, so that freeing it reports the damage.
        _ = state.heap.set_state(this.id, this.tag, held);
        if state.heap.has_unreported_damage() {
            core.report_damage(state);
            state = core.state.lock();
        }
        // Last, since from here on another thread could free the block and with it the pool.
        state.heap.index(this.address, this.id);
        this.address
    }
}

impl<B: Backend<Memory: Addressable>> Pool<B> {
    /// Frees a block by the address that [`Buffer::into_raw`](super::Buffer::into_raw) gave.
    /// Address 0, which an empty buffer gives, does nothing.
    ///
    /// Any other address is refused with [`Error::BadFree`]: a foreign one, one inside a block, one
    /// that a buffer owns, or one that is free already. The pool looks the address up in its own
    /// map, and reads no payload to decide.
    ///
    /// # Safety
    ///
    /// If `address` is that of a raw block of this pool, the caller owns that block and nothing uses
    /// it afterwards. So a double free is undefined only once another raw block has the address.
    /// Device work on the block is on the home stream, or that stream has been made to wait for it.
    pub unsafe fn free_raw(&self, address: usize) -> Result<(), Error> {
        if address == 0 {
            return Ok(());
        }
        let core = self.core();
        let mut state = core.state.lock();
        let Some(block) = state.heap.unindex(address) else {
            return Err(state.explain_bad_free(address));
        };
        // Never the last unit: `self` holds one too.
        state.holders -= 1;
        core.report_damage(state);
        let (id, tag) = block?;
        Ok(core.free(id, tag, tag.state() == BlockState::Raw)?)
    }
}

impl<B: Backend> State<B> {
    #[cold]
    fn explain_bad_free(&self, address: usize) -> Error {
        let reason = match self.heap.descriptor_at(address) {
            None if self.returned.iter().any(|span| span.contains(&address)) => BadFree::DoubleFree,
            None => BadFree::Foreign,
            Some(block) => match (block.kind, block.state) {
                (BlockKind::Invalid, _) => match self.heap.check() {
                    Err(corruption) => return corruption.into(),
                    Ok(_) => BadFree::Foreign,
                },
                (_, BlockState::Idle | BlockState::Fenced) => BadFree::DoubleFree,
                _ if block.address != address => BadFree::Interior { block: block.address },
                (_, BlockState::Live) => BadFree::Owned,
                _ => BadFree::DoubleFree,
            },
        };
        Error::BadFree { address, reason }
    }
}
