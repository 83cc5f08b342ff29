//! The blocks that a scope owns, and where in them its next value goes.
//!
//! A block cannot go back to the pool before the scope is submitted: its next owner's work would run first, and the
//! scope's commands would then write over it. So the scope reuses what it has been given itself.

use super::{
    ScopeError,
    chunks::{Chunks, Origin, Place},
    spare::Spare,
};
use crate::{
    Error, Pool,
    alloc::Allocation,
    backend::{Wgpu, wgpu::WORD},
};
use hashbrown::HashMap;

pub(super) struct Memory {
    pub pool: Pool<Wgpu>,
    pub chunks: Chunks,
    /// Each block and its size, by its chunk and its start.
    blocks: HashMap<(usize, usize), (Allocation<Wgpu>, usize), ahash::RandomState>,
    spare: Spare,
    /// The bytes that the scope owns, those of them that are in use, and the most that have been.
    owned: usize,
    live: usize,
    peak: usize,
}

/// Whether the caller has something else to try if the pool refuses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fallback {
    Some,
    None,
}

/// Up to a quarter more memory is spent rather than cut up a place that a larger value may need.
fn with_slack(size: usize) -> usize {
    size.saturating_add(size / 4)
}

impl Memory {
    pub fn new(pool: Pool<Wgpu>) -> Self {
        let (chunks, blocks, spare) = Default::default();
        Self { pool, chunks, blocks, spare, owned: 0, live: 0, peak: 0 }
    }

    /// Where `size` bytes at `address` of a block are, unless they are none.
    pub fn locate(
        &mut self,
        block: &Allocation<Wgpu>,
        address: usize,
        size: usize,
    ) -> Result<Option<Place>, ScopeError> {
        if block.backend().device() != self.pool.backend().device() {
            return Err(ScopeError::OtherDevice);
        }
        Ok(block.handle().zip(block.chunk_id()).filter(|_| size > 0).map(|(handle, id)| Place {
            chunk: self.chunks.index_of(&handle.0, || Origin::Pool(id)),
            start: address,
            size,
        }))
    }

    /// Takes over a block, whose buffer is in use at `place`.
    pub fn adopt(&mut self, block: Allocation<Wgpu>, place: Place) {
        self.blocks.insert((place.chunk, place.start), (block, place.size));
        self.owned += place.size;
        self.count_used(place);
    }

    /// Gives up the block whose buffer is just at `place`, if there is one of the scope's own pool and budget. Nothing gives the place back afterwards.
    pub fn hand_over(&mut self, place: Place) -> Option<Allocation<Wgpu>> {
        let key = (place.chunk, place.start);
        self.blocks
            .get(&key)
            .filter(|(block, size)| *size == place.size && self.pool.0.pays_for(block))?;
        self.blocks.remove(&key).map(|(block, _)| block)
    }

    fn count_used(&mut self, place: Place) -> Place {
        self.live += place.size;
        self.peak = self.peak.max(self.live);
        place
    }

    /// A new block in none of the `avoided` chunks, and the place of its `size` bytes. A handle that waits for memory does so
    /// only if there is no `fallback`: it might wait for what this scope holds.
    #[track_caller]
    pub fn allocate(
        &mut self,
        size: usize,
        avoided: &[usize],
        fallback: Fallback,
    ) -> Result<(Allocation<Wgpu>, Place), ScopeError> {
        let mut pool = match avoided {
            [] => self.pool.clone(),
            _ => self.pool.apart_from_chunks(avoided.iter().filter_map(|&it| self.chunks.id(it))),
        };
        if fallback == Fallback::Some {
            pool = Pool(pool.0.with_extras(|extras| extras.timeout = None));
        }
        let room = pool.alloc_bytes(size)?;
        let place = self.locate(&room.allocation, room.extent.address, size)?;
        Ok((room.allocation, place.expect("nothing asks for no bytes")))
    }

    /// A place of at least `size` bytes in none of the `avoided` chunks. Its bytes are an earlier owner's.
    #[track_caller]
    pub fn take(
        &mut self,
        size: usize,
        avoided: &[usize],
        fallback: Fallback,
    ) -> Result<Place, ScopeError> {
        let spare = self.spare.find(size, avoided);
        let most_owned = with_slack(self.peak.max(self.live.saturating_add(size)));
        let is_worth_keeping =
            |it: Place| it.size > with_slack(size) && self.owned + size <= most_owned;
        if spare.is_none_or(is_worth_keeping) {
            match self.allocate(size, avoided, spare.map_or(fallback, |_| Fallback::Some)) {
                Ok((block, place)) => {
                    self.adopt(block, place);
                    return Ok(place);
                }
                Err(ScopeError::Pool(Error::OutOfMemory(_))) if spare.is_some() => {}
                Err(error) => return Err(error),
            }
        }
        let spare = spare.expect("a failure with none has returned");
        let place = self.spare.take(spare, size.next_multiple_of(self.pool.alignment()));
        Ok(self.count_used(place))
    }

    /// Like `take`, but in an avoided chunk rather than not at all.
    #[track_caller]
    pub fn take_anywhere(&mut self, size: usize, avoided: &[usize]) -> Result<Place, ScopeError> {
        if !avoided.is_empty() {
            match self.take(size, avoided, Fallback::Some) {
                Err(ScopeError::Pool(Error::OutOfMemory(_))) => {}
                outcome => return outcome,
            }
        }
        self.take(size, &[], Fallback::None)
    }

    /// Like `take`, but outside the pool rather than not at all. Whether a dispatch works must not depend on where its
    /// buffers happen to lie.
    #[track_caller]
    pub fn take_for_staging(
        &mut self,
        size: usize,
        avoided: &[usize],
    ) -> Result<Place, ScopeError> {
        let size = size.next_multiple_of(WORD as usize);
        match self.take(size, avoided, Fallback::Some) {
            Err(ScopeError::Pool(Error::OutOfMemory(_))) => {
                let Wgpu { gpu, usages, .. } = self.pool.backend();
                let made = gpu.create_buffer("device-buddy staging", size as u64, *usages);
                let chunk =
                    self.chunks.index_of(&self.pool.check_for_loss(made)?, || Origin::Overflow);
                self.owned += size;
                Ok(self.count_used(Place { chunk, start: 0, size }))
            }
            outcome => outcome,
        }
    }

    /// Lets later commands reuse a place that was taken or adopted.
    pub fn give_back(&mut self, place: Place) {
        self.live -= place.size;
        self.spare.put(place);
    }
}
