//! Choosing which bindings of a dispatch pass through a copy, since wgpu cannot bind them where they lie.

use super::{
    Binding, ScopeError,
    chunks::{Chunks, Place},
};
use crate::backend::wgpu::WORD;

/// One binding of a dispatch.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub place: Place,
    pub is_writable: bool,
    pub is_staged: bool,
}

impl Operand {
    /// The bytes that staging it copies: in, and for an output out again.
    pub fn cost(&self) -> usize {
        self.place.size * (1 + usize::from(self.is_writable))
    }
}

/// Stages what is not aligned, and the cheaper side of each chunk that is both read and written.
pub(super) fn choose(
    bindings: &[Binding],
    places: &[Option<Place>],
    chunks: &Chunks,
    limits: &wgpu::Limits,
) -> Result<Vec<Operand>, ScopeError> {
    let operand = |(index, (binding, place)): (usize, (&Binding, &Option<Place>))| {
        let place = place.ok_or(ScopeError::Empty { index })?;
        check(index, place, binding.is_writable, chunks.is_imported(place.chunk), limits)
    };
    let mut all: Vec<_> =
        bindings.iter().zip(places).enumerate().map(operand).collect::<Result<_, _>>()?;

    for written in (0..all.len()).filter(|&at| bindings[at].is_writable) {
        let output = all[written].place;
        if all.iter().enumerate().any(|(at, it)| at != written && it.place.overlaps(output)) {
            return Err(ScopeError::Overlap);
        }
        let is_on = |it: &Operand, is_writable| {
            it.place.chunk == output.chunk && it.is_writable == is_writable && !it.is_staged
        };
        let Some(read) = all.iter().position(|it| is_on(it, false)) else { continue };
        // wgpu would find this only at the submission, and then discard the whole scope.
        if chunks.is_imported(output.chunk) {
            return Err(ScopeError::SharedChunk { read, written });
        }
        let cost = |side| all.iter().filter(|it| is_on(it, side)).map(Operand::cost).sum::<usize>();
        let side = cost(true) < cost(false);
        all.iter_mut().filter(|it| is_on(it, side)).for_each(|it| it.is_staged = true);
    }
    Ok(all)
}

/// Refuses what would suit neither a storage nor a uniform binding. wgpu checks the rest.
fn check(
    index: usize,
    place: Place,
    is_writable: bool,
    is_imported: bool,
    limits: &wgpu::Limits,
) -> Result<Operand, ScopeError> {
    let (Place { start: offset, size, .. }, for_storage, for_uniform) = (
        place,
        limits.min_storage_buffer_offset_alignment as usize,
        limits.min_uniform_buffer_offset_alignment as usize,
    );
    let limit = limits.max_storage_buffer_binding_size.max(limits.max_uniform_buffer_binding_size);
    if size as u64 > limit {
        return Err(ScopeError::TooLarge { index, size, limit });
    }
    let may_be_uniform = !is_writable && size as u64 <= limits.max_uniform_buffer_binding_size;
    let alignment = match (may_be_uniform, is_imported) {
        (false, _) => for_storage,
        (true, false) => for_storage.max(for_uniform),
        (true, true) => for_storage.min(for_uniform),
    };
    let is_staged = !offset.is_multiple_of(alignment) || !size.is_multiple_of(WORD as usize);
    if is_staged && is_imported {
        return Err(ScopeError::Unaligned { index, offset, size, alignment });
    }
    Ok(Operand { place, is_writable, is_staged })
}
