//! Blocks that are known only by their address, for foreign code to hold.

use super::{BadFree, Error, Pool, allocation::Allocation, state::State};
use crate::{
    backend::{Addressable, Backend},
    block::{BlockKind, BlockState, Descriptor},
};
use std::{mem::ManuallyDrop, sync::Arc};

impl<B: Backend<Memory: Addressable>> Allocation<B> {
    /// The block stays live, and goes on counting as a holder of the pool.
    pub(super) fn into_raw(self, address: usize) -> usize {
        if !self.has_block() {
            return 0;
        }
        if self.block.tag.is_planned() {
            return self.park(address);
        }
        let mut this = ManuallyDrop::new(self);
        let usage = std::mem::take(&mut this.usage);
        let (home, core) = (this.home(), this.home().pool.core());
        let ordered = this.observe(core.source.follow_uses(&home.stream, &usage)).is_ok();
        // Nothing could keep the block for a graph later on, so it is never reused.
        let is_reusable = ordered && this.backend().keeper_of(&usage).is_none();
        drop(usage);

        let mut state = core.state.lock();
        state.has_unordered_work |= !is_reusable;
        let held = if is_reusable { BlockState::Raw } else { BlockState::Quarantined };
        // A damaged block is indexed too, so that freeing it reports the damage.
        _ = state.heap.set_state(this.block.id, this.block.tag, held);
        if state.heap.has_unreported_damage() {
            core.report_damage(state);
            state = core.state.lock();
        }
        // Last, since from here on another thread could free the block and with it the pool.
        state.heap.index(address, this.block.id, home.index as u32);
        address
    }

    /// A planned buffer has no descriptor to index, so it is kept whole. Its free deals with a failure.
    fn park(self, address: usize) -> usize {
        let home = self.home();
        _ = self.observe(home.pool.core().source.follow_uses(&home.stream, &self.usage));
        // SAFETY: the buffer keeps the pool, and cannot be freed before the lock is open again.
        let pool = unsafe { home.pool.another() };
        pool.core().state.lock().parked.insert(address, self);
        address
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
    /// Device work on the block is on its home stream, or that stream has been made to wait for it.
    pub unsafe fn free_raw(&self, address: usize) -> Result<(), Error> {
        if address == 0 {
            return Ok(());
        }
        let core = self.core();
        let mut state = core.state.lock();
        let Some((lane, block)) = state.heap.unindex(address) else {
            if let Some(planned) = state.parked.remove(&address) {
                drop(state);
                return planned.free();
            }
            return Err(state.frozen(|state, _| state.explain_bad_free(address)));
        };
        let home = Arc::clone(state.lane(lane as usize));
        match block.map(|(id, tag)| state.held(id, tag)) {
            Ok(block) if block.tag.state() == BlockState::Raw => {
                drop(state);
                // SAFETY: the block is live and still counted, and has just left the map.
                unsafe { Allocation::from_parts(&home, block) }.free()
            }
            unusable => {
                drop(state);
                // A note must not outlive its block's hold on the lane, which checks reach through it.
                drop(match &unusable {
                    Ok(block) => core.take_note(block.id),
                    Err(_) => core.take_note_at(address),
                });
                let mut state = core.state.lock();
                // Never the last unit: `self` holds one too.
                state.holders -= 1;
                home.count_holder(-1);
                core.report_damage(state);
                Ok(unusable.map(drop)?)
            }
        }
    }
}

impl<B: Backend> State<B> {
    #[cold]
    fn explain_bad_free(&self, address: usize) -> Error {
        // A red zone may come first.
        let start = |block: &Descriptor| {
            let mut buffers =
                self.notes.values().filter_map(|note| Some(note.guarded.as_ref()?.0.address));
            buffers
                .find(|it| (block.start..block.start + block.size).contains(it))
                .unwrap_or(block.address)
        };
        let reason = match self.heap.descriptor_at(address) {
            None if self.returned.iter().any(|span| span.contains(&address)) => BadFree::DoubleFree,
            None => BadFree::Foreign,
            Some(block) => match (block.kind, block.state) {
                (BlockKind::Invalid, _) => match self.heap.check() {
                    Err(corruption) => return corruption.into(),
                    Ok(_) => BadFree::Foreign,
                },
                (
                    _,
                    BlockState::Idle
                    | BlockState::Fenced
                    | BlockState::Cached
                    | BlockState::Poisoned
                    | BlockState::Unmapped,
                ) => BadFree::DoubleFree,
                _ if start(&block) != address => BadFree::Interior { block: start(&block) },
                (_, BlockState::Live) => BadFree::Owned,
                _ => BadFree::DoubleFree,
            },
        };
        Error::BadFree { address, reason }
    }
}
